"""Spreading work over cores and machines, and showing its progress.

- `parallel.py`: threads or forked processes, for batches of faults.
- `background.py`: one forked process that fills the cache while other work goes on.
- `cluster.py`: fresh processes or a Dask cluster, for long tasks such as training runs.
- `ranks.py`: this process's part in a `torch.distributed` run.
- `progress.py`: progress bars and status lines on stderr.
"""
