"""A tensor's matrices as memory that a kernel can walk, whatever their strides."""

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
    """Element (batch, line, place) is at `batch * batch_stride + lines[line] + places[place]`."""

    memory: Any
    batch_stride: Any
    lines: Any
    places: Any

    def offset(self, batch: Value, line: Value, place: Value) -> Value:
        """For use within a kernel."""
        offset: Value = batch * self.batch_stride + self.lines[line] + self.places[place]
        return offset


@functools.lru_cache(maxsize=256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> Memory:
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(shape, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return Memory.of(offsets)


def matrices_of(operand: Operand) -> Matrices:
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
    operand: Operand, batch: Indices, line: Indices, place: Indices | None = None
) -> tuple[Tensor, ...]:
    """Index the view, on its own device, for some lines or some elements."""
    shape, split = operand.view.shape, 1 + operand.row_axes
    indices = [batch, *np.unravel_index(line, shape[1:split])]
    indices += () if place is None else np.unravel_index(place, shape[split:])
    return tuple(torch.from_numpy(each).to(operand.view.device) for each in indices)
