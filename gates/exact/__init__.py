"""The arithmetic of exact mode: a matmul's operands, run through the gates of a faulty unit.

Everything here works on bit patterns in NumPy arrays. `injector/exact/` brings it the matmuls of a
PyTorch model, and writes the results back.

A unit's gates are first compiled to machine code:

- `logic.py`: simplifies gates into a graph of AND and XOR nodes.
- `schedule.py`: orders gates so that few values are live at once.
- `ternary.py`: maps the graph of AND and XOR nodes to AVX-512's three-input instructions.
- `instructions.py`: writes the instructions for a few hundred gates.
- `straight_line.py`: cuts the gates into such pieces and compiles them, with one fault or none.
- `circuit.py`: interprets a small circuit that is particular to one fault, on many cases at once.

The CPU's own arithmetic stands in for gates that have no fault:

- `arithmetic.py`: the interface, and fused multiply-adds.
- `tensor_core.py`: a tensor core's dot product.

Together they compute dot products:

- `tiling.py`: finds the outputs that the faulty unit computes, and gives each a *lane*: one bit
  position in the SIMD registers.
- `acting.py`: says in which operations a marginal or a transient fault acts.
- `step.py`: lays the gates out as one step of a dot product.
- `chains.py`: sums many dot products, one in each lane.
- `speculation.py`: sums a few dot products, with one step in each lane.
- `dot_products.py`: chooses between those two.
- `gateless.py`: sums dot products for the faults that need no gates to be run.

Each family of units has its own model:

- `multiplier.py`: FMAs, tensor cores and users' multiply-add units. `pipeline.py` checks that a
  user's unit is fit for this model, once `steady_state.py` has cut the loops of a tied handshake,
  and `ungating.py` has removed clock gates that are tied on.
- `systolic/`: systolic arrays.
- `storage.py`: caches and register files.
"""
