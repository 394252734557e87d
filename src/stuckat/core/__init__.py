"""The basics that every stage of the pipeline shares. Nothing here imports a stage.

- `errors`: the errors that users see. `validation` checks the values that users give.
- `formats`: number formats and their bit patterns. `dtypes` names torch's type for each.
- `chip`: the layout of a chip's arithmetic units.
- `seeds`: reproducible random numbers.
- `trace` and `study_tables`: the file formats that pass data from one stage to another.
- `files/`: reading users' files, and writing ours safely.
- `workers/`: threads, processes, clusters and progress bars.
- `reports/`: HTML pages and plots.
- `lazy` and `extras`: late imports, and optional packages.
"""
