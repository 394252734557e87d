"""Taking each matmul on its way to the device, and handing it to the handlers of every model.

A dispatch mode would see matmuls too, but it takes every other operation through Python as well.
That doubles a small model's step, changes the rounding of a few operations, and turns the compiler
off. So a kernel of our own is registered for just the operations that may multiply matrices.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from stuckat.core.trace import FORWARD, OPTIMIZER
from stuckat.intercept.attention import Attention, attention_phase, is_fused_attention
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label, Labeller, Position
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.operations import (
    arguments_of,
    base_name,
    matmuls_of,
    may_call_matmuls,
    may_multiply,
)
from stuckat.intercept.torch_internals import (
    Operation,
    can_be_intercepted,
    in_backward,
    kernel_installed,
    never_compiled,
    operation_names,
    run_on_device,
    tensors_in,
    without_autocast,
    without_dispatch_modes,
    without_function_modes,
)


class Attached(Protocol):
    """What dispatching needs of an `Attachment`."""

    model: nn.Module
    labeller: Labeller
    handlers: Sequence[Handler]
    readers: Sequence[Handler]  # the handlers that read matmuls
    needs_kernels: bool

    def wants(self, module: nn.Module | None) -> bool: ...


class _Check(NamedTuple):
    phase: str
    of_whole_model: bool


class _ThreadState(threading.local):
    bypassed = False
    check: _Check | None = None
    custom_arguments: Sequence[Tensor] = ()  # those of the custom operation that is running
    operations = 0  # that were read so far


_state = _ThreadState()


@contextmanager
def bypass_interception() -> Iterator[None]:
    """Within the block, no handler sees this thread's matmuls, so they run on healthy hardware."""
    before, _state.bypassed = _state.bypassed, True
    try:
        yield
    finally:
        _state.bypassed = before


@contextmanager
def running_check(phase: str | None) -> Iterator[None]:
    """Within the block, matmuls are a detector's. A faulty chip computes them, as real hardware
    would, but they are never logged, recorded or checked as the model's.

    Args:
        phase: That of the matmul which is being checked, whose layer they share. With None they
            belong to the forward pass of the model as a whole.
    """
    before = _state.bypassed, _state.check
    _state.bypassed, _state.check = False, _Check(phase or FORWARD, of_whole_model=phase is None)
    try:
        # Selective checkpointing is a dispatch mode, and would keep our results as the model's.
        with (
            torch.no_grad(),
            without_autocast(),
            without_function_modes(),
            without_dispatch_modes(),
        ):
            yield
    finally:
        _state.bypassed, _state.check = before


class _View(NamedTuple):
    """One model's view of the running operation."""

    attachment: Attached
    position: Position
    label: Label

    def remember(self, matmuls: Sequence[Matmul], results: Any) -> None:
        """Leave an origin for the backward pass, if that will be wanted."""
        attachment, position, label = self
        if any(handler.wants_gradients(label.module) for handler in attachment.readers):
            attachment.labeller.remember(position, label, matmuls, results)

    def with_phase(self, phase: str | None) -> Label:
        return self.marked_if_recomputed(self.label._replace(phase=phase))

    def marked_if_recomputed(self, label: Label) -> Label:
        is_recomputed = label.phase == FORWARD and in_backward()
        return label._replace(is_recomputed=True) if is_recomputed else label


def _locate(attachments: Sequence[Attached], args: Any) -> list[_View]:
    """Ask each model where the running operation is, and whether any of its handlers wants it."""
    found, check = [], _state.check
    for attachment in attachments:
        if not attachment.needs_kernels:
            continue
        labeller, wants_outside = attachment.labeller, attachment.wants(None)
        position = labeller.find(needs_reason=wants_outside)
        if check and check.of_whole_model and (labeller.thread.calls or position.module):
            position = Position(attachment.model)
        module = position.module
        # A gradient matmul has an origin only if its forward matmul was wanted. A compiled one has
        # none, and if the model has been called since, it may be wanted for an earlier step.
        is_late = position.graph is not None and position.graph.call != labeller.outermost_calls
        is_wanted = wants_outside if module is None else attachment.wants(module)
        if not (position.origin or is_late or is_wanted):
            continue
        label = labeller.describe(position, tensors_in(args) if module is None else ())
        if check:
            label = label._replace(phase=check.phase, is_check=True)
        elif label.phase == FORWARD and module is None and _in_update(attachment):
            label = label._replace(phase=OPTIMIZER, is_foreign=False)
        found.append(_View(attachment, position, label))
    return found


def _in_update(attachment: Attached) -> bool:
    return any(handler.in_update for handler in attachment.handlers)


def _in_order(views: Sequence[_View]) -> list[tuple[Handler, int]]:
    """Give each handler with the number of its view, by stage across all models."""
    pairs = [
        (handler, number)
        for number, view in enumerate(views)
        for handler in view.attachment.readers
        if not view.label.is_check or handler.stage < Stage.OBSERVE
    ]
    return sorted(pairs, key=lambda pair: pair[0].stage) if len(views) > 1 else pairs


