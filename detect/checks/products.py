"""Cut a window out of one of the model's matmuls, so that checking it has a known cost.

A window is a rectangle of one matrix of the result, with the rows of A and the columns of B that
give it. Every kind of matmul becomes the same plain `Product`, with its scales and factors applied,
so the checks in `arithmetic.py` need no code for any particular operation.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stuckat.detect.checks.attention_window import AttentionWindow
from stuckat.detect.checks.convolutions import convolution_bounds, gathered_patches
from stuckat.detect.checks.tolerance import Rounding, accumulator_of, matmul_rounding
from stuckat.intercept.matmuls import Matmul, UnreachableError

CHECKSUM_COLUMNS = 32  # One checksum adds up this many columns. More would need a wider tolerance.
CHECKED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
MIN_MACS = 1 << 16  # A smaller window would save nothing, since torch's calls would cost more.
MAX_ELEMENTS = 1 << 23  # No tensor of a window is larger, which is 32 MiB in FP32.


class Product(NamedTuple):
    """A window of a matmul, in which `result` should equal `a @ b + bias`.

    Attributes:
        a: The left operand, of shape (rows, k). An operand that has scales or a factor has them
            applied, and may then be of a wider type than the result.
        b: The right operand, of shape (k, columns).
        bias: Anything that broadcasts to (rows, columns), or None.
        result: What the device computed, of shape (rows, columns).
        rounding: The bound on its rounding, under torch's settings at the time when it ran.
        shape: The (batch, m, n) of the whole matmul.
        origin: The window's matrix, first row and first column within the whole matmul.
        slack: A further error that each output may have, which broadcasts to (rows, columns), or
            None. Fast algorithms for convolutions need it, since they mix neighbouring outputs.
            Where it is not finite, the output cannot be checked.
    """

    a: Tensor
    b: Tensor
    bias: Tensor | None
    result: Tensor
    rounding: Rounding
    shape: tuple[int, int, int]
    origin: tuple[int, int, int] = (0, 0, 0)
    slack: Tensor | None = None


class Outcome(NamedTuple):
    """What a check returns.

    Attributes:
        score: The largest error divided by its tolerance, so above 1 is an alarm. This scalar is
            left on its device, so that the model need not wait for it.
        computed: All that the device computed and the score depends on. That is the model's window
            and then the check's own matmuls, since either may be the wrong one. The tensors may be
            views of the model's, which change when it runs on.
    """

    score: Tensor
    computed: Sequence[Product | AttentionWindow]


def random_numbers(count: int, generator: torch.Generator) -> list[int]:
    """Draw large numbers, whose remainders choose among any number of things."""
    return torch.randint(2**62, (count,), generator=generator, device="cpu").tolist()


def random_span(size: int, length: int, pick: int) -> slice:
    """Choose one of the spans of this length that cover `range(size)`. The last two may overlap."""
    length = min(length, size)
    start = min(pick % math.ceil(size / length) * length, size - length)
    return slice(start, start + length)


def checksum_macs(rows: int, columns: int, k: int) -> float:
    """Estimate the cost of a window's checksum. A pass over one element counts as one."""
    return rows * k * (2 + columns / CHECKSUM_COLUMNS) + 3 * columns * (k + rows)


