"""From what the runs logged to a study's tables and statistics.

- `outcomes` compares one run with its twins, and gives it an outcome and a failure mode.
- `estimates` turns weighted runs into shares with confidence intervals.
- `scorecard` applies every detector to the runs' logs, and finds its first alarm in each.
- `scores` turns those alarms into each detector's recall, delay and false alarms.
- `table` calls the others, and writes the tables into the study's folder.
"""
