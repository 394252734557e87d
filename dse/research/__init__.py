"""Experiments that score the methods of search, and language models.

- `front.py`: evaluates every design at once, which gives the true Pareto front.
- `comparison.py`: scores each method of search against that front.
- `questions.py`: a multiple-choice benchmark of a language model's reasoning about GPU designs.
"""
