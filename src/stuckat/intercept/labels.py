"""Working out which layer and phase each matmul belongs to.

A phase is the forward pass, the gradient of the inputs, the gradient of the weights, or the
optimizer. The layer and the phase make up a matmul's `Label`. Tools such as `inject` receive it
through their handlers (see `handler.py`).

A forward matmul belongs to the innermost module that is running. We store that module on the
matmul's autograd node, in an `Origin`, and the node's backward matmuls take their layer from there.
In a compiled graph, the generated code announces each matmul's label instead (see
`graph_labels.py`).

`attachment.py` tells a model's `Labeller` which modules are running, and `dispatch.py` asks the
labeller about each operation. An outermost call is a call of the model, or of a part of it, that
comes from outside the model.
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
from stuckat.intercept.layers import name_without_wrappers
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
_MAX_OUTSIDE_ORIGINS = 4096  # how many such matmuls are remembered for their backward pass


class Label(NamedTuple):
    """A matmul's layer and phase. `StepCounter.step_of`, in `steps.py`, gives its step.

    Attributes:
        module: The module that runs it, or None outside the model.
        layer: That module's name, `OUTSIDE`, or None if it is not known.
        phase: One of the phases in `core/trace.py`. It is None for an operation of the backward
            pass that could not be read.
        call: The number of the model's outermost call that ran it, or that ran its forward matmul.
        order: In the backward pass, its index among the gradient matmuls of one forward matmul.
        siblings: How many gradient matmuls that forward matmul has, this one included.
        is_recomputed: It is a forward matmul that the backward pass runs again.
        is_foreign: It uses nothing from the model, as in a teacher model or a data loader.
        is_check: A detector runs it to check the hardware, so it is no part of the model's work.
        is_rerun: A detector runs the model's own work a second time, within `running_again`.
    """

    module: nn.Module | None
    layer: str | None
    phase: str | None
    call: int
    order: int = 0
    siblings: int = 1
    is_recomputed: bool = False
    is_foreign: bool = False
    is_check: bool = False
    is_rerun: bool = False


class Origin(NamedTuple):
    """What the backward pass needs to know about the forward matmuls of one autograd node.

    `module`, `call` and `is_foreign` are copied from the `Label` of those matmuls.
    """

    module: nn.Module | None
    call: int
    weight_sizes: frozenset[int]  # the number of elements in each operand that views a parameter
    is_foreign: bool


@dataclass(slots=True, eq=False)
class Call:
    """A running call of a module or of a compiled graph.

    Attributes:
        module: The module. For a graph, the module that called it, if any.
        backward_node: The autograd node whose backward pass is running this call again, if any.
        first_node: Autograd's sequence number for the first node that is made in the call.
        has_gradients: Whether gradients were enabled when the call began.
        graph: The run of a compiled graph, or None if this is a module's call.
        origins: The origins of the call's own matmuls. Each key is a pair: the sequence number of
            the matmul's autograd node, and whether the matmul ran within a custom Function.
        checkpoints_own_matmuls: The module runs its own matmuls within an activation checkpoint, so
            they will be recomputed at a time when the module is not running.
        contexts: The contexts that handlers have put around the call.
    """

    module: nn.Module | None
    backward_node: Node | None
    first_node: int
    has_gradients: bool
    graph: "GraphRun | None" = None
    origins: dict[tuple[int, bool], Origin] = field(default_factory=dict)
    checkpoints_own_matmuls: bool = False
    contexts: ExitStack | None = None


class GraphRun(NamedTuple):
    """One run of a compiled graph, as one model sees it. Its backward pass uses this too.

    Attributes:
        graph: The graph.
        modules: The model's module for each of the graph's layers, or None where it has none.
        caller: The model's module that called the graph, if any.
        call: The number of the model's latest outermost call when the graph ran forward.
        has_layers: Whether the graph holds any of the model's modules or frozen weights.
        takes_from_model: Whether its inputs include the model's weights or results.
    """

    graph: CompiledGraph
    modules: Sequence[nn.Module | None]
    caller: nn.Module | None
    call: int
    has_layers: bool
    takes_from_model: bool


class Position(NamedTuple):
    """What is known of the running operation's layer before its matmuls have been read.

    Attributes:
        module: Its layer, or None if it is outside the model or its layer is not known.
        call: For an eager forward operation, the call that runs it.
        origin: For an eager gradient operation, the `Origin` of its forward matmul.
        graph: For a compiled operation, the run of its graph.
        announcement: For a compiled operation, what the generated code said of it.
        problem: Why it cannot be labelled, if it cannot.
    """

    module: nn.Module | None
    call: Call | None = None
    origin: Origin | None = None
    graph: GraphRun | None = None
    announcement: Announcement | None = None
    problem: str | None = None

    def may_have_backward(self) -> bool:
        """Tell whether the operation is an eager one whose backward pass may run."""
        # Gradients are off within a custom Function's `forward`, although its caller has them on.
        # If the caller has them off too, there will be no backward pass.
        if not (torch.is_grad_enabled() or (self.call and self.call.has_gradients)):
            return False
        return not (self.graph or self.problem or torch.is_inference_mode_enabled())


_NOWHERE = Position(None)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[Call] = []  # the running calls, from the outermost
        # The latest matmul's results, each with the origin to store on its autograd node. Autograd
        # has not attached those nodes yet.
        self.unmarked: list[tuple[Tensor, Origin]] = []


def _is_recomputing(node: Node) -> bool:
    """Tell whether a custom Function's backward pass is running its forward pass again.

    Such a pass turns gradients back on. `create_graph=True` also turns them on, but that case can
    be told apart because it keeps the graph.
    """
    return is_custom_function(node) and torch.is_grad_enabled() and not backward_keeps_graph()


def _nodes_since(first: int, outputs: Any) -> Iterator[Node]:
    """Yield the autograd nodes that lead to `outputs`, back to the sequence number `first`."""
    waiting: list[Node] = [output.grad_fn for output in tensors_in(outputs)]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node_number(node) >= first:
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield node


class Labeller:
    """Follows the calls of one model, and labels the operations that run meanwhile.

    An operation is labelled in up to four steps: `find` locates it, `describe` gives its layer,
    `label` gives the phase of each of its results, and `remember` prepares for its backward pass.

    Attributes:
        modules: The model's modules, by their `id`.
        names: Their names, by their `id`.
        parameters: The memory of the model's parameters.
        thread: The calls that the current thread is running.
        outermost_calls: How many outermost calls of the model have begun.
    """

    def __init__(self, model: nn.Module) -> None:
        self.read_modules(model)
        self.thread = _ThreadState()
        self.outermost_calls = 0
        # The origins of matmuls outside the model, by the number of their autograd node.
        self._outside_origins: dict[int, Origin] = {}
        # Keys for the marks that this labeller keeps in the metadata of autograd's nodes.
        self._origin_key = object()  # the `Origin` of the node's forward matmul
        self._checkpointing_key = object()  # the module whose matmuls the node may recompute
        self._graph_key = object()  # the `GraphRun` whose backward pass the node runs
        self._foreign_key = object()  # set if nothing behind the node comes from the model
        self._count_key = object()  # (count of gradients computed so far, list of all of them)

    def read_modules(self, model: nn.Module) -> None:
        """Note the model's modules and parameters as they are now."""
        self.modules = {id(module): module for module in model.modules()}
        self.names = {
            id(module): name_without_wrappers(name) for name, module in model.named_modules()
        }
        self.parameters = ParameterMemory(model.parameters())
        self._parameter_ids = {id(weight): weight for weight in model.parameters()}
        self._finder = LayerFinder(self.modules)

    def leave(self, outputs: Any) -> None:
        """End the innermost call, and mark the autograd nodes that lead to its `outputs`."""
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
            # A custom Function may apply other Functions before its matmul. Those use up sequence
            # numbers and leave no node. So the outer Function's node is the last one at or before
            # the matmul's number.
            candidates = functions if in_function else nodes
            index = bisect.bisect(candidates, number, key=node_number) - 1
            if index >= 0 and (in_function or node_number(candidates[index]) == number):
                candidates[index].metadata.setdefault(self._origin_key, origin)
        if call.checkpoints_own_matmuls:
            # Any of these nodes may start the recomputation, so each must know the module.
            for node in nodes:
                node.metadata.setdefault(self._checkpointing_key, call.module)

    def _mark_latest(self) -> set[tuple[int, bool]]:
        """Store the latest matmul's origin on its node, and give its keys in `Call.origins`.

        `remember` cannot store the origin itself, because autograd attaches the node only after our
        kernel in `dispatch.py` has returned.
        """
        unmarked, self.thread.unmarked = self.thread.unmarked, []
        marked = set()
        for result, origin in unmarked:
            node: Node = result.grad_fn
            if node is not None:
                node.metadata.setdefault(self._origin_key, origin)
                marked.add((node_number(node), False))
        return marked

    def graph_run(
        self, graph: CompiledGraph, inputs: Sequence[Any], *, trace_inputs: bool
    ) -> GraphRun:
        """Find the model's modules in one run of a compiled graph.

        Args:
            graph: The graph that is about to run.
            inputs: Its inputs in this run.
            trace_inputs: Also find out whether the inputs come from the model, which takes a walk
                through autograd's graph.
        """
        caller = self.thread.calls[-1].module if self.thread.calls else None
        modules = self._finder.modules_in(graph, inputs, caller)
        return GraphRun(
            graph=graph,
            modules=modules,
            caller=caller,
            call=self.outermost_calls,
            has_layers=any(module is not None for module in modules)
            or any(key in self._parameter_ids for key in graph.frozen_weights),
            takes_from_model=trace_inputs and self._takes_from_model(tensors_in(inputs), None),
        )

    def find(self, *, needs_reason: bool) -> Position:
        """Find the running operation's layer. This runs for every matmul, so it must be quick.

        Args:
            needs_reason: If a backward operation belongs to none of the model's layers, find out
                why.
        """
        if self.thread.unmarked:
            self._mark_latest()
        node, calls = running_node(), self.thread.calls
        if calls and (call := calls[-1]).backward_node is node:
            return _position_in_graph(call.graph) if call.graph else Position(call.module, call)
        if node is None:
            return _NOWHERE
        marks = node.metadata
        if self._outside_origins and (origin := self._outside_origins.get(node_number(node))):
            marks.setdefault(self._origin_key, origin)
        if not marks and not needs_reason:
            return _NOWHERE
        if nearest_caller() != "other":  # Activation checkpointing is running a function again.
            return Position(marks.get(self._checkpointing_key))
        if (graph := marks.get(self._graph_key)) is not None:
            return _position_in_graph(graph)
        if (origin := marks.get(self._origin_key)) is None:
            return Position(
                None, problem=f"in {node_name(node)}, whose forward matmul was not seen"
            )
        return Position(origin.module, origin=None if _is_recomputing(node) else origin)

    def describe(self, position: Position, tensors: Sequence[Tensor]) -> Label:
        """Label an operation by its position alone. An eager gradient's phase is left as None.

        Args:
            position: From `find`.
            tensors: The operation's arguments. If no module of the model runs the operation, these
                show whether it uses anything from the model.
        """
        module, running_call, origin, graph, announcement, problem = position
        if running_call is not None and module is not None:  # the usual case, in a forward pass
            return Label(module, self.names.get(id(module), OUTSIDE), FORWARD, self.outermost_calls)
        call, phase = self.outermost_calls, None if problem else FORWARD
        if graph is not None:
            call = graph.call
            phase = announcement.phases[0] if announcement and announcement.phases else None
            is_of_other_module = announcement is not None and announcement.layer is not None
            is_ours = not is_of_other_module if graph.has_layers else graph.takes_from_model
        elif origin is not None:
            call, phase, is_ours = origin.call, None, not origin.is_foreign
        else:
            is_ours = module is not None or self._takes_from_model(tensors, running_node())
        is_ours = is_ours or module is not None
        layer = OUTSIDE if module is None else self.names.get(id(module), OUTSIDE)
        return Label(module, None if problem else layer, phase, call, is_foreign=not is_ours)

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
            custom_arguments: The tensors given to the custom operation that runs this one, if any.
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
            label._replace(phase=gradient.phase, order=gradient.order, siblings=gradient.siblings)
            for gradient in gradients
        ]

    def _phase_within_custom(self, matmul: Matmul, custom_arguments: Sequence[Tensor]) -> str:
        """Give the phase of a gradient matmul within a compiled custom operation.

        The matmul for the input's gradient has the weight as an operand, and the matmul for the
        weight's gradient does not.
        """
        if not any(map(self.is_parameter, custom_arguments)):
            raise UnreachableError("in a compiled backward pass that does not say its phase")
        self.parameters.add(map(base_of, custom_arguments))
        reads_a_weight = matmul.a.source in self.parameters or matmul.b.source in self.parameters
        return GRAD_INPUTS if reads_a_weight else GRAD_WEIGHTS

    def _next_gradient(self, origin: Origin, matmuls: Sequence[Matmul]) -> Gradient:
        """Say which gradient the running autograd node has just computed with these matmuls."""
        node = running_node()
        assert node is not None
        count, gradients = node.metadata.get(self._count_key, (0, None))
        if not gradients or count == len(gradients):  # A retained graph may run a node again.
            gradients = builtin_gradients(node)
            count = 0 if gradients else count
        node.metadata[self._count_key] = count + 1, gradients
        if gradients:
            return gradients[count]  # type: ignore[no-any-return]
        return custom_gradient(node, matmuls, count, origin.weight_sizes, self.parameters)

    def remember(
        self, position: Position, label: Label, matmuls: Sequence[Matmul], results: Any
    ) -> None:
        """Store an `Origin`, so that an eager operation's backward pass can find its layer.

        Args:
            position: From `find`. Its `may_have_backward` must be true.
            label: From `describe`.
            matmuls: The operation's matmuls, if they could be read.
            results: What the operation returned.
        """
        call, in_function = position.call, not torch.is_grad_enabled()
        operands = [operand for matmul in matmuls for operand in (matmul.a, matmul.b)]
        sizes = frozenset[int]()
        if in_function:  # Only `custom_gradient` needs the weights' sizes.
            # The parameters may have moved since we first saw them, or have been gathered.
            if label.module is not None:
                self.parameters.add(label.module.parameters(recurse=False))
            self.parameters.add(base_of(operand.source) for operand in operands)
            sizes = frozenset(
                operand.stored.numel() for operand in operands if operand.source in self.parameters
            )
        else:
            origin = Origin(label.module, label.call, sizes, label.is_foreign)
            # Views are left out: asking one for its node can run operations, which we would
            # intercept in turn.
            self.thread.unmarked = [
                (result, origin) for result in tensors_in(results) if base_of(result) is result
            ]
        # The result does not always get the node: a custom Function, a tensor subclass or a
        # dispatch mode may return another tensor. So the node is also looked for by its number.
        key = (next_node_number() - 1, in_function)
        if call is not None:
            if key in call.origins:
                sizes |= call.origins[key].weight_sizes
            call.origins[key] = Origin(label.module, label.call, sizes, label.is_foreign)
            call.checkpoints_own_matmuls |= nearest_caller() == "checkpoint"
        elif running_node() is None:
            self._outside_origins[key[0]] = origin
            if len(self._outside_origins) > _MAX_OUTSIDE_ORIGINS:
                del self._outside_origins[next(iter(self._outside_origins))]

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
            node = nodes.pop()
            marks, leaf = node.metadata, leaf_of(node)
            origin, graph = marks.get(self._origin_key), marks.get(self._graph_key)
            if (origin and not origin.is_foreign) or (graph and graph.has_layers):
                return True
            if leaf is not None and self.is_parameter(leaf):
                return True
            if node not in seen and self._foreign_key not in marks:
                seen.add(node)
                nodes += (source for source, _ in node.next_functions if source is not None)
        # Without these marks, each matmul of another model would walk all of that model's graph.
        for node in seen:
            node.metadata[self._foreign_key] = True
        return False


def _position_in_graph(run: GraphRun) -> Position:
    """Locate the operation that a compiled graph has just announced.

    If the announced layer is not part of this model, the operation belongs to the nearest enclosing
    layer that is.
    """
    if run.graph.why_opaque:
        return Position(None, graph=run, problem=run.graph.why_opaque)
    if (announcement := latest_announcement()) is None:
        return Position(None, graph=run, problem="Inductor rewrote it, and its label was lost")
    number = announcement.layer
    while number is not None and run.modules[number] is None:
        number = run.graph.layers[number].parent
    module = run.caller if number is None else run.modules[number]
    return Position(module, graph=run, announcement=announcement)
