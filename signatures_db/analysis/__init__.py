"""Filters, summaries and estimates over many signatures.

- `area`: the share of a GPU's area that each unit and each signature stands for.
- `statistics`: what a group of faults does, estimated from the sampled ones.
- `blocks`: fault coverage, and a ranking of a design's blocks by their silent errors.
- `queries`: the summary and the filters of the `stuckat db` commands.
"""
