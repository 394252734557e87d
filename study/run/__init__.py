"""Training a study's runs together with their *twins*, the fault-free runs they are compared with.

For `stuckat study run`:

- `campaign.py` starts or resumes a study, and takes it from the plan to the tables.
- `dispatch.py` hands the jobs to workers, and stores what they send back.
- `worker.py` trains the jobs in a worker's process.
- `twins.py` makes the jobs of the fault-free runs, and checks that their results can be trusted.
- `twin_sets.py` keeps a separate set of twins for each kind of machine that rounds differently.

For `stuckat train`:

- `single.py` trains one run and its twins in this process.
- `single_files.py` writes that run's result, its log and its picture.
"""
