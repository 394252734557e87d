"""Attaching handlers to a model, and tracking which of the model's modules is running.

A handler is the object through which a tool, such as `inject` or `watch`, is told what a model does
(see `handler.py`). All the handlers of a model share one `Attachment`, which `attach` makes or
joins. The attachment wraps the call of every module, so that each matmul can be labelled with the
layer that ran it. While any handler needs matmuls, `dispatch.py` intercepts them with kernels that
it registers in torch's dispatcher.

An outermost call is a call of the model, or of a part of it, that comes from outside the model. A
handler is idle if, for the rest of the step, it needs to hear only of outermost calls.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.intercept.compiled import CompiledGraph, announce, graphs_followed
from stuckat.intercept.dispatch import (
    bypass_interception,
    intercept_matmuls,
    is_running_again,
    report_announced,
)
from stuckat.intercept.handler import Handler
from stuckat.intercept.labels import Call, Labeller
from stuckat.intercept.torch_internals import (
    call_override,
    call_without_override,
    children_of,
    compiler_is_running,
    is_compiled_function,
    never_compiled,
    next_node_number,
    only_inlined,
    plain_call_of,
    running_node,
    set_call_override,
    tensors_in,
)

_attachments: list["Attachment"] = []
# Our two patches of torch: one wraps compiled graphs, and the other intercepts matmuls. Each covers
# the whole process, and stays in place while any attachment needs it.
_graph_following, _interception = ExitStack(), ExitStack()
_attachments_lock = threading.RLock()
# Our kernels are removed after this many steps in which no handler needed matmuls. Installing them
# again costs about as much as leaving them in place for that long.
_MOST_IDLE_STEPS = 32

# The attachments that a running call has entered, and whether it is an outermost call for each.
OpenCalls = list[tuple["Attachment", bool]]


class Attachment:
    """One model with its handlers. Get it from `attach`.

    Attributes:
        model: The model.
        labeller: Tracks the model's running calls, and labels its matmuls.
        handlers: All of the model's handlers, in the order in which they run.
        readers: The handlers that read matmuls.
        needs_kernels: Whether our kernels must be installed, to intercept matmuls for this model.
        idle_thread: The ID of a thread that is in an outermost call while every handler is idle.
            To save time, the calls nested in that outermost call are not tracked.
        focus: The `id`s of the only layers that any handler wants, or None. To save time, a nested
            call is then tracked only if it is such a layer's, or is made by one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.labeller = model, Labeller(model)
        self.handlers: Sequence[Handler] = ()
        self.readers: Sequence[Handler] = ()
        self._call_wrapping_handlers: Sequence[Handler] = ()
        self.needs_kernels = False
        self._children = children_of(model.modules())
        self.idle_thread: int | None = None
        self._idle_steps = 0
        self.focus: set[int] | None = None
        self.may_focus = self._has_graphs = False

    def set_handlers(self, handlers: Sequence[Handler]) -> None:
        """Replace the model's handlers, and start or stop intercepting matmuls to suit them."""
        self.handlers = sorted(handlers, key=lambda handler: handler.stage)
        self.readers = [handler for handler in self.handlers if handler.reads_matmuls]
        self._call_wrapping_handlers = [
            handler
            for handler in self.handlers
            if type(handler).around_call is not Handler.around_call
        ]
        self.idle_thread = None
        self.may_focus = not (self._call_wrapping_handlers or self._has_graphs) and all(
            type(handler).focus is not Handler.focus for handler in self.readers
        )
        self.review_handlers()

    def review_focus(self) -> None:
        """Ask the handlers which layers they want."""
        if not self.may_focus or not self.readers:
            self.focus = None
            return
        layers: set[int] = set()
        for handler in self.readers:
            if (focus := handler.focus) is None:
                self.focus = None
                return
            layers.update(focus)
        self.focus = layers

    def is_out_of_focus(self) -> bool:
        """Tell quickly that no handler wants the running operation. False means that one may."""
        focus, calls, node = self.focus, self.labeller.thread.calls, running_node()
        if focus is None:
            return False
        if calls:
            return calls[-1].backward_node is node and id(calls[-1].module) not in focus
        return node is None or not node.metadata  # A wanted layer has marked its autograd nodes.

    def review_handlers(self, *, may_lag: bool = True) -> None:
        """Start intercepting matmuls if a handler needs them, or stop once all have long been idle.

        Args:
            may_lag: A backward pass may still come for an earlier step, so do not count this step
                as idle.
        """
        self.review_focus()
        is_reading = any(not handler.is_idle for handler in self.readers)
        self._idle_steps = 0 if is_reading or may_lag else self._idle_steps + 1
        was_recently_reading = bool(self.readers) and self._idle_steps < _MOST_IDLE_STEPS
        needs_kernels = is_reading or (self.needs_kernels and was_recently_reading)
        if needs_kernels == self.needs_kernels:
            return
        with _attachments_lock:
            if not any(other.needs_kernels for other in _attachments if other is not self):
                if not needs_kernels:
                    _interception.close()
                elif not self.needs_kernels:
                    _interception.enter_context(intercept_matmuls(_attachments))
            # This comes last, so that another thread's call waits here until the kernels are in.
            self.needs_kernels = needs_kernels

    def wants(self, module: nn.Module | None) -> bool:
        """Tell whether any handler wants a layer's matmuls now. None means outside the model."""
        for handler in self.readers:  # noqa: SIM110, since a generator costs more than the rest
            if handler.wants(module):
                return True
        return False

    def read_modules(self) -> None:
        """List and wrap the model's modules again, since a head or an adapter may be new."""
        old_ids = self.labeller.modules.keys()
        self._children = children_of(self.model.modules())
        self.unwrap_calls()
        self.labeller.read_modules(self.model)
        self.wrap_calls()
        if old_ids != self.labeller.modules.keys():
            for handler in self.handlers:
                handler.on_new_modules()

    def wrap_calls(self) -> None:
        """Wrap each module's call that is not wrapped. `module.compile()` removes our wrapper."""
        for module in self.labeller.modules.values():
            if not isinstance(wrapper := call_override(module), _CallWrapper):
                wrapper = _CallWrapper(module)
                set_call_override(module, wrapper)
            if self not in wrapper.attachments:
                wrapper.attachments = [*wrapper.attachments, self]

    def unwrap_calls(self) -> None:
        """Stop following the modules' calls. A wrapper stays if another attachment shares it."""
        for module in self.labeller.modules.values():
            if isinstance(wrapper := call_override(module), _CallWrapper):
                wrapper.attachments = [other for other in wrapper.attachments if other is not self]
                if not wrapper.attachments:
                    set_call_override(module, wrapper.previous_override)

    def _begin_outermost(self, module: nn.Module | None, node: object) -> bool:
        """If a call is an outermost one, tell the handlers and give True.

        Args:
            module: The module that is being called, or None for a compiled graph.
            node: The running autograd node. If there is one, the call is part of a backward pass,
                and only repeats earlier work.
        """
        calls = self.labeller.thread.calls
        if is_running_again():
            return False
        if node is not None:
            if not calls or calls[-1].backward_node is not node:
                for handler in self.handlers:
                    handler.begin_recomputation()
            return False
        if calls:
            return False
        # Look for new modules in every outermost call. Torch has a hook for them, but the compiler
        # would trace it, because slicing a ModuleList within `forward` registers modules too.
        if children_of(self.labeller.modules.values()) != self._children:
            self.read_modules()
        self.wrap_calls()
        self.labeller.outermost_calls += 1
        for handler in self.handlers:
            handler.begin_call(module)
        self.review_focus()
        return True

    def enter_module(self, module: nn.Module, is_compiled: bool, opened: OpenCalls) -> None:
        """Note that a module's call begins, and enter the contexts that handlers put around it.

        Args:
            module: The module.
            is_compiled: Whether its `forward` may be compiled.
            opened: The call is appended to this list, so that `_leave` can end it.
        """
        node = running_node()
        is_outermost = self._begin_outermost(module, node)
        call = Call(module, node, next_node_number(), torch.is_grad_enabled())
        self.labeller.thread.calls.append(call)
        opened.append((self, is_outermost))
        if is_outermost and all(handler.is_idle for handler in self.handlers):
            self.idle_thread = threading.get_ident()
        for handler in self._call_wrapping_handlers:
            for context in handler.around_call(module, is_compiled=is_compiled):
                call.contexts = call.contexts or ExitStack()
                call.contexts.enter_context(context)

    def enter_graph(self, graph: CompiledGraph, inputs: Sequence[Any], opened: OpenCalls) -> None:
        """Note that a compiled graph begins, and tell the handlers if it is part of the model.

        Args:
            graph: The graph, which may belong to any model of the process.
            inputs: Its inputs in this run.
            opened: The call is appended to this list, so that `_leave` can end it.
        """
        labeller, node = self.labeller, running_node()
        # A graph's layers are found through the module that calls it, so every call is needed.
        self._has_graphs, self.may_focus, self.focus = True, False, None
        trace_inputs = not labeller.thread.calls and self.wants(None)
        run = labeller.graph_run(graph, inputs, trace_inputs=trace_inputs)
        if graph.why_opaque and not run.has_layers:
            # This graph's matmuls have no labels, and it holds none of the model's layers. Two
            # kinds of such graph can be ignored. One runs outside the model, as a loss does. The
            # other has no weights and a backend other than Inductor, like the graphs that
            # torch.cond compiles by itself; its operations get their labels as in eager mode.
            has_weights = any(map(labeller.is_parameter, tensors_in(inputs)))
            if run.caller is None or not (graph.uses_inductor or has_weights):
                return
        is_outermost = run.has_layers and self._begin_outermost(None, node)
        run = run._replace(call=labeller.outermost_calls)
        labeller.thread.calls.append(
            Call(run.caller, node, next_node_number(), torch.is_grad_enabled(), run)
        )
        opened.append((self, is_outermost))
        if run.has_layers or run.caller is not None:
            modules = [module for module in run.modules if module is not None]
            for handler in self.handlers:
                handler.on_graph(modules, graph.why_opaque)


