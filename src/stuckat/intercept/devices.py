"""Sending small tensors to a GPU without waiting for the work that is queued there."""

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def sent_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Copy a CPU tensor to a device. A copy to CUDA would wait, unless its source were pinned."""
    if device == _CPU:
        return tensor
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
