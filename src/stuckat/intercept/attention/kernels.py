"""Reading a call of one of torch's fused attention kernels, and changing its results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stuckat.core.trace import FORWARD, GRAD_INPUTS
from stuckat.intercept.devices import sent_to
from stuckat.intercept.matmuls import Indices, UnreachableError
from stuckat.intercept.operations import base_name
from stuckat.intercept.torch_internals import Operation, argument_names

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


@functools.cache
def is_fused_attention(operation: Operation) -> bool:
    """Tell whether an operation is a fused attention kernel that we know, forward or backward."""
    return base_name(operation) in _KERNELS


def attention_phase(operation: Operation) -> str:
    """Say which pass a kernel is in. With no parameters, it has only gradients of inputs."""
    return GRAD_INPUTS if base_name(operation).endswith("_backward") else FORWARD


@functools.cache
def _plain_argument_names(operation: Operation) -> list[str]:
    return [name.removesuffix("_") for name in argument_names(operation)]


@functools.lru_cache(maxsize=64)
def _shared_heads(query_heads: int, key_heads: int, device: torch.device) -> Tensor:
    """List the head of keys and values that each query head uses."""
    return sent_to(device, torch.from_numpy(np.arange(query_heads) // (query_heads // key_heads)))


@dataclass(eq=False)
class Attention:
    """One call of a fused attention kernel.

    Its properties are (matrices, positions, features), with a matrix for each query head of each
    sequence. They may be copies, so they are made only on demand.

    Attributes:
        arguments: The kernel's arguments by name, where a tensor is (batch, heads, positions, ...).
        heads: The pair (batch size, number of query heads).
        scale: The factor on the scores, before the softmax.
        bias: The mask or bias that is added to the scores, as (batch, heads, queries, keys).
        last_visible: With causal masking, the index of the last key that the first query sees.
    """

    arguments: dict[str, Any]
    heads: tuple[int, int]
    scale: float
    bias: Tensor | None
    last_visible: int | None

    @classmethod
    def of(cls, operation: Operation, args: Sequence[Any], kwargs: dict[str, Any]) -> Self:
        """Read a kernel's call from its operation and arguments, or raise `UnreachableError`."""
        named = dict(zip(_plain_argument_names(operation), args, strict=False)) | kwargs
        if named.get("dropout_p"):
            raise UnreachableError(
                "its dropout is drawn within the kernel; run the model within "
                "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or without attention dropout"
            )
        query, key = named["query"], named["key"]
        if query.is_nested or query.dim() != 4 or not query.numel() or not key.numel():
            raise UnreachableError("operands that are not dense")

        last_visible = None
        if named.get("is_causal"):
            # The GPU's flash kernel lines the last query up with the last key. The others line the
            # first query up with the first key.
            is_flash = base_name(operation).removesuffix("_backward").endswith("flash_attention")
            last_visible = key.shape[2] - query.shape[2] if is_flash else 0
        scale, bias = named.get("scale"), named.get("attn_mask", named.get("attn_bias"))
        return cls(
            arguments=named,
            heads=(query.shape[0], query.shape[1]),
            scale=query.shape[3] ** -0.5 if scale is None else scale,
            bias=None if bias is None else bias.expand(*query.shape[:3], key.shape[2]),
            last_visible=last_visible,
        )

    def _flat(self, name: str) -> Tensor:
        tensor: Tensor = self.arguments[name]
        if tensor.shape[1] < self.heads[1]:
            shared = _shared_heads(self.heads[1], tensor.shape[1], tensor.device)
            tensor = tensor.index_select(1, shared)
        return tensor.flatten(0, 1)

    @functools.cached_property
    def query(self) -> Tensor:
        """The queries."""
        return self._flat("query")

    @functools.cached_property
    def key(self) -> Tensor:
        """The keys, repeated for each query head that shares them."""
        return self._flat("key")

    @functools.cached_property
    def value(self) -> Tensor:
        """The values, repeated as the keys are."""
        return self._flat("value")

    @functools.cached_property
    def backward_inputs(self) -> tuple[Tensor, Tensor, Tensor] | None:
        """In a backward call: the forward output, its gradient, and the logsumexp."""
        if "out" not in self.arguments:
            return None
        return self._flat("out"), self._flat("grad_out"), self.arguments["logsumexp"]


def at_least_fp32(operand: Tensor) -> Tensor:
    """Convert to the type of the scores and their gradients, which the kernel never rounds."""
    return operand.float() if operand.element_size() < 4 else operand


def overwrite(target: Tensor, values: Tensor, rows: Tensor | None, elements: Indices) -> None:
    """Copy the corrupted parts of a recomputed result into the kernel's own result.

    Args:
        target: The kernel's result, or a block of it, as (batch, heads, positions, features).
        values: The recomputed result, (matrices, positions, features). Where several query heads
            share a head of keys and values, their gradients are summed.
        rows: Marks the rows to copy whole, as (matrices, positions or 1, 1). None marks no row.
        elements: Further elements to copy, as a (3, count) array with one column for each element's
            index in `values`.
    """
    if rows is None and not elements.size:
        return
    batch, heads = target.shape[:2]
    if (sharing := values.shape[0] // (batch * heads)) > 1:
        values = torch.unflatten(values, 0, (-1, sharing)).sum(1)
        rows = None if rows is None else torch.unflatten(rows, 0, (-1, sharing)).any(1)
    values = values.view_as(target)
    if rows is not None:
        torch.where(rows.view(batch, heads, -1, 1), values, target, out=target)
    if elements.size:
        matrix, row, column = elements
        positions = np.array([*np.divmod(matrix // sharing, heads), row, column])
        index = sent_to(target.device, torch.from_numpy(positions)).unbind()
        target[index] = values[index]