def _window_size(m: int, n: int, k: int, macs: int, decoding_macs: int) -> tuple[int, int]:
    """Find the rows and columns of the largest window that costs `macs`, as square as it can be.

    This solves `checksum_macs`, with `decoding_macs` more for each element of B.
    """
    if k > MAX_ELEMENTS:
        raise UnreachableError(f"each of its outputs sums more than {MAX_ELEMENTS:,} products")
    macs = max(macs, MIN_MACS)
    per_output, per_row, per_column = k / CHECKSUM_COLUMNS + 3, 2 * k, (3 + decoding_macs) * k
    per_side = per_row + per_column
    side = (math.sqrt(per_side**2 + 4 * per_output * macs) - per_side) / (2 * per_output)

    def most(size: int, cost: int, others: int, cost_of_others: int) -> int:
        affordable = (macs - others * cost_of_others) / (cost + others * per_output)
        return max(1, min(size, int(affordable), MAX_ELEMENTS // max(k, others)))

    rows = max(1, min(m, int(side), MAX_ELEMENTS // k, math.isqrt(MAX_ELEMENTS)))
    columns = most(n, per_column, rows, per_row)
    if CHECKSUM_COLUMNS < columns < n:
        columns -= columns % CHECKSUM_COLUMNS
    return most(m, per_row, columns, per_column), columns


def _random_box(sizes: Sequence[int], count: int, pick: int) -> tuple[list[slice], int]:
    """Choose up to `count` consecutive rows, where several axes number the rows, as in an image.

    Returns:
        A slice of each axis, and the number of the first row.
    """
    box, first = [], 0
    for axis, size in enumerate(sizes):
        span = random_span(size, max(1, count // math.prod(sizes[axis + 1 :])), pick)
        box.append(span)
        first, pick = first * size + span.start, pick // size
    return box, first


def _as_matrix(values: Tensor, row_axes: int) -> Tensor:
    """Merge the axes of (*row axes, *inner axes) into (rows, k), which copies only patches."""
    if values.dim() == 2:
        return values
    rows = values.shape[:row_axes].numel()
    if values.shape[-1] >= values.shape[row_axes - 1]:
        return values.reshape(rows, -1)
    # A copy is several times faster if its innermost axis is a line of pixels, and not a few taps.
    return values.permute(*range(row_axes, values.dim()), *range(row_axes)).reshape(-1, rows).T


def random_window(matmuls: Sequence[Matmul], generator: torch.Generator, macs: int) -> Product:
    """Cut a random window out of the matmuls that have computed one result of an operation.

    Every matrix, row and column can be chosen. This never waits for the device.

    Args:
        matmuls: Usually one. The groups of a grouped matmul are drawn in proportion to their work.
        generator: Chooses the window.
        macs: About how many multiply-adds the window's checksum may cost. A window is never smaller
            than one output, and no tensor of it is larger than `MAX_ELEMENTS`.

    Raises:
        UnreachableError: The matmul cannot be checked. The message says why, in words for the user.
    """
    group_pick, matrix_pick, row_pick, column_pick = random_numbers(4, generator)
    work = list(itertools.accumulate(matmul.macs for matmul in matmuls))
    matmul = matmuls[bisect.bisect_right(work, group_pick % work[-1])]
    a, b, out = matmul.a, matmul.b, matmul.out
    if out.tensor.dtype not in CHECKED_DTYPES:
        raise UnreachableError(f"its result is {out.tensor.dtype}, which is too coarse to check")
    if out.why_no_formula and out.decoders is None:
        raise UnreachableError(out.why_no_formula)

    rounding, slack = matmul_rounding(out), None
    batch, m, n, k = matmul.shape
    row_sizes: Sequence[int] = (m,)
    column_sizes: Sequence[int] = (n,)
    if out.convolution is not None:
        rounding, slack = convolution_bounds(matmul, rounding)
        row_sizes, column_sizes = (side.view.shape[1 : 1 + side.row_axes] for side in (a, b))
    if out.folded:
        # Overlapping patches add up to a convolution with the flipped kernel, whose outputs are
        # the pixels of the result.
        images, channels, *positions = out.tensor.shape
        row_sizes, column_sizes = (images, *positions), (channels // batch,)
        m, n, k = math.prod(row_sizes), channels // batch, k * n * batch // channels

    rows, columns = _window_size(m, n, k, macs, out.decoders.b_macs if out.decoders else 0)
    matrix = matrix_pick % batch
    row_box, first_row = _random_box(row_sizes, rows, row_pick)
    column_box, first_column = _random_box(column_sizes, columns, column_pick)
    if out.decoders:
        left, right = out.decoders.a(matrix, row_box[0]), out.decoders.b(matrix, column_box[0])
    elif out.folded:
        left, right = gathered_patches(matmul, matrix, row_box, column_box[0])
    else:
        left, right = a.view[matrix][tuple(row_box)], b.view[matrix][tuple(column_box)]
    left, right = _as_matrix(left, len(row_box)), _as_matrix(right, len(column_box))

    def window_of(tensor: Tensor) -> Tensor:
        if out.convolution is None:
            view = tensor.view(1, m, n) if tensor.dim() < 2 else tensor.expand(batch, m, n)
        else:
            view = (out.convolution.pixels if out.folded else out.matrices)(tensor).view
        return view[matrix][*row_box, *column_box].reshape(len(left), len(right))

    result, wide = window_of(out.tensor), accumulator_of(out.tensor.dtype)
    bias = None if out.bias is None else window_of(out.bias.expand(out.tensor.shape))
    if bias is not None and not bias.stride(0):
        bias = bias[0]  # All its rows are the same, so the checks need read only one.
    if bias is not None and out.beta != 1:
        bias = bias.to(wide) * out.beta
    if out.alpha != 1:
        left = left.to(wide) * out.alpha
    origin = matrix, first_row, first_column
    return Product(left, right.T, bias, result, rounding, (batch, m, n), origin, slack)
