"""Intercepting a PyTorch model's matmuls, for `inject`, `emulate`, `watch` and `record`.

    model -> dispatch -> Matmul(a, b, out) + Label(layer, phase) -> handlers

Each of those four tools attaches a handler to the model: an object whose methods are called with
each matmul and its label. A label says which layer ran a matmul, and in which phase: the forward
pass, the gradient of the inputs, the gradient of the weights, or the optimizer. In the order in
which data flows:

- `attachment.py` tracks which of a model's modules is running, and holds the model's handlers.
- `dispatch.py` catches each matmul on its way to the device.
- `operations.py` and `attention/` find the matmuls within a torch operation, and describe each
  with the classes of `matmuls.py`.
- `labels.py` gives each matmul its label, and `gradients.py` tells the two gradients apart.
- `compiled.py` and `graph_labels.py` label the matmuls within the graphs of `torch.compile`.
- `handler.py` defines the methods of a handler.

Beside that path, `steps.py` and `lightning_steps.py` count training steps, `layers.py` finds a
model's layers by name or kind, and `torch_internals.py` holds every private name of torch that we
use.
"""
