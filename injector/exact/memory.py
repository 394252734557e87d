"""Addressing some rows or elements of a batch of matrices, whatever the tensor's strides.

An `Operand` is one side of a matmul. Its rows and columns may each span several axes of its tensor,
as a convolution's patches do. `operands.py` and `writing.py` use this module to reach the few
values that they need without copying the tensor: from a kernel (a CPU function that `gates/jit/`
compiles), or by indexing on a GPU.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from stuckat.gates.exact.tiling import Indices, Tiling
from stuckat.gates.jit.compiler import Memory
from stuckat.intercept.devices import sent_to
from stuckat.intercept.matmuls import Layout, Operand, axes_of


def memory_of(tensor: Tensor) -> Memory:
    """Describe the data of a tensor on the CPU to a kernel."""
    return Memory(tensor.data_ptr(), tensor.element_size(), tensor)


class Selection:
    """Some whole rows, or some single elements, of any batch of matrices that has one layout.

    Args:
        layout: The layout.
        positions: A (2, count) array that gives each row's matrix and number, or a (3, count) array
            that gives each element's matrix, row and column.
    """

    def __init__(self, layout: Layout, positions: Indices) -> None:
        self._shape, self._strides = zip(*axes_of(layout), strict=True)
        self._split, self._positions = 1 + layout[3], positions
        self._device_indices: dict[torch.device, tuple[Tensor, ...]] = {}

    def _indices(self) -> list[Indices]:
        """List the index of each selected item along each axis that the selection fixes."""
        batch, *others = self._positions
        indices = [batch]
        shapes = self._shape[1 : self._split], self._shape[self._split :]
        for numbers, shape in zip(others, shapes, strict=False):
            indices += np.unravel_index(numbers, shape) if len(shape) > 1 else [numbers]
        return indices

    @functools.cached_property
    def offsets(self) -> Indices:
        """How many elements lie in memory before each selected row or element."""
        indices = np.array(self._indices())
        return np.array(self._strides[: len(indices)], np.int64) @ indices

    @functools.cached_property
    def offsets_memory(self) -> Memory:
        """`offsets` as a kernel's argument."""
        return Memory.of(self.offsets)

    def column_offsets(self) -> Indices:
        """List the offset of each column within a row."""
        offsets = np.zeros(1, np.int64)
        for size, stride in zip(
            self._shape[self._split :], self._strides[self._split :], strict=True
        ):
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        return offsets

    def index_on(self, device: torch.device) -> tuple[Tensor, ...]:
        """Return the index that picks the selection out of a view. It stays on the device."""
        if device not in self._device_indices:
            indices = torch.from_numpy(np.array(self._indices()))
            self._device_indices[device] = sent_to(device, indices).unbind()
        return self._device_indices[device]

    def gathered(self, view: Tensor) -> Tensor:
        """Copy the selection out of a view, on the view's device."""
        return view[self.index_on(view.device)]


@functools.lru_cache(maxsize=128)
def outputs_computed(tiling: Tiling, layout: Layout) -> Selection:
    """Select a tiling's outputs in a matmul's result, or in a tensor of the same shape."""
    return Selection(layout, tiling.elements)


def indices_of(
    operand: Operand, batch: Indices, row: Indices, column: Indices | None = None
) -> tuple[Tensor, ...]:
    """Build an index into `operand.view`, on its device, that picks whole rows or single elements.

    Args:
        operand: The batch of matrices.
        batch: The matrix of each item to pick.
        row: The row of each item.
        column: The column of each item, or None to pick whole rows.
    """
    positions = np.array([batch, row] if column is None else [batch, row, column])
    return Selection(operand.layout, positions).index_on(operand.view.device)
