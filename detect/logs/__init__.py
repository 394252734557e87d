"""Run the statistical detectors on an existing training log, for `stuckat detect`.

In the order in which data flows:

- `files.py`: opens a CSV, JSON or Parquet log, and yields its cells.
- `series.py`: picks the columns to watch, and turns their cells into numbers by step.
- `empty_cells.py`: decides whether empty cells at the end of a column stand for NaN.
- `scan.py`: runs the detectors on each column, and summarises what they found.
- `plot.py`: draws the columns, their scores and their alarms.
"""
