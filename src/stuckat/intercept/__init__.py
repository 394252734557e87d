"""The one way into a PyTorch model, which `inject`, `emulate`, `watch` and `record` share.

    model -> dispatch -> Matmul(a, b, out) + Label(layer, phase) -> handlers

`attachment` follows a model's calls and holds its handlers, `dispatch` gives them each matmul,
`operations` finds the matmuls in torch's operations, `labels` says where each belongs, and `steps`
counts steps. `compiled` and `graph_labels` do the same for `torch.compile`.
"""
