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

Edge = tuple[Any, int]  # a node, and which of its outputs

# Autocast's conversion, and Megatron's communication.
_PASSING = (
    "ToCopyBackward0",
    "_CopyToModelParallelRegionBackward",
    "_ScatterToModelParallelRegionBackward",
)
_VIEWS = ("ViewBackward0", "UnsafeViewBackward0", "TBackward0")  # which may come before those


class Place(NamedTuple):
    """A node, and which of the gradients that it gives."""

    node: Any
    slot: int


def _edge_of(tensor: Tensor) -> Edge:
    """A leaf stands for its own accumulator."""
    return (id(tensor), 0) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


class LayerGraph:
    """The nodes between a call's output, and its inputs and parameters. `weight` may be a tensor
    that was computed from those."""

    def __init__(
        self, module: nn.Module, inputs: Sequence[Tensor], output: Tensor, weight: object
    ) -> None:
        self._inputs = list(dict.fromkeys(map(_edge_of, inputs)))
        self._readers: dict[Edge, list[Place]] = defaultdict(list)
        biases = {id(each) for name, each in module.named_parameters() if "bias" in name}
        # Megatron hands a tied weight over as an argument.
        given: list[Tensor] = [each for each in inputs[1:] if isinstance(each, nn.Parameter)]
        given += [each for each in [weight] if isinstance(each, Tensor)]
        self._weights = {_edge_of(each): each.numel() for each in given}
        self._inputs = [edge for edge in self._inputs if edge not in self._weights]
        waiting = [output.grad_fn] if output.grad_fn else []
        seen = set(waiting)
        for node in waiting:
            for slot, (source, number) in enumerate(node.next_functions):
                leaf = getattr(source, "variable", None)
                edge = (source, number) if leaf is None else _edge_of(leaf)
                self._readers[edge].append(Place(node, slot))
                if source is None or edge in self._inputs or edge in self._weights:
                    continue
                if leaf is not None and id(leaf) not in biases:
                    self._weights[edge] = leaf.numel()
                elif leaf is None and source not in seen:
                    seen.add(source)
                    waiting.append(source)

    def _producer(self, edge: Edge) -> Place:
        """Of several terms take the last operation's, and go on past what only passes it along."""
        place = max(self._readers[edge], key=lambda each: each.node._sequence_nr())
        ahead = place
        while ahead.node.name() in _PASSING + _VIEWS and len(self._readers[ahead.node, 0]) == 1:
            passed, (ahead,) = ahead, self._readers[ahead.node, 0]
            place = ahead if passed.node.name() in _PASSING else place
        return place

    def input_gradient(self, pick: float) -> Place | None:
        """`pick`, from 0 to 1, chooses among several inputs."""
        edges = [edge for edge in self._inputs if self._readers[edge]]
        return self._producer(edges[int(pick * len(edges))]) if edges else None

    def weight_gradient(self, pick: float) -> Place | None:
        """Among several weights, each is as likely as its size."""
        edges = [edge for edge in self._weights if self._readers[edge]]
        ends = list(itertools.accumulate(self._weights[edge] for edge in edges))
        return self._producer(edges[bisect.bisect(ends, pick * ends[-1])]) if edges else None


def on_gradient(place: Place, change: Callable[[Tensor], Tensor]) -> None:
    slot = place.slot  # a hook that held its own node would keep the graph alive

    def hook(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...] | None:
        if (gradient := gradients[slot]) is None:
            return None
        return (*gradients[:slot], change(gradient), *gradients[slot + 1 :])

    place.node.register_hook(hook)
