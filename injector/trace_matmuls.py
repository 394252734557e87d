"""Reading one of torch's operations as the matmuls `A @ B` that it is equivalent to."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Where A stands among the arguments; B follows it.
_FIRST_OPERAND = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "_int_mm"), 0),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv", "addr", "_addmm_activation"), 1),
}
_CONVOLUTIONS = ("convolution", "_convolution", "convolution_backward")
_MATMUL_LIKE = re.compile(
    r"(mm|mv)(_|$)|matmul|conv(?!ert)|attention|transformer|rnn|lstm|gru|(^|_)(tri)?linear(_|$)"
    r"|[cp]dist|euclidean_dist|cholesky|solve|ormqr|geqrf|affine_grid"
    r"|linalg_(?!vector_norm|cross|check_errors|_powsum)"
)
_LOOKALIKES = re.compile(r"_thnn_fused|flatten_weight|reorder")  # these multiply no matrices
# Any other library's operation is opaque, and may hold a matmul.
_LIBRARIES_WITHOUT_MATMULS = re.compile(r"prims?|profiler|fsdp|_?c10d.*|_dtensor")
_CHUNK_ELEMENTS = 1 << 18


class UnreachableError(Exception):
    """An operation multiplies matrices, or may, in a way that no tile can hold."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Operand:
    """A batch of matrices, as lines along the inner dimension: A's rows, or B's columns.

    Lines and places may each span several axes, so a convolution's patches need no copy.
    """

    source: Tensor  # the operation's own argument
    view: Tensor  # (batch, *line axes, *place axes)
    line_axes: int = 1

    @property
    def lines(self) -> int:
        return math.prod(self.view.shape[1 : 1 + self.line_axes])

    @property
    def places(self) -> int:
        return math.prod(self.view.shape[1 + self.line_axes :])

    def transposed(self) -> "Operand":
        axes, split = range(self.view.ndim), 1 + self.line_axes
        view = self.view.permute(0, *axes[split:], *axes[1:split])
        return replace(self, view=view, line_axes=self.view.ndim - split)

    def fetch(self, batch: int, lines: Sequence[int], stop: int) -> NDArray[np.float64]:
        """Copy the first `stop` places of some lines to the CPU, as (lines, stop)."""
        shape = self.view.shape[1 : 1 + self.line_axes]
        indices = ((batch, *map(int, np.unravel_index(line, shape))) for line in lines)
        picked = [self.view[index].reshape(-1)[:stop].cpu().double() for index in indices]
        return torch.stack(picked).numpy(force=True)

    def scale(self) -> tuple[float, float]:
        """Give the RMS and largest magnitude of the whole batch's finite elements, or zeros."""
        wide = torch.float32 if self.view.device.type == "mps" else torch.float64
        count, parts = 0, []
        for chunk in _chunks(self.view):
            values = chunk.to(wide).abs()
            count += int(values.isfinite().sum())
            values.nan_to_num_(0.0, 0.0)
            if peak := float(values.max()):  # dividing by it keeps the squares in range
                parts.append((peak, float(values.div_(peak).square_().sum())))
        if not parts:
            return 0.0, 0.0
        largest = max(peak for peak, _ in parts)
        squares = math.fsum((peak / largest) ** 2 * part for peak, part in parts)
        return largest * math.sqrt(squares / count), largest


@dataclass(frozen=True, slots=True)
class Matmul:
    """A batch of products of an (m, k) matrix and a (k, n) matrix."""

    a: Operand
    b: Operand

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """(batch, m, n, k)"""
        return len(self.a.view), self.a.lines, self.b.lines, self.a.places

    @property
    def macs(self) -> int:
        return math.prod(self.shape)


def _chunks(values: Tensor) -> Iterator[Tensor]:
    if values.numel() <= _CHUNK_ELEMENTS:
        yield values
        return
    axes = (axis for axis in range(values.ndim) if values.shape[axis] > 1)
    for half in values.chunk(2, max(axes, key=values.stride)):
        yield from _chunks(half)


