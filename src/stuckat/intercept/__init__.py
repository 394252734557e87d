"""The one way into a PyTorch model, which `inject`, `emulate`, `watch` and `record` share.

    model -> dispatch -> Matmul(a, b, out) + Label(layer, phase) -> handlers

Each of those four tools attaches a handler to the model, and is then shown the model's matmuls. A
label says which layer ran a matmul, and in which phase: the forward pass, the gradient of the
inputs, the gradient of the weights, or the optimizer. In the order in which data flows:

- `attachment` follows a model's calls, and holds its handlers.
- `dispatch` catches each matmul on its way to the device.
- `operations` and `attention` find the matmuls within a torch operation, as `matmuls` defines them.
- `labels` gives each matmul its label, and `gradients` tells the two gradients apart.
- `compiled` and `graph_labels` do the same within the graphs of `torch.compile`.
- `handler` is the interface through which the tools receive all this.

Beside that path, `steps` and `lightning_steps` count training steps, `layers` finds a model's
layers by name or kind, and `torch_internals` holds every private name of torch that we use.
"""
