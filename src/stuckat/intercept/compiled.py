"""Following the graphs of `torch.compile` as they run.

While any model is attached, each graph that Dynamo compiles is wrapped in a `CompiledGraph`. That
tells the attachments when it runs, and which modules were inlined into it. The code that Inductor
generates calls `announce` and `report`.
"""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor, fx, nn

from stuckat.intercept.graph_labels import IMPORT_LINE, Announcement, GraphLabeller, all_nodes
from stuckat.intercept.torch_internals import (
    compiled_code,
    forget_compiled_code,
    graphs_compiled_by,
    inductor_followed,
    module_ids_of,
    never_compiled,
)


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
def report(announcement: tuple[Any, ...], name: str, reason: str) -> None:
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

    Dynamo runs one graph for all modules that look alike, such as the blocks of a transformer or a
    model and its copy. So the module is found by its `anchor`: a parameter or buffer that is an
    input of the graph, and that this module or one around it holds.
    """

    traced: weakref.ref[nn.Module]
    parent: int | None  # the number of the layer that called it
    anchor: int | None = None  # among the graph's inputs
    holder_type: type = nn.Module
    anchor_name: str = ""  # within its holder
    name: str = ""  # of this module within that holder
    traced_holder: weakref.ref[nn.Module] | None = None

    def find(self, anchor: Tensor | None, modules: Mapping[int, nn.Module]) -> nn.Module | None:
        """Give the one of a model's modules that this layer stands for in a run of its graph."""
        if self.traced_holder is None:
            return modules.get(id(self.traced()))
        first = modules.get(id(self.traced_holder()))  # tied weights have several holders
        for holder in (first, *modules.values()):
            if type(holder) is self.holder_type and _member(holder, self.anchor_name) is anchor:
                found: nn.Module | None = _member(holder, self.name)
                return found
        return None


def _member(module: object, name: str) -> Any:
    for part in filter(None, name.split(".")):
        module = getattr(module, part, None)
    return module


def _inlined_layer(
    stack: Sequence[nn.Module], parent: int | None, inputs: Mapping[int, int]
) -> InlinedLayer:
    """Describe the innermost of some running modules. `inputs` numbers the graph's, by their id."""
    module = stack[-1]
    for holder in reversed(stack):
        name = next((name for name, part in holder.named_modules() if part is module), None)
        held = (*holder.named_parameters(), *holder.named_buffers()) if name is not None else ()
        for anchor_name, tensor in held:
            if id(tensor) in inputs:
                return InlinedLayer(
                    traced=weakref.ref(module),
                    parent=parent,
                    anchor=inputs[id(tensor)],
                    holder_type=type(holder),
                    anchor_name=anchor_name,
                    name=name or "",
                    traced_holder=weakref.ref(holder),
                )
    return InlinedLayer(traced=weakref.ref(module), parent=parent)


@dataclass(slots=True, kw_only=True, eq=False, weakref_slot=True)
class CompiledGraph:
    """What runs in place of one of Dynamo's graphs. Unattached, it only calls `run`."""

    run: Callable[..., Any]
    layers: Sequence[InlinedLayer] = field(repr=False)
    why_opaque: str | None  # set if its matmuls cannot be labelled

    def __call__(self, *inputs: Any) -> Any:
        return _listeners[0].run_graph(self, inputs) if _listeners else self.run(*inputs)


def _why_opaque(labeller: GraphLabeller, inputs: Sequence[Any]) -> str | None:
    if not labeller.is_inductor:
        return "torch.compile has a backend other than Inductor; use its default backend"
    if labeller.cuda_graphs and any(isinstance(x, Tensor) and x.is_cuda for x in inputs):
        return (
            "CUDA graphs replay kernels without calling them; compile without "
            "mode='reduce-overhead' or 'max-autotune'"
        )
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
    nodes, layers = list(all_nodes(graph_module)), list[InlinedLayer]()
    numbers: dict[int, int] = {}  # of the layers, by their module's id
    innermost: list[int | None] = []
    for node in nodes:
        stack, number = [modules[key] for key in module_ids_of(node) if key in modules], None
        for depth, module in enumerate(stack, 1):
            if id(module) not in numbers:
                numbers[id(module)] = len(layers)
                layers.append(_inlined_layer(stack[:depth], number, numbered_inputs))
            number = numbers[id(module)]
        innermost.append(number)
    labeller = GraphLabeller(nodes, innermost)
    with _listeners[0].compiling(), inductor_followed(labeller, IMPORT_LINE):
        run = run_backend()
    return CompiledGraph(run=run, layers=layers, why_opaque=_why_opaque(labeller, inputs))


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
