"""From a study's spec, which is a TOML file, to the list of runs that it asks for.

- `settings` declares every setting of the training and of a fault, with its valid values.
- `reading` reads the file into a `Spec`.
- `sources` finds, identifies and imports the text or the training function that a spec names.
- `population` lists the faults that a sample is drawn from, with their weights.
- `plan` expands a `Spec` into numbered runs.
"""
