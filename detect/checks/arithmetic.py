"""The three checks on a device's matmuls: the checksum, the recomputation and the probe.

Each returns a score, which is its largest error divided by the tolerance for rounding. A score
above 1 is an alarm, and healthy hardware cannot reach it. The checksum and the recomputation
verify a matmul that the model ran, and the probe runs a small extra matmul whose right answer is
known. `schedule.py` decides when the checks run.
"""

from typing import Any

import torch
from torch import Tensor

from stuckat.detect.checks.products import CHECKSUM_COLUMNS, Outcome, Product
from stuckat.detect.checks.tolerance import norms, rounding_of, worst_ratio

_RECOMPUTED_SIDE = 128  # The recomputation covers at most this many rows and columns.
_PROBE_VECTORS = 256  # The probe computes this many dot products,
_PROBE_LENGTH = 32  # each of this many terms,
_PROBE_SIDE = 16  # at every position of a square tile with this side.
_PROBE_ZERO_BELOW = 0.03  # The probe sets normal draws that are smaller than this to zero.


def _group_sums(matrix: Tensor) -> Tensor:
    """Sum each group of `CHECKSUM_COLUMNS` adjacent columns. The last group may be smaller."""
    whole = matrix.shape[-1] // CHECKSUM_COLUMNS * CHECKSUM_COLUMNS
    sums = torch.unflatten(
        matrix[..., :whole], -1, (whole // CHECKSUM_COLUMNS, CHECKSUM_COLUMNS)
    ).sum(-1)
    if whole == matrix.shape[-1]:
        return sums
    return torch.cat([sums, matrix[..., whole:].sum(-1, keepdim=True)], -1)


def checksum(product: Product, generator: torch.Generator) -> Outcome:
    """Check a matmul with sums of columns: `sum(result[:, j])` must equal `a @ sum(b[:, j])`.

    Each sum is over a group of adjacent columns `j`. This is algorithm-based fault tolerance
    (ABFT), on a random window of the result. It alarms when a sum is further off than rounding
    allows, and misses errors that are small compared with the sums.

    Args:
        product: The matmul to check.
        generator: Chooses the window.

    Returns:
        The score, as a scalar on the product's device. Above 1 is an alarm.
    """
    rounding = product.rounding
    check_rounding = rounding_of(rounding.accumulator, product.result.device)
    a = product.a.to(rounding.accumulator)
    b = product.b.to(rounding.accumulator)
    result = product.result.to(rounding.accumulator)
    length = a.shape[1] + 1
    row_norms, column_norms = norms(a, 1)[:, None], norms(b, 0)

    sums = _group_sums(b)
    expected = a @ sums
    error = _group_sums(result) - expected
    size = row_norms * _group_sums(column_norms)  # This bounds sum(|a * b|) over each group.
    largest_output = row_norms * column_norms.max()
    magnitudes = _group_sums(result.abs())
    if product.bias is not None:
        bias = product.bias.to(rounding.accumulator)
        error = error - _group_sums(bias)
        bias_sizes = _group_sums(bias.abs())
        size = size + bias_sizes
        largest_output = largest_output + bias.abs().max()
        magnitudes = magnitudes + bias_sizes  # Some kernels round before they add the bias.

    # The tolerance covers the rounding in the model's matmul, and that in the check's own sums.
    relative = (
        length * rounding.per_step
        + rounding.once
        + (length + 2 * CHECKSUM_COLUMNS) * check_rounding.per_step
        + check_rounding.once
    )
    tolerance = relative * size + rounding.of_result * magnitudes
    tolerance += 2 * CHECKSUM_COLUMNS * (length + 1) * rounding.underflow
    limit = min(rounding.overflow_limit, check_rounding.overflow_limit / CHECKSUM_COLUMNS)
    may_overflow = ~(largest_output < limit)  # Unlike `>=`, this is also true for a NaN operand.
    own = Product(a, sums, None, expected, check_rounding, (1, *expected.shape))
    return Outcome(worst_ratio(error, tolerance, may_overflow), [product, own])


def recompute(product: Product, generator: torch.Generator) -> Outcome:
    """Check a matmul by computing some of its outputs again, and comparing the two results.

    The rows and columns are drawn in a random order, so that nearly every output is computed by a
    different one of the device's multiply-add units the second time. The check cannot see a fault
    that every unit shares.

    Args:
        product: The matmul to check.
        generator: Chooses the rows and columns.

    Returns:
        The score, as a scalar on the product's device. Above 1 is an alarm.
    """
    a, b, bias, result, rounding = product[:5]
    rows, columns = (
        torch.randperm(count, generator=generator, device="cpu")[:_RECOMPUTED_SIDE].to(
            result.device
        )
        for count in result.shape
    )
    a, b = a.index_select(0, rows), b.mT.index_select(0, columns).mT
    wide = rounding.accumulator
    second = a @ b
    own = Product(a, b, None, second, rounding, (1, *second.shape))
    again = second.to(wide)
    first = result[rows[:, None], columns].to(wide)
    size = norms(a.to(wide), 1)[:, None] * norms(b.to(wide), 0)
    magnitudes = first.abs() + 2 * again.abs()
    if bias is not None:
        added = bias.expand(result.shape)[rows[:, None], columns].to(wide)
        again, size = again + added, size + added.abs()
    length = a.shape[1] + 2
    # Both results were rounded, so the tolerance is twice that of one matmul.
    relative = 2 * (length * rounding.per_step + rounding.once)
    tolerance = relative * size + rounding.of_result * magnitudes + 2 * length * rounding.underflow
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
