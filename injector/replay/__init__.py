"""Replay: injection that copies a fault's recorded or simulated errors into a model's tensors.

In each step in which the fault is active, one tile (a small rectangle) of one layer's tensor is
corrupted. The modules, in the order in which a step uses them:

- `site.py`: draws the step's phase and layer, which together make a `Target`.
- `handler.py`: watches the model run, and finds the tensor of each target. It corrupts a matmul's
  result itself, and leaves other tensors to the next two modules.
- `hooks.py`: reaches norms, attention, any module's output, and parameters' gradients. It finds a
  layer's gradients with `layer_graph.py`.
- `stored_weights.py`: corrupts weights in memory, and restores them. `checkpoints.py` keeps that
  corruption out of saved models.
- `patterns.py`: draws the tile, the elements within it, and an error for each.
- `strikes.py`: draws the elements that one strike of a transient fault corrupts.
- `chain_profile.py`: for `profile="chain"`, gets errors by simulating whole dot products.
- `corruption.py`: applies the errors to the tensor.
- `draws.py`: holds what was drawn and what it did, until it can be logged. `changes.py` counts the
  changed elements, and `summary.py` keeps what the warnings need.
"""
