"""Find the outputs that a device got wrong, by computing them again in FP64.

An output is wrong if it is further from the FP64 value than rounding can explain. The bound is the
one that the checks use, with the terms that applied when the operation ran. It is a worst case, so
a healthy device is never judged wrong.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from stuckat.detect.checks.attention_window import AttentionWindow, expected_values
from stuckat.detect.checks.products import Product

Window = Product | AttentionWindow  # A part of one operation's result, with its operands.

_OUTPUTS_AT_ONCE = 1 << 18  # FP64 copies of a whole large result would take gigabytes.
_FP64_ULP = torch.finfo(torch.float64).eps


class Expected(NamedTuple):
    """What some outputs should be.

    Attributes:
        values: Their values in FP64.
        tolerance: How far rounding can move each. It is infinite for an output that cannot be
            judged, because an operand is not finite or a healthy sum might overflow.
    """

    values: Tensor
    tolerance: Tensor


class Judgement(NamedTuple):
    """Which outputs of a window are wrong.

    Attributes:
        wrong: Marks them, in the shape of the window's result.
        unjudged: How many outputs could not be judged.
        worst: The largest ratio of an error to its tolerance, so above 1 if any output is wrong.
    """

    wrong: Tensor
    unjudged: int
    worst: float


def part_of(product: Product, rows: slice, columns: slice) -> Product:
    """Cut a smaller window out of a window. Both slices must have a start."""
    bias, slack = (
        None if tensor is None else tensor.expand(product.result.shape)[rows, columns]
        for tensor in (product.bias, product.slack)
    )
    matrix, first_row, first_column = product.origin
    return product._replace(
        a=product.a[rows],
        b=product.b[:, columns],
        bias=bias,
        slack=slack,
        result=product.result[rows, columns],
        origin=(matrix, first_row + rows.start, first_column + columns.start),
    )


def _bounded(
    product: Product, sums: Tensor, sizes: Tensor, bias: Tensor | None, slack: Tensor | None
) -> Expected:
    """Add the bias to some dot products, and bound their errors. `sizes` is `sum(|a * b|)`."""
    rounding, length = product.rounding, product.a.shape[1] + 1
    if bias is None:
        magnitudes = sums.abs()
    else:
        added = bias.double()
        sums, sizes = sums + added, sizes + added.abs()
        magnitudes = sums.abs() + added.abs()  # Some kernels round before they add the bias.
    # FP64 rounds too, which matters if the device also computed in FP64.
    relative = length * (rounding.per_step + _FP64_ULP) + rounding.once
    tolerance = magnitudes.mul_(rounding.of_result).add_(sizes, alpha=relative)
    tolerance += (length + 1) * rounding.underflow
    if slack is not None:
        tolerance += slack
    # Unlike `>=`, these comparisons also leave out NaN.
    can_judge = (sizes < rounding.overflow_limit) & (tolerance < torch.inf)
    return Expected(sums, tolerance.masked_fill_(~can_judge, torch.inf))


def _expected_of_attention(window: AttentionWindow) -> Expected:
    return Expected(*expected_values(window, torch.float64, window.result.device))


def expected_at(window: Window, rows: Tensor, columns: Tensor) -> Expected:
    """Compute a few outputs of a window, each given by its row and its column within the window."""
    if isinstance(window, AttentionWindow):
        return Expected(*(whole[rows, columns] for whole in _expected_of_attention(window)))
    terms = window.a.double()[rows] * window.b.double().T[columns]
    bias, slack = (
        None if tensor is None else tensor.expand(window.result.shape)[rows, columns]
        for tensor in (window.bias, window.slack)
    )
    return _bounded(window, terms.sum(1), terms.abs().sum(1), bias, slack)


def _compared(result: Tensor, expected: Expected) -> Judgement:
    """Judge some outputs against what they should be. One that is not finite is wrong."""
    ratios = (result - expected.values).abs_().div_(expected.tolerance)
    unjudged = expected.tolerance.isinf()
    ratios = ratios.nan_to_num_(torch.inf, torch.inf).masked_fill_(unjudged, 0)
    return Judgement(ratios > 1, int(unjudged.sum()), float(ratios.max()))


def judged(window: Window) -> Judgement:
    """Judge every output of a window whose tensors are on the CPU."""
    if isinstance(window, AttentionWindow):
        return _compared(window.result, _expected_of_attention(window))
    height, width = window.result.shape
    b = window.b.double()
    b_sizes, step, parts = b.abs(), max(1, _OUTPUTS_AT_ONCE // width), []
    for start in range(0, height, step):
        part = part_of(window, slice(start, start + step), slice(0, width))
        a = part.a.double()
        expected = _bounded(part, a @ b, a.abs() @ b_sizes, part.bias, part.slack)
        parts.append(_compared(part.result, expected))
    return Judgement(
        wrong=torch.cat([part.wrong for part in parts]),
        unjudged=sum(part.unjudged for part in parts),
        worst=max(part.worst for part in parts),
    )


def wrong_positions(window: Window, judgement: Judgement) -> Tensor:
    """Return the (matrix, row, column) of each wrong output within the whole operation.

    For attention, the matrix is the window's first query head.
    """
    origin = window.origin if isinstance(window, Product) else (*window.origin[1:], 0)
    return judgement.wrong[None].nonzero() + torch.tensor(origin, device="cpu")
