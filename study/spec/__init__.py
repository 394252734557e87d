"""From a study's spec, which is a TOML file, to the list of runs that it asks for.

- `settings.py` declares every setting of the training and of a fault, with its valid values.
- `reading.py` reads the file into a `Spec`.
- `sources.py` finds, identifies and imports the text or the training function that a spec names.
- `population.py` lists the faults that a sample is drawn from, with each one's chance.
- `plan.py` expands a `Spec` into numbered runs.
"""
