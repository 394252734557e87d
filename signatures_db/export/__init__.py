"""The two things that `stuckat db export` writes.

- `tables`: one table as CSV, JSON or Parquet.
- `sharing`: a database that can be replayed but has no netlists, for sharing with others.
"""
