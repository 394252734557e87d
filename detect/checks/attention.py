"""Check a fused attention kernel by computing some rows of one of its results again.

The kernel never stores its logits or its weights, so a checksum has nothing to add up. Instead the
check computes a few rows of one head in FP32, with plain matmuls. `attention_window.py` has that
computation and its tolerance.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stuckat.core.trace import FORWARD
from stuckat.detect.checks.attention_window import (
    GRAD_QUERY,
    GRADIENTS,
    OUTPUT,
    AttentionWindow,
    expected_values,
)
from stuckat.detect.checks.products import (
    CHECKED_DTYPES,
    MAX_ELEMENTS,
    MIN_MACS,
    Outcome,
    random_numbers,
    random_span,
)
from stuckat.detect.checks.tolerance import attention_rounding, worst_ratio
from stuckat.intercept.attention.kernels import Attention
from stuckat.intercept.matmuls import UnreachableError

_PASSES_PER_LOGIT = 12  # about how often the check goes over each logit, outside its matmuls
_PASSES_PER_OPERAND = 3  # and over each element of the operands that it needs whole
_MAX_LOGITS = MAX_ELEMENTS // 4  # The check holds about four tensors of this size.


def _refuse_unknown(query: Tensor, key: Tensor, value: Tensor, scale: float, phase: str) -> None:
    """Raise `UnreachableError` for a call whose results the check could misread."""
    if query.dtype not in CHECKED_DTYPES:
        raise UnreachableError(f"attention on {query.dtype} operands")
    if key.shape[:2] != value.shape[:2] or len(key) != len(query):
        raise UnreachableError("its keys or values are broadcast")
    if not 0 < scale < math.inf:
        raise UnreachableError(f"its scale is {scale}, and kernels differ unless that is positive")
    if phase != FORWARD and query.is_cuda and torch.version.hip is not None:
        raise UnreachableError("the base of the logsumexp differs between ROCm's kernels")


def _partial_sums(target: str, heads: int, queries: int, keys: int) -> int:
    """Count how often a kernel may round a partial sum of a result to the result's type.

    Torch's CPU kernel adds each block's share to the gradients in place. Its blocks have 512 keys,
    and 32 queries or more: 64 from a length of 192, and 256 from a length of 768.
    """
    if target == OUTPUT:
        return 0
    if target == GRAD_QUERY:
        return 1 + keys // 256
    return heads * min(math.ceil(queries / 32), 12 + queries // 256)


def _random_window(
    call: Attention, results: Sequence[Any], phase: str, generator: torch.Generator, macs: int
) -> AttentionWindow:
    query, key, value = (call.arguments[name] for name in ("query", "key", "value"))
    _refuse_unknown(query, key, value, call.scale, phase)
    names = (OUTPUT,) if phase == FORWARD else GRADIENTS
    given = [pair for pair in zip(names, results, strict=False) if pair[1] is not None]
    if not given:
        raise UnreachableError("it has computed only the gradient of its bias")
    target_pick, head_pick, row_pick = random_numbers(3, generator)
    target, result = given[target_pick % len(given)]
    by_query = target in (OUTPUT, GRAD_QUERY)

    (batch, query_heads, queries, features), keys = query.shape, key.shape[2]
    sequence, head = divmod(head_pick % (batch * query_heads), query_heads)
    sharing = query_heads // key.shape[1]
    key_head = head // sharing
    heads = slice(head, head + 1)
    if not by_query:
        heads = slice(key_head * sharing, (key_head + 1) * sharing)

    # Each row of the window costs a logit for every key, or for every query that shares the keys.
    length, width = keys if by_query else sharing * queries, features + value.shape[3]
    if length * width > 8 * MAX_ELEMENTS:
        raise UnreachableError(f"one of its rows sums {length:,} terms, which is too many to hold")
    per_logit = max(macs, MIN_MACS) // length - _PASSES_PER_OPERAND * width
    count = min(per_logit // (2 * width + _PASSES_PER_LOGIT), _MAX_LOGITS // max(length, width))
    span = random_span(queries if by_query else keys, max(1, count), row_pick)
    rows, columns = (span, slice(0, keys)) if by_query else (slice(0, queries), span)

    output = grad_output = logsumexp = last_visible = None
    if phase != FORWARD:
        output, grad_output, logsumexp = (
            call.arguments[name][sequence, heads, rows] for name in ("out", "grad_out", "logsumexp")
        )
        logsumexp = logsumexp.flatten(1)  # cuDNN's has one more axis, of size 1.
    if call.last_visible is not None:
        last_visible = call.last_visible + rows.start - columns.start
    return AttentionWindow(
        target=target,
        query=query[sequence, heads, rows],
        key=key[sequence, key_head, columns],
        value=value[sequence, key_head, columns],
        bias=None if call.bias is None else call.bias[sequence, heads, rows, columns],
        scale=call.scale,
        last_visible=last_visible,
        output=output,
        grad_output=grad_output,
        logsumexp=logsumexp,
        result=result[sequence, head if by_query else key_head, span],
        rounding=attention_rounding(query.dtype, query.device),
        partial_sums=_partial_sums(target, sharing, queries, keys),
        origin=(sequence, heads.start, span.start),
    )


def check_attention(
    call: Attention, results: Sequence[Any], phase: str, generator: torch.Generator, macs: int
) -> Outcome:
    """Compute some rows of one random head again, and compare them with the kernel's.

    In the backward pass, the rows belong to one of the three gradients, which is chosen at random.
    The check takes the forward output and its logsumexp as given, just as the kernel does.

    Args:
        call: The kernel's call.
        results: What it returned. The forward pass begins with the output, and the backward pass
            with the gradients of the query, the key and the value.
        phase: The pass that the kernel belongs to.
        generator: Chooses the head and the rows.
        macs: About how many multiply-adds the check may cost. It takes at least one row.

    Raises:
        UnreachableError: The call cannot be checked. The message says why, in words for the user.
    """
    window = _random_window(call, results, phase, generator, macs)
    wide, device = window.rounding.accumulator, window.result.device
    expected, tolerance = expected_values(window, wide, device)
    score = worst_ratio(expected - window.result, tolerance, tolerance.isinf())
    own = window._replace(result=expected, rounding=attention_rounding(wide, device))
    return Outcome(score, [window, own])
