"""Following the graphs of `torch.compile` as they run.

`attachment.py` knows which layer is running because it wraps each module's call. But a compiled
graph never calls the modules that were inlined into it. So while a tool such as `inject` is
attached to any model, each graph that Dynamo compiles is wrapped in a `CompiledGraph`. That tells
`attachment.py` when the graph runs, and which modules it holds.

`graph_labels.py` adds lines to the code that Inductor generates. Those lines call `announce` and
`report`, below, to say which layer and phase each matmul has. We call that the matmul's label.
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

# The anchors of one run of a graph (see `InlinedLayer`), and the modules that were found for them.
_CachedLookup = tuple[list[weakref.ref[Tensor]], list[nn.Module | None]]


class GraphListener(Protocol):
    """Hears of compiled graphs from `graphs_followed`. `attachment.py` implements it."""

    def compiling(self) -> AbstractContextManager[object]:
        """Give a context to compile in, where the backend's trial matmuls are not intercepted."""

    def run_graph(self, graph: "CompiledGraph", inputs: Sequence[Any]) -> Any:
        """Run a graph on some inputs, and give its outputs."""

    def report(self, name: str, reason: str) -> None:
        """Hear of a matmul that bypasses torch's dispatcher, and so cannot be intercepted."""


class _Announced(threading.local):
    latest: tuple[Any, ...] | None = None


_announced = _Announced()
_listeners: list[GraphListener] = []  # one, while any model is attached
_labelled_code: list[weakref.ref[Any]] = []  # what Dynamo had compiled when the last listener left


@never_compiled
def announce(announcement: tuple[Any, ...] | None) -> None:
    """Set the label of this thread's next matmul, as the fields of an `Announcement`, or clear it.

    Generated code calls this before and after each matmul.
    """
    _announced.latest = announcement


@never_compiled
def report(announcement: tuple[Any, ...] | None, name: str, reason: str) -> None:
    """Tell the listener of a matmul that cannot be intercepted. Generated code calls this.

    Args:
        announcement: The matmul's label, as for `announce`.
        name: The operation's full name.
        reason: What Inductor did to it, in words for the user.
    """
    for listener in _listeners:
        announce(announcement)
        try:
            listener.report(name, reason)
        finally:
            announce(None)


def latest_announcement() -> Announcement | None:
    """Give the label that generated code has announced for the running operation, if any."""
    return None if _announced.latest is None else Announcement(*_announced.latest)


@dataclass(frozen=True, slots=True, kw_only=True)
class InlinedLayer:
    """A module that was traced into a graph, and how to find it again.

    Dynamo runs one graph for all modules that look alike, such as the blocks of a transformer, or a
    model and its copy. So the module is looked up in each run, either by its name within the module
    that calls it, or by its anchor. An anchor is one of its parameters or buffers that the graph
    takes as an input.

    Attributes:
        traced: The module that Dynamo traced.
        kind: That module's class.
        parent: The index of the layer that calls it, or None if the graph's caller does.
        name: Its name within that calling module, or None if it cannot be looked up there.
        anchor: The index of its anchor among the graph's inputs, or None if it has none.
        anchor_name: The anchor's name within the module.
    """

    traced: weakref.ref[nn.Module]
    kind: type
    parent: int | None
    name: str | None
    anchor: int | None
    anchor_name: str

    def find(
        self, caller: nn.Module | None, anchor: Tensor | None, modules: Mapping[int, nn.Module]
    ) -> nn.Module | None:
        """Find this layer's module in one run of the graph. Give None if it is not the model's.

        Args:
            caller: The module that calls the layer in this run.
            anchor: The tensor that this run has for the layer's anchor.
            modules: The model's modules, by their `id`.
        """
        candidates = [self.traced() if self.name is None else _attribute_at(caller, self.name)]
        if anchor is not None:
            candidates += [self.traced(), *modules.values()]
        for module in candidates:
            fits = type(module) is self.kind and id(module) in modules
            if fits and (anchor is None or _attribute_at(module, self.anchor_name) is anchor):
                return module
        return None


def _attribute_at(module: object, name: str) -> Any:
    for part in filter(None, name.split(".")):
        module = getattr(module, part, None)
    return module


