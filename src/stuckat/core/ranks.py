"""Where this process stands in a distributed run."""

import os
import sys
from typing import Any

import torch
from torch import Tensor


def rank_and_world() -> tuple[int, int]:
    """Ask torch.distributed, or before it has started, torchrun's variables."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() else (0, 1)


def is_sharded(tensor: Tensor) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def local_part(tensor: Any) -> Tensor:
    """Give a tensor, or this rank's shard or partial sum of a DTensor."""
    local = tensor.to_local() if is_sharded(tensor) else tensor
    ready: Tensor = local.wait() if hasattr(local, "wait") else local
    return ready
