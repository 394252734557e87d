"""`attach`: a model's one attachment, which follows its calls for all of its handlers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.intercept.compiled import CompiledGraph, announce, graphs_followed
from stuckat.intercept.dispatch import bypass_interception, intercept_matmuls, report_announced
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
_following, _intercepting = ExitStack(), ExitStack()  # open while any attachment needs them
_changing = threading.RLock()
_MOST_IDLE_STEPS = 32  # installing the kernels again costs about as much as this many idle steps

OpenCalls = list[tuple["Attachment", bool]]  # each with whether it is an outermost call


class Attachment:
    """One model with its handlers. Get it from `attach`."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.labeller = model, Labeller(model)
        self.handlers: Sequence[Handler] = ()
        self.readers: Sequence[Handler] = ()
        self._wrapping: Sequence[Handler] = ()
        self.needs_kernels = False
        self._children = children_of(model.modules())
        self.idle_thread: int | None = None  # one whose running call no handler needs to follow
        self._idle_steps = 0

    def set_handlers(self, handlers: Sequence[Handler]) -> None:
        self.handlers = sorted(handlers, key=lambda handler: handler.stage)
        self.readers = [handler for handler in self.handlers if handler.reads_matmuls]
        self._wrapping = [
            h for h in self.handlers if type(h).around_call is not Handler.around_call
        ]
        self.idle_thread = None
        self.review_handlers()

    def review_handlers(self, *, may_lag: bool = True) -> None:
        """Intercept matmuls from the first step that needs them, until they have long been idle.

        Args:
            may_lag: A backward pass may still come for an earlier step, so go on intercepting.
        """
        is_reading = any(not handler.is_idle for handler in self.readers)
        self._idle_steps = 0 if is_reading or may_lag else self._idle_steps + 1
        is_kept = self.needs_kernels and bool(self.readers) and self._idle_steps < _MOST_IDLE_STEPS
        if (needs_kernels := is_reading or is_kept) == self.needs_kernels:
            return
        with _changing:
            self.needs_kernels = needs_kernels
            if not any(other.needs_kernels for other in _attachments if other is not self):
                _intercepting.close()
                if needs_kernels:
                    _intercepting.enter_context(intercept_matmuls(_attachments))

    def wants(self, module: nn.Module | None) -> bool:
        for handler in self.readers:  # noqa: SIM110, since a generator costs more than the rest
            if handler.wants(module):
                return True
        return False

    def read_modules(self) -> None:
        """Follow the model's modules as they are now: a head or an adapter may have been added."""
        before, self._children = self.labeller.modules.keys(), children_of(self.model.modules())
        self.unwrap_calls()
        self.labeller.read_modules(self.model)
        self.wrap_calls()
        for handler in self.handlers if before != self.labeller.modules.keys() else ():
            handler.on_new_modules()

    def wrap_calls(self) -> None:
        """Wrap every module's call. `module.compile()` takes a wrapper off, so this is repeated."""
        for module in self.labeller.modules.values():
            if not isinstance(wrapper := call_override(module), _CallWrapper):
                set_call_override(module, wrapper := _CallWrapper(module))
            if self not in wrapper.attachments:
                wrapper.attachments = [*wrapper.attachments, self]

    def unwrap_calls(self) -> None:
        for module in self.labeller.modules.values():
            if isinstance(wrapper := call_override(module), _CallWrapper):
                wrapper.attachments = [other for other in wrapper.attachments if other is not self]
                if not wrapper.attachments:
                    set_call_override(module, wrapper.replaced)

    def _begin_outermost(self, module: nn.Module | None, node: object) -> bool:
        """Tell the handlers if a call begins a new pass through the model, and say whether it does.
        Within a backward pass, `node` is running, and a call only repeats earlier work."""
        calls = self.labeller.thread.calls
        if node is not None:
            for handler in self.handlers if not calls or calls[-1].under is not node else ():
                handler.begin_recomputation()
            return False
        if calls:
            return False
        # A hook on adding modules would be traced, since slicing a ModuleList adds some.
        if children_of(self.labeller.modules.values()) != self._children:
            self.read_modules()
        self.wrap_calls()
        self.labeller.outermost_calls += 1
        for handler in self.handlers:
            handler.begin_call(module)
        return True

    def enter_module(self, module: nn.Module, is_compiled: bool, opened: OpenCalls) -> None:
        node = running_node()
        is_outermost = self._begin_outermost(module, node)
        self.labeller.thread.calls.append(
            call := Call(module, node, next_node_number(), torch.is_grad_enabled())
        )
        opened.append((self, is_outermost))
        if is_outermost and all(handler.is_idle for handler in self.handlers):
            self.idle_thread = threading.get_ident()
        for handler in self._wrapping:
            for context in handler.around_call(module, is_compiled=is_compiled):
                call.contexts = call.contexts or ExitStack()
                call.contexts.enter_context(context)

    def enter_graph(self, graph: CompiledGraph, inputs: Sequence[Any], opened: OpenCalls) -> None:
        labeller, node = self.labeller, running_node()
        trace = not labeller.thread.calls and any(h.wants(None) for h in self.readers)
        run = labeller.graph_run(graph, inputs, trace=trace)
        if graph.why_opaque and not run.has_layers:
            # A loss is no part of the model. And a function without weights that another backend
            # has compiled, as torch.cond does by itself, runs operations that are labelled eagerly.
            has_weights = any(map(labeller.is_parameter, tensors_in(inputs)))
            if run.caller is None or not (graph.is_inductors or has_weights):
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
    try:
        for attachment, is_outermost in opened if returned else ():
            for handler in attachment.handlers if is_outermost else ():
                handler.end_call(output)
    finally:
        for attachment, is_outermost in reversed(opened):
            if is_outermost:
                attachment.idle_thread = None
            if contexts := attachment.labeller.thread.calls[-1].contexts:
                contexts.close()
            attachment.labeller.leave(output)


