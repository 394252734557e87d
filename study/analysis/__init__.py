"""From what the runs logged to a study's tables and statistics.

- `outcomes.py` compares a faulty run with the same training without the fault, and gives the run an
  outcome and a failure mode.
- `estimates.py` estimates the share of faults that have some outcome, with a confidence interval.
- `scorecard.py` applies every detector to the runs' logs, and finds its first alarm in each log.
- `scores.py` turns those alarms into each detector's recall, delay and false alarms.
- `table.py` calls the others, and writes the tables into the study's folder.
"""
