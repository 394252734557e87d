"""Catching each matmul on its way to the device, and handing it to the handlers of every model.

A handler is the object through which a tool, such as `inject` or `watch`, receives matmuls (see
`handler.py`). Each matmul comes with a label, which gives its layer and its phase, such as the
forward pass.

We register `_kernel` with torch's dispatcher for just the operations that may multiply matrices.
`_kernel` asks each attached model's `Labeller` which layer is running, runs the operation on the
device, reads the operation's matmuls, and calls the handlers. An operation whose matmuls cannot be
read or labelled is reported to the handlers as unreachable.

A `TorchDispatchMode` would see matmuls too, but it takes every other operation through Python as
well. That doubles the time of a small model's step, changes the rounding of a few operations, and
turns the compiler off.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from stuckat.core.trace import FORWARD, OPTIMIZER
from stuckat.intercept.attention.backward import visit_backward
from stuckat.intercept.attention.forward import visit_forward
from stuckat.intercept.attention.kernels import Attention, attention_phase, is_fused_attention
from stuckat.intercept.handler import AttentionNeeds, Handler, HandlerOrder
from stuckat.intercept.labels import Label, Labeller, Position
from stuckat.intercept.matmuls import Matmul, UnreachableError
from stuckat.intercept.operations import Matmuls, OperationReader, may_call_matmuls, may_multiply
from stuckat.intercept.torch_internals import (
    Operation,
    can_be_intercepted,
    in_backward,
    is_on_meta_device,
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
    """The members of an `Attachment` that we use here; importing the class would be circular."""

    model: nn.Module
    labeller: Labeller
    handlers: Sequence[Handler]
    readers: Sequence[Handler]  # the handlers that read matmuls
    needs_kernels: bool
    focus: set[int] | None

    def is_out_of_focus(self) -> bool: ...

    def wants(self, module: nn.Module | None) -> bool: ...


class _Check(NamedTuple):
    """How to label the matmuls that a detector runs to check the hardware."""

    phase: str
    of_whole_model: bool  # they belong to the model as a whole, and not to the running layer
    model: nn.Module | None  # as in `running_check`


class _ThreadState(threading.local):
    bypassed = False  # within `bypass_interception`
    check: _Check | None = None  # set within `running_check`
    custom_arguments: Sequence[Tensor] = ()  # the tensors given to the running custom operation
    operations = 0  # how many operations this thread has intercepted


_state = _ThreadState()
_reruns: list[object] = []  # an entry for each open block of `running_again`


@contextmanager
def bypass_interception() -> Iterator[None]:
    """Within the block, no handler sees this thread's matmuls, so they run on healthy hardware."""
    before, _state.bypassed = _state.bypassed, True
    try:
        yield
    finally:
        _state.bypassed = before


@contextmanager
def running_check(phase: str | None, model: nn.Module | None = None) -> Iterator[None]:
    """Mark the matmuls within the block as ones that a detector runs to check the hardware.

    An injected fault corrupts them, as a real fault would. But they are never logged, recorded or
    checked as if they were the model's.

    Args:
        phase: The phase of the model's matmul that is being checked. The detector's matmuls get
            that matmul's phase and layer. With None, they belong to the forward pass of the model
            as a whole.
        model: With no phase, the model whose hardware is checked, in case none of its calls is
            running.
    """
    before = _state.bypassed, _state.check
    _state.bypassed, _state.check = False, _Check(phase or FORWARD, phase is None, model)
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


@contextmanager
def running_again() -> Iterator[None]:
    """Mark the passes within the block as a detector's second run of the model's own work.

    Their matmuls keep their layers and phases, and an injected fault corrupts them. But they are
    not logged, recorded or checked, and no handler hears of them as calls of the model. The mark
    holds for all threads, since a GPU's backward pass runs in a thread of its own.
    """
    _reruns.append(block := object())
    try:
        yield
    finally:
        _reruns.remove(block)


def is_running_again() -> bool:
    """Tell whether a block of `running_again` is open."""
    return bool(_reruns)


class _Sighting(NamedTuple):
    """The running operation, as one attached model locates and labels it."""

    attachment: Attached
    position: Position
    label: Label

    def remember(self, matmuls: Matmuls, results: Any) -> None:
        """Note this operation's layer for its backward pass, if a handler will want that pass."""
        attachment, position, label = self
        if not position.may_have_backward():
            return
        if any(handler.wants_gradients(label.module) for handler in attachment.readers):
            all_matmuls = [matmul for group in matmuls for matmul in group]
            attachment.labeller.remember(position, label, all_matmuls, results)

    def with_phase(self, phase: str | None) -> Label:
        label = self.label
        return _marked_if_recomputed(label if label.phase == phase else label._replace(phase=phase))


