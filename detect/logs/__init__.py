"""Run the statistical detectors on an existing training log, for `stuckat detect`.

In the order in which data flows:

- `folders.py`: finds the files that hold one run's log.
- `files.py`: checks their size, and hands them to the reader for their format. The readers are
  `csv_logs.py`, `json_logs.py`, `console.py` and `events.py`.
- `cells.py`: holds what a reader returns, and turns its cells into numbers.
- `names.py`: picks the column of steps and the columns to watch, by their names.
- `series.py`: puts the values of those columns in the order of the steps.
- `resumes.py`: decides which value counts if a step has several.
- `empty_cells.py`: decides whether empty cells at the end of a column stand for NaN.
- `skipped_steps.py`: decides whether a gradient norm that is not finite is a loss scaler's doing.
- `scan.py`: runs the detectors on each column, and summarises what they found.
- `rise.py`: the statistic that finds a lasting rise of a loss.
- `plot.py`: draws the columns, their scores and their alarms.
"""
