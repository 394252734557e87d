"""Filters, summaries and estimates over many signatures.

- `area.py`: how much of a GPU's area belongs to each unit, and to the faults behind each signature.
- `paths.py`: which signatures lie on near-critical paths.
- `statistics.py`: what a group of faults does, estimated from the sampled ones.
- `vulnerability.py`: what becomes of the strikes of transient faults.
- `blocks.py`: fault coverage, and a ranking of a design's instances or source lines by their silent
  errors.
- `fault_classes.py`: sorts faults into the classes of ISO 26262, such as safe and latent.
- `safety.py`: that standard's metrics, for a design and for each of its blocks.
- `queries.py`: the summary and the filters of the `stuckat db` commands.
"""