class _CallWrapper:
    """Runs in place of a module's call, around its hooks and its `forward`.

    A hook would stay in every copy and checkpoint of the model, and the compiler would trace it.
    A global hook would slow all other models, and make the compiler compile them again.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.replaced = module, call_override(module)
        self.run: Callable[..., Any] = self.replaced or plain_call_of(module)
        self.is_compiled = self.replaced is not None or is_compiled_function(module.forward)
        self.attachments: list[Attachment] = []

    @only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_without_override(self.module, *args, **kwargs)
        attachments = self.attachments
        if len(attachments) == 1 and attachments[0].idle_thread == threading.get_ident():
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
        """A few modules, such as RNNs, copy all of their attributes. The copy gets None."""
        return type(None), ()


class _GraphListener:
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
        _following.enter_context(graphs_followed(_GraphListener()))
    _attachments.append(attachment := Attachment(model))
    attachment.wrap_calls()
    return attachment


def _remove(attachment: Attachment) -> None:
    attachment.unwrap_calls()
    _attachments.remove(attachment)
    if not _attachments:
        _following.close()


def _set_handlers(attachment: Attachment, handlers: Sequence[Handler]) -> None:
    attachment.set_handlers(handlers)
    if not handlers:
        _remove(attachment)


def checked_model(model: object) -> nn.Module:
    """Refuse what is no model."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return model


@contextmanager
def attach(model: nn.Module, *handlers: Handler) -> Iterator[Attachment]:
    """Within the block, tell some handlers what a model does. Blocks may close in any order.

    Args:
        model: The model, compiled or not.
        handlers: They join those that the model already has.
    """
    with _changing:
        attachment = next((known for known in _attachments if known.model is model), None)
        if attachment is None:
            attachment = _add(model)
        else:
            attachment.read_modules()
        if any(other.needs_kernels for other in _attachments):  # a library may have new operations
            _intercepting.close()
            _intercepting.enter_context(intercept_matmuls(_attachments))
        _set_handlers(attachment, [*attachment.handlers, *handlers])
    try:
        yield attachment
    finally:
        with _changing:
            _set_handlers(attachment, [h for h in attachment.handlers if h not in handlers])
