"""Following the graphs of `torch.compile` as they run.

While any model is attached, each graph that Dynamo compiles is wrapped in a `CompiledGraph`. That
tells the attachments when it runs, and which modules were inlined into it. The code that Inductor
generates calls `announce` and `report`.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from torch import Tensor, fx, nn

from stuckat.intercept.graph_labels import IMPORT_LINE, Announcement, GraphLabeller, all_nodes
from stuckat.intercept.torch_internals import (
    compiled_code,
    forget_compiled_code,
    graphs_compiled_by,
    inductor_followed,
    modules_around,
    never_compiled,
)

_Found = tuple[list[weakref.ref[Tensor]], list[nn.Module | None]]  # anchors, and their modules


class GraphListener(Protocol):
    def compiling(self) -> AbstractContextManager[object]:
        """Give a context for the backend, whose own trial runs are no part of any model."""

    def run_graph(self, graph: "CompiledGraph", inputs: Sequence[Any]) -> Any: ...

    def report(self, name: str, reason: str) -> None:
        """Hear of an announced matmul that does not go through the dispatcher."""


class _Announced(threading.local):
    latest: tuple[Any, ...] | None = None


_announced = _Announced()
_listeners: list[GraphListener] = []  # one, while any model is attached
_labelled_code: list[weakref.ref[Any]] = []


@never_compiled
def announce(announcement: tuple[Any, ...] | None) -> None:
    _announced.latest = announcement


@never_compiled
def report(announcement: tuple[Any, ...] | None, name: str, reason: str) -> None:
    for listener in _listeners:
        announce(announcement)
        try:
            listener.report(name, reason)
        finally:
            announce(None)


def latest_announcement() -> Announcement | None:
    return None if _announced.latest is None else Announcement(*_announced.latest)


@dataclass(frozen=True, slots=True, kw_only=True)
class InlinedLayer:
    """A module that was traced into a graph, and how to find it again.

    Dynamo runs one graph for all modules that look alike, such as the blocks of a transformer, or a
    model and its copy. So in each run, the module is looked up by its name within the module that
    calls it, or by its anchor: one of its parameters or buffers that is an input of the graph.
    """

    traced: weakref.ref[nn.Module]
    kind: type
    parent: int | None  # the number of the layer that calls it; None if the graph's caller does
    name: str | None  # within that module, if it is a part of it
    anchor: int | None  # among the graph's inputs
    anchor_name: str

    def find(
        self, caller: nn.Module | None, anchor: Tensor | None, modules: Mapping[int, nn.Module]
    ) -> nn.Module | None:
        """Give the one of a model's `modules` that this layer stands for in a run of its graph."""
        candidates = [self.traced() if self.name is None else _member(caller, self.name)]
        if anchor is not None:
            candidates += [self.traced(), *modules.values()]
        for module in candidates:
            fits = type(module) is self.kind and id(module) in modules
            if fits and (anchor is None or _member(module, self.anchor_name) is anchor):
                return module
        return None


def _member(module: object, name: str) -> Any:
    for part in filter(None, name.split(".")):
        module = getattr(module, part, None)
    return module


def _inlined_layer(
    module: nn.Module, name: str | None, parent: int | None, inputs: Mapping[int, int]
) -> InlinedLayer:
    """Describe a traced module. `inputs` numbers the graph's inputs, by their ids."""
    held = itertools.chain(module.named_parameters(), module.named_buffers())
    anchors = ((inputs[id(tensor)], own_name) for own_name, tensor in held if id(tensor) in inputs)
    anchor, anchor_name = next(anchors, (None, ""))
    return InlinedLayer(
        traced=weakref.ref(module),
        kind=type(module),
        parent=parent,
        name=name,
        anchor=anchor,
        anchor_name=anchor_name,
    )


@dataclass(slots=True, kw_only=True, eq=False, weakref_slot=True)
class CompiledGraph:
    """What runs in place of one of Dynamo's graphs. Unattached, it only calls `run`."""

    run: Callable[..., Any]
    layers: Sequence[InlinedLayer] = field(repr=False)
    frozen_weights: Sequence[int]  # the ids of the parameters that it holds as constants
    is_inductors: bool
    why_opaque: str | None  # set if its matmuls cannot be labelled

    def __call__(self, *inputs: Any) -> Any:
        return _listeners[0].run_graph(self, inputs) if _listeners else self.run(*inputs)


