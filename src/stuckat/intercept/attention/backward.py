"""The backward pass of fused attention: the gradients of the values, scores, queries and keys.

One corrupted query changes the gradients of all the keys and values of its head, so every score is
computed. Those two gradients have a row for each key, which sums over all the queries. A head that
does not fit in one block is therefore gone through twice: in blocks of queries, and then in blocks
of keys. The handlers see its scores only in the first pass, which notes what they changed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stuckat.core.trace import GRAD_INPUTS
from stuckat.intercept.attention.blocks import Block, Workspace, cut
from stuckat.intercept.attention.kernels import Attention, at_least_fp32, overwrite
from stuckat.intercept.attention.scores import NO_ELEMENTS, Handle, Scores, Weights, saved_weights
from stuckat.intercept.devices import sent_to
from stuckat.intercept.handler import AttentionNeeds
from stuckat.intercept.matmuls import Indices, WholeMatmul

_VECTOR_ELEMENTS = 64  # a multiple of the number of elements that torch's CPU loops take at once


class _Corruptions:
    """The elements that the handlers changed in one head's scores, or in their gradients."""

    def __init__(self) -> None:
        self._blocks: list[tuple[Any, Tensor]] = []  # (2, count) queries and keys, and their values

    def note(self, block: Block, product: Tensor, changed: Indices) -> None:
        """Keep the values of the elements that were changed in a block of queries."""
        values = product[sent_to(product.device, torch.from_numpy(changed)).unbind()]
        positions = changed[1:].astype(np.int32)
        positions[0] += block.positions.start
        self._blocks.append((positions, values))

    def applied_to(self, product: Tensor, keys: slice) -> Tensor:
        """Change the same elements in the (1, queries, keys) product for a block of keys."""
        for (query, key), values in self._blocks:
            (inside,) = ((keys.start <= key) & (key < keys.stop)).nonzero()
            indices = np.stack([inside, query[inside], key[inside] - keys.start])
            number, row, column = sent_to(product.device, torch.from_numpy(indices))
            product[0][row, column] = values[number]
        return product


@dataclass(slots=True)
class _LongHead:
    """What the pass over a head's queries leaves for the pass over its keys.

    Attributes:
        scores: The corrupted products of queries and keys.
        grad_weights: The corrupted products of the output's gradient and the values.
        top_scores: For each block, the largest input of each query's softmax.
        top_weights: For each block, the largest weight of each query.
    """

    scores: _Corruptions = field(default_factory=_Corruptions)
    grad_weights: _Corruptions = field(default_factory=_Corruptions)
    top_scores: list[Tensor] = field(default_factory=list)
    top_weights: list[Tensor] = field(default_factory=list)


class _KeyGradient:
    """The gradient of the keys or of the values, which is gathered before it is written.

    It cannot be written block by block, because it is summed over the heads that share a key.
    """

    def __init__(self, scores: Scores, whole: WholeMatmul | None, like: Tensor) -> None:
        self._scores, self._whole = scores, whole
        self._values = like.new_empty(like.shape)
        self._changed = [NO_ELEMENTS]
        self._affected: Tensor | None = None  # marks the heads that are copied whole

    def multiply(self, keys: Block, by_query: Tensor, other: Tensor) -> None:
        """Compute a block's gradient, `by_query.mT @ other`, and let the handlers corrupt it."""
        operands = by_query.mT, keys.matrices_of(other)
        product = torch.bmm(*operands, out=keys.rows_of(self._values))
        changed = self._scores.show(keys, self._whole, GRAD_INPUTS, operands, product)
        self._changed.append(
            changed + np.array([[keys.matrices.start], [keys.positions.start], [0]])
        )

    def mark(self, block: Block, affected_queries: Tensor | None) -> None:
        """Note that the heads of some queries of a block are corrupted throughout."""
        if affected_queries is not None:
            if self._affected is None:
                self._affected = affected_queries.new_zeros(len(self._values), 1, 1)
            block.matrices_of(self._affected).logical_or_(affected_queries.any(1, keepdim=True))

    def write(self, target: Tensor | None) -> None:
        """Copy what is corrupted into the kernel's gradient, which is None if nothing needs it."""
        if target is not None:
            overwrite(target, self._values, self._affected, np.hstack(self._changed))


