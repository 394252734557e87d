"""Copying several tensors from a GPU at once, so that exact mode waits for it once in a matmul."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_local(tensor: Tensor) -> bool:
    """Tell whether the CPU's kernels can address a tensor's memory, so that it needs no copy."""
    return tensor.is_cpu


def fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors of any types from one device to the CPU, in a single transfer."""
    # With the widest types first, every tensor begins at a multiple of its element's size.
    order = sorted(range(len(tensors)), key=lambda number: -tensors[number].element_size())
    as_bytes = [
        tensor.detach().contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
        for tensor in (tensors[number] for number in order)
    ]
    pieces = torch.cat(as_bytes).cpu().split_with_sizes([len(piece) for piece in as_bytes])
    copies = dict(zip(order, pieces, strict=True))
    return [
        copies[number].view(tensor.dtype).view(tensor.shape)
        for number, tensor in enumerate(tensors)
    ]
