"""Checks on a running model. They need no calibration.

- `names.py`: the checks' names, which can be imported without torch.
- `survey.py` finds what the model computes, and `budget.py` turns that into the checks' sizes.
- `schedule.py` chooses the operation to check in each step, and runs the checks. `findings.py`
  holds their results.
- `probe.py`: the extra matmul with a known answer. `reach.py` chooses its shapes.
- `products.py` and `convolutions.py` cut a window out of one of the model's matmuls.
  `arithmetic.py` checks it, with sums of its operands (the checksum) or with a second run (the
  recomputation). A new check of a matmul goes there.
- `attention.py` and `attention_window.py` check some rows of a fused attention kernel.
- `tolerance.py`: a bound on the error that rounding alone can cause.
- `checkpointing.py` compares the two passes of activation checkpointing.
- `rerun.py` runs a forward and backward pass again, from a state that `snapshot.py` has saved.
- `weights.py` looks for a NaN or an infinity in the weights.
"""
