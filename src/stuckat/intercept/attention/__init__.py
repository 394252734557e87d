"""The matmuls within a fused attention kernel, which torch never runs as separate operations.

Torch's kernel runs as usual. `dispatch.py` then has this package compute the kernel's matmuls
again, in FlashAttention's order, and pass each to the handlers: the objects through which tools
such as `inject` and `record` receive matmuls. If a handler corrupts a product, only the elements of
the kernel's results that depend on it are overwritten. All other elements keep their bits.

- `kernels.py` reads a call of one of torch's kernels, and writes into its results.
- `blocks.py` cuts a call into blocks, so that its scores are never all in memory at once.
- `scores.py` computes a block's scores and weights, which both passes need.
- `forward.py` and `backward.py` compute the rest of each pass.

In this package, "weights" are attention weights, the softmax of the scores. They are not
parameters. The heads of all the sequences in a batch are numbered in one run, as *matrices*.
"""
