"""Exact mode: computes a model's matmuls on a chip that has one faulty unit.

Torch computes each matmul as usual. The outputs that the fault can reach are then computed again on
the unit's gates, and those that come out wrong are written into torch's result. In that order:

- `site`: the layers and phases that one fault covers, and a tally for its warnings.
- `handler`: receives each matmul, runs the steps below, and logs an event.
- `device_check`: tests those steps once on each GPU, against the CPU.
- `operands`: picks out the rows and columns that the faulty unit reads.
- `faulty_chip`: computes the unit's sums, with the fault and without.
- `matched`: in matched mode only, swaps the gates' errors for those of a replay profile.
- `writing`: puts the wrong sums into torch's result.

`memory` lets the compiled kernels of `operands` and `writing` address a strided tensor.
"""
