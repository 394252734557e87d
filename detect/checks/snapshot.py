"""Save and restore what a forward and backward pass changes, so that it can be run again.

That is the gradients, the model's buffers, such as a batch norm's statistics, and the global random
generators of torch, Python and NumPy. `rerun.py` uses this.
"""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stuckat.core.workers.ranks import local_part


def values_of(tensor: Tensor) -> Tensor:
    """Give this rank's values of a tensor. Of a sparse tensor, give only those that it stores."""
    values = local_part(tensor.detach())
    return values.coalesce().values() if values.is_sparse else values


def are_equal(first: Tensor, second: Tensor) -> bool:
    """Tell whether two tensors hold exactly the same numbers. One NaN equals another."""
    first, second = values_of(first), values_of(second)
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or bool(
        ((first == second) | ((first != first) & (second != second))).all()
    )


class _Slot(NamedTuple):
    """An attribute that holds a tensor or None, with a copy of that tensor's values."""

    owner: object
    name: str
    tensor: Tensor | None
    copy: Tensor | None

    def restore(self) -> None:
        """Put the same tensor back with the same values, since DDP's buckets may share it."""
        owner, name, tensor, copy = self
        if tensor is not None and copy is not None:
            if tensor.shape != copy.shape:  # An observer of quantisation resizes its buffers.
                tensor.resize_(copy.shape)
            if tensor.is_sparse or not are_equal(tensor, copy):
                with torch.no_grad():
                    tensor.copy_(copy)
        if getattr(owner, name) is not tensor:
            setattr(owner, name, tensor)


def _slot(owner: object, name: str) -> _Slot:
    tensor = getattr(owner, name)
    return _Slot(owner, name, tensor, None if tensor is None else tensor.detach().clone())


class Snapshot:
    """The state at one moment.

    Args:
        modules: The modules whose buffers are saved.
        weights: The tensors whose gradients are saved. The generators of their devices are too.

    Attributes:
        gradients: A copy of each weight's gradient, or None where it had none.
    """

    def __init__(self, modules: Iterable[nn.Module], weights: Sequence[Tensor]) -> None:
        self._slots = [_slot(weight, "grad") for weight in weights]
        self.gradients = [slot.copy for slot in self._slots]
        self._slots += [
            _slot(module, name)
            for module in modules
            for name, _ in module.named_buffers(recurse=False)
        ]
        self._generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
        self._device_generators = {
            device: torch.get_device_module(device).get_rng_state(device)
            for device in {weight.device for weight in weights}
            if device.type not in ("cpu", "meta")
        }

    def restore(self) -> None:
        """Go back to the moment at which this was made."""
        for slot in self._slots:
            slot.restore()
        torch.set_rng_state(self._generators[0])
        random.setstate(self._generators[1])
        np.random.set_state(self._generators[2])
        for device, state in self._device_generators.items():
            torch.get_device_module(device).set_rng_state(state, device)
