"""Reaching the gradients that one call of a layer computes, without changing autograd's graph.

A hook on the layer's own node sees a gradient before it is added to those of other uses (a residual
branch, a tied weight, an earlier micro-batch), and before any reduction across ranks.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from stuckat.intercept.torch_internals import leaf_of, never_compiled, node_name, node_number

Edge = tuple[Any, int]  # a node, and which of its outputs

_PASSING = ("ToCopyBackward0",)  # autocast's conversion
_VIEWS = ("ViewBackward0", "UnsafeViewBackward0", "TBackward0")  # which may come before those


class Slot(NamedTuple):
    """A node, and which of the gradients that it gives."""

    node: Any
    number: int


def _edge_of(tensor: Tensor) -> Edge:
    """A leaf has no grad_fn, so its gradient is keyed by the tensor's id."""
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class LayerGraph:
    """The autograd nodes between a call's output, and its inputs and parameters."""

    def __init__(self, module: nn.Module, inputs: Sequence[Tensor], output: Tensor) -> None:
        self._inputs = list(dict.fromkeys(map(_edge_of, inputs)))
        self._readers: dict[Edge, list[Slot]] = defaultdict(list)
        biases = {id(bias) for name, bias in module.named_parameters() if "bias" in name}
        # A weight may be handed over as an argument, or be computed before the call, as in pruning.
        given: list[Tensor] = [x for x in inputs[1:] if isinstance(x, nn.Parameter)]
        given += [x for x in [vars(module).get("weight")] if isinstance(x, Tensor)]
        self._weights = {_edge_of(weight): weight.numel() for weight in given}
        self._inputs = [edge for edge in self._inputs if edge not in self._weights]
        waiting = [output.grad_fn] if output.grad_fn else []
        seen = set(waiting)
        for node in waiting:
            for at, (source, number) in enumerate(node.next_functions):
                leaf = leaf_of(source)
                edge = (source, number) if leaf is None else _edge_of(leaf)
                self._readers[edge].append(Slot(node, at))
                if source is None or edge in self._inputs or edge in self._weights:
                    continue
                if leaf is not None and id(leaf) not in biases:
                    self._weights[edge] = leaf.numel()
                elif leaf is None and source not in seen:
                    seen.add(source)
                    waiting.append(source)

    def _producer(self, edge: Edge) -> Slot:
        """Of several terms take the last operation's, and go on past what only passes it along."""
        slot = max(self._readers[edge], key=lambda slot: node_number(slot.node))
        ahead = slot
        while node_name(ahead.node) in _PASSING + _VIEWS and len(self._readers[ahead.node, 0]) == 1:
            passed, (ahead,) = ahead, self._readers[ahead.node, 0]
            slot = ahead if node_name(passed.node) in _PASSING else slot
        return slot

    def input_gradient(self, pick: float) -> Slot | None:
        """`pick`, from 0 to 1, chooses among several inputs."""
        edges = [edge for edge in self._inputs if self._readers[edge]]
        return self._producer(edges[int(pick * len(edges))]) if edges else None

    def weight_gradient(self, pick: float) -> Slot | None:
        """Among several weights, each is as likely as its size."""
        edges = [edge for edge in self._weights if self._readers[edge]]
        ends = list(itertools.accumulate(self._weights[edge] for edge in edges))
        return self._producer(edges[bisect.bisect(ends, pick * ends[-1])]) if edges else None


def on_gradient(slot: Slot, change: Callable[[Tensor], Tensor]) -> None:
    number = slot.number  # a hook that held its own node would keep the graph alive

    @never_compiled
    def hook(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        if (gradient := gradients[number]) is None:
            return None
        return (*gradients[:number], change(gradient), *gradients[number + 1 :])

    slot.node.register_hook(hook)
