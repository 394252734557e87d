"""The arithmetic of exact mode: a matmul's operands, run through the gates of a faulty unit.

Everything here works on bit patterns in NumPy arrays. `injector/exact/` brings it the matmuls of a
PyTorch model, and writes the results back.

A unit's gates are first compiled to machine code:

- `logic`: simplifies gates into a graph of AND and XOR nodes.
- `schedule`: orders gates so that few values are live at once.
- `ternary`: covers that graph with AVX-512's three-input instructions.
- `straight_line`: generates the code, with one fault or none.

That code then computes dot products:

- `tiling`: finds the outputs that the faulty unit computes, and gives each a lane.
- `chains`: sums dot products through the compiled gates.
- `fused`: sums the same on the CPU's floating-point unit, where the arithmetic is healthy.

Each family of units has its own model:

- `multiplier`: FMAs, tensor cores and users' multiply-add units. `pipeline` checks the last.
- `systolic`: systolic arrays. `carry` handles faults that carry a sum from tile to tile.
- `storage`: caches and register files.
"""
