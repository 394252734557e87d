"""The default method of search, which finds a design's bottleneck and relieves it.

This is our implementation of the Lumina paper (arXiv 2603.05904), whose code is not public. Each
objective, such as the time per token, is a sum of *parts*, such as the time spent on main memory.
Unlike the baseline methods, this method sees those parts, and which parameters each depends on. A
*bottleneck* is a large part, and a *move* changes a few parameters of an evaluated design.

- `explorer.py`: the method itself. It asks the modules below for each move.
- `memory.py`: chooses the design to move from, and rules out moves that have failed.
- `strategy.py`: lists the bottlenecks and the possible moves, and ranks the moves.
- `sensitivities.py`: predicts what a move will do, from the evaluations so far.
- `advice.py`: asks a language model, if one is given, which parameters each part depends on.
"""
