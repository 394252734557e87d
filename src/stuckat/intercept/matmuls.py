"""One description for every kind of matmul: two operands, and the tensor that holds their product.

Torch has many operations that multiply matrices, such as `addmm`, convolutions and fused attention.
`operations.py` and `attention/` describe each of them as a `Matmul`, which is a batch of products
of an (m, k) matrix A and a (k, n) matrix B. So the tools that receive matmuls, such as `inject` and
`watch`, need no code for any particular operation.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
# Takes the number of a matrix and some of its rows, and gives their values as (rows, k).
RowReader = Callable[[int, slice], Tensor]


class UnreachableError(Exception):
    """An operation may hold a matmul, but we cannot get its operands, or its layer and phase."""


class IntegerMatmulError(UnreachableError):
    """A matmul has integer operands, and we have no model of faulty hardware for those."""


# All that describes an operand but its values: the shape, strides and type of its `stored` tensor,
# its `row_axes`, and whether it is stored transposed. It is cheap to make, and is a cache's key.
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, int, bool]


class Operand:
    """One side of a matmul, as a batch of matrices whose rows run along the inner dimension k.

    That is A itself, or B transposed. The rows and the inner dimension may each span several axes,
    so that a convolution's patches need no copy.

    Args:
        source: The tensor as it was passed to the torch operation.
        stored: Its values, shaped (batch, *row axes, *inner axes). A matrix may lack the batch, and
            a vector the rows too.
        row_axes: How many axes count the rows.
        is_transposed: The last two axes of `stored` are to be swapped.
    """

    __slots__ = ("_is_transposed", "_view", "row_axes", "source", "stored")

    def __init__(
        self, source: Tensor, stored: Tensor, row_axes: int = 1, is_transposed: bool = False
    ) -> None:
        self.source, self.stored, self.row_axes = source, stored, row_axes
        self._is_transposed = is_transposed
        self._view: Tensor | None = None

    @property
    def view(self) -> Tensor:
        """The values, shaped (batch, *row axes, *inner axes).

        It is made only on demand, because in decoding the views would cost a tenth of the matmul.
        """
        if self._view is None:
            view = self.stored.mT if self._is_transposed else self.stored
            while view.ndim < 3:
                view = view.unsqueeze(0)
            self._view = view
        return self._view

    @property
    def layout(self) -> Layout:
        """Where the values lie in memory, relative to the first, and their type."""
        stored = self.stored
        return stored.shape, stored.stride(), stored.dtype, self.row_axes, self._is_transposed

    @property
    def rows(self) -> int:
        """The number of rows in each matrix: m for A, and n for B."""
        return sizes_of(self.layout)[1]

    @property
    def k(self) -> int:
        """The length of the inner dimension."""
        return sizes_of(self.layout)[2]

    def transposed(self) -> "Operand":
        """Swap the row axes with the inner axes, without copying."""
        axes, split = range(self.view.ndim), 1 + self.row_axes
        view = self.view.permute(0, *axes[split:], *axes[1:split])
        return Operand(self.source, view, self.view.ndim - split)


def axes_of(layout: Layout) -> list[tuple[int, int]]:
    """List the size and the stride of each axis of the `Operand.view` that has this layout."""
    shape, strides, _, _, is_transposed = layout
    axes = [(1, 0)] * (3 - len(shape)) + list(zip(shape, strides, strict=True))
    return [*axes[:-2], axes[-1], axes[-2]] if is_transposed else axes


@functools.lru_cache(maxsize=1024)
def sizes_of(layout: Layout) -> tuple[int, int, int]:
    """Count the matrices, the rows and the columns of an operand that has this layout."""
    sizes, split = [size for size, _ in axes_of(layout)], 1 + layout[3]
    return sizes[0], math.prod(sizes[1:split]), math.prod(sizes[split:])


def as_matrices(tensor: Tensor) -> Operand:
    """View a matmul's result as (batch, m, n).

    A matrix becomes a batch of one. A vector is the result of a matrix times a vector, so it
    becomes (1, m, 1).
    """
    return Operand(tensor, tensor if tensor.ndim > 1 else tensor.reshape(-1, 1))


def operands_of(a: Tensor, b: Tensor) -> tuple[Operand, Operand]:
    """View the two sides of `a @ b` as (batch, m, k) and (batch, n, k).

    Each side may be a vector, a matrix or a batch of matrices. `b` is transposed, so that k is the
    last axis of both. A vector on either side therefore becomes (1, 1, k).
    """
    return Operand(a, a), Operand(b, b, 1, b.ndim > 1)


class Decoders(NamedTuple):
    """Reads the values that a quantised matmul's operands stand for, with their scales applied.

    Attributes:
        a: Reads rows of A.
        b: Reads rows of B transposed.
        b_macs: The multiply-adds that it takes to read one element of B, if that is many.
        fp8_sums: For FP8 operands, "fast" if the kernel may keep whole sums in the tensor core's
            own short accumulator, and otherwise "promoted".
    """

    a: RowReader
    b: RowReader
    b_macs: int = 0
    fp8_sums: Literal["fast", "promoted"] | None = None


class MatmulOutput(NamedTuple):
    """The tensor that holds a matmul's product, as `product * alpha * scales + bias * beta`.

    Attributes:
        tensor: The operation's result. The injector corrupts it in place.
        matrices: A function that arranges `tensor`, or another tensor of the same shape, as the
            (batch, m, n) products.
        alpha: The factor on the product.
        scales: Empty, or A's scales as a column and B's as a row, as in an FP8 matmul.
        bias: What is added to the product, if anything.
        beta: The factor on the bias.
        folded: Whether several elements of the product are added into one element of `tensor`, as
            where a convolution's patches overlap.
        why_no_formula: Why `tensor` does not follow the formula above, or None if it does.
        changes: A list if the matmul is part of a fused attention kernel, and otherwise None. Code
            that corrupts `tensor` appends a (3, count) array to the list, whose columns are the
            indices of the changed elements.
        has_gaps: Only the rows that a handler's `AttentionNeeds` asked for have been computed. The
            rest of `tensor` is uninitialised.
        decoders: Set if an operand is quantised, and its scales can be read. `tensor` is then the
            product of the decoded operands plus the bias, whatever `why_no_formula` says.
        convolution: The convolution that this matmul belongs to, if any.
        roundings: How many more times than a plain matmul the kernel may round a term or a partial
            sum to the type of `tensor`.
    """

    tensor: Tensor
    matrices: Callable[[Tensor], Operand] = as_matrices
    alpha: float = 1.0
    scales: Sequence[Tensor] = ()
    bias: Tensor | None = None
    beta: float = 1.0
    folded: bool = False
    why_no_formula: str | None = None
    changes: list[Indices] | None = None
    has_gaps: bool = False
    decoders: Decoders | None = None
    convolution: "Convolution | None" = None
    roundings: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class WholeMatmul:
    """A matmul that is too large to hold, and so comes to the handlers as several parts, in order.

    Attributes:
        shape: Its (batch, m, n).
        pieces: For A and for B, a function that yields tensors which together hold the operand's
            values. It may have to compute them, so call it only if the values are needed.
        is_repeat: It is only being repeated for another matmul's `pieces`, so the model never uses
            its result.
        notes: What each handler keeps from one part to the next, under a key of its own.
        on_end: The functions to call after the last part. A handler must log the matmul from one of
            these. They are not called for a repeat.
    """

    shape: tuple[int, int, int]
    pieces: list[Callable[[], Iterable[Tensor]]]
    is_repeat: bool = False
    notes: dict[object, Any] = field(default_factory=dict)
    on_end: list[Callable[[], None]] = field(default_factory=list)


class Part(NamedTuple):
    """Where a part lies in its matmul. It holds whole matrices, or whole rows of one matrix.

    Attributes:
        whole: The matmul.
        batch: The number of the part's first matrix.
        row: The number of its first row within that matrix.
    """

    whole: WholeMatmul
    batch: int
    row: int


class Matmul(NamedTuple):
    """A batch of products of an (m, k) matrix A and a (k, n) matrix B.

    Attributes:
        a: A, with m rows.
        b: B transposed, with n rows.
        out: The tensor that holds the products.
        part: Set if this is only a part of a matmul, which a handler's `AttentionNeeds` must allow.
    """

    a: Operand
    b: Operand
    out: MatmulOutput
    part: Part | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The sizes (batch, m, n, k)."""
        batch, m, k = sizes_of(self.a.layout)
        return batch, m, self.b.rows, k

    @property
    def macs(self) -> int:
        """The number of multiply-accumulate operations in the whole batch."""
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True)
class Convolution:
    """A convolution as a `Linear` on unfolded patches (im2col), with a matmul for each group.

    A transposed convolution is a `Linear` on pixels, whose outputs are patches that are added up
    where they overlap. As in a `Linear`, A is the input in the forward pass and the gradient in the
    backward pass. The fields are the arguments of `aten::convolution`, where `kernel` is the
    weight.
    """

    kernel: Tensor
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    is_transposed: bool
    output_padding: Sequence[int]
    groups: int

    def settings(self) -> list[list[int]]:
        """Give the stride, the padding and the dilation, each with a number for every axis."""
        return [
            list(setting) * ((self.kernel.ndim - 2) // len(setting))  # One may stand for them all.
            for setting in (self.stride, self.padding, self.dilation)
        ]

    def forward(self, inputs: Tensor) -> tuple[Operand, Operand]:
        """Give the operands A and B of the forward pass on these inputs."""
        if self.is_transposed:
            return self.pixels(inputs), self._filters().transposed()
        return self._patches(inputs), self._filters()

    def gradients(self, gradient: Tensor, inputs: Tensor) -> list[tuple[Operand, Operand]]:
        """Give two pairs of operands: for the gradient of the input, and for that of the kernel.

        Args:
            gradient: The gradient of the convolution's output.
            inputs: The inputs of its forward pass.
        """
        if self.is_transposed:
            output_side, input_side = (
                self._patches(gradient, inputs.shape[2:]),
                self.pixels(inputs),
            )
            filters = self._filters()
        else:
            output_side, input_side = self.pixels(gradient), self._patches(inputs)
            filters = self._filters().transposed()
        return [(output_side, filters), (output_side.transposed(), input_side.transposed())]

    def output(self, result: Tensor, inputs: Tensor) -> Operand:
        """View the forward result on `inputs` as its matmul's products.

        For a transposed convolution these are overlapping patches, which may be a copy.
        """
        return (
            self._patches(result, inputs.shape[2:]) if self.is_transposed else self.pixels(result)
        )

    def input_gradient(self, result: Tensor) -> Operand:
        """View the gradient of the input as its matmul's products."""
        return self.pixels(result) if self.is_transposed else self._patches(result)

    def kernel_gradient(self, result: Tensor) -> Operand:
        """View the gradient of the kernel as its matmul's products."""
        filters = replace(self, kernel=result)._filters()
        return filters.transposed() if self.is_transposed else filters

    def _filters(self) -> Operand:
        return Operand(self.kernel, torch.unflatten(self.kernel, 0, (self.groups, -1)))

    def _by_position(self, source: Tensor, values: Tensor) -> Operand:
        """Arrange values with a row for each image and position, and a matrix for each group.

        (images, channels, *position, *taps) becomes (groups, images, *position, channels, *taps),
        where a tap is one position within the kernel.
        """
        spatial = self.kernel.ndim - 2
        view = torch.unflatten(values, 1, (self.groups, -1)).transpose(0, 1).movedim(2, 2 + spatial)
        return Operand(source, view, row_axes=1 + spatial)

    def pixels(self, images: Tensor) -> Operand:
        """View images with a row for each pixel, and a matrix for each group of channels."""
        return self._by_position(images, images)

    def _patches(self, images: Tensor, patch_counts: Sequence[int] = ()) -> Operand:
        """Unfold the patches that the kernel covers.

        If `patch_counts` is given, it says how many patches to keep along each spatial axis.
        """
        taps = self.kernel.shape[2:]
        stride, padding, dilation = self.settings()
        margins = [margin for margin in reversed(padding) for _ in range(2)]
        values = torch.constant_pad_nd(images, margins) if any(margins) else images
        for axis, size in enumerate(taps):
            span = dilation[axis] * (size - 1) + 1
            values = values.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
        # Output padding can leave room for extra patches.
        for axis, count in enumerate(patch_counts):
            values = values.narrow(2 + axis, 0, count)
        return self._by_position(images, values)
