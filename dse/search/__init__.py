"""The search for designs that beat the A100, within a budget of evaluations.

- `exploration.py`: runs one whole search for `stuckat dse explore`, using the modules below.
- `goal.py`: what a search aims for, and the measures of how near it has come.
- `methods.py`: finds a method of search by its name.
- `baselines.py`: the seven standard methods. The default method is in `dse/lumina/`.
- `loop.py`: takes designs from a method, and evaluates the new ones.
- `trajectory.py`: writes each evaluation to a log, and reads the log back.
- `repeatability.py`: checks, before a search resumes, that its simulator has not changed.
"""
