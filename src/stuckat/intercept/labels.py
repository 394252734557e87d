"""The one answer to the question: which layer and phase does this matmul belong to?

A forward matmul belongs to the innermost module that is running. It leaves an `Origin` on its
autograd node, and the matmuls that this node runs in the backward pass take their layer from that.
In a compiled graph, the generated code announces each matmul's label instead.
"""

import bisect
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stuckat.core.trace import FORWARD, GRAD_INPUTS, GRAD_WEIGHTS
from stuckat.intercept.compiled import CompiledGraph, LayerFinder, latest_announcement
from stuckat.intercept.gradients import (
    Gradient,
    ParameterMemory,
    builtin_gradients,
    custom_gradient,
)
from stuckat.intercept.graph_labels import Announcement
from stuckat.intercept.layers import plain_name
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.torch_internals import (
    Node,
    backward_keeps_graph,
    base_of,
    is_custom_function,
    leaf_of,
    nearest_caller,
    next_node_number,
    node_name,
    node_number,
    running_node,
    tensors_in,
)

OUTSIDE = "<outside>"  # the layer of a matmul that no module of the model runs, as in a loss
_MOST_OUTSIDE = 4096  # matmuls outside the model that wait for their backward pass


class Label(NamedTuple):
    """Where in a run a matmul is. `StepCounter.step_of` gives its step."""

    module: nn.Module | None  # None outside the model
    layer: str | None  # the module's name, OUTSIDE, or None if it is not known
    phase: str | None  # None for an unreachable operation of the backward pass
    call: int  # which outermost call of the model ran it, or ran its forward matmul
    order: int = 0  # among the gradient matmuls of one forward matmul
    siblings: int = 1  # how many of those there are
    is_recomputed: bool = False  # a forward matmul that the backward pass runs again
    is_foreign: bool = False  # it has nothing from the model, as in a teacher or a data loader
    is_check: bool = False  # a detector's own matmul, which only meets the model's hardware


class Origin(NamedTuple):
    """What the backward pass needs to know of the forward matmuls of one autograd node."""

    module: nn.Module | None
    call: int
    weight_sizes: frozenset[int]  # the elements in each operand that lies in a parameter's memory
    is_foreign: bool


@dataclass(slots=True, eq=False)
class Call:
    """A module that is running, or a compiled graph."""

    module: nn.Module | None  # for a graph, the module that called it
    under: Node | None  # the node whose backward pass is running it again
    first_node: int
    has_gradients: bool  # they were on when it began
    graph: "GraphRun | None" = None
    # By the number of the node that each is for, and whether that is a custom Function's.
    origins: dict[tuple[int, bool], Origin] = field(default_factory=dict)
    # Its own matmuls are within a checkpoint, so they will run again while it is not running.
    checkpoints_own_matmuls: bool = False
    contexts: ExitStack | None = None  # that handlers put around it


class GraphRun(NamedTuple):
    """One run of a compiled graph, as one model sees it. Its backward pass shares this."""

    graph: CompiledGraph
    modules: Sequence[nn.Module | None]  # for each of the graph's layers
    caller: nn.Module | None
    call: int
    has_layers: bool  # some of those modules are the model's
    takes_from_model: bool


class Position(NamedTuple):
    """Where the running operation is, as far as that is known before it has been read."""

    module: nn.Module | None
    call: Call | None = None  # the eager call that runs it forward
    origin: Origin | None = None  # set for an eager gradient matmul
    graph: GraphRun | None = None
    announcement: Announcement | None = None
    problem: str | None = None  # why it has no label


_NOWHERE = Position(None)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.unmarked: list[tuple[Tensor, Origin]] = []  # results that are about to get a node


def _is_recomputing(node: Node) -> bool:
    """Tell whether a custom Function has turned gradients back on, to run its forward again.
    `create_graph` turns them on as well, but it keeps the graph."""
    return is_custom_function(node) and torch.is_grad_enabled() and not backward_keeps_graph()