class _Backward:
    """One run through a backward call, which must take the blocks of `scores` in order."""

    def __init__(self, scores: Scores) -> None:
        self._scores, self._call = scores, (call := scores.call)
        assert call.backward_inputs is not None
        output, self._gradient, self._logsumexp = call.backward_inputs
        self._offsets = (at_least_fp32(self._gradient) * output).sum(-1, keepdim=True)
        (_, queries, features), (_, keys, value_features) = call.query.shape, call.value.shape
        begin, rounded = scores.begin_matmul, self._all_rounded_grad_scores
        whole = begin(keys, value_features, scores.rounded_weights, self._gradient)
        self._grad_value = _KeyGradient(scores, whole, call.value)
        self._whole_grad_weights = begin(queries, keys, self._gradient, call.value)
        self._whole_grad_query = begin(queries, features, rounded, call.key)
        self._grad_key = _KeyGradient(scores, begin(keys, features, rounded, call.query), call.key)

    def _weights(self, block: Block, head: _LongHead | None = None) -> Weights:
        scores, changed = self._scores.compute(block)
        if head:
            head.scores.note(block, scores, changed)
        weights = self._scores.weights_of(scores, changed, block)
        if head:
            head.top_scores.append(scores.amax(-1, keepdim=True))
            head.top_weights.append(weights.values.amax(-1, keepdim=True))
        return weights

    def _grad_scores(
        self, block: Block, weights: Weights, head: _LongHead | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradient of a block's scores, and a mark on each corrupted query."""
        call, scores = self._call, self._scores
        operands = block.rows_of(self._gradient), block.matrices_of(call.value).mT
        product = scores.workspace.product("scores", *map(at_least_fp32, operands))
        changed = scores.show(block, self._whole_grad_weights, GRAD_INPUTS, operands, product)
        if head:
            head.grad_weights.note(block, product, changed)
        self._through_softmax(product, weights.values, block, first_key=0)
        affected = scores.affected_queries(block, changed, product)
        if affected is None or weights.affected is None:
            return product, weights.affected if affected is None else affected
        return product, affected | weights.affected

    def _through_softmax(
        self, gradient: Tensor, weights: Tensor, block: Block, *, first_key: int
    ) -> None:
        """Turn the gradient of a block's weights into that of its scores, in place."""
        gradient.sub_(block.rows_of(self._offsets)).mul_(weights)
        if self._call.last_visible is not None:
            gradient.tril_(self._call.last_visible + block.positions.start - first_key)

    def _rounded(self, grad_scores: Tensor) -> Tensor:
        return self._scores.rounded(grad_scores.mul_(self._call.scale))

    def _all_rounded_grad_scores(self) -> Iterator[Tensor]:
        with self._scores.repeated() as scores:
            again = _Backward(scores)
            for block in scores.blocks:
                yield again._rounded(again._grad_scores(block, again._weights(block))[0])

    def _visit_queries(self, block: Block, results: Sequence[Any], head: _LongHead | None) -> None:
        """Compute the gradient of a block's queries. If it holds whole heads, compute all three."""
        call = self._call
        saved = saved_weights.pop(self._logsumexp.untyped_storage(), None)
        weights = saved if saved and block.is_everything else self._weights(block, head)
        keys = block._replace(positions=slice(0, call.key.shape[1]))
        if head is None:
            self._grad_value.multiply(keys, self._scores.rounded(weights.values), self._gradient)
        self._grad_value.mark(block, weights.affected)
        grad_scores, affected = self._grad_scores(block, weights, head)
        self._grad_key.mark(block, affected)
        if len(results) > 3 and results[3] is not None:  # the bias's gradient
            target = block.of_result(results[3])
            overwrite(target, grad_scores.to(target.dtype), affected, NO_ELEMENTS)
        operands = self._rounded(grad_scores), block.matrices_of(call.key)
        product = torch.bmm(*operands)
        changed = self._scores.show(block, self._whole_grad_query, GRAD_INPUTS, operands, product)
        if results[0] is not None:
            overwrite(block.of_result(results[0]), product, affected, changed)
        if head is None:
            self._grad_key.multiply(keys, operands[0], call.query)

    def _visit_keys(self, keys: Block, head: _LongHead) -> None:
        """Compute the gradients of a block of a long head's keys and values."""
        call, span, workspace = self._call, keys.positions, self._scores.workspace
        queries = keys._replace(positions=slice(0, call.query.shape[1]))

        def product(by_query: Tensor, by_key: Tensor, corruptions: _Corruptions) -> Tensor:
            operands = queries.rows_of(by_query), keys.rows_of(by_key).mT
            healthy = workspace.product("scores", *map(at_least_fp32, operands))
            return corruptions.applied_to(healthy, span)

        scores = product(call.query, call.key, head.scores)
        self._scores.scale_and_mask(scores, queries, span)
        weights = _softmax_columns(scores, head, workspace)
        self._grad_value.multiply(keys, self._scores.rounded(weights), self._gradient)
        grad_scores = product(self._gradient, call.value, head.grad_weights)
        self._through_softmax(grad_scores, weights, queries, first_key=span.start)
        self._grad_key.multiply(keys, self._rounded(grad_scores), call.query)

    def visit(self, results: Sequence[Any]) -> None:
        """Go through the call, and carry any corruption into `results`."""
        call, head = self._call, _LongHead()
        queries, keys = call.query.shape[1], call.key.shape[1]
        for block in self._scores.blocks:
            is_long = block.positions != slice(0, queries)
            self._visit_queries(block, results, head if is_long else None)
            if is_long and block.positions.stop == queries:
                for span in cut((1, 1), keys, queries, self._scores.needs):
                    self._visit_keys(block._replace(positions=span.positions), head)
                head = _LongHead()
        self._grad_key.write(results[1])
        self._grad_value.write(results[2])
        self._scores.end_matmuls()


def _softmax_columns(scores: Tensor, head: _LongHead, workspace: Workspace) -> Tensor:
    """Give some columns of a head's softmax, from the same columns of its input.

    A weight is `exp(score - top score) * top weight`. ELU's gradient is that very product. On a CPU
    it uses the same exponential as softmax, unlike `torch.exp`, so the weights keep their bits.
    That holds only for whole SIMD vectors, so each thread is given a whole number of them.
    """
    size = scores.numel()
    padded = [size + -size % (_VECTOR_ELEMENTS * torch.get_num_threads())]
    exponents, weights = (
        workspace.empty(name, padded, scores) for name in ("temporary", "weights")
    )
    # If a mask hides all the scores of a query, its top score is -Inf, and its weights are 0.
    top_scores = torch.cat(head.top_scores, 1).nan_to_num(torch.nan, torch.inf, 0.0)
    torch.sub(scores, top_scores, out=exponents[:size].view_as(scores))
    columns = weights[:size].view_as(scores).copy_(torch.cat(head.top_weights, 1))
    torch.ops.aten.elu_backward(weights, 1, 1, 1, False, exponents, grad_input=weights)
    return columns


def visit_backward(
    call: Attention, results: Sequence[Any], needs: AttentionNeeds, handle: Handle
) -> None:
    """Compute a backward kernel's matmuls again, and carry any corruption into its gradients.

    Args:
        call: The kernel's call.
        results: What the kernel returned: the gradients of the query, the key, the value and
            perhaps the bias. They are changed in place.
        needs: What the handlers need of the matmuls.
        handle: Called with each matmul and its phase. It may corrupt the matmul's output.
    """
    _Backward(Scores(call, needs, handle)).visit(results)
