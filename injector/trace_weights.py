"""Telling weights from activations, once a cast, a view or a mask has hidden the parameter."""

from collections.abc import Iterable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn


def _storage(tensor: Tensor) -> UntypedStorage | None:
    tensor = getattr(tensor, "_local_tensor", tensor)  # a DTensor's shard
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage()


def _fills_its_storage(tensor: Tensor) -> bool:
    storage = _storage(tensor)
    return storage is not None and storage.nbytes() == tensor.nbytes


class Weights:
    """The memory that holds weights: parameters, and what is computed from them alone.

    Buffers and scalars may take part, as they do in pruning and in spectral normalisation.
    Marks are kept on storages, so every view shares them and they vanish with the memory.
    """

    def __init__(self, parameters: Iterable[Tensor], buffers: Iterable[Tensor]) -> None:
        self._parameters = WeakSet(each for each in map(_storage, parameters) if each is not None)
        self._buffers = WeakSet(each for each in map(_storage, buffers) if each is not None)
        self._derived: WeakSet[UntypedStorage] = WeakSet()  # computed from parameters
        self._constants: WeakSet[UntypedStorage] = WeakSet()  # computed from buffers

    def __contains__(self, tensor: Tensor) -> bool:
        storage = _storage(tensor)
        return storage in self._parameters or storage in self._derived

    def notice(self, tensors: Iterable[Tensor]) -> None:
        """Mark parameters that came into being, or moved, after recording began."""
        for tensor in tensors:
            if isinstance(tensor, nn.Parameter) and (storage := _storage(tensor)) is not None:
                self._parameters.add(storage)

    def follow(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, product: bool
    ) -> None:
        """Mark what the operation of this name wrote.

        No buffer may take part in a `product` or a look-up, where it may hold the model's input.
        """
        if name.startswith("aten::new_"):  # these borrow only a dtype and a device
            inputs = []
        elif name == "aten::copy_" and _fills_its_storage(inputs[0]):
            inputs = inputs[1:]
        arrays = [each for each in inputs if each.ndim]
        others = [_storage(each) for each in arrays if each not in self]
        if product or name.startswith("aten::embedding"):
            fixed = not others
        else:
            fixed = all(each in self._buffers or each in self._constants for each in others)
        marks = self._derived if len(others) < len(arrays) else self._constants
        for output in outputs:
            if (storage := _storage(output)) is not None:
                self._derived.discard(storage)
                self._constants.discard(storage)
                # A scalar is never a weight: a loss could be, and then so would its gradients.
                if arrays and fixed and output.ndim:
                    marks.add(storage)
