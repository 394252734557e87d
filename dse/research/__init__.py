"""Experiments that score the methods of search, and language models.

- `front`: evaluates every design at once, which gives the true Pareto front.
- `comparison`: scores each method of search against that front.
- `questions`: a multiple-choice benchmark of a language model's reasoning about GPU designs.
"""
