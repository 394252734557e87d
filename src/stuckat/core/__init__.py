"""The basics that the rest of stuckat shares. Nothing here imports from the rest.

- `errors.py`: the errors that users see. `validation.py` checks the values that users give.
- `terminal.py`: escapes a file's text before it is printed.
- `formats.py`: number formats and their bit patterns. `dtypes.py` names torch's type for each.
- `chip.py`: the layout of a chip's arithmetic units.
- `seeds.py`: reproducible random numbers.
- `trace.py`: the file format for samples of a model's matmul operands.
- `study_tables.py`: the file formats for the results of a study's training runs.
- `files/`: reading users' files, and writing ours safely.
- `workers/`: threads, processes, clusters and progress bars.
- `reports/`: HTML pages and plots.
- `lazy.py` and `extras.py`: late imports, and optional packages.
"""
