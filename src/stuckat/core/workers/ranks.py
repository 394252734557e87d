"""Helpers for a `torch.distributed` run: this process's rank, and its part of a sharded tensor.

The injector and the detectors use them to tell which rank they are on. A training run that torchrun
has launched also starts its process group here.
"""

import os
import socket
import sys
from typing import Any

import torch
from torch import Tensor


def rank_and_world() -> tuple[int, int]:
    """Give this process's rank and the number of ranks, which are (0, 1) in an ordinary run.

    Before `torch.distributed` has started, they come from torchrun's environment variables.
    """
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world)) if rank.isdecimal() and world.isdecimal() else (0, 1)


def _meeting_store(rank: int, world: int) -> Any:
    """Open the key-value store in which the ranks meet, at the address that torchrun has set."""
    distributed: Any = torch.distributed  # it declares no types for its stores
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    hosts_the_store = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if hosts_the_store and port and host == "127.0.0.1":
        # Left to itself, torch listens on every interface, whatever the address.
        listener = socket.create_server((host, int(port))).detach()
        store = distributed.TCPStore(host, int(port), world, True, master_listen_fd=listener)
    else:
        store = next(distributed.rendezvous("env://"))[0]
    return distributed.PrefixStore("stuckat", store)


def start_process_group(device: torch.device) -> None:
    """Join torchrun's other ranks, with NCCL if each has a GPU to itself, and otherwise with gloo.

    NCCL refuses two ranks on one GPU. All ranks must choose the same backend, but a rank cannot
    tell which GPUs the other ranks see. So each rank first tells the others which GPU it has.

    Args:
        device: The device that this rank computes on.
    """
    rank, world = rank_and_world()
    store = _meeting_store(rank, world)
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "none"
    store.set(f"gpu of {rank}", gpu)
    gpus = {store.get(f"gpu of {other}") for other in range(world)} - {b"none"}
    backend = "nccl" if len(gpus) == world else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=world)


def is_sharded(tensor: Tensor) -> bool:
    """Tell whether a tensor is a DTensor, without importing the module that defines those."""
    dtensor_module = sys.modules.get("torch.distributed.tensor")
    return dtensor_module is not None and isinstance(tensor, dtensor_module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """Give this rank's shard or partial sum of a DTensor, or a plain tensor itself.

    If the values are still arriving from other ranks, this waits for them.
    """
    local = tensor.to_local() if is_sharded(tensor) else tensor
    ready: Tensor = local.wait() if hasattr(local, "wait") else local
    return ready
