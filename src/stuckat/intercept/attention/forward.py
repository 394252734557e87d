"""The forward pass of fused attention: the scores, and the product of the weights and the values.

A fault reaches few queries, and a query's output depends on no other query. So where the handlers
say which rows they read, only those rows are computed.
"""

from collections.abc import Sequence
from typing import Any

import torch

from stuckat.core.trace import FORWARD
from stuckat.intercept.attention.blocks import choose_rows
from stuckat.intercept.attention.kernels import Attention, overwrite
from stuckat.intercept.attention.scores import Handle, Scores, saved_weights
from stuckat.intercept.handler import AttentionNeeds

# A call with more attention weights than this does not save them. Its backward pass computes them
# again, and gets the same bits.
_MAX_SAVED_WEIGHTS = 1 << 22


def visit_forward(
    call: Attention, results: Sequence[Any], needs: AttentionNeeds, handle: Handle
) -> None:
    """Compute a forward kernel's matmuls again, and carry any corruption of them into its output.

    Args:
        call: The kernel's call.
        results: What the kernel returned: the output, which is changed in place, and the logsumexp.
        needs: What the handlers need of the matmuls.
        handle: Called with each matmul and its phase. It may corrupt the matmul's output.
    """
    scores = Scores(call, needs, handle)
    (matrices, queries, _), (_, keys, features) = call.query.shape, call.value.shape
    whole = scores.begin_matmul(queries, features, scores.rounded_weights, call.value)
    saves_weights = (
        torch.is_grad_enabled()
        and needs.is_repeatable
        and results[1] is not None
        and whole is None
        and matrices * queries * keys <= _MAX_SAVED_WEIGHTS
    )
    products = [(keys, scores.whole), (features, whole)]
    for block in scores.blocks:
        chosen = None if saves_weights else choose_rows(needs, block, products, call.query.device)
        weights = scores.weights_of(*scores.compute(block, chosen), block, chosen)
        if saves_weights:
            saved_weights[results[1].untyped_storage()] = weights
        rounded, value = scores.rounded(weights.values), block.matrices_of(call.value)
        output, target = torch.bmm(rounded, value), block.of_result(results[0])
        if chosen:
            rounded = scores.spread("scores", rounded, block, chosen)
            healthy = target.clone(memory_format=torch.contiguous_format).flatten(0, 1)
            output = chosen.spread(output, healthy)
        changed = scores.show(block, whole, FORWARD, (rounded, value), output)
        overwrite(target, output, weights.affected, changed)
    scores.end_matmuls()
