"""Spreading work over cores and machines, and showing its progress.

- `parallel`: threads or forked processes, for batches of faults.
- `cluster`: fresh processes or a Dask cluster, for long tasks such as training runs.
- `ranks`: this process's part in a `torch.distributed` run.
- `progress`: progress bars and status lines on stderr.
"""
