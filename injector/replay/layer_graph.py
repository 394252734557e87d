"""Finds the autograd node that computes a layer's gradient, so that `hooks.py` can corrupt it.

A hook on that node sees the gradient of one call of the layer alone. The hook runs before that
gradient is added to those from other uses (a residual branch, a tied weight, an earlier
micro-batch), and before any reduction across ranks. The graph itself is not changed, so gradients
are summed in the usual order.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from stuckat.intercept.torch_internals import leaf_of, never_compiled, node_name, node_number

# Identifies a tensor of the forward pass: its grad_fn, and which of that node's outputs it is.
Edge = tuple[Any, int]

_CASTS = ("ToCopyBackward0",)  # as autocast inserts them
_VIEWS = ("ViewBackward0", "UnsafeViewBackward0", "TBackward0")


class GradientSlot(NamedTuple):
    """One of the gradients that an autograd node computes.

    Attributes:
        node: The node.
        position: The gradient's position among the node's results.
    """

    node: Any
    position: int


def _edge_of(tensor: Tensor) -> Edge:
    """Identify a tensor. A leaf has no grad_fn, so its id is used instead."""
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class LayerGraph:
    """The part of autograd's graph that one call of a layer has built.

    Args:
        module: The layer.
        inputs: The tensors that it was called with.
        output: The tensor that it returned. The graph is walked from here back to the inputs and
            the parameters.
    """

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor], output: Tensor) -> None:
        # Some weights are not the module's own parameters. One may be passed as an argument, or be
        # computed before the call, as in pruning. The walk below finds the others.
        weights: list[Tensor] = [x for x in inputs[1:] if isinstance(x, nn.Parameter)]
        if isinstance(computed_weight := vars(module).get("weight"), Tensor):
            weights.append(computed_weight)
        self._weight_sizes = {_edge_of(weight): weight.numel() for weight in weights}
        input_edges = dict.fromkeys(map(_edge_of, inputs))
        self._inputs = [edge for edge in input_edges if edge not in self._weight_sizes]
        # A tensor's gradient is a sum, with a term for each use of the tensor. These are the terms.
        self._terms: dict[Edge, list[GradientSlot]] = defaultdict(list)

        bias_ids = {id(bias) for name, bias in module.named_parameters() if "bias" in name}
        queue = [output.grad_fn] if output.grad_fn else []
        visited = set(queue)
        for node in queue:
            for position, (source, output_number) in enumerate(node.next_functions):
                leaf = leaf_of(source)
                edge = (source, output_number) if leaf is None else _edge_of(leaf)
                self._terms[edge].append(GradientSlot(node, position))
                if source is None or edge in self._inputs or edge in self._weight_sizes:
                    continue
                if leaf is not None and id(leaf) not in bias_ids:
                    self._weight_sizes[edge] = leaf.numel()
                elif leaf is None and source not in visited:
                    visited.add(source)
                    queue.append(source)

    def _slot_for(self, edge: Edge) -> GradientSlot:
        """Find where a tensor's gradient is computed.

        If the layer uses the tensor several times, this takes the term from the last use. That use
        may be a cast, perhaps after some views. This then takes the gradient of the cast's result,
        which is still in the dtype that the layer computed it in.
        """
        slot = max(self._terms[edge], key=lambda term: node_number(term.node))
        current = slot
        while node_name(current.node) in _CASTS + _VIEWS and len(self._terms[current.node, 0]) == 1:
            is_cast = node_name(current.node) in _CASTS
            (current,) = self._terms[current.node, 0]
            if is_cast:
                slot = current
        return slot

    def input_gradient(self, pick: float) -> GradientSlot | None:
        """Find the gradient of an input, if any has one. `pick`, from 0 to 1, chooses which."""
        edges = [edge for edge in self._inputs if self._terms[edge]]
        return self._slot_for(edges[int(pick * len(edges))]) if edges else None

    def weight_gradient(self, pick: float) -> GradientSlot | None:
        """Find the gradient of a weight, if any has one.

        `pick`, from 0 to 1, chooses which. A weight's chance is in proportion to its size.
        """
        edges = [edge for edge in self._weight_sizes if self._terms[edge]]
        ends = list(itertools.accumulate(self._weight_sizes[edge] for edge in edges))
        return self._slot_for(edges[bisect.bisect(ends, pick * ends[-1])]) if edges else None


def hook_gradient(slot: GradientSlot, change: Callable[[Tensor], Tensor]) -> None:
    """Have the backward pass replace the gradient in `slot` by `change(gradient)`."""
    # The hook must not refer to `slot`. That would make a reference cycle through the node, which
    # would keep the graph alive.
    position = slot.position

    @never_compiled
    def hook(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        if (gradient := gradients[position]) is None:
            return None
        return (*gradients[:position], change(gradient), *gradients[position + 1 :])

    slot.node.register_hook(hook)
