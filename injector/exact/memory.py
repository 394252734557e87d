"""Addressing the elements of a batch of matrices, whatever the tensor's strides.

An `Operand` is one side of a matmul. Its rows and columns may each span several axes of its tensor,
as a convolution's patches do. `operands.py` and `writing.py` use this module to reach single
elements without copying the tensor: from a kernel (a CPU function that `gates/jit/` compiles), or
by indexing on a GPU.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.gates.exact.tiling import Indices
from stuckat.gates.jit.compiler import Memory
from stuckat.gates.jit.language import Value
from stuckat.intercept.matmuls import Operand


class Matrices(NamedTuple):
    """A batch of matrices as a kernel's argument. Offsets count elements, not bytes.

    The fields are typed `Any`, because their types differ on the two sides of the call: the caller
    passes `Memory` objects and integers, and the kernel sees `Array`s and `Value`s.

    Attributes:
        memory: The tensor's data.
        batch_stride: The offset from one matrix to the next.
        row_offsets: The offset of each row within a matrix.
        column_offsets: The offset of each column within a row.
    """

    memory: Any
    batch_stride: Any
    row_offsets: Any
    column_offsets: Any

    def offset(self, batch: Value, row: Value, column: Value) -> Value:
        """Within a kernel, return the offset in `memory` of one element."""
        offset: Value = (
            batch * self.batch_stride + self.row_offsets[row] + self.column_offsets[column]
        )
        return offset


@functools.lru_cache(maxsize=256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Memory:
    """List the offset of every position along some axes, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return Memory.of(offsets)


def matrices_of(operand: Operand) -> Matrices:
    """Describe an operand on the CPU to a kernel, without copying it."""
    view, split = operand.view, 1 + operand.row_axes
    assert view.is_cpu
    shape, strides = view.shape, view.stride()
    return Matrices(
        Memory(view.data_ptr(), view.element_size(), view),
        strides[0],
        _offsets(shape[1:split], strides[1:split]),
        _offsets(shape[split:], strides[split:]),
    )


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
    shape, split = operand.view.shape, 1 + operand.row_axes
    indices = [batch, *np.unravel_index(row, shape[1:split])]
    if column is not None:
        indices += np.unravel_index(column, shape[split:])
    return tuple(torch.from_numpy(index).to(operand.view.device) for index in indices)
