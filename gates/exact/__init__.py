"""The arithmetic of exact mode: a matmul's operands, run through the gates of a faulty unit.

Everything here works on bit patterns in NumPy arrays. `injector/exact/` brings it the matmuls of a
PyTorch model, and writes the results back.

A unit's gates are first compiled to machine code:

- `logic.py`: simplifies gates into a graph of AND and XOR nodes.
- `schedule.py`: orders gates so that few values are live at once.
- `ternary.py`: maps the graph of AND and XOR nodes to AVX-512's three-input instructions.
- `straight_line.py`: generates the code, with one fault or none.

That code then computes dot products:

- `tiling.py`: finds the outputs that the faulty unit computes, and gives each a *lane*: one bit
  position in the SIMD registers.
- `chains.py`: sums dot products through the compiled gates.
- `fused.py`: sums dot products on the CPU's floating-point unit, where the arithmetic has no fault.

Each family of units has its own model:

- `multiplier.py`: FMAs, tensor cores and users' multiply-add units. `pipeline.py` checks that a
  user's unit is fit for this model.
- `systolic.py`: systolic arrays. `carry.py` handles faults that carry a sum from tile to tile.
- `storage.py`: caches and register files.
"""