def _marked_if_recomputed(label: Label) -> Label:
    is_recomputed = label.phase == FORWARD and in_backward()
    return label._replace(is_recomputed=True) if is_recomputed else label


def _locate(attachments: Sequence[Attached], args: Any) -> list[_Sighting]:
    """Label the running operation for each attached model whose handlers may want it."""
    sightings, check = [], _state.check
    for attachment in attachments:
        if not attachment.needs_kernels:
            continue
        if attachment.focus is not None and attachment.is_out_of_focus():
            continue
        labeller, wants_outside = attachment.labeller, attachment.wants(None)
        position = labeller.find(needs_reason=wants_outside)
        if (
            check
            and check.of_whole_model
            and (labeller.thread.calls or position.module or attachment.model is check.model)
        ):
            position = Position(attachment.model)
        module = position.module
        # A gradient matmul may be needed although no handler wants its layer in this step, because
        # its forward matmul was wanted. In eager mode, that forward matmul has left an `Origin`. A
        # compiled one leaves none, so a compiled gradient matmul is passed on whenever its forward
        # pass was in an earlier call of the model.
        is_late = position.graph is not None and position.graph.call != labeller.outermost_calls
        is_wanted = wants_outside if module is None else attachment.wants(module)
        if not (position.origin or is_late or is_wanted):
            continue
        label = labeller.describe(position, tensors_in(args) if module is None else ())
        if check:
            label = label._replace(phase=check.phase, is_check=True)
        elif label.phase == FORWARD and module is None and _in_update(attachment):
            label = label._replace(phase=OPTIMIZER, is_foreign=False)
        if _reruns:
            label = label._replace(is_rerun=True)
        sightings.append(_Sighting(attachment, position, label))
    return sightings


def _in_update(attachment: Attached) -> bool:
    return any(handler.in_update for handler in attachment.handlers)


def _handlers_in_order(sightings: Sequence[_Sighting]) -> list[tuple[Handler, int]]:
    """List the handlers of all models in running order, each with the index of its sighting.

    The handlers that only check or record are left out if a detector is running the matmul.
    """
    pairs = [
        (handler, number)
        for number, sighting in enumerate(sightings)
        for handler in sighting.attachment.readers
        if not (sighting.label.is_check or _reruns) or handler.stage < HandlerOrder.OBSERVE
    ]
    return sorted(pairs, key=lambda pair: pair[0].stage) if len(sightings) > 1 else pairs


def _report_unreachable(
    sightings: Sequence[_Sighting], name: str, reason: UnreachableError, result: Any
) -> None:
    for sighting in sightings:
        if not sighting.label.is_check:
            sighting.remember([], result)
            for handler, _ in _handlers_in_order([sighting]):
                handler.on_unreachable(name, reason, _marked_if_recomputed(sighting.label), result)


def report_announced(attachments: Sequence[Attached], name: str, reason: str) -> None:
    """Tell the handlers of a compiled matmul that never comes to the dispatcher.

    Args:
        attachments: The attached models.
        name: The operation's full name.
        reason: Why it cannot be intercepted, in words for the user.
    """
    if not _state.bypassed:
        _report_unreachable(_locate(attachments, ()), name, UnreachableError(reason), ())


def _labels_of(sighting: _Sighting, name: str, results: Matmuls, result: Any) -> Sequence[Label]:
    """Label each of an operation's results for one model, or report that this cannot be done."""
    attachment, position, label = sighting
    if label.is_check or label.phase == OPTIMIZER:
        return [label] * len(results)
    try:
        labels = attachment.labeller.label(position, label, results, _state.custom_arguments)
    except UnreachableError as reason:
        _report_unreachable([sighting], name, reason, result)
        return []
    sighting.remember(results, result)
    return [_marked_if_recomputed(label) for label in labels] if in_backward() else labels


def _run_matmuls(
    sightings: Sequence[_Sighting], reader: OperationReader, keys: Any, args: Any, kwargs: Any
) -> Any:
    """Run an operation, read its matmuls, label them, and give them to the handlers."""
    arguments = reader.arguments_of(args, kwargs)
    result = run_on_device(reader.operation, keys, args, kwargs)
    try:
        results = reader.matmuls_of(arguments, result)
    except UnreachableError as reason:
        _report_unreachable(sightings, reader.full_name, reason, result)
        return result
    if results:
        labels = [_labels_of(sighting, reader.full_name, results, result) for sighting in sightings]
        for handler, number in _handlers_in_order(sightings):
            for index, label in enumerate(labels[number]):
                handler.on_matmuls(reader.name, results[index], label)
    return result


