"""The default method of search, which finds a design's bottleneck and relieves it.

This is our reading of Lumina (arXiv 2603.05904), whose code is not public. Unlike the baselines, it
sees which parts each objective is made of, and which parameters each part depends on.

- `explorer`: the method itself. It asks the modules below for each move.
- `memory`: chooses the design to move from, and rules out moves that have failed.
- `strategy`: lists the bottlenecks and the possible moves, and ranks the moves.
- `sensitivities`: predicts what a move will do, from the evaluations so far.
- `advice`: has a language model, if there is one, say which parameters each part depends on.
"""
