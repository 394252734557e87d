"""Telling a weight's gradient from an input's, in an eager backward pass.

`labels.py` asks this module which of the two gradients each backward matmul computes. A weight is a
parameter, or a matrix that is computed from parameters without any data: cast, masked, normalised,
quantised or merged with an adapter. We find out which tensors are weights by walking autograd's
graph.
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

# For each of torch's matmul nodes: the inputs whose gradients it computes with a matmul, as indices
# into `next_functions`, in the order in which it computes them.
_ORDER_OF_GRADIENTS = {
    **dict.fromkeys(("MmBackward0", "BmmBackward0", "GroupedMmBackward0"), (1, 0)),
    **dict.fromkeys(("AddmmBackward0", "BaddbmmBackward0", "AddbmmBackward0"), (1, 2)),
    "AddrBackward0": (1, 2),
    "AddmvBackward0": (2,),
    "MvBackward0": (1,),
    "ConvolutionBackward0": (0, 1),
}
# Other kinds of node, by their names.
_ALWAYS_TAKES_DATA = re.compile(r"Embedding|Convolution")
_NORMALISES = re.compile(r"Native.*Norm|Softmax")
_INDEXES = re.compile(r"Index(Select)?Backward")
_MAX_NODES = 48  # A tensor that is more nodes than this from its parameters is not a weight.

Shape = tuple[int, ...]


class ParameterMemory:
    """The storages of a model's parameters. `tensor in memory` is true for any view of one."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._storages: WeakSet[UntypedStorage] = WeakSet()
        self.add(parameters)

    def __contains__(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._storages

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Note the storages of the parameters among some tensors.

        A parameter gets a new storage when it is moved to a device, or gathered from other ranks.
        """
        storages = (_storage(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter))
        self._storages.update(storage for storage in storages if storage is not None)


def _storage(tensor: Tensor) -> UntypedStorage | None:
    tensor = shard_of(tensor)
    if nn.parameter.is_lazy(tensor) or tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage()


def _takes_in_data(name: str, shape: Shape, sources: Sequence[Shape | None]) -> bool:
    """Tell whether a node of autograd's graph mixes data into its result.

    Data, such as a batch of inputs, needs no gradient. But neither does a mask or a frozen weight,
    so we recognise data by its use. Data is multiplied as a matrix, or looks rows up in a table, or
    changes the shape of the parameter that it is combined with.

    Args:
        name: The node's name.
        shape: The shape of its result.
        sources: The shapes of its inputs, with None for an input that needs no gradient.
    """
    if _ALWAYS_TAKES_DATA.match(name) or (_INDEXES.match(name) and len(sources[0] or ()) < 3):
        return True
    if name in _ORDER_OF_GRADIENTS:
        return any(sources[slot] is None for slot in _ORDER_OF_GRADIENTS[name])
    return None in sources and shape not in sources


def gives_a_weight(start: Node) -> bool:
    """Tell whether a node's result is a weight, by walking back from it to the graph's leaves.

    Only matrices and larger tensors are followed. Vectors and scalars on the way decide nothing.
    """
    if isinstance(leaf_of(start), nn.Parameter):
        return True
    nodes, shapes = [start], {start: tuple(result_shape(start))}
    has_matrix = is_normalised = False
    for node in nodes:  # The list grows as the walk goes on.
        if len(shapes[node]) <= 1:
            continue
        if (leaf := leaf_of(node)) is not None:
            has_matrix = True
            if not isinstance(leaf, nn.Parameter):
                return False
            continue
        if len(nodes) > _MAX_NODES:
            return False
        name, sources = node_name(node), [source for source, _ in node.next_functions]
        for source in sources:
            if source is not None and source not in shapes:
                shapes[source] = tuple(result_shape(source))
                nodes.append(source)
        if _takes_in_data(name, shapes[node], [shapes.get(source) for source in sources]):
            return False
        if is_normalised and name == "AddBackward0" and None in sources:
            # A norm's input is a sum with a term that needs no gradient. That term is data, as when
            # a frozen embedding is added to a learned table of positions.
            return False
        is_normalised |= bool(_NORMALISES.match(name))
    return has_matrix


class Gradient(NamedTuple):
    """One of the gradient matmuls that follow from a forward one."""

    phase: str  # GRAD_INPUTS or GRAD_WEIGHTS
    order: int  # its index among those gradient matmuls
    siblings: int  # how many of them there are, this one included


def builtin_gradients(node: Node) -> list[Gradient] | None:
    """List the matmuls that one of torch's own nodes is about to run, or None for another node."""
    if (slots := _ORDER_OF_GRADIENTS.get(node_name(node))) is None:
        return None
    inputs = [node.next_functions[slot][0] for slot in slots]
    sources = [source for source in inputs if will_run(source)]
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
    """Tell which gradient a matmul computes, in the backward pass of a custom autograd Function.

    Such a pass may run its matmuls in any order. The one for a weight's gradient is recognised
    because its result has the weight's size, and because neither of its operands is the weight.

    Args:
        node: The running node.
        matmuls: The matmuls that fill one result.
        count: How many results this node has computed before.
        weight_sizes: The number of elements in each forward operand that was a view of a parameter.
        parameters: The memory of the model's parameters.
    """
    # The sizes of the Function's inputs that are weights, and of its other inputs. A batch of
    # matrices adds both its whole size and the size of one matrix.
    weights, others = set[int](), set[int]()
    for source, number in node.next_functions:
        if source is not None and len(shape := result_shape(source, number)) > 1:
            sizes = weights if gives_a_weight(source) else others
            sizes |= {math.prod(shape), math.prod(shape[-2:])}
    siblings = max(bool(weights) + bool(others), 1)
    first, order = matmuls[0], count % siblings
    size = math.prod(first.shape[:3])
    if not weights or first.a.source in parameters or first.b.source in parameters:
        is_weight_gradient = False
    elif weight_sizes or not others:
        is_weight_gradient = size in (weight_sizes or weights)
    elif (size in weights) != (size in others):
        # The forward pass multiplied a copy of the weight, as in FP8 training.
        is_weight_gradient = size in weights
    else:  # The sizes cannot tell. By convention, the input's gradient comes first.
        is_weight_gradient = order > 0
    return Gradient(GRAD_WEIGHTS if is_weight_gradient else GRAD_INPUTS, order, siblings)
