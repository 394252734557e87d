"""Telling which of torch's functions multiply data by a weight, outside torch's own layers.

A mixture's experts, its router and a tied output layer call `F.linear`, `bmm`, `einsum` or a
grouped matmul themselves, on a parameter or on something that they have made from one.
"""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from stuckat.intercept.layers import Layer
from stuckat.intercept.torch_internals import tensors_in

Part = tuple[int | slice, ...]  # an index that picks one expert's share of a tensor

CONVOLUTIONS = tuple(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in "123")
GROUPED = ("_grouped_mm", "grouped_mm_fallback")  # torch's, and Hugging Face's stand-in for it
# The functions that multiply, each with the position of its bias among the arguments.
BIAS_POSITIONS: dict[str, int | None] = {
    **dict.fromkeys(("matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "mm", "bmm", "mv")),
    **dict.fromkeys(("einsum", "tensordot", "inner", "linalg_multi_dot", *GROUPED)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 0),
    **dict.fromkeys(("linear", *CONVOLUTIONS), 2),
    "bilinear": 3,
    "multi_head_attention_forward": None,
}
# These multiply within one kernel or in place, so there is no call to round around.
_UNROUNDABLE = re.compile(
    r"(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|(addmm|baddbmm|addbmm|addmv)_|_sparse_(add)?mm|conv_tbc"
)
_LOOKUPS = ("__getitem__", "index_select", "gather")
_GIVING_DATA = re.compile(r"new_|embedding")
_ROUTER = re.compile(r"(router|gate|gating)$", re.IGNORECASE)


def is_unroundable(function: Any, name: str) -> bool:
    """Another library's own operation is taken to multiply by any matrix that it is given."""
    return bool(_UNROUNDABLE.fullmatch(name)) or (
        str(getattr(function, "__module__", "")).startswith("torch._ops.")
        and not function.__module__.endswith((".aten", ".fsdp", "c10d", "c10d_functional"))
    )


def routers_among(layers: Sequence[Layer]) -> list[Layer]:
    """Give the bare matrices that are named as a router is, and have experts beside them."""
    beside_experts = {
        layer.name.rpartition(".")[0]
        for layer in layers
        if "experts" in layer.kinds or "expert" in layer.name.rpartition(".")[2]
    }
    return [
        layer
        for layer in layers
        if layer.operation == "matrices"
        and layer.name.rpartition(".")[0] in beside_experts
        and (_ROUTER.search(layer.name) or _ROUTER.search(type(layer.module).__name__))
    ]


def grouped_parts(a: Tensor, b: Tensor, offsets: Tensor | None) -> list[list[Part]]:
    """Give each expert's part of A, of B and of the result of a grouped matmul.

    The offsets cut whichever axis has no group of its own.
    """
    if offsets is None:
        return [[(group,) for group in range(len(a))]] * 3
    spans = [slice(*ends) for ends in itertools.pairwise([0, *offsets.tolist()])]
    groups: list[Part] = [(group,) for group in range(len(spans))]
    rows: list[Part] = [(span,) for span in spans]
    columns: list[Part] = [(slice(None), span) for span in spans]
    if b.dim() == 3:
        return [rows, groups, rows]
    return [groups, columns, columns] if a.dim() == 3 else [columns, rows, groups]


class Weights:
    """The parameters, and the tensors that a forward pass has made from them without any data:
    slices, casts, transposes, and products with a mask or with each other."""

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        self._buffers = {id(buffer): buffer for buffer in buffers}
        self._derived: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._derived

    def are_among(self, values: Iterable[Any]) -> bool:
        """Look through a function's arguments. Most hold no weight, and this must be quick then."""
        for value in values:
            kind = type(value)
            if kind is Tensor:
                if self._derived and id(value) in self._derived:
                    return True
            elif kind is tuple or kind is list:
                if self.are_among(value):
                    return True
            elif isinstance(value, Tensor) and value in self:
                return True
        return False

    def is_data(self, tensor: Tensor) -> bool:
        is_neutral = tensor in self or id(tensor) in self._buffers
        return not is_neutral and tensor.is_floating_point() and tensor.dim() > 0

    def has_matrix(self, tensors: Iterable[Tensor]) -> bool:
        return any(tensor in self and tensor.dim() > 1 for tensor in tensors)

    def follow(self, name: str, tensors: Sequence[Tensor], result: Any) -> None:
        """Note whether the result of a function that was given some weight is a weight too."""
        # Rows of a table are data, but one expert's matrix in a stack of them is a weight.
        looks_up = name in _LOOKUPS and len(tensors) > 1 and tensors[0].dim() < 3
        sources = tensors[:1] if name in ("to", "type_as", "expand_as", "view_as") else tensors
        is_weight = any(tensor in self for tensor in sources) and not (
            looks_up or _GIVING_DATA.match(name) or any(map(self.is_data, sources))
        )
        for tensor in tensors_in(result):
            if is_weight:
                self._derived[id(tensor)] = tensor
            else:  # a function that works in place may have mixed data in
                self._derived.pop(id(tensor), None)