def _nodes_since(first: int, outputs: Any) -> Iterator[Node]:
    waiting: list[Node] = [output.grad_fn for output in tensors_in(outputs)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node_number(node) >= first:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield node


class Labeller:
    """Follows the calls of one model, and labels the operations that run meanwhile."""

    def __init__(self, model: nn.Module) -> None:
        self.read_modules(model)
        self.thread = _ThreadState()
        self.outermost_calls = 0
        self._outside: dict[int, Origin] = {}  # by the number of the node that each is for
        # Keys of what we keep in the metadata of autograd's nodes.
        self._origin_key, self._checkpointing_key, self._graph_key = object(), object(), object()
        self._foreign_key, self._count_key = object(), object()

    def read_modules(self, model: nn.Module) -> None:
        """Note the model's modules and parameters as they are now."""
        self.modules = {id(module): module for module in model.modules()}
        self.names = {id(module): plain_name(name) for name, module in model.named_modules()}
        self.parameters = ParameterMemory(model.parameters())
        self._parameter_ids = {id(weight): weight for weight in model.parameters()}
        self._finder = LayerFinder(self.modules)

    def leave(self, outputs: Any) -> None:
        """End the innermost call, and mark the autograd nodes that it made."""
        call = self.thread.calls.pop()
        if call.graph is not None:
            for node in filter(is_custom_function, _nodes_since(call.first_node, outputs)):
                node.metadata[self._graph_key] = call.graph
        if not call.origins:
            return
        marked = self._mark_latest()
        if not call.checkpoints_own_matmuls and call.origins.keys() <= marked:
            return
        nodes = sorted(_nodes_since(call.first_node, outputs), key=node_number)
        functions = list(filter(is_custom_function, nodes))
        for (number, in_function), origin in call.origins.items():
            # A Function may apply others before its matmul. They take numbers, but leave no node.
            earlier = functions if in_function else nodes
            at = bisect.bisect(earlier, number, key=node_number) - 1
            if at >= 0 and (in_function or node_number(earlier[at]) == number):
                earlier[at].metadata.setdefault(self._origin_key, origin)
        # Any of these nodes may set off the recomputation, when this module is not running.
        for node in nodes if call.checkpoints_own_matmuls else ():
            node.metadata.setdefault(self._checkpointing_key, call.module)

    def _mark_latest(self) -> set[tuple[int, bool]]:
        """Mark the last matmul's node, which autograd attached only after we saw its result."""
        unmarked, self.thread.unmarked, marked = self.thread.unmarked, [], set()
        for result, origin in unmarked:
            node: Node = result.grad_fn
            if node is not None:
                node.metadata.setdefault(self._origin_key, origin)
                marked.add((node_number(node), False))
        return marked

    def graph_run(self, graph: CompiledGraph, inputs: Sequence[Any], *, trace: bool) -> GraphRun:
        """Find the model's modules in a graph. With `trace`, also ask where its inputs are from."""
        caller = self.thread.calls[-1].module if self.thread.calls else None
        modules = self._finder.modules_in(graph, inputs, caller)
        return GraphRun(
            graph=graph,
            modules=modules,
            caller=caller,
            call=self.outermost_calls,
            has_layers=any(module is not None for module in modules)
            or any(key in self._parameter_ids for key in graph.frozen_weights),
            takes_from_model=trace and self._takes_from_model(tensors_in(inputs), None),
        )

    def find(self, *, needs_reason: bool) -> Position:
        """Say where the running operation is. This is asked of every matmul, so it is quick.

        Args:
            needs_reason: Find out why a backward operation belongs to none of the model's layers.
        """
        if self.thread.unmarked:
            self._mark_latest()
        node, calls = running_node(), self.thread.calls
        if calls and (call := calls[-1]).under is node:
            return _in_graph(call.graph) if call.graph else Position(call.module, call)
        if node is None:
            return _NOWHERE
        marks = node.metadata
        if self._outside and (origin := self._outside.get(node_number(node))):
            marks.setdefault(self._origin_key, origin)
        if not marks and not needs_reason:
            return _NOWHERE
        if nearest_caller() != "other":  # checkpointing is running a function again
            return Position(marks.get(self._checkpointing_key))
        if (graph := marks.get(self._graph_key)) is not None:
            return _in_graph(graph)
        if (origin := marks.get(self._origin_key)) is None:
            return Position(
                None, problem=f"in {node_name(node)}, whose forward matmul was not seen"
            )
        return Position(origin.module, origin=None if _is_recomputing(node) else origin)

    def describe(self, position: Position, tensors: Sequence[Tensor]) -> Label:
        """Label an operation by its position alone, which leaves a gradient's phase open."""
        module, _, origin, graph, announcement, problem = position
        call, phase = self.outermost_calls, None if problem else FORWARD
        if graph is not None:
            call, phase = (
                graph.call,
                next(iter(announcement.phases), None) if announcement else None,
            )
            is_of_other_module = announcement is not None and announcement.layer is not None
            is_ours = not is_of_other_module if graph.has_layers else graph.takes_from_model
        elif origin is not None:
            call, phase, is_ours = origin.call, None, not origin.is_foreign
        else:
            is_ours = module is not None or self._takes_from_model(tensors, running_node())
        is_ours = is_ours or module is not None
        layer = (
            None if problem else OUTSIDE if module is None else self.names.get(id(module), OUTSIDE)
        )
        return Label(module, layer, phase, call, is_foreign=not is_ours)

    def label(
        self,
        position: Position,
        label: Label,
        results: Sequence[Sequence[Matmul]],
        custom_arguments: Sequence[Tensor],
    ) -> list[Label]:
        """Give each of an operation's results its phase, or raise `UnreachableError`.

        Args:
            position: From `find`.
            label: From `describe`.
            results: The matmuls of each result.
            custom_arguments: Those of the custom operation that runs this one, if there is any.
        """
        if position.problem:
            raise UnreachableError(position.problem)
        if position.announcement:
            _, phases, order, siblings = position.announcement
            phases = phases or (self._phase_within_custom(results[0][0], custom_arguments),)
            gradients = [Gradient(phase, order, siblings) for phase in phases]
        elif position.origin:
            gradients = [self._next_gradient(position.origin, matmuls) for matmuls in results]
        else:
            return [label] * len(results)
        return [
            label._replace(phase=of.phase, order=of.order, siblings=of.siblings) for of in gradients
        ]

    def _phase_within_custom(self, matmul: Matmul, custom_arguments: Sequence[Tensor]) -> str:
        """Of a custom operation's gradient matmuls, the weight's is the one without the weight."""
        if not any(map(self.is_parameter, custom_arguments)):
            raise UnreachableError("in a compiled backward pass that does not say its phase")
        self.parameters.add(map(base_of, custom_arguments))
        reads = matmul.a.source in self.parameters or matmul.b.source in self.parameters
        return GRAD_INPUTS if reads else GRAD_WEIGHTS

    def _next_gradient(self, origin: Origin, matmuls: Sequence[Matmul]) -> Gradient:
        node = running_node()
        assert node is not None
        count, gradients = node.metadata.get(self._count_key, (0, None))
        if not gradients or count == len(gradients):  # a graph may be kept, and run again
            gradients = builtin_gradients(node)
            count = 0 if gradients else count
        node.metadata[self._count_key] = count + 1, gradients
        if gradients:
            return gradients[count]  # type: ignore[no-any-return]
        return custom_gradient(node, matmuls, count, origin.weight_sizes, self.parameters)

    def remember(
        self, position: Position, label: Label, matmuls: Sequence[Matmul], results: Any
    ) -> None:
        """Leave an origin for the backward pass of an eager operation."""
        if position.graph or position.problem or torch.is_inference_mode_enabled():
            return
        call, in_function = position.call, not torch.is_grad_enabled()
        if in_function and not (call and call.has_gradients):  # then no node will be made
            return
        operands = [operand for matmul in matmuls for operand in (matmul.a, matmul.b)]
        sizes = frozenset[int]()
        if in_function:  # only a hand-written backward pass needs them
            # The parameters may have moved since we first saw them, or have been gathered.
            self.parameters.add(
                () if label.module is None else label.module.parameters(recurse=False)
            )
            self.parameters.add(base_of(operand.source) for operand in operands)
            sizes = frozenset(x.view.numel() for x in operands if x.source in self.parameters)
        if not in_function:
            origin = Origin(label.module, label.call, sizes, label.is_foreign)
            # Asking a view for its node can run operations, which would come back here.
            self.thread.unmarked = [(x, origin) for x in tensors_in(results) if base_of(x) is x]
        # The result does not always get the node: a custom Function, a tensor subclass or a
        # dispatch mode may return another tensor. So the node is also looked for by its number.
        key = (next_node_number() - 1, in_function)
        if call is not None:
            sizes |= call.origins[key].weight_sizes if key in call.origins else sizes
            call.origins[key] = Origin(label.module, label.call, sizes, label.is_foreign)
            call.checkpoints_own_matmuls |= nearest_caller() == "checkpoint"
        elif running_node() is None:
            self._outside[key[0]] = origin
            if len(self._outside) > _MOST_OUTSIDE:
                del self._outside[next(iter(self._outside))]

    def is_parameter(self, tensor: Tensor) -> bool:
        """Tell whether a tensor is one of the model's parameters, or a view of one."""
        return id(base_of(tensor)) in self._parameter_ids or tensor in self.parameters

    def _takes_from_model(self, tensors: Sequence[Tensor], node: Node | None) -> bool:
        """Tell whether an operation reads the model's weights, or what the model has computed."""
        if any(self.is_parameter(tensor) for tensor in tensors):
            return True
        nodes: list[Node] = (
            [node] if node else [tensor.grad_fn for tensor in tensors if tensor.grad_fn]
        )
        seen = set()
        while nodes:
            marks, leaf = (node := nodes.pop()).metadata, leaf_of(node)
            origin, graph = marks.get(self._origin_key), marks.get(self._graph_key)
            if (origin and not origin.is_foreign) or (graph and graph.has_layers):
                return True
            if leaf is not None and self.is_parameter(leaf):
                return True
            if node not in seen and self._foreign_key not in marks:
                seen.add(node)
                nodes += (source for source, _ in node.next_functions if source is not None)
        for node in seen:  # or each matmul of another model would walk all of that model's graph
            node.metadata[self._foreign_key] = True
        return False


def _in_graph(run: GraphRun) -> Position:
    if run.graph.why_opaque:
        return Position(None, graph=run, problem=run.graph.why_opaque)
    if (announcement := latest_announcement()) is None:
        return Position(None, graph=run, problem="Inductor rewrote it, and its label was lost")
    number = announcement.layer
    while number is not None and run.modules[number] is None:
        number = run.graph.layers[number].parent
    module = run.caller if number is None else run.modules[number]
    return Position(module, graph=run, announcement=announcement)