class LayerFinder:
    """Finds one model's modules in each run of a graph, and remembers what it found."""

    def __init__(self, modules: Mapping[int, nn.Module]) -> None:
        self._modules = modules
        self._found: WeakKeyDictionary[CompiledGraph, dict[tuple[int, int], _Found]] = (
            WeakKeyDictionary()
        )

    def modules_in(
        self, graph: CompiledGraph, inputs: Sequence[Any], caller: nn.Module | None
    ) -> list[nn.Module | None]:
        """Give the module that each of a graph's layers stands for, or None for another model's."""
        anchors = [inputs[layer.anchor] for layer in graph.layers if layer.anchor is not None]
        found, key = self._found.setdefault(graph, {}), (id(caller), id(next(iter(anchors), None)))
        known = found.get(key)
        if known and all(old() is new for old, new in zip(known[0], anchors, strict=True)):
            return known[1]
        modules: list[nn.Module | None] = []
        for layer in graph.layers:
            parent = caller if layer.parent is None else modules[layer.parent]
            anchor = None if layer.anchor is None else inputs[layer.anchor]
            modules.append(layer.find(parent, anchor, self._modules))
        if len(found) > len(self._modules):  # some models make new tensors for every call
            found.clear()
        found[key] = [weakref.ref(anchor) for anchor in anchors], modules
        return modules


def _why_opaque(labeller: GraphLabeller, inputs: Sequence[Any]) -> str | None:
    if not labeller.is_inductor:
        return "torch.compile has a backend other than Inductor; use its default backend"
    if labeller.cuda_graphs and any(isinstance(x, Tensor) and x.is_cuda for x in inputs):
        return (
            "CUDA graphs replay kernels without calling them; compile without "
            "mode='reduce-overhead' or 'max-autotune'"
        )
    if labeller.freezing:
        return "Inductor's freezing folds the weights into its kernels; compile without it"
    if labeller.cpp_wrapper:
        return "Inductor's cpp_wrapper calls kernels from C++; compile without it"
    return None


def _compile(
    graph_module: fx.GraphModule,
    inputs: Sequence[Any],
    modules: dict[int, nn.Module],
    run_backend: Callable[[], Any],
) -> CompiledGraph:
    numbered_inputs = {id(tensor): at for at, tensor in enumerate(inputs)}
    constants = set(map(id, graph_module.parameters()))
    nodes, layers = list(all_nodes(graph_module)), list[InlinedLayer]()
    numbers: dict[int, int] = {}  # of the layers, by their module's id
    innermost: list[int | None] = []
    for node in nodes:
        number, caller = None, None
        for key, name in modules_around(node):
            if (module := modules.get(key)) is None:
                continue
            if key not in numbers:
                if caller is not None:
                    names = (own for own, part in caller.named_modules() if part is module)
                    name = next(names, None)
                if constants.intersection(map(id, module.parameters())):
                    name = None  # the graph holds its weights, and so is for this module alone
                numbers[key] = len(layers)
                layers.append(_inlined_layer(module, name, number, numbered_inputs))
            number, caller = numbers[key], module
        innermost.append(number)
    labeller = GraphLabeller(nodes, innermost)
    with _listeners[0].compiling(), inductor_followed(labeller, IMPORT_LINE):
        run = run_backend()
    return CompiledGraph(
        run=run,
        layers=layers,
        frozen_weights=list(constants) if labeller.freezing else [],
        is_inductors=labeller.is_inductor,
        why_opaque=_why_opaque(labeller, inputs),
    )


@contextmanager
def graphs_followed(listener: GraphListener) -> Iterator[None]:
    """Within the block, `listener` runs every compiled graph.

    Graphs that were compiled outside such a block have no labels, so they are compiled again.
    """
    known = set(map(id, _labelled_code))
    if any(id(code) not in known for code in compiled_code()):
        forget_compiled_code()
    _listeners.append(listener)
    try:
        with graphs_compiled_by(_compile):
            yield
    finally:
        _listeners.remove(listener)
        _labelled_code[:] = compiled_code()
