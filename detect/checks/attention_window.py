"""Some rows of one result of a fused attention kernel, their right values, and their tolerance.

The tolerance is a worst case, as in `tolerance.py`. It follows the kernel's steps. Rounding moves
each logit by at most some distance, so each attention weight is off by at most some ratio. The
weights are then rounded to the operands' type, and go through one more matmul.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stuckat.detect.checks.tolerance import Rounding, norms, rounding_of

# The results of a kernel that a window can hold. The gradients are in the kernel's order.
OUTPUT = "output"
GRADIENTS = GRAD_QUERY, GRAD_KEY, GRAD_VALUE = "grad_query", "grad_key", "grad_value"

# Scaling a logit, adding its bias, subtracting the maximum, changing its base and taking a fast
# exponential together lose no more than this many roundings.
_LOGIT_ROUNDINGS = 8
# The weights and their sum are each rounded to the operands' type. The rest of this many ulps is
# for the coarse exponential of 16-bit kernels.
_WEIGHT_ULPS = 1.5


class AttentionWindow(NamedTuple):
    """Some rows of one result of a fused attention kernel, with all the operands that give them.

    For the output or the queries' gradient, it holds some queries of one head and all their keys.
    For the other gradients, it holds some keys, and all the queries of every head that shares them.

    Attributes:
        target: Which result it is: "output", "grad_query", "grad_key" or "grad_value".
        query: (heads, queries, features).
        key: (keys, features).
        value: (keys, value features).
        bias: The mask or bias that is added to the logits, as (heads, queries, keys), or None.
        scale: The factor on the products of queries and keys.
        last_visible: With causal masking, the last of these keys that the first of these queries
            sees. It may be negative.
        output: For a gradient, the forward output, as (heads, queries, value features).
        grad_output: For a gradient, the gradient of that output.
        logsumexp: For a gradient, the forward pass's normaliser, as (heads, queries).
        result: What the device computed, with a row for each query or for each key.
        rounding: The bound on the kernel's rounding. Its `once` applies to each of its matmuls, and
            its `of_result` to the weights as well as to the result.
        partial_sums: How often the kernel may have rounded a partial sum to the result's type.
        origin: The window's sequence, first query head and first row within the kernel's call.
    """

    target: str
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    scale: float
    last_visible: int | None
    output: Tensor | None
    grad_output: Tensor | None
    logsumexp: Tensor | None
    result: Tensor
    rounding: Rounding
    partial_sums: int = 0
    origin: tuple[int, int, int] = (0, 0, 0)


def _product_elsewhere(a: Tensor, b: Tensor) -> Tensor:
    """Compute `a @ b`, with every output moved by a row and a column while it is computed.

    Otherwise a faulty unit could get the same outputs as in the kernel, and repeat its errors.
    """
    return (a.roll(1, -2) @ b.roll(1, -1)).roll((-1, -1), (-2, -1))


def _logits(window: AttentionWindow, query: Tensor, key: Tensor) -> Tensor:
    logits = _product_elsewhere(query, key.T).mul_(window.scale)
    if window.bias is not None:
        logits += window.bias.to(logits)
    if window.last_visible is not None:
        # Adding the mask keeps a hidden NaN, which some kernels let through as well.
        logits += logits.new_full(logits.shape[1:], -torch.inf).triu_(window.last_visible + 1)
    return logits


def expected_values(
    window: AttentionWindow, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Compute what a window's result should be, and how far from that healthy hardware can be.

    Args:
        window: The window. Its `result` is not read.
        dtype: The type to compute in, FP32 or FP64. The tolerance covers its rounding too.
        device: Where to compute.

    Returns:
        The values and the tolerance, each shaped as `window.result`. The tolerance is infinite
        where nothing can be said: an operand is not finite, a sum could overflow, or a mask hides
        all the keys of a query.
    """
    rounding, own = window.rounding, rounding_of(dtype, device)
    step, once = rounding.per_step + own.per_step, rounding.once + own.once
    smallest = torch.finfo(rounding.accumulator).tiny
    lost = rounding.underflow + _LOGIT_ROUNDINGS * smallest  # what a tiny weight may lose

    def widened(tensor: Tensor | None) -> Tensor:
        assert tensor is not None
        return tensor.to(device, dtype)

    query, key, value = widened(window.query), widened(window.key), widened(window.value)
    logits = _logits(window, query, key)
    is_forward = window.target == OUTPUT
    normaliser = logits.logsumexp(-1) if is_forward else widened(window.logsumexp)
    weights = logits.sub_(normaliser[..., None]).exp_()

    # A logit whose weight does not underflow is within -log(smallest) of the normaliser. So the
    # huge bias of a masked key does not count, unless the mask hides the whole row.
    of_products = ((key.shape[1] + _LOGIT_ROUNDINGS) * step + once) * window.scale
    shift = (norms(query, 2) * norms(key, 1).max()).mul_(of_products)
    shift.add_(normaliser.abs().sub_(math.log(smallest)), alpha=_LOGIT_ROUNDINGS * step)
    # In the forward pass, the sum that divides the weights moves too.
    ratio = torch.where(shift < 1, (shift * 2 if is_forward else shift).expm1(), torch.inf)
    ratio = ratio[..., None]

    # The result is `factor * terms @ operand`, and `errors` bounds the error of each term.
    by_query = window.target in (OUTPUT, GRAD_QUERY)
    length = len(key) if by_query else weights.shape[:2].numel()
    # The forward pass has three sums over the keys: the products, the weights and the rescalings.
    of_sum = (3 if is_forward else 1) * (length + 2) * step + once
    of_sum += (_WEIGHT_ULPS + window.partial_sums / 2) * rounding.of_result
    relative = (ratio * (1 + of_sum)).add_(of_sum)
    if window.target in (OUTPUT, GRAD_VALUE):
        terms, factor, errors = weights, 1.0, (weights * relative).add_(lost)
        operand = value if is_forward else widened(window.grad_output)
    else:
        output, gradient = widened(window.output), widened(window.grad_output)
        grad_weights, offsets = _product_elsewhere(gradient, value.T), gradient * output
        sizes = grad_weights.abs().add_(offsets.abs().sum(-1, keepdim=True))
        terms = grad_weights.sub_(offsets.sum(-1, keepdim=True)).mul_(weights)
        inner = (norms(gradient, 2) * (norms(output, 2) + norms(value, 1).max()))[..., None]
        inner = (inner * (1 + relative)).mul_((value.shape[1] + 2) * step + once)
        # Kernels apply the scale before or after they round these terms, which may overflow.
        factor, most = window.scale, max(window.scale, 1 / window.scale)
        too_large = weights * sizes >= rounding.overflow_limit / (4 * max(factor, 1))
        errors = torch.addcmul(inner, sizes, relative + _WEIGHT_ULPS * rounding.of_result)
        errors = errors.mul_(weights).add_(sizes.add_(most), alpha=lost)
        errors.masked_fill_(too_large, torch.inf)
        operand = key if by_query else query

    terms, errors, operand = terms.flatten(0, 1), errors.flatten(0, 1), operand.flatten(0, -2)
    if not by_query:
        terms, errors = terms.T, errors.T
    expected, tolerance = _product_elsewhere(terms, operand).mul_(factor), errors @ operand.abs()
    # Each error is at least `of_sum` times its term, so the tolerance bounds the partial sums too.
    # The operand's norm is infinite long before a sum of unnormalised terms could overflow.
    is_safe = tolerance < rounding.overflow_limit * min(of_sum, 1) / max(factor, 1)
    is_safe &= norms(operand, 0) < torch.finfo(rounding.accumulator).max ** 0.5
    tolerance.mul_(factor).add_(expected.abs(), alpha=rounding.of_result + own.of_result)
    tolerance += (window.partial_sums + 1) * rounding.underflow + 2 * length * smallest
    return expected, torch.where(is_safe, tolerance, torch.inf)
