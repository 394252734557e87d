"""The two checks on a window of one of the model's matmuls: the checksum and the recomputation.

Each gives a score, which is its largest error divided by the tolerance for rounding. A score above
1 is an alarm, and healthy hardware cannot reach it. `schedule.py` decides when the checks run.
"""

import math

import torch
from torch import Tensor

from stuckat.detect.checks.products import CHECKSUM_COLUMNS, Outcome, Product, checksum_macs
from stuckat.detect.checks.tolerance import norms, rounding_of, worst_ratio
from stuckat.intercept.devices import sent_to

_RECOMPUTED_OUTPUTS = 128 * 128  # The recomputation covers at least so many outputs of a window.


def _group_sums(matrix: Tensor) -> Tensor:
    """Sum each group of `CHECKSUM_COLUMNS` adjacent columns. The last group may be smaller."""
    # Summing in the order of the memory is several times faster.
    is_transposed = matrix.dim() == 2 and matrix.stride(0) == 1
    values, axis = (matrix.T, 0) if is_transposed else (matrix, matrix.dim() - 1)
    groups, rest = divmod(values.shape[axis], CHECKSUM_COLUMNS)
    if not groups:
        return matrix.sum(-1, keepdim=True)
    whole = values.narrow(axis, 0, groups * CHECKSUM_COLUMNS) if rest else values
    sums = torch.unflatten(whole, axis, (groups, CHECKSUM_COLUMNS)).sum(axis + 1)
    if rest:
        sums = torch.cat([sums, values.narrow(axis, -rest, rest).sum(axis, keepdim=True)], axis)
    return sums.T if is_transposed else sums


def checksum(product: Product, generator: torch.Generator) -> Outcome:
    """Check a matmul with sums of columns: `sum(result[:, j])` must equal `a @ sum(b[:, j])`.

    Each sum is over a group of adjacent columns `j`. This is algorithm-based fault tolerance
    (ABFT). It alarms when a sum is further off than rounding allows, and misses errors that are
    small compared with the sums.

    Args:
        product: The window to check, all of which is covered.
        generator: Is not used.
    """
    rounding = product.rounding
    wide = rounding.accumulator
    own_rounding = rounding_of(wide, product.result.device)
    a, b, result = product.a.to(wide), product.b.to(wide), product.result.to(wide)
    length, width = a.shape[1] + 1, min(CHECKSUM_COLUMNS, b.shape[1])
    row_norms, column_norms = norms(a, 1)[:, None], norms(b, 0)

    sums = _group_sums(b)
    expected = a @ sums
    error = _group_sums(result).sub_(expected)
    size = row_norms * _group_sums(column_norms)  # This bounds sum(|a * b|) over each group.
    largest_output = row_norms * column_norms.max()
    magnitudes = _group_sums(result.abs())
    if product.bias is not None:
        bias = product.bias.to(wide)
        bias = bias.expand(*bias.shape[:-1], b.shape[1])
        bias_sizes = _group_sums(bias.abs())
        error -= _group_sums(bias)
        size += bias_sizes
        largest_output += bias.abs().max()
        magnitudes += bias_sizes  # Some kernels round before they add the bias.

    # The tolerance covers the rounding in the model's matmul, and that in the check's own sums.
    relative = (
        length * rounding.per_step
        + rounding.once
        + (length + 2 * CHECKSUM_COLUMNS) * own_rounding.per_step
        + own_rounding.once
    )
    tolerance = size.mul_(relative).add_(magnitudes, alpha=rounding.of_result)
    tolerance += 2 * width * (length + 1) * rounding.underflow
    if product.slack is not None:
        slack = product.slack.max()
        tolerance.add_(slack, alpha=width)
        largest_output += slack
    limit = min(rounding.overflow_limit, own_rounding.overflow_limit / CHECKSUM_COLUMNS)
    may_overflow = ~(largest_output < limit)  # Unlike `>=`, this is also true for a NaN operand.
    own = Product(a, sums, None, expected, own_rounding, (1, len(a), sums.shape[1]))
    return Outcome(worst_ratio(error, tolerance, may_overflow), [product, own])


def _random_outputs(product: Product, generator: torch.Generator) -> list[Tensor]:
    """Draw as many rows and columns as can be recomputed for about the cost of the checksum."""
    (m, n), k = product.result.shape, product.a.shape[1]
    outputs = max(_RECOMPUTED_OUTPUTS, int(checksum_macs(m, n, k) / k))
    rows = min(m, max(math.isqrt(outputs), outputs // n))
    orders = (torch.randperm(size, generator=generator, device="cpu") for size in (m, n))
    return [
        sent_to(product.result.device, order[:count])
        for order, count in zip(orders, (rows, outputs // rows), strict=True)
    ]


def recompute(product: Product, generator: torch.Generator) -> Outcome:
    """Check a matmul by computing some of its outputs again, and comparing the two results.

    The rows and columns are drawn in a random order, so that nearly every output is computed by a
    different one of the device's multiply-add units the second time. The check cannot see a fault
    that every unit shares.

    Args:
        product: The window to check.
        generator: Chooses the rows and columns.
    """
    a, b, bias, result, rounding = product[:5]
    rows, columns = _random_outputs(product, generator)
    wide = rounding.accumulator

    def chosen(outputs: Tensor) -> Tensor:
        return outputs.expand(result.shape).index_select(0, rows).index_select(1, columns).to(wide)

    # The model's own type exercises the same units, but operands with scales need a wider one.
    dtype = result.dtype if a.dtype == b.dtype == result.dtype else wide
    a, b = a.index_select(0, rows).to(dtype), b.T.index_select(0, columns).to(dtype).T
    second, own_rounding = a @ b, rounding_of(dtype, result.device)
    own = Product(a, b, None, second, own_rounding, (1, len(rows), len(columns)))
    first, again = chosen(result), second.to(wide)
    size = norms(a.to(wide), 1)[:, None] * norms(b.to(wide), 0)
    # Some kernels round before they add the bias, so the product counts as a result too.
    magnitudes = first.abs().add_(again.abs(), alpha=2)
    if bias is not None:
        added = chosen(bias)
        again, size = again + added, size.add_(added.abs())
    length = a.shape[1] + 2
    # Both results were rounded, so the tolerance is the sum of theirs.
    relative = sum(length * each.per_step + each.once for each in (rounding, own_rounding))
    tolerance = (size * relative).add_(magnitudes, alpha=rounding.of_result)
    tolerance += length * (rounding.underflow + own_rounding.underflow)
    if product.slack is not None:
        slack = product.slack.max()
        tolerance += slack
        size += slack
    may_overflow = ~(size < rounding.overflow_limit)
    return Outcome(worst_ratio(first - again, tolerance, may_overflow), [product, own])


# The checks that take one of the model's own matmuls, by name.
PRODUCT_CHECKS = {"checksum": checksum, "recompute": recompute}
