"""Telling a weight's gradient from an input's, in an eager backward pass.

A weight is a parameter, or a matrix that is computed from parameters without data: cast, masked,
normalised, quantised or merged with an adapter. That is read from autograd's graph.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from stuckat.core.trace import GRAD_INPUTS, GRAD_WEIGHTS
from stuckat.intercept.matmuls import Matmul
from stuckat.intercept.torch_internals import (
    Node,
    leaf_of,
    node_name,
    result_shape,
    shard_of,
    will_run,
)

# Which of a node's inputs its matmuls give the gradients of, in the order in which it runs them.
_ORDER_OF_GRADIENTS = {
    **dict.fromkeys(("MmBackward0", "BmmBackward0", "GroupedMmBackward0"), (1, 0)),
    **dict.fromkeys(("AddmmBackward0", "BaddbmmBackward0", "AddbmmBackward0"), (1, 2)),
    "AddrBackward0": (1, 2),
    "AddmvBackward0": (2,),
    "MvBackward0": (1,),
    "ConvolutionBackward0": (0, 1),
}
_ALWAYS_OF_DATA = re.compile(r"Embedding|Convolution")
_USUALLY_OF_DATA = re.compile(r"Native.*Norm|Softmax")
_LOOKING_UP = re.compile(r"Index(Select)?Backward")
_MOST_NODES = 48  # between a weight and its parameters

Shape = tuple[int, ...]


class ParameterMemory:
    """The storages that hold a model's parameters, so that any view of one is known."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._storages: WeakSet[UntypedStorage] = WeakSet()
        self.add(parameters)

    def __contains__(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._storages

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Note the parameters among some tensors. They may have moved, or been gathered."""
        storages = (_storage(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter))
        self._storages.update(storage for storage in storages if storage is not None)


def _storage(tensor: Tensor) -> UntypedStorage | None:
    tensor = shard_of(tensor)
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage()


def _takes_in_data(name: str, shape: Shape, sources: Sequence[Shape | None]) -> bool:
    """Data has no gradient, and nor has a mask or a frozen weight. But data is multiplied as a
    matrix, or looks rows up in a table, or changes the shape of the parameter that it meets.

    Args:
        name: A node's.
        shape: That of its result.
        sources: Those of its inputs, or None for an input without a gradient.
    """
    if _ALWAYS_OF_DATA.match(name) or (_LOOKING_UP.match(name) and len(sources[0] or ()) < 3):
        return True
    if name in _ORDER_OF_GRADIENTS:
        return any(sources[slot] is None for slot in _ORDER_OF_GRADIENTS[name])
    return None in sources and shape not in sources


def gives_a_weight(start: Node) -> bool:
    """Tell whether a node's result is a weight. Vectors and scalars on the way decide nothing."""
    if isinstance(leaf_of(start), nn.Parameter):
        return True
    nodes, shapes = [start], {start: tuple(result_shape(start))}
    has_matrix = is_normalised = False
    for node in (node for node in nodes if len(shapes[node]) > 1):
        if (leaf := leaf_of(node)) is not None:
            has_matrix = True
            if not isinstance(leaf, nn.Parameter):
                return False
            continue
        if len(nodes) > _MOST_NODES:
            return False
        name, sources = node_name(node), [source for source, _ in node.next_functions]
        for source in sources:
            if source is not None and source not in shapes:
                shapes[source] = tuple(result_shape(source))
                nodes.append(source)
        if _takes_in_data(name, shapes[node], [shapes.get(source) for source in sources]):
            return False
        if is_normalised and name == "AddBackward0" and None in sources:
            return False  # such as a frozen embedding plus a learned table of positions
        is_normalised |= bool(_USUALLY_OF_DATA.match(name))
    return has_matrix


class Gradient(NamedTuple):
    """One of the gradient matmuls that follow from a forward one."""

    phase: str
    order: int  # its place among them
    siblings: int  # how many there are


def builtin_gradients(node: Node) -> list[Gradient] | None:
    """List the matmuls that one of torch's own nodes is about to run, or None for another node."""
    if (slots := _ORDER_OF_GRADIENTS.get(node_name(node))) is None:
        return None
    sources = [source for slot in slots if will_run(source := node.next_functions[slot][0])]
    return [
        Gradient(GRAD_WEIGHTS if gives_a_weight(source) else GRAD_INPUTS, order, len(sources))
        for order, source in enumerate(sources)
    ]


def custom_gradient(
    node: Node,
    matmuls: Sequence[Matmul],
    count: int,
    weight_sizes: frozenset[int],
    parameters: ParameterMemory,
) -> Gradient:
    """Label a matmul of a backward pass that someone wrote by hand.

    A weight's gradient has the weight's size, and does not read the weight.

    Args:
        node: The running node.
        matmuls: Those of one result.
        count: How many results this node has computed before.
        weight_sizes: The elements in each forward operand that lay in a parameter's memory.
        parameters: The memory of the model's parameters.
    """
    weights, others = set[int](), set[int]()  # the sizes of its inputs, and of their matrices
    for source, number in node.next_functions:
        if source is not None and len(shape := result_shape(source, number)) > 1:
            sizes = weights if gives_a_weight(source) else others
            sizes |= {math.prod(shape), math.prod(shape[-2:])}
    siblings = max(bool(weights) + bool(others), 1)
    first, order = matmuls[0], count % siblings
    size = math.prod(first.shape[:3])
    if not weights or first.a.source in parameters or first.b.source in parameters:
        of_weight = False
    elif weight_sizes or not others:
        of_weight = size in (weight_sizes or weights)
    elif (size in weights) != (size in others):  # it multiplies a copy of its weight, as in FP8
        of_weight = size in weights
    else:  # the sizes cannot tell, but by custom the input's gradient comes first
        of_weight = order > 0
    return Gradient(GRAD_WEIGHTS if of_weight else GRAD_INPUTS, order, siblings)
