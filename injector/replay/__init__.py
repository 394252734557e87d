"""Replay: in each active step, one tile of one layer takes the errors of a fault's signature.

In the order in which a step uses them:

- `site`: draws the step's phase and layer, which together make a `Target`.
- `handler`: watches the model run, and finds the tensor of each target. It corrupts a matmul's
  result itself, and leaves other tensors to the next two modules.
- `hooks`: reaches norms, attention, any module's output, and parameters' gradients. It finds a
  layer's gradients with `layer_graph`.
- `stored_weights`: corrupts weights in memory, and restores them. `checkpoints` keeps that
  corruption out of saved models.
- `patterns`: draws the tile, the elements within it, and an error for each.
- `chain_profile`: simulates whole dot products, to supply the errors of the "chain" profile.
- `corruption`: applies the errors to the tensor.
"""
