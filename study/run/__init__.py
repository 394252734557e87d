"""Training a study's runs together with the twins that they are compared with.

For `stuckat study run`:

- `campaign` starts or resumes a study, and takes it from the plan to the tables.
- `dispatch` hands the jobs to workers, and stores what they send back.
- `worker` trains the jobs in a worker's process.
- `twins` makes the jobs of the healthy runs, and checks that their results can be trusted.
- `twin_sets` keeps a separate set of twins for each kind of machine that rounds differently.

For `stuckat train`:

- `single` trains one run and its twins in this process.
- `single_files` writes its result, its log and its picture.
"""
