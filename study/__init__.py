"""Training runs with a fault, and what the fault did to them: `stuckat train` and `stuckat study`.

A study trains many runs, each with one fault, and compares every run with its *clean twin*: the
same training run without the fault. *Nudged twins* are healthy runs whose weights were each moved
by one ulp (the gap to the next float). They show how much rounding alone can change a run.

The folders, in the order in which data flows:

- `spec` reads the user's TOML file and plans the runs.
- `run` hands the runs and their twins to workers, and checks what comes back.
- `training` trains one run, with the built-in GPT-2 or the user's own function.
- `storage` keeps the results in the study's folder, so that a study can be resumed.
- `analysis` gives each run its outcome, and scores the detectors.
- `report` writes `report.html`.
"""
