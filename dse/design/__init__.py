"""What a GPU design is, and how one is evaluated.

- `space.py`: a design's parameters, their values in a search, and the A100.
- `evaluator.py`: turns a design into its times, area and silent corruption.
- `simulator.py`: gets the times and the area from a user's simulator, instead of our model.
- `evaluation.py`: the result: two times, the area and the risk, each split into parts.
- `protection.py`: tries every choice of protection for one design.
- `dependency_map.py`: finds the parameters that each part of an objective depends on.
"""