def _inlined_layer(
    module: nn.Module, name: str | None, parent: int | None, inputs: Mapping[int, int]
) -> InlinedLayer:
    """Describe a traced module. `inputs` gives the index of each input of the graph by its `id`."""
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    anchors = (
        (inputs[id(tensor)], tensor_name) for tensor_name, tensor in tensors if id(tensor) in inputs
    )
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
    """The callable that runs in place of one of Dynamo's graphs.

    While no model is attached, it only calls `run`.

    Attributes:
        run: What the backend compiled.
        layers: The modules that were inlined, each after the one that calls it.
        frozen_weights: The `id` of each parameter that Inductor's freezing made into a constant.
        uses_inductor: Whether the backend is Inductor.
        why_opaque: Why its matmuls cannot be labelled, or None if they can.
    """

    run: Callable[..., Any]
    layers: Sequence[InlinedLayer] = field(repr=False)
    frozen_weights: Sequence[int]
    uses_inductor: bool
    why_opaque: str | None

    def __call__(self, *inputs: Any) -> Any:
        return _listeners[0].run_graph(self, inputs) if _listeners else self.run(*inputs)


class LayerFinder:
    """Finds one model's modules in each run of a graph, and remembers what it found."""

    def __init__(self, modules: Mapping[int, nn.Module]) -> None:
        self._modules = modules
        self._cache: WeakKeyDictionary[CompiledGraph, dict[tuple[int, int], _CachedLookup]] = (
            WeakKeyDictionary()
        )

    def modules_in(
        self, graph: CompiledGraph, inputs: Sequence[Any], caller: nn.Module | None
    ) -> list[nn.Module | None]:
        """Find the module of each of a graph's layers. A layer of another model gives None.

        Args:
            graph: The graph that is about to run.
            inputs: Its inputs in this run.
            caller: The model's module that calls it, if any.
        """
        anchors = [inputs[layer.anchor] for layer in graph.layers if layer.anchor is not None]
        lookups = self._cache.setdefault(graph, {})
        key = id(caller), id(anchors[0] if anchors else None)
        cached = lookups.get(key)
        if cached and all(old() is new for old, new in zip(cached[0], anchors, strict=True)):
            return cached[1]
        modules: list[nn.Module | None] = []
        for layer in graph.layers:
            parent = caller if layer.parent is None else modules[layer.parent]
            anchor = None if layer.anchor is None else inputs[layer.anchor]
            modules.append(layer.find(parent, anchor, self._modules))
        if len(lookups) > len(self._modules):  # Some models make new tensors for every call.
            lookups.clear()
        lookups[key] = [weakref.ref(anchor) for anchor in anchors], modules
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
    """Compile one of Dynamo's graphs with labels. This is a `torch_internals.GraphCompiler`."""
    numbered_inputs = {id(tensor): index for index, tensor in enumerate(inputs)}
    constants = set(map(id, graph_module.parameters()))
    nodes, layers = list(all_nodes(graph_module)), list[InlinedLayer]()
    layer_numbers: dict[int, int] = {}  # each module's index in `layers`, by its id
    innermost: list[int | None] = []  # for each node, the index of the layer that runs it
    for node in nodes:
        number, caller = None, None
        for key, name in modules_around(node):
            if (module := modules.get(key)) is None:
                continue
            if key not in layer_numbers:
                if caller is not None:
                    names = (
                        part_name for part_name, part in caller.named_modules() if part is module
                    )
                    name = next(names, None)
                if constants.intersection(map(id, module.parameters())):
                    # The graph has this module's weights built in, so it serves no other module.
                    name = None
                layer_numbers[key] = len(layers)
                layers.append(_inlined_layer(module, name, number, numbered_inputs))
            number, caller = layer_numbers[key], module
        innermost.append(number)
    labeller = GraphLabeller(nodes, innermost)
    with _listeners[0].compiling(), inductor_followed(labeller, IMPORT_LINE):
        run = run_backend()
    return CompiledGraph(
        run=run,
        layers=layers,
        frozen_weights=list(constants) if labeller.freezing else [],
        uses_inductor=labeller.is_inductor,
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
