"""The scores and weights of a block of attention, and the queries that their corruption affects."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from stuckat.core.trace import FORWARD
from stuckat.intercept.attention.blocks import Block, ChosenRows, Workspace, cut
from stuckat.intercept.attention.kernels import Attention, at_least_fp32
from stuckat.intercept.devices import sent_to
from stuckat.intercept.handler import AttentionNeeds
from stuckat.intercept.matmuls import Indices, Matmul, MatmulOutput, WholeMatmul, operands_of

Handle = Callable[[Matmul, str], None]  # takes a matmul and its phase, and may corrupt its output
# An operand of a matmul that is in parts: the tensor, or a function that computes it in pieces.
WholeOperand = Tensor | Callable[[], Iterable[Tensor]]

NO_ELEMENTS: Indices = np.zeros((3, 0), np.int64)
_MASKING_BIAS = -1e4  # An attention bias this low counts as a mask.


class Weights(NamedTuple):
    """A block's attention weights.

    Attributes:
        values: (matrices, queries, keys), or compact if only some rows were chosen.
        affected: (matrices, queries, 1): marks the queries with a corrupted score that counts. It
            may be None if there are none.
    """

    values: Tensor
    affected: Tensor | None


# The weights of small forward calls, for their backward passes. The key is the storage of the
# call's logsumexp, which autograd keeps alive until then.
saved_weights: WeakKeyDictionary[UntypedStorage, Weights] = WeakKeyDictionary()


class Scores:
    """One run through the scores of a call, which must take `blocks` in order.

    Args:
        call: The kernel's call.
        needs: What the handlers need of its matmuls.
        handle: Is given each matmul, or each part of one.
        is_repeat: As in `WholeMatmul`.

    Attributes:
        blocks: The call's queries, in blocks.
        workspace: Holds the running block's tensors, so a block must be done with before the next.
        whole: The matmul that computes the scores, if it is in parts.
    """

    def __init__(
        self, call: Attention, needs: AttentionNeeds, handle: Handle, *, is_repeat: bool = False
    ) -> None:
        self.call, self.needs, self._handle, self._is_repeat = call, needs, handle, is_repeat
        queries, keys = call.query.shape[1], call.key.shape[1]
        self.blocks = cut(call.heads, queries, keys, needs)
        self.workspace = Workspace()
        self._wholes: list[WholeMatmul] = []
        self.whole = self.begin_matmul(queries, keys, call.query, call.key)

    def close(self) -> None:
        """Let the run's tensors be freed at once, and not at the next collection of garbage.

        The functions in a matmul's `pieces` refer back to the run, which makes a cycle.
        """
        for whole in self._wholes:
            whole.pieces.clear()

    def begin_matmul(self, m: int, n: int, *operands: WholeOperand) -> WholeMatmul | None:
        """Describe one of the call's matmuls, whose results are m x n, if the call is in blocks."""
        if self.blocks[0].is_everything:
            return None

        def pieces_of(operand: WholeOperand) -> Callable[[], Iterable[Tensor]]:
            return (lambda: [operand]) if isinstance(operand, Tensor) else operand

        pieces = list(map(pieces_of, operands))
        whole = WholeMatmul((len(self.call.query), m, n), pieces, self._is_repeat)
        self._wholes.append(whole)
        return whole

    def end_matmuls(self) -> None:
        """Tell the handlers that the matmuls have ended, in the order in which they began."""
        for whole in self._wholes:
            for report in whole.on_end:
                report()
        self.close()

    def repeated(self) -> "closing[Scores]":
        """Begin another run through the same call, for a `with` block."""
        return closing(Scores(self.call, self.needs, self._handle, is_repeat=True))

    def show(
        self,
        block: Block,
        whole: WholeMatmul | None,
        phase: str,
        operands: tuple[Tensor, Tensor],
        product: Tensor,
        *,
        has_gaps: bool = False,
    ) -> Indices:
        """Give a block of a matmul to the handlers, and return the elements that they changed."""
        changes: list[Indices] = []
        out = MatmulOutput(product, changes=changes, has_gaps=has_gaps)
        self._handle(Matmul(*operands_of(*operands), out, block.within(whole)), phase)
        return changes[0] if len(changes) == 1 else np.hstack([NO_ELEMENTS, *changes])

    def spread(self, name: str, compact: Tensor, block: Block, chosen: ChosenRows) -> Tensor:
        """Put the chosen rows into a tensor of the workspace, whose other rows are left unset."""
        shape = len(compact), block.positions.stop - block.positions.start, compact.shape[2]
        return chosen.spread(compact, self.workspace.empty(name, shape, compact))

    def rounded(self, operand: Tensor) -> Tensor:
        """Round weights, or the gradient of the scores, as the kernel does before it uses them."""
        if operand.dtype is self.call.query.dtype:
            return operand
        return self.workspace.empty("rounded", operand.shape, self.call.query).copy_(operand)

    def compute(self, block: Block, chosen: ChosenRows | None = None) -> tuple[Tensor, Indices]:
        """Compute a block's products of queries and keys, and let the handlers corrupt them.

        Returns:
            The products, compact if rows are `chosen`, and the block's elements that were changed.
        """
        operands = query, key = block.rows_of(self.call.query), block.matrices_of(self.call.key).mT
        if chosen is None:
            scores = self.workspace.product("scores", *map(at_least_fp32, operands))
            return scores, self.show(block, self.whole, FORWARD, operands, scores)
        compact = self.workspace.product("compact", *map(at_least_fp32, (chosen.take(query), key)))
        scores = self.spread("scores", compact, block, chosen)
        changed = self.show(block, self.whole, FORWARD, operands, scores, has_gaps=True)
        return chosen.take_into(compact, scores), changed

    def scale_and_mask(
        self, scores: Tensor, block: Block, keys: slice, chosen: ChosenRows | None = None
    ) -> Tensor:
        """Turn the products of a block's queries with some keys into softmax's input, in place."""
        call = self.call
        scores.mul_(call.scale)
        if call.bias is not None:
            bias = block.of_result(call.bias)[..., keys]
            if chosen is None:
                scores.view(bias.shape).add_(bias)
            else:
                heads = bias.shape[1]
                scores.add_(bias[chosen.matrices // heads, chosen.matrices % heads, chosen.rows])
        if call.last_visible is None:
            return scores
        # A kernel overwrites the scores of later keys, so not even a NaN there may survive.
        diagonal = call.last_visible + block.positions.start - keys.start
        if chosen is None:
            later = self.workspace.empty("temporary", scores.shape[1:], scores).fill_(-torch.inf)
            return scores.tril_(diagonal).add_(later.triu_(diagonal + 1))
        columns = torch.arange(scores.shape[2], device=scores.device)
        return scores.masked_fill_(columns > (chosen.rows + diagonal)[..., None], -torch.inf)

    def weights_of(
        self, scores: Tensor, changed: Indices, block: Block, chosen: ChosenRows | None = None
    ) -> Weights:
        """Take the softmax of what `compute` returned. This leaves its input in `scores`."""
        self.scale_and_mask(scores, block, slice(0, None), chosen)
        weights = spread = self.workspace.empty("weights", scores.shape, scores)
        torch.softmax(scores, -1, out=weights)
        if self.call.bias is not None:  # If a mask hides all of a row, its weights are 0, not NaN.
            weights.masked_fill_(scores.amax(-1, keepdim=True).isneginf(), 0)
            spread = self.spread("scores", weights, block, chosen) if chosen else weights
        return Weights(weights, self.affected_queries(block, changed, spread))

    def rounded_weights(self) -> Iterator[Tensor]:
        """Yield the weights of every block in a repeated run, as the next matmul reads them."""
        with self.repeated() as again:
            for block in again.blocks:
                yield again.rounded(again.weights_of(*again.compute(block), block).values)

    def affected_queries(self, block: Block, changed: Indices, weighted: Tensor) -> Tensor | None:
        """Mark a block's queries that some corrupted scores affect, as `Weights.affected` does.

        Args:
            block: The block.
            changed: A (3, count) array, with a column (matrix, query, key) for each of the block's
                corrupted scores.
            weighted: A tensor of the block's scores' shape, which is 0 wherever a mask has hidden a
                score. Its values are read only if the call has a bias.
        """
        call, length = self.call, block.positions.stop - block.positions.start
        if call.last_visible is not None:
            last_keys = changed[1] + (block.positions.start + call.last_visible)
            changed = changed[:, changed[2] <= last_keys]
        if not changed.size:
            return None
        shape, device = (weighted.shape[0], length, 1), weighted.device
        if call.bias is None:
            is_affected = np.zeros(shape, np.bool_)
            is_affected[changed[0], changed[1]] = True
            return sent_to(device, torch.from_numpy(is_affected))
        # A mask hides a score, unless corruption has made the score large enough to outweigh it.
        matrix, query, key = sent_to(device, torch.from_numpy(changed))
        bias = block.of_result(call.bias)
        is_masked = (
            bias[matrix // bias.shape[1], matrix % bias.shape[1], query, key] <= _MASKING_BIAS
        )
        is_hidden = is_masked & (weighted[matrix, query, key] == 0)
        counts = torch.zeros(shape, dtype=torch.int32, device=device)
        counts.view(-1).index_add_(0, matrix * length + query, (~is_hidden).int())
        return counts > 0
