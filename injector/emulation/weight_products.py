"""Recognises the torch functions that multiply data by a weight outside torch's standard layers.

In a mixture of experts, the experts and the router call `F.linear`, `bmm`, `einsum` or a grouped
matmul themselves, and so does a tied output layer. They pass a parameter, or a slice or cast of
one. `handler.py` uses this module's tables and its `WeightTracker` to find those products, so that
it can round them too.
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

CONVOLUTIONS = (
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
)
GROUPED = ("_grouped_mm", "grouped_mm_fallback")  # torch's, and Hugging Face's stand-in for it
# The functions that multiply matrices. Each maps to the position of its bias argument, or to None.
BIAS_POSITIONS: dict[str, int | None] = {
    **dict.fromkeys(("matmul", "__matmul__", "__rmatmul__", "linalg_matmul", "mm", "bmm", "mv")),
    **dict.fromkeys(("einsum", "tensordot", "inner", "linalg_multi_dot", *GROUPED)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), 0),
    **dict.fromkeys(("linear", *CONVOLUTIONS), 2),
    "bilinear": 3,
    "multi_head_attention_forward": None,
}
# These multiply within a larger kernel or in place, so their products cannot be rounded.
_UNROUNDABLE = re.compile(
    r"(lstm|gru|rnn_tanh|rnn_relu)(_cell)?|(addmm|baddbmm|addbmm|addmv)_|_sparse_(add)?mm|conv_tbc"
)
_LOOKUPS = ("__getitem__", "index_select", "gather")
_RETURNS_DATA = re.compile(r"new_|embedding")  # These take a weight, but do not return one.
_ROUTER = re.compile(r"(router|gate|gating)$", re.IGNORECASE)


def is_unroundable(function: Any, name: str) -> bool:
    """Tell whether a function, called `name`, may multiply by a weight where we cannot round.

    A custom operation from another library is assumed to multiply by any matrix that it is given.
    """
    if _UNROUNDABLE.fullmatch(name):
        return True
    namespace = str(getattr(function, "__module__", ""))
    is_built_in = namespace.endswith((".aten", ".fsdp", "c10d", "c10d_functional"))
    return namespace.startswith("torch._ops.") and not is_built_in


def routers_among(layers: Sequence[Layer]) -> list[Layer]:
    """Find the routers of mixtures of experts among a model's layers.

    A router holds a bare weight matrix, has the same parent module as the experts, and has a name
    or a class that ends in "router", "gate" or "gating".
    """
    parents_of_experts = {
        layer.name.rpartition(".")[0]
        for layer in layers
        if "experts" in layer.kinds or "expert" in layer.name.rpartition(".")[2]
    }
    return [
        layer
        for layer in layers
        if layer.operation == "matrices"
        and layer.name.rpartition(".")[0] in parents_of_experts
        and (_ROUTER.search(layer.name) or _ROUTER.search(type(layer.module).__name__))
    ]


def grouped_parts(a: Tensor, b: Tensor, offsets: Tensor | None) -> list[list[Part]]:
    """Split the tensors of a grouped matmul by expert.

    Args:
        a: The left operand. If it is 3-D, its first axis is the experts.
        b: The right operand, likewise.
        offsets: Where each expert's share of a 2-D operand ends. It is None if both are 3-D.

    Returns:
        Three lists, for A, B and the result, each with an index for every expert's part.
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


class WeightTracker:
    """Tells weights from data during one forward pass. `tensor in tracker` asks if it is a weight.

    A weight is a parameter, or a tensor that was made from parameters without any data: a slice, a
    cast, a transpose, or a product with a mask or with another weight.

    Args:
        buffers: The model's buffers, such as masks. They count as neither weights nor data.
    """

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        self._buffers = {id(buffer): buffer for buffer in buffers}
        self._derived: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def __contains__(self, tensor: object) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._derived

    def any_weight_in(self, values: Iterable[Any]) -> bool:
        """Tell whether a function's arguments hold a weight, also within lists and tuples.

        This runs for every torch function, and most have no weight, so that case must be quick.
        """
        for value in values:
            kind = type(value)
            if kind is Tensor:
                if self._derived and id(value) in self._derived:
                    return True
            elif kind is tuple or kind is list:
                if self.any_weight_in(value):
                    return True
            elif isinstance(value, Tensor) and value in self:
                return True
        return False

    def is_data(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is floating-point, and is not a weight, a buffer or a scalar."""
        is_neutral = tensor in self or id(tensor) in self._buffers
        return not is_neutral and tensor.is_floating_point() and tensor.dim() > 0

    def any_weight_matrix_in(self, tensors: Iterable[Tensor]) -> bool:
        """Tell whether any of the tensors is a weight with at least two axes."""
        return any(tensor in self and tensor.dim() > 1 for tensor in tensors)

    def follow(self, name: str, tensors: Sequence[Tensor], result: Any) -> None:
        """Record whether a function's result counts as a weight from now on.

        Args:
            name: The function's name.
            tensors: Its tensor arguments, in order.
            result: What it returned.
        """
        # Rows that are looked up in a table are data. One expert's matrix from a stack is a weight.
        looks_up = name in _LOOKUPS and len(tensors) > 1 and tensors[0].dim() < 3
        # These functions take only a dtype or a shape from their second argument.
        sources = tensors[:1] if name in ("to", "type_as", "expand_as", "view_as") else tensors
        is_weight = any(tensor in self for tensor in sources) and not (
            looks_up or _RETURNS_DATA.match(name) or any(map(self.is_data, sources))
        )
        for tensor in tensors_in(result):
            if is_weight:
                self._derived[id(tensor)] = tensor
            else:  # An in-place function may have mixed data into what was a weight.
                self._derived.pop(id(tensor), None)
