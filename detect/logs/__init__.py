"""Run the statistical detectors on an existing training log, for `stuckat detect`.

In the order in which data flows:

- `files`: opens a CSV, JSON or Parquet log, and yields its cells.
- `series`: picks the columns to watch, and turns their cells into numbers by step.
- `empty_cells`: decides whether empty cells at the end of a column stand for NaN.
- `scan`: runs the detectors on each column, and summarises what they found.
- `plot`: draws the columns, their scores and their alarms.
"""
