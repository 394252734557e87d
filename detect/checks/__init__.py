"""Checks on a model's matmuls. They need no calibration, and rounding cannot make them alarm.

- `names.py`: the checks' names, which can be imported without torch.
- `tolerance.py`: a bound on the error that rounding alone can cause.
- `arithmetic.py`: the checks, which compare a matmul's result with a known answer (the probe), with
  sums of its operands (the checksum), or with a second run (the recomputation). A new check goes
  here.
- `schedule.py`: chooses the matmul to check in each step, and runs the checks on it.
"""
