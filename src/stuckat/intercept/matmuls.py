"""A matmul as handlers see it: two operands, and the place where their product lies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


class UnreachableError(Exception):
    """An operation multiplies matrices, or may, in a way that we cannot read or label."""


class IntegerMatmulError(UnreachableError):
    """No bundled unit multiplies integers, so no fault says what happens to such a matmul."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Operand:
    """A batch of matrices whose rows run along the inner dimension: A, or B transposed.

    The rows and the inner dimension may each span several axes, so that a convolution's patches
    need no copy.
    """

    source: Tensor  # the operation's own argument
    view: Tensor  # (batch, *row axes, *inner axes)
    row_axes: int = 1

    @property
    def rows(self) -> int:
        return math.prod(self.view.shape[1 : 1 + self.row_axes])

    @property
    def k(self) -> int:
        return math.prod(self.view.shape[1 + self.row_axes :])

    def transposed(self) -> "Operand":
        axes, split = range(self.view.ndim), 1 + self.row_axes
        view = self.view.permute(0, *axes[split:], *axes[1:split])
        return replace(self, view=view, row_axes=self.view.ndim - split)


def as_matrices(tensor: Tensor) -> Operand:
    """See a vector as a column, and a matrix as a batch of one."""
    view = tensor if tensor.dim() > 1 else tensor.reshape(-1, 1)
    return Operand(source=tensor, view=view if view.dim() == 3 else view.unsqueeze(0))


def operands_of(a: Tensor, b: Tensor) -> tuple[Operand, Operand]:
    """View the two sides of `a @ b`. Each is a vector, a matrix or a batch of matrices."""
    rows, columns = a, b.mT if b.ndim > 1 else b
    while rows.ndim < 3:
        rows = rows.unsqueeze(0)
    while columns.ndim < 3:
        columns = columns.unsqueeze(0)
    return Operand(source=a, view=rows), Operand(source=b, view=columns)


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """Where a product lies: `tensor` is `product * alpha * scales + bias * beta`."""

    tensor: Tensor  # a handler that corrupts it changes it in place
    matrices: Callable[[Tensor], Operand] = as_matrices  # views a tensor of that shape as products
    alpha: float = 1.0
    scales: Sequence[Tensor] = ()  # none, or A's as a column and B's as a row
    bias: Tensor | None = None
    beta: float = 1.0
    folded: bool = False  # several elements of the product are added into one of the tensor
    why_no_formula: str | None = None  # set if the formula above does not give the tensor
    # Within fused attention, a handler lists here what it changed, as (3, elements).
    changes: list[Indices] | None = None


@dataclass(frozen=True, slots=True)
class Matmul:
    """A batch of products of an (m, k) matrix and a (k, n) matrix."""

    a: Operand
    b: Operand
    out: Output

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, m, n, k)"""
        return len(self.a.view), self.a.rows, self.b.rows, self.a.k

    @property
    def macs(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Convolution:
    """A convolution as a `Linear` on unfolded patches (im2col), with one matmul to a group.

    A transposed convolution is a `Linear` on pixels, whose outputs are then folded. As in a
    `Linear`, A is the input in the forward pass and the gradient in the backward pass.
    """

    kernel: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    def forward(self, inputs: Tensor) -> tuple[Operand, Operand]:
        if self.is_transposed:
            return self._pixels(inputs), self._filters().transposed()
        return self._patches(inputs), self._filters()

    def gradients(self, gradient: Tensor, inputs: Tensor) -> list[tuple[Operand, Operand]]:
        """Give the operands for the gradient of the input, and for that of the kernel."""
        if self.is_transposed:
            after, before = self._patches(gradient, inputs.shape[2:]), self._pixels(inputs)
            filters = self._filters()
        else:
            after, before = self._pixels(gradient), self._patches(inputs)
            filters = self._filters().transposed()
        return [(after, filters), (after.transposed(), before.transposed())]

    def output(self, result: Tensor, inputs: Tensor) -> Operand:
        """View the result as its matmul's matrices. Patches overlap, and may be a copy."""
        return (
            self._patches(result, inputs.shape[2:]) if self.is_transposed else self._pixels(result)
        )

    def input_gradient(self, result: Tensor) -> Operand:
        return self._pixels(result) if self.is_transposed else self._patches(result)

    def kernel_gradient(self, result: Tensor) -> Operand:
        filters = replace(self, kernel=result)._filters()
        return filters.transposed() if self.is_transposed else filters

    def _filters(self) -> Operand:
        return Operand(source=self.kernel, view=torch.unflatten(self.kernel, 0, (self.groups, -1)))

    def _by_position(self, source: Tensor, values: Tensor) -> Operand:
        """(images, channels, *position, *taps) -> (groups, images, *position, channels, *taps)"""
        spatial = self.kernel.ndim - 2
        view = torch.unflatten(values, 1, (self.groups, -1)).transpose(0, 1).movedim(2, 2 + spatial)
        return Operand(source=source, view=view, row_axes=1 + spatial)

    def _pixels(self, images: Tensor) -> Operand:
        return self._by_position(images, images)

    def _patches(self, images: Tensor, positions: Sequence[int] = ()) -> Operand:
        taps = self.kernel.shape[2:]
        stride, padding, dilation = (
            list(each) * (len(taps) // len(each))  # one number may stand for every axis
            for each in (self.stride, self.padding, self.dilation)
        )
        margins = [margin for margin in reversed(padding) for _ in range(2)]
        values = torch.constant_pad_nd(images, margins) if any(margins) else images
        for axis, size in enumerate(taps):
            span = dilation[axis] * (size - 1) + 1
            values = values.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
        for axis, count in enumerate(positions):  # output padding can make room for more
            values = values.narrow(2 + axis, 0, count)
        return self._by_position(images, values)
