"""The matmuls within fused attention.

Torch's kernel runs as usual. We compute its products again on the faulty chip, as FlashAttention
orders them, and replace only the results that a changed product reaches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from stuckat.core.trace import PHASES
from stuckat.injector.trace_matmuls import UnreachableError, base_name

# It takes (batch, m, k), (batch, k, n) and a phase; it gives their product in FP32 or wider, and
# marks the elements that a fault changed.
Product = Callable[[Tensor, Tensor, str], tuple[Tensor, Tensor]]

_FORWARD, _GRAD_INPUTS, _ = PHASES
_KERNELS = {
    f"_scaled_dot_product_{kind}{direction}"
    for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for direction in ("", "_backward")
}


def is_fused_attention(operation: Any) -> bool:
    return operation._overloadname == "default" and base_name(operation) in _KERNELS


def _overwrite(target: Tensor, values: Tensor, changed: Tensor) -> None:
    """Heads that share their keys and values add their gradients."""
    groups = (*target.shape[:2], -1, *target.shape[2:])
    values, changed = values.view(groups), changed.expand(values.shape).reshape(groups)
    if values.shape[2] > 1:
        values, changed = values.sum(2, keepdim=True), changed.any(2, keepdim=True)
    target.copy_(torch.where(changed[:, :, 0], values[:, :, 0].to(target.dtype), target))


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
    given: tuple[Tensor, Tensor] | None  # in the backward pass: the output, and its gradient

    @classmethod
    def of(cls, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        names = (argument.name.removesuffix("_") for argument in operation._schema.arguments)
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
            last_visible=(key.shape[2] - query.shape[2]) * at_the_end if named.get("is_causal") else None,
            given=(flat("out"), flat("grad_out")) if "out" in named else None,
        )

    def _weights(self, product: Product) -> tuple[Tensor, Tensor]:
        """Give the softmax, and mark the queries whose row of it changed."""
        scores, changed = product(self.query, self.key.mT, _FORWARD)
        scores *= self.scale
        if self.bias is not None:
            scores.view(*self.heads, *scores.shape[1:]).add_(self.bias)
        if self.last_visible is not None:  # a kernel overwrites these, whatever they hold
            scores.tril_(self.last_visible)
            scores += scores.new_full(scores.shape[1:], -torch.inf).triu_(self.last_visible + 1)
        changed &= scores != -torch.inf
        softmax = torch.softmax if self.bias is None else torch._safe_softmax
        return softmax(scores, -1), changed.any(-1, keepdim=True)

    def strike(self, results: Sequence[Any], product: Product) -> None:
        """Change the kernel's results where they lie."""
        weights, rows = self._weights(product)
        narrow = weights.to(self.query.dtype)
        if self.given is None:
            output, changed = product(narrow, self.value, _FORWARD)
            _overwrite(results[0], output, changed | rows)
            return
        output, gradient = self.given
        of_value, changed = product(narrow.mT, gradient, _GRAD_INPUTS)
        _overwrite(results[2], of_value, changed | rows.any(1, keepdim=True))
        of_scores, changed = product(gradient, self.value.mT, _GRAD_INPUTS)
        of_scores -= (gradient.to(weights.dtype) * output).sum(-1, keepdim=True)
        of_scores *= weights
        if self.last_visible is not None:
            of_scores.tril_(self.last_visible)
            changed.tril_(self.last_visible)
        rows = rows | changed.any(-1, keepdim=True)
        if len(results) > 3 and results[3] is not None:  # the bias's gradient
            _overwrite(results[3], of_scores, rows)
        narrow = of_scores.to(self.query.dtype)
        of_query, changed = product(narrow, self.key, _GRAD_INPUTS)
        _overwrite(results[0], of_query * self.scale, changed | rows)
        of_key, changed = product(narrow.mT, self.query, _GRAD_INPUTS)
        _overwrite(results[1], of_key * self.scale, changed | rows.any(1, keepdim=True))