@cache
def base_name(operation: Any) -> str:
    return str(operation.name()).split("::")[-1].split(".")[0].removesuffix("_")


@cache
def is_composite(operation: Any) -> bool:
    """Tell whether an operation has no kernel but the one that calls other operations."""
    name, has_kernel = operation.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, "CompositeImplicitAutograd")
        and not any(has_kernel(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd"))
    )


@cache
def may_multiply(operation: Any) -> bool:
    """Tell whether an operation is a matmul, is built on them, or is opaque."""
    if operation.namespace != "aten":
        return not _LIBRARIES_WITHOUT_MATMULS.fullmatch(operation.namespace)
    name = base_name(operation)
    return name in _FIRST_OPERAND or bool(
        _MATMUL_LIKE.search(name) and not _LOOKALIKES.search(name)
    )


def matmuls_of(operation: Any, args: Sequence[Any]) -> list[Matmul]:
    """Give the matmuls of an operation that `may_multiply`, or raise `UnreachableError`.

    Biases and scale factors are no part of them.
    """
    name = base_name(operation)
    if operation.namespace != "aten":
        raise UnreachableError("opaque")
    if name in _FIRST_OPERAND:
        a, b = args[_FIRST_OPERAND[name] :][:2]
        return [product_of(name, a, b)] if _have_values(a, b) else []
    if name not in _CONVOLUTIONS:
        raise UnreachableError("its matmuls are inside one kernel")
    if name == "convolution_backward":
        gradient, inputs, kernel = args[:3]
        if not _have_values(gradient, inputs, kernel):
            return []
        both = Convolution(kernel, *args[4:10]).gradients(gradient, inputs)
        return [matmul for matmul, wanted in zip(both, args[10][:2], strict=True) if wanted]
    return [Convolution(args[1], *args[3:9]).forward(args[0])] if _have_values(*args[:2]) else []


def _have_values(*operands: Tensor) -> bool:
    for operand in operands:
        if operand.is_nested or operand.layout != torch.strided:
            raise UnreachableError("operands that are not dense")
        if not operand.is_floating_point() or "float4" in str(operand.dtype):
            raise UnreachableError(f"{operand.dtype} operands")
        if operand.is_meta:
            raise UnreachableError("operands on the meta device")
    return all(operand.numel() for operand in operands)


def product_of(name: str, a: Tensor, b: Tensor) -> Matmul:
    if name == "addr":
        rows, columns = a[None, :, None], b[None, :, None]
    elif name == "addbmm":  # one sum runs through the whole batch
        rows, columns = a.permute(1, 0, 2)[None], b.permute(2, 0, 1)[None]
    else:
        rows, columns = a, b.mT if b.ndim > 1 else b
        while rows.ndim < 3:
            rows = rows.unsqueeze(0)
        while columns.ndim < 3:
            columns = columns.unsqueeze(0)
    return Matmul(Operand(source=a, view=rows), Operand(source=b, view=columns))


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

    def forward(self, inputs: Tensor) -> Matmul:
        if self.is_transposed:
            return Matmul(self._pixels(inputs), self._filters().transposed())
        return Matmul(self._patches(inputs), self._filters())

    def gradients(self, gradient: Tensor, inputs: Tensor) -> tuple[Matmul, Matmul]:
        """Give the matmuls for the gradients of the input and of the kernel."""
        if self.is_transposed:
            after, before = self._patches(gradient, inputs.shape[2:]), self._pixels(inputs)
            filters = self._filters()
        else:
            after, before = self._pixels(gradient), self._patches(inputs)
            filters = self._filters().transposed()
        return Matmul(after, filters), Matmul(after.transposed(), before.transposed())

    def output(self, result: Tensor, inputs: Tensor) -> Operand:
        """View a result as its matmul's, as the next two do. Patches overlap, and may be a copy."""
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
        return Operand(source=source, view=view, line_axes=1 + spatial)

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
