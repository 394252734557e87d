"""Exact mode: computes a model's matmuls on a chip that has one faulty unit.

Torch computes each matmul as usual. The outputs that the fault can reach are then computed again on
the unit's gates, and those that come out wrong are written into torch's result. The modules, in
the order in which they are used:

- `site.py`: the layers and phases that one fault covers, and counts for its warnings.
- `handler.py`: receives each matmul, runs the steps below, and logs an event.
- `timing.py`: draws the operations in which a marginal or a transient fault acts. For the second,
  `strikes.py` picks one in a step, whose size `forecast.py` or `model_forecast.py` predicts.
- `device_check.py`: tests those steps once on each GPU, against the CPU.
- `faulty_chip.py`: computes an arithmetic unit's sums, with the fault and without. `scaling.py`
  finds the scales of FP8 operands for it, and `operands.py` packs the rows that the unit reads.
- `storage.py`: does the same for a cache or a register file, with the help of `storage_loads.py`,
  `storage_gather.py` and `storage_errors.py`. Both return the sums as `results.py`
  describes.
- `severity.py`: measures the healthy result, for the event.
- `matched.py`: for `mode="matched"` only, swaps the gates' errors for those of another error model.
- `writing.py`: puts the wrong sums into torch's result.

`memory.py` finds rows and elements in a strided tensor, and `transfer.py` fetches them from a GPU.
"""
