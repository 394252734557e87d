"""Filters, summaries and estimates over many signatures.

- `area.py`: how much of a GPU's area belongs to each unit, and to the faults behind each signature.
- `statistics.py`: what a group of faults does, estimated from the sampled ones.
- `blocks.py`: fault coverage, and a ranking of a design's instances or source lines by their silent
  errors.
- `queries.py`: the summary and the filters of the `stuckat db` commands.
"""
