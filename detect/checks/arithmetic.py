"""The three checks on a device's matmuls: the checksum, the recomputation and the probe.

Each returns a score, which is its largest error divided by the tolerance for rounding. A score
above 1 is an alarm, and healthy hardware cannot reach it. The checksum and the recomputation
verify a matmul that the model ran, and the probe runs a small extra matmul whose right answer is
known. `schedule.py` decides when the checks run.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stuckat.detect.checks.products import CHECKSUM_COLUMNS, Outcome, Product, checksum_macs
from stuckat.detect.checks.tolerance import norms, rounding_of, worst_ratio
from stuckat.intercept.devices import sent_to

_RECOMPUTED_OUTPUTS = 128 * 128  # The recomputation covers at least so many outputs of a window.
_PROBE_VECTORS = 256  # The probe computes this many dot products,
_PROBE_LENGTH = 32  # each of this many terms,
_PROBE_SIDE = 16  # at every position of a square tile with this side.
_PROBE_ZERO_BELOW = 0.03  # The probe sets normal draws that are smaller than this to zero.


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


def probe(dtype: torch.dtype, device: torch.device, generator: torch.Generator) -> Tensor:
    """Check a device by having every position of a tile compute dot products with known results.

    A tile is the rectangle of a matmul's output that one core computes at once. The operands are
    drawn afresh for each call. They span the scales of weights, activations and gradients, and BF16
    holds them exactly. The probe cannot see a fault that shows only with the model's own operands
    or kernels.

    Args:
        dtype: The type in which to multiply.
        device: The device to test.
        generator: Draws the operands.

    Returns:
        The score, as a scalar on the CPU. Above 1 is an alarm.
    """
    rounding = rounding_of(dtype, device)
    draw_options: dict[str, Any] = {"generator": generator, "device": "cpu", "dtype": torch.float32}
    min_exponent = -10 if dtype == torch.float16 else -20
    scales = torch.exp2(
        min_exponent + (3 - min_exponent) * torch.rand(2, _PROBE_VECTORS, 1, **draw_options)
    )
    values = torch.randn(2, _PROBE_VECTORS, _PROBE_LENGTH, **draw_options)
    values = (values * (values.abs() > _PROBE_ZERO_BELOW) * scales).bfloat16().to(dtype)
    terms = values[0].double() * values[1].double()
    expected = terms.sum(1)
    tolerance = ((_PROBE_LENGTH + 1) * rounding.per_step + rounding.once) * terms.abs().sum(1)
    tolerance += rounding.of_result * expected.abs() + (_PROBE_LENGTH + 1) * rounding.underflow

    # Repeating a vector in every row and column makes each output of a tile the same dot product.
    a, b = values.to(device)
    rows, columns = (side[:, None].expand(-1, _PROBE_SIDE, -1).contiguous() for side in (a, b))
    outputs = torch.bmm(rows, columns.mT).flatten(1).to(rounding.accumulator)
    # The worst output of a tile is its minimum or its maximum, so only those leave the device.
    extremes = torch.stack([outputs.amin(1), outputs.amax(1)]).cpu().double()
    return worst_ratio(extremes - expected, tolerance, torch.tensor(False, device="cpu"))


# The checks that take one of the model's own matmuls, by name.
PRODUCT_CHECKS = {"checksum": checksum, "recompute": recompute}
