"""What a GPU design is, and how one is evaluated.

- `space`: a design's parameters, their values in a search, and the A100.
- `evaluator`: turns a design into its times, area and silent corruption.
- `simulator`: gets the times and the area from a user's simulator, instead of our model.
- `evaluation`: the result, which has four objectives, each split into parts.
- `protection`: tries every choice of protection for one design.
- `dependency_map`: finds the parameters that each part of an objective depends on.
"""