@never_compiled
def _enter(wrapper: "_CallWrapper", is_compiled: bool, opened: OpenCalls) -> None:
    for attachment in wrapper.attachments:
        attachment.enter_module(wrapper.module, is_compiled or wrapper.is_compiled, opened)


@never_compiled
def _leave(opened: OpenCalls, output: Any, *, returned: bool) -> None:
    """End the calls in `opened`. Handlers get the output only if no error was raised."""
    try:
        for attachment, is_outermost in opened:
            if returned and is_outermost:
                for handler in attachment.handlers:
                    handler.end_call(output)
    finally:
        for attachment, is_outermost in reversed(opened):
            if is_outermost:
                attachment.idle_thread = None
            if contexts := attachment.labeller.thread.calls[-1].contexts:
                contexts.close()
            attachment.labeller.leave(output)
            if attachment.may_focus and attachment.focus is None:
                attachment.review_focus()


class _CallWrapper:
    """Runs in place of a module's call, around its hooks and its `forward`.

    Torch's own hooks would not do. A hook on the module would stay in every copy and checkpoint of
    the model, and the compiler would trace it. A global hook would slow all other models, and make
    the compiler compile them again.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.previous_override = call_override(module)  # set if `module.compile()` came first
        self.run: Callable[..., Any] = self.previous_override or plain_call_of(module)
        self.is_compiled = self.previous_override is not None or is_compiled_function(
            module.forward
        )
        self.attachments: list[Attachment] = []

    @only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_without_override(self.module, *args, **kwargs)
        attachments = self.attachments
        if len(attachments) == 1:
            attachment = attachments[0]
            if attachment.idle_thread == threading.get_ident():
                return self.run(*args, **kwargs)
            if (focus := attachment.focus) is not None and id(self.module) not in focus:
                calls = attachment.labeller.thread.calls
                if calls and id(calls[-1].module) not in focus:
                    return self.run(*args, **kwargs)
        opened: OpenCalls = []
        output, returned = None, False
        try:
            _enter(self, compiler_is_running(), opened)
            output = self.run(*args, **kwargs)
            returned = True
        finally:
            _leave(opened, output, returned=returned)
        return output

    def __reduce__(self) -> tuple[Any, ...]:
        """Become None when copied or pickled, so that a copy of the module is not attached.

        Most modules leave this wrapper out of their copies, but a few, such as RNNs, do not.
        """
        return type(None), ()


class _GraphListener:
    """Follows the runs of compiled graphs, as `_CallWrapper` follows the calls of a module."""

    def compiling(self) -> AbstractContextManager[object]:
        return bypass_interception()

    def run_graph(self, graph: CompiledGraph, inputs: Sequence[Any]) -> Any:
        opened: OpenCalls = []
        outputs, returned = None, False
        try:
            for attachment in tuple(_attachments):
                attachment.enter_graph(graph, inputs, opened)
            announce(None)
            outputs = graph.run(*inputs)
            returned = True
        finally:
            _leave(opened, outputs, returned=returned)
        return outputs

    def report(self, name: str, reason: str) -> None:
        report_announced(_attachments, name, reason)


def _add(model: nn.Module) -> Attachment:
    if not _attachments:
        _graph_following.enter_context(graphs_followed(_GraphListener()))
    _attachments.append(attachment := Attachment(model))
    attachment.wrap_calls()
    return attachment


def _remove(attachment: Attachment) -> None:
    attachment.unwrap_calls()
    _attachments.remove(attachment)
    if not _attachments:
        _graph_following.close()


def _set_handlers(attachment: Attachment, handlers: Sequence[Handler]) -> None:
    attachment.set_handlers(handlers)
    if not handlers:
        _remove(attachment)


def checked_model(model: object) -> nn.Module:
    """Give `model` back, or raise `OptionError` if it is not a `torch.nn.Module`."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return model


@contextmanager
def attach(model: nn.Module, *handlers: Handler) -> Iterator[Attachment]:
    """Within the block, tell some handlers what a model does. Blocks may close in any order.

    Args:
        model: The model, compiled or not.
        *handlers: The handlers to add to those that the model already has.
    """
    with _attachments_lock:
        attachment = next((known for known in _attachments if known.model is model), None)
        if attachment is None:
            attachment = _add(model)
        else:
            attachment.read_modules()
        if any(other.needs_kernels for other in _attachments):
            # Install the kernels afresh, since a library may have registered new operations.
            _interception.close()
            _interception.enter_context(intercept_matmuls(_attachments))
        _set_handlers(attachment, [*attachment.handlers, *handlers])
    try:
        yield attachment
    finally:
        with _attachments_lock:
            remaining = [handler for handler in attachment.handlers if handler not in handlers]
            _set_handlers(attachment, remaining)