def _run_attention(
    sightings: Sequence[_Sighting], reader: OperationReader, keys: Any, args: Any, kwargs: Any
) -> Any:
    """Run a fused attention kernel. Show the handlers its matmuls if they ask, then its results."""
    operation = reader.operation
    results = run_on_device(operation, keys, args, kwargs)
    for sighting in sightings:
        if problem := sighting.position.problem:
            _report_unreachable([sighting], reader.full_name, UnreachableError(problem), results[0])
    sightings = [sighting for sighting in sightings if not sighting.position.problem]
    kernel_phase, handlers = attention_phase(operation), _handlers_in_order(sightings)
    for sighting in sightings:
        sighting.remember([], results[0])
    labels = [sighting.with_phase(kernel_phase) for sighting in sightings]
    interested = [
        (handler, number, needs)
        for handler, number in handlers
        if (needs := handler.attention_needs(labels[number]))
    ]

    def handle(matmul: Matmul, phase: str) -> None:
        for handler, number, _ in interested:
            # Our backward pass may compute the forward scores again. A fault must act on them
            # again, but the handlers that check or record must not count them as new work of the
            # model.
            if phase == kernel_phase:
                handler.on_matmuls(reader.name, [matmul], labels[number])
            elif handler.stage < HandlerOrder.OBSERVE:
                label = sightings[number].with_phase(phase)
                handler.on_matmuls(reader.name, [matmul], label)

    read_call = functools.partial(Attention.of, operation, args, kwargs)
    try:
        if interested:
            visit = visit_forward if kernel_phase == FORWARD else visit_backward
            needs = functools.reduce(AttentionNeeds.joined, [needs for *_, needs in interested])
            visit(read_call(), results, needs, handle)
    except UnreachableError as reason:
        for handler, number, _ in interested:
            handler.on_unreachable(reader.full_name, reason, labels[number], None)
    tensors = results[: 1 if kernel_phase == FORWARD else 3]
    for handler, number in handlers:
        handler.on_attention(tensors, labels[number], read_call)
    return results


def _run_custom(
    sightings: Sequence[_Sighting], reader: OperationReader, keys: Any, args: Any, kwargs: Any
) -> Any:
    """Run an operation whose kernel may call plain matmuls, which are then intercepted one by one.

    If the kernel calls no matmul, the operation is reported as unreachable.
    """
    operations_before, outer_arguments = _state.operations, _state.custom_arguments
    _state.custom_arguments = tensors_in(args)
    try:
        result = run_on_device(reader.operation, keys, args, kwargs)
    finally:
        _state.custom_arguments = outer_arguments
    if _state.operations == operations_before:
        reason = UnreachableError("its kernel calls no matmul that we can see")
        _report_unreachable(sightings, reader.full_name, reason, result)
    return result


# For each operation that has been called, by its `id`, its reader and the function that runs it.
_runners: dict[int, tuple[OperationReader, Callable[..., Any]]] = {}


def _add_runner(operation: Operation) -> tuple[OperationReader, Callable[..., Any]]:
    run = _run_attention if is_fused_attention(operation) else _run_matmuls
    runner = OperationReader(operation), _run_custom if may_call_matmuls(operation) else run
    return _runners.setdefault(id(operation), runner)


@never_compiled
def _kernel(
    attachments: Sequence[Attached], operation: Operation, keys: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run in place of each intercepted operation: compute it on the device, then call handlers."""
    sightings = () if _state.bypassed else _locate(attachments, args)
    if not sightings or is_on_meta_device(keys):
        return run_on_device(operation, keys, args, kwargs)
    _state.operations += 1
    reader, run = _runners.get(id(operation)) or _add_runner(operation)
    if run is _run_custom:
        return run(sightings, reader, keys, args, kwargs)
    # The handlers' own arithmetic must not be intercepted, autocast or emulated. This does the work
    # of `bypass_interception` itself, which saves a few microseconds.
    _state.bypassed = True
    try:
        with without_autocast(), without_function_modes():
            return run(sightings, reader, keys, args, kwargs)
    finally:
        _state.bypassed = False


@functools.cache
def _operation_named(name: str) -> Operation | None:
    """Give the operation of this name, if it is one to intercept."""
    if not may_multiply(name) or not can_be_intercepted(name):
        return None
    namespace, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), base, None), overload or "default", None)


def intercept_matmuls(attachments: Sequence[Attached]) -> AbstractContextManager[None]:
    """Give a context within which every matmul of the process goes to these attachments.

    Args:
        attachments: A list that may change while the context is open.
    """
    operations = list(filter(None, map(_operation_named, operation_names())))
    return kernel_installed(operations, functools.partial(_kernel, attachments))
