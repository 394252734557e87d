"""The matmuls within a fused attention kernel, which torch never runs as separate operations.

Torch's kernel runs as usual. `dispatch.py` then has this module compute the kernel's matmuls again,
in FlashAttention's order, and pass each to the handlers: the objects through which tools such as
`inject` and `watch` receive matmuls. If a handler corrupts a product, only the elements of the
kernel's results that depend on it are overwritten. All other elements keep their bits.

In this file, "weights" are attention weights, the softmax of the scores. They are not parameters.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from stuckat.core.trace import FORWARD, GRAD_INPUTS
from stuckat.intercept.matmuls import Indices, Matmul, MatmulOutput, UnreachableError, operands_of
from stuckat.intercept.operations import base_name
from stuckat.intercept.torch_internals import Operation, argument_names, softmax_of_masked_rows

RowMask = Any  # booleans of shape (batch * heads, positions or 1), which mark rows of a result

_KERNELS = {
    f"_scaled_dot_product_{kind}{direction}"
    for kind in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
    for direction in ("", "_backward")
}
_MASKING_BIAS = -1e4  # An attention bias this low counts as a mask.
# A call with more attention weights than this does not save them. Its backward pass computes them
# again, and gets the same bits.
_MAX_SAVED_WEIGHTS = 1 << 22

# Each forward call's attention weights and corrupted rows, for its backward pass. The key is the
# storage of the call's logsumexp, which autograd keeps alive until then.
_saved_weights: WeakKeyDictionary[UntypedStorage, tuple[Tensor, RowMask]] = WeakKeyDictionary()


@functools.cache
def is_fused_attention(operation: Operation) -> bool:
    """Tell whether an operation is a fused attention kernel that we know, forward or backward."""
    return base_name(operation) in _KERNELS


def attention_phase(operation: Operation) -> str:
    """Say which pass a kernel is in. With no parameters, it has only gradients of inputs."""
    return GRAD_INPUTS if base_name(operation).endswith("_backward") else FORWARD


def _overwrite(target: Tensor | None, values: Tensor, rows: RowMask, elements: Indices) -> None:
    """Copy the corrupted parts of a recomputed result into the kernel's own result.

    Args:
        target: The kernel's result, (batch, heads, positions, features).
        values: The recomputed result, (batch * query heads, positions, features). Where several
            query heads share a head of keys and values, their gradients are summed.
        rows: The rows to copy whole.
        elements: Further elements to copy, as a (3, count) array with one column for each element's
            index in `values`.
    """
    if target is None:  # a gradient that nothing needs
        return
    batch, heads, *matrix_shape = target.shape
    sharing = len(values) // (batch * heads)
    values = values.view(batch, heads, sharing, *matrix_shape)
    values = values.sum(2) if sharing > 1 else values[:, :, 0]
    rows = (
        np.broadcast_to(rows, (len(rows), matrix_shape[0]))
        .reshape(batch, heads, sharing, -1)
        .any(2)
    )
    if rows.all():
        target.copy_(values)
        return
    target_elements = (*np.divmod(elements[0] // sharing, heads), *elements[1:])
    for indices in (rows.nonzero(), target_elements):
        if len(indices[0]):
            index = tuple(torch.from_numpy(axis).to(target.device) for axis in indices)
            target[index] = values[index].to(target.dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """One call of a fused attention kernel. Its tensors are (batch * heads, positions, features).

    Attributes:
        heads: The pair (batch size, number of query heads).
        query: The queries.
        key: The keys, repeated for each query head that shares them.
        value: The values, repeated likewise.
        scale: The factor on the scores, before the softmax.
        bias: The mask or bias that is added to the scores, in the shape that the kernel got.
        last_visible: With causal masking, the index of the last key that the first query sees.
        backward_inputs: In a backward call: the forward output, its gradient, and the logsumexp.
    """

    heads: tuple[int, int]
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None
    last_visible: int | None
    backward_inputs: tuple[Tensor, Tensor, Tensor] | None

    @classmethod
    def of(cls, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        """Read a kernel's call from its operation and arguments, or raise `UnreachableError`."""
        names = (name.removesuffix("_") for name in argument_names(operation))
        named = dict(zip(names, args, strict=False)) | kwargs
        if named.get("dropout_p"):
            raise UnreachableError(
                "its dropout is drawn within the kernel; run the model within "
                "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or without attention dropout"
            )
        query, key = named["query"], named["key"]
        if query.is_nested or query.dim() != 4 or not query.numel() or not key.numel():
            raise UnreachableError("operands that are not dense")

        def flat(name: str) -> Tensor:
            tensor: Tensor = named[name]
            if (sharing := query.shape[1] // tensor.shape[1]) > 1:
                tensor = tensor.repeat_interleave(sharing, 1)
            return tensor.flatten(0, 1)

        last_visible = None
        if named.get("is_causal"):
            # The GPU's flash kernel lines the last query up with the last key. The others line the
            # first query up with the first key.
            is_flash = base_name(operation).removesuffix("_backward").endswith("flash_attention")
            last_visible = key.shape[2] - query.shape[2] if is_flash else 0
        backward_inputs = None
        if "out" in named:
            backward_inputs = flat("out"), flat("grad_out"), named["logsumexp"]
        scale = named.get("scale")
        return cls(
            heads=query.shape[:2],
            query=flat("query"),
            key=flat("key"),
            value=flat("value"),
            scale=query.shape[3] ** -0.5 if scale is None else scale,
            bias=named.get("attn_mask", named.get("attn_bias")),
            last_visible=last_visible,
            backward_inputs=backward_inputs,
        )

    def _affected_queries(self, elements: Indices, weighted: Tensor) -> RowMask:
        """Mark the queries that some corrupted scores affect.

        Args:
            elements: A (3, count) array, with a column (head, query, key) for each corrupted score.
            weighted: A tensor of the scores' shape, which is 0 wherever a mask has hidden a score.
        """
        head, query, key = elements
        is_visible = np.ones(len(head), np.bool_)
        if self.last_visible is not None:
            is_visible = key <= query + self.last_visible
        if self.bias is not None:
            # A mask hides a score, unless corruption has made the score large enough to outweigh
            # it.
            index = [torch.from_numpy(axis).to(weighted.device) for axis in elements]
            bias = self.bias.expand(*self.heads, *weighted.shape[1:])
            hidden = (
                bias[index[0] // self.heads[1], index[0] % self.heads[1], *index[1:]]
                <= _MASKING_BIAS
            )
            is_visible &= ~(hidden & (weighted[*index] == 0)).numpy(force=True)
        rows = np.zeros(self.query.shape[:2], np.bool_)
        rows[head[is_visible], query[is_visible]] = True
        return rows

    def visit(self, results: Sequence[Any], handle: Callable[[Matmul, str], None]) -> None:
        """Compute the kernel's matmuls again, and carry any corruption of them into its results.

        Args:
            results: What the kernel returned. These tensors are changed in place.
            handle: Called with each matmul and its phase. It may corrupt the matmul's output.
        """
        narrow = self.query.dtype
        wide = torch.promote_types(narrow, torch.float32)  # The kernel never rounds its scores.

        def product(
            a: Tensor, b: Tensor, phase: str, dtype: torch.dtype = narrow
        ) -> tuple[Tensor, Indices]:
            result, changes = torch.bmm(a.to(dtype), b.to(dtype)), [np.zeros((3, 0), np.int64)]
            handle(Matmul(*operands_of(a, b), MatmulOutput(tensor=result, changes=changes)), phase)
            return result, np.hstack(changes)

        saved = None
        if self.backward_inputs is not None:
            logsumexp = self.backward_inputs[2]
            saved = _saved_weights.pop(logsumexp.untyped_storage(), None)
        if saved is None:
            scores, changed = product(self.query, self.key.mT, FORWARD, wide)
            weights = self._softmax(scores)
            saved = weights, self._affected_queries(changed, weights)
        weights, rows = saved
        if self.backward_inputs is None:  # The forward pass returns the output and the logsumexp.
            is_small = weights.numel() <= _MAX_SAVED_WEIGHTS
            if torch.is_grad_enabled() and results[1] is not None and is_small:
                _saved_weights[results[1].untyped_storage()] = saved
            output, changed = product(weights.to(narrow), self.value, FORWARD)
            _overwrite(results[0], output, rows, changed)
            return
        # The backward pass returns the gradients of the query, the key and the value. One corrupted
        # query changes the gradients of all the keys and values of its head.
        output, gradient, _ = self.backward_inputs
        grad_value, changed = product(weights.to(narrow).mT, gradient, GRAD_INPUTS)
        _overwrite(results[2], grad_value, rows.any(1, keepdims=True), changed)
        grad_scores, changed = product(gradient, self.value.mT, GRAD_INPUTS, wide)
        grad_scores.sub_((gradient.to(wide) * output).sum(-1, keepdim=True)).mul_(weights)
        rows |= self._affected_queries(changed, grad_scores)
        if self.last_visible is not None:
            grad_scores.tril_(self.last_visible)
        if len(results) > 3:  # the bias's gradient
            _overwrite(results[3], grad_scores, rows, changed[:, :0])
        grad_scores = grad_scores.mul_(self.scale).to(narrow)
        grad_query, changed = product(grad_scores, self.key, GRAD_INPUTS)
        _overwrite(results[0], grad_query, rows, changed)
        grad_key, changed = product(grad_scores.mT, self.query, GRAD_INPUTS)
        _overwrite(results[1], grad_key, rows.any(1, keepdims=True), changed)

    def _softmax(self, scores: Tensor) -> Tensor:
        scores *= self.scale
        if self.bias is not None:
            scores.view(*self.heads, *scores.shape[1:]).add_(self.bias)
        if self.last_visible is not None:
            # A kernel overwrites the scores of later keys, so not even a NaN there may survive.
            scores.tril_(self.last_visible)
            scores += scores.new_full(scores.shape[1:], -torch.inf).triu_(self.last_visible + 1)
        return scores.softmax(-1) if self.bias is None else softmax_of_masked_rows(scores, -1)
