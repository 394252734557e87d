"""The matmuls within fused attention.

Torch's kernel runs as usual. We compute its products again, as FlashAttention orders them, and show
each to the handlers. Of the kernel's results, only those that a corrupted product reaches change.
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
from stuckat.intercept.matmuls import Indices, Matmul, Output, UnreachableError, operands_of
from stuckat.intercept.operations import base_name
from stuckat.intercept.torch_internals import Operation, argument_names, softmax_of_masked_rows

Marks = Any  # an array of booleans: (batch * heads, positions or 1)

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
_HIDING = -1e4  # a bias this low is a mask
_MOST_KEPT = 1 << 22  # weights of one call; more are computed again, to the same bits

# For the backward pass, by the memory of the logsumexp that autograd keeps for it.
_kept: WeakKeyDictionary[UntypedStorage, tuple[Tensor, Marks]] = WeakKeyDictionary()


@functools.cache
def is_fused_attention(operation: Operation) -> bool:
    return base_name(operation) in _KERNELS


def attention_phase(operation: Operation) -> str:
    """Attention has no weights, so all of its backward pass is for its inputs."""
    return GRAD_INPUTS if base_name(operation).endswith("_backward") else FORWARD


def _overwrite(target: Tensor | None, values: Tensor, rows: Marks, elements: Indices) -> None:
    """Replace some rows, and some further elements, of (batch, heads, positions, features).

    Heads that share their keys and values add their gradients.
    """
    if target is None:  # a gradient that nothing needs
        return
    count, heads, *sides = target.shape
    sharing = len(values) // (count * heads)
    values = values.view(count, heads, sharing, *sides)
    values = values.sum(2) if sharing > 1 else values[:, :, 0]
    rows = np.broadcast_to(rows, (len(rows), sides[0])).reshape(count, heads, sharing, -1).any(2)
    if rows.all():
        target.copy_(values)
        return
    others = (*np.divmod(elements[0] // sharing, heads), *elements[1:])
    for indices in (rows.nonzero(), others):
        if len(indices[0]):
            where = tuple(torch.from_numpy(axis).to(target.device) for axis in indices)
            target[where] = values[where].to(target.dtype)


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """One call of a kernel. Tensors are (batch * heads, positions, features)."""

    heads: tuple[int, int]  # batch, heads
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    bias: Tensor | None
    last_visible: int | None  # with causal masking: the last key that the first query sees
    given: tuple[Tensor, Tensor, Tensor] | None  # backward: the output, its gradient, and logsumexp

    @classmethod
    def of(cls, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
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

        at_the_end = base_name(operation).removesuffix("_backward").endswith("flash_attention")
        scale = named.get("scale")
        return cls(
            heads=query.shape[:2],
            query=flat("query"),
            key=flat("key"),
            value=flat("value"),
            scale=query.shape[3] ** -0.5 if scale is None else scale,
            bias=named.get("attn_mask", named.get("attn_bias")),
            last_visible=(key.shape[2] - query.shape[2]) * at_the_end
            if named.get("is_causal")
            else None,
            given=(flat("out"), flat("grad_out"), named["logsumexp"]) if "out" in named else None,
        )

    def _rows(self, elements: Indices, weighted: Tensor) -> Marks:
        """Mark the queries that see any of these scores. `weighted` is 0 where a mask hid one."""
        head, query, key = elements
        seen = np.ones(len(head), np.bool_)
        if self.last_visible is not None:
            seen = key <= query + self.last_visible
        if self.bias is not None:  # a mask hides a score unless that has overcome it
            at = [torch.from_numpy(axis).to(weighted.device) for axis in elements]
            bias = self.bias.expand(*self.heads, *weighted.shape[1:])
            hidden = bias[at[0] // self.heads[1], at[0] % self.heads[1], *at[1:]] <= _HIDING
            seen &= ~(hidden & (weighted[*at] == 0)).numpy(force=True)
        rows = np.zeros(self.query.shape[:2], np.bool_)
        rows[head[seen], query[seen]] = True
        return rows

    def visit(self, results: Sequence[Any], handle: Callable[[Matmul, str], None]) -> None:
        """Give `handle` each matmul and its phase, and carry its changes into the results."""
        narrow = self.query.dtype
        wide = torch.promote_types(narrow, torch.float32)  # scores never leave the accumulators

        def product(
            a: Tensor, b: Tensor, phase: str, kind: torch.dtype = narrow
        ) -> tuple[Tensor, Indices]:
            result, changes = torch.bmm(a.to(kind), b.to(kind)), [np.zeros((3, 0), np.int64)]
            handle(Matmul(*operands_of(a, b), Output(tensor=result, changes=changes)), phase)
            return result, np.hstack(changes)

        if self.given is None or (kept := _kept.pop(self.given[2].untyped_storage(), None)) is None:
            scores, changed = product(self.query, self.key.mT, FORWARD, wide)
            weights = self._softmax(scores)
            kept = weights, self._rows(changed, weights)
        weights, rows = kept
        if self.given is None:
            if torch.is_grad_enabled() and results[1] is not None and weights.numel() <= _MOST_KEPT:
                _kept[results[1].untyped_storage()] = kept
            output, changed = product(weights.to(narrow), self.value, FORWARD)
            _overwrite(results[0], output, rows, changed)
            return
        output, gradient, _ = self.given
        of_value, changed = product(weights.to(narrow).mT, gradient, GRAD_INPUTS)
        _overwrite(results[2], of_value, rows.any(1, keepdims=True), changed)
        of_scores, changed = product(gradient, self.value.mT, GRAD_INPUTS, wide)
        of_scores.sub_((gradient.to(wide) * output).sum(-1, keepdim=True)).mul_(weights)
        rows |= self._rows(changed, of_scores)
        if self.last_visible is not None:
            of_scores.tril_(self.last_visible)
        if len(results) > 3:  # the bias's gradient
            _overwrite(results[3], of_scores, rows, changed[:, :0])
        of_scores = of_scores.mul_(self.scale).to(narrow)
        of_query, changed = product(of_scores, self.key, GRAD_INPUTS)
        _overwrite(results[0], of_query, rows, changed)
        of_key, changed = product(of_scores.mT, self.query, GRAD_INPUTS)
        _overwrite(results[1], of_key, rows.any(1, keepdims=True), changed)

    def _softmax(self, scores: Tensor) -> Tensor:
        scores *= self.scale
        if self.bias is not None:
            scores.view(*self.heads, *scores.shape[1:]).add_(self.bias)
        if self.last_visible is not None:  # a kernel overwrites these, whatever they hold
            scores.tril_(self.last_visible)
            scores += scores.new_full(scores.shape[1:], -torch.inf).triu_(self.last_visible + 1)
        return scores.softmax(-1) if self.bias is None else softmax_of_masked_rows(scores, -1)
