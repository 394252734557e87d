"""The two things that `stuckat db export` writes.

- `tables.py`: one table as CSV, JSON or Parquet.
- `sharing.py`: a database for sharing with others. It has no netlists, but the errors that it
  records can still be injected.
"""
