"""Checks on a model's matmuls, which need no calibration and which rounding cannot set off.

- `names`: the checks' names, which can be imported without torch.
- `tolerance`: a bound on the error that rounding alone can cause.
- `arithmetic`: the probe, the checksum and the recomputation. A new check goes here.
- `schedule`: chooses the matmul to check in each step, and runs the checks on it.
"""
