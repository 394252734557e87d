"""Exact mode: computes a model's matmuls on a chip that has one faulty unit.

Torch computes each matmul as usual. The outputs that the fault can reach are then computed again on
the unit's gates, and those that come out wrong are written into torch's result. The modules, in
the order in which they are used:

- `site.py`: the layers and phases that one fault covers, and counts for its warnings.
- `handler.py`: receives each matmul, runs the steps below, and logs an event.
- `device_check.py`: tests those steps once on each GPU, against the CPU.
- `operands.py`: picks out the rows and columns that the faulty unit reads.
- `faulty_chip.py`: computes the unit's sums, with the fault and without.
- `matched.py`: for `mode="matched"` only, swaps the gates' errors for those of another error model.
- `writing.py`: puts the wrong sums into torch's result.

`memory.py` lets the compiled kernels of `operands.py` and `writing.py` address a strided tensor.
"""