def _report(views: Sequence[_View], name: str, reason: UnreachableError, result: Any) -> None:
    for view in views:
        if not view.label.is_check:
            view.remember((), result)
            for handler in view.attachment.readers:
                handler.on_unreachable(name, reason, view.marked_if_recomputed(view.label), result)


def report_announced(attachments: Sequence[Attached], name: str, reason: str) -> None:
    """Tell the handlers of a compiled matmul that never comes to the dispatcher."""
    if not _state.bypassed:
        _report(_locate(attachments, ()), name, UnreachableError(reason), ())


def _handle_matmuls(
    views: Sequence[_View], operation: Operation, arguments: dict[str, Any], result: Any
) -> None:
    try:
        results = matmuls_of(operation, arguments, result)
    except UnreachableError as reason:
        _report(views, operation.name(), reason, result)
        return
    labels: list[Sequence[Label]] = []
    for view in views if results else ():
        attachment, position, label = view
        if label.is_check or label.phase == OPTIMIZER:
            labels.append([label] * len(results))
            continue
        try:
            own = attachment.labeller.label(position, label, results, _state.custom_arguments)
        except UnreachableError as reason:
            _report([view], operation.name(), reason, result)
            own = []
        else:
            view.remember([matmul for matmuls in results for matmul in matmuls], result)
        labels.append([view.marked_if_recomputed(label) for label in own])
    for handler, number in _in_order(views) if results else ():
        for matmuls, label in zip(results, labels[number], strict=False):
            handler.on_matmuls(base_name(operation), matmuls, label)


def _handle_attention(
    views: Sequence[_View], operation: Operation, args: Any, kwargs: Any, results: Any
) -> None:
    for view in views:
        if problem := view.position.problem:
            _report([view], operation.name(), UnreachableError(problem), results[0])
    views = [view for view in views if not view.position.problem]
    own_phase, handlers = attention_phase(operation), _in_order(views)
    for view in views:
        view.remember((), results[0])
    splitting = [
        (handler, views[number])
        for handler, number in handlers
        if handler.wants_attention(views[number].with_phase(own_phase))
    ]

    def handle(matmul: Matmul, phase: str) -> None:
        for handler, view in splitting:
            # The backward pass may need the scores again, which is no new work of the model's.
            if phase == own_phase or handler.stage < Stage.OBSERVE:
                handler.on_matmuls(base_name(operation), [matmul], view.with_phase(phase))

    try:
        if splitting:
            Attention.of(operation, args, kwargs).visit(results, handle)
    except UnreachableError as reason:
        for handler, view in splitting:
            handler.on_unreachable(operation.name(), reason, view.with_phase(own_phase), None)
    tensors = results[: 1 if own_phase == FORWARD else 3]
    for handler, number in handlers:
        handler.on_attention(tensors, views[number].with_phase(own_phase))


def _run_custom(
    views: Sequence[_View], operation: Operation, args: Any, run: Callable[[], Any]
) -> Any:
    """Run an operation whose matmuls may come by one at a time. If none does, report it."""
    before, outer, _state.custom_arguments = (
        _state.operations,
        _state.custom_arguments,
        tensors_in(args),
    )
    try:
        result = run()
    finally:
        _state.custom_arguments = outer
    if _state.operations == before:
        reason = UnreachableError("its kernel calls no matmul that we can see")
        _report(views, operation.name(), reason, result)
    return result


@never_compiled
def _kernel(
    attachments: Sequence[Attached], operation: Operation, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    views = () if _state.bypassed else _locate(attachments, args)
    if not views or any(isinstance(value, Tensor) and value.is_meta for value in args):
        return run_on_device(operation, keys, args, kwargs)
    _state.operations += 1
    if may_call_matmuls(operation):
        run = functools.partial(run_on_device, operation, keys, args, kwargs)
        return _run_custom(views, operation, args, run)
    # The handlers' own operations must run as they are written.
    with bypass_interception(), without_autocast(), without_function_modes():
        if is_fused_attention(operation):
            result = run_on_device(operation, keys, args, kwargs)
            _handle_attention(views, operation, args, kwargs, result)
        else:
            arguments = arguments_of(operation, args, kwargs)
            result = run_on_device(operation, keys, args, kwargs)
            _handle_matmuls(views, operation, arguments, result)
    return result


@functools.cache
def _operation_named(name: str) -> Operation | None:
    """Give the operation of this name, if it is one to intercept."""
    if not may_multiply(name) or not can_be_intercepted(name):
        return None
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)


def intercept_matmuls(attachments: Sequence[Attached]) -> AbstractContextManager[None]:
    """Within the block, every matmul of the process goes to these attachments.

    Args:
        attachments: A list that may change while the block is open.
    """
    operations = list(filter(None, map(_operation_named, operation_names())))
    return kernel_installed(operations, functools.partial(_kernel, attachments))
