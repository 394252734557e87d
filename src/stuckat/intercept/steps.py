"""Counting the steps of a run, for the injector, the recorder and the detectors alike."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stuckat.core.errors import OptionError
from stuckat.intercept.attachment import Attachment, attach, checked_model
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label
from stuckat.intercept.layers import unwrapped
from stuckat.intercept.torch_internals import replaced, running_optimizer_steps, takes_step_hooks

Optimizers = Optimizer | Sequence[Optimizer] | None

_counters: list["StepCounter"] = []  # those that are attached, and have optimizers
_hooks: dict[Optimizer, ExitStack] = {}  # one pair for all the counters of an optimizer
_patches: dict[tuple[type, str], ExitStack] = {}  # of the methods that `_drivers` lists


def _unwrap(given: Any) -> Iterator[Any]:
    """Give an optimizer or a list of them, and then all that each wraps, down to torch's own."""
    yield given
    if isinstance(given, list | tuple):
        inner = given
    elif takes_step_hooks(given):
        return
    elif hasattr(given, "chained_optimizers"):  # Megatron's, which asserts if it is asked for one
        inner = given.chained_optimizers
    else:
        inner = [getattr(given, "optimizer", None)]
    for part in inner:
        if part is not None:
            yield from _unwrap(part)


def _torch_optimizers(given: Any) -> list[Optimizer]:
    return list(dict.fromkeys(filter(takes_step_hooks, _unwrap(given))))


def _call_all(calls: Iterable[Callable[[], None]]) -> None:
    """Make each call even if an earlier one raises. An alarm's handler may, and the other counters
    must not miss that step."""
    with ExitStack() as stack:
        for call in reversed(list(calls)):
            stack.callback(call)


def _counters_of(optimizer: Optimizer) -> list["StepCounter"]:
    return [counter for counter in _counters if optimizer in counter.optimizers]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    counters = _counters_of(optimizer)
    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": _followed(kwargs["closure"], counters)}
    elif len(args) > 1 and callable(args[1]):
        args = (args[0], _followed(args[1], counters), *args[2:])
    else:
        _call_all(counter.before_update for counter in counters)
    for counter in counters:
        counter.depth += 1
        counter.stepping_thread = threading.get_ident()
    return args, kwargs


def _followed(closure: Callable[..., Any], counters: Sequence["StepCounter"]) -> Callable[..., Any]:
    """With a closure, the gradients are computed within the optimizer's step."""

    @functools.wraps(closure, updated=())
    def followed(*args: Any, **kwargs: Any) -> Any:
        depths = [counter.depth for counter in counters]
        for counter in counters:
            counter.depth = 0
        loss = closure(*args, **kwargs)
        _call_all(counter.before_update for counter in counters)
        for counter, depth in zip(counters, depths, strict=True):  # an error ends the step instead
            counter.depth = depth
        return loss

    return followed


def _after_step(optimizer: Optimizer, *_: object) -> None:
    _call_all(functools.partial(own.end_update, optimizer) for own in _counters_of(optimizer))


def _counted_once(method: Callable[..., Any], driven_by: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def step(*args: Any, **kwargs: Any) -> Any:
        driven = _torch_optimizers(driven_by(*args, **kwargs))
        claims = [(counter, counter.claim(driven)) for counter in _counters]
        try:
            result = method(*args, **kwargs)
        finally:
            for counter, optimizers in claims:
                counter.release(optimizers)
        _call_all(functools.partial(counter.note_steps, own) for counter, own in claims if own)
        return result

    return step


def _drivers(given: object) -> Iterator[tuple[type, str, Callable[..., Any]]]:
    """List the methods that make one step out of any number of an optimizer's own.

    A loss scaler calls the optimizer, or skips it after an overflow. Were a skipped step not
    counted, the fault that caused it would act forever. DeepSpeed also calls the optimizer once
    for each parameter group. None of these has a hook. Each comes with a function from its
    arguments to the optimizer that it drives.
    """
    yield GradScaler, "step", lambda _, optimizer, *__, **___: optimizer
    if deepspeed := sys.modules.get("deepspeed.runtime.engine"):
        yield deepspeed.DeepSpeedEngine, "_take_model_step", lambda engine, *_: engine.optimizer
    for wrapper in _unwrap(given):
        if type(wrapper).__module__.startswith("megatron") and not takes_step_hooks(wrapper):
            yield type(wrapper), "step", lambda own, *_, **__: own


@contextmanager
def _told_of_steps(counter: "StepCounter", given: Optimizers) -> Iterator[None]:
    """Within the block, a counter hears from its optimizers, and from whatever drives them."""
    _counters.append(counter)
    try:
        for optimizer in counter.optimizers:
            if optimizer not in _hooks:
                hooks = _hooks[optimizer] = ExitStack()
                # A compiled optimizer must not trace these.
                before, after = map(torch.compiler.disable, (_before_step, _after_step))
                hooks.enter_context(optimizer.register_step_pre_hook(before))
                hooks.enter_context(optimizer.register_step_post_hook(after))
        for owner, name, driven_by in _drivers(given):
            if (owner, name) not in _patches:
                wrap = functools.partial(_counted_once, driven_by=driven_by)
                patch = _patches[owner, name] = ExitStack()
                patch.enter_context(replaced(owner, name, wrap))
        yield
    finally:
        _counters.remove(counter)
        for optimizer in [hooked for hooked in _hooks if not _counters_of(hooked)]:
            _hooks.pop(optimizer).close()
        while _patches and not _counters:
            _patches.popitem()[1].close()


class StepCounter(Handler):
    """Numbers the steps for one user of a model.

    With optimizers, a step ends when each of them has stepped, or was skipped by a loss scaler.
    Once one has stepped twice while another has not, steps no longer wait for that other one.
    Without an optimizer, a step begins with each outermost call of the model or of a part of it.
    """

    stage, is_idle = Stage.COUNT, True

    def __init__(self, model: nn.Module, optimizer: Optimizers, first_step: int = 0) -> None:
        self.model, self._given = unwrapped(checked_model(model)), optimizer
        self.optimizers = _torch_optimizers(optimizer)
        parts = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
        for part in () if optimizer is None else parts:
            if not _torch_optimizers(part):
                raise OptionError(
                    "optimizer must be a torch Optimizer or a list of them, "
                    f"not {type(part).__name__}"
                )
        self.first_step, self.count = first_step, 0
        self.updated: list[Optimizer] = []  # those that have changed weights in this step
        self.on_step: Callable[[], None] = lambda: None  # called when `count` has risen
        # Called when the gradients are complete, and an optimizer is about to use them.
        self.before_update: Callable[[], None] = lambda: None
        # Running calls of an optimizer's `step`, where a subclass's may call its parent's. It is 0
        # within a closure.
        self.depth = 0
        self.stepping_thread: int | None = None
        self._awaited = self.optimizers  # those that a step waits for
        self._stepped: list[Optimizer] = []
        self._driven: list[Optimizer] = []
        self._attachment: Attachment | None = None

    @property
    def step(self) -> int:
        """The number of the running step."""
        return self.first_step + (self.count if self.optimizers else max(self.count - 1, 0))

    def step_of(self, label: Label) -> int:
        """Without an optimizer, a backward matmul is in the step of its forward one."""
        if self.optimizers or self._attachment is None:
            return self.step
        return self.step - (self._attachment.labeller.outermost_calls - label.call)

    @property
    def in_update(self) -> bool:
        return self.depth > 0 and self.stepping_thread == threading.get_ident()

    def advance(self) -> None:
        self.count += 1
        self._stepped = []
        try:
            self.on_step()
        finally:
            self.updated = []
            self.wake_handlers()

    def wake_handlers(self) -> None:
        """Have the attachment ask again which handlers are idle."""
        if self._attachment is not None:
            self._attachment.review_handlers(may_lag=not self.optimizers)

    def begin_call(self, module: nn.Module | None) -> None:
        if not self.optimizers:
            self.advance()
        elif self.in_update:  # perhaps only because a step raised an error, and never ended
            self.depth = running_optimizer_steps(self.optimizers)

    @contextmanager
    def attached(self, *handlers: Handler) -> Iterator[None]:
        """Within the block, count steps, and tell these handlers what the model does."""
        self.depth = 0
        with ExitStack() as exits:
            self._attachment = exits.enter_context(attach(self.model, self, *handlers))
            if self.optimizers:
                exits.enter_context(_told_of_steps(self, self._given))
            yield

    def claim(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Leave the counting of these optimizers' steps to a driver, unless another one has it."""
        free = [own for own in self.optimizers if own in optimizers and own not in self._driven]
        self._driven += free
        return free

    def release(self, optimizers: Sequence[Optimizer]) -> None:
        self._driven = [own for own in self._driven if own not in optimizers]

    def note_steps(self, optimizers: Sequence[Optimizer]) -> None:
        """Count a step of each of these optimizers, whether it was taken or skipped."""
        if any(optimizer in self._stepped for optimizer in optimizers):
            # The others step more rarely, so the running step should have ended already.
            self._awaited, updated = self._stepped, self.updated
            try:
                self.advance()
            finally:
                self.updated = updated
                self.note_steps(optimizers)
            return
        self._stepped += optimizers
        if all(optimizer in self._stepped for optimizer in self._awaited):
            self.advance()

    def end_update(self, optimizer: Optimizer) -> None:
        """An optimizer's `step` is about to return."""
        # A step that raised never came here, so the stack has the last word on nesting.
        self.depth = max(running_optimizer_steps(self.optimizers) - 1, 0) if self.depth > 1 else 0
        if self.depth:
            return
        # A loss scaler calls a fused optimizer even after an overflow, and that skips the update.
        overflowed = getattr(optimizer, "found_inf", None)
        if optimizer not in self.updated and (overflowed is None or not float(overflowed)):
            self.updated.append(optimizer)
        if optimizer not in self._driven:
            self.note_steps([optimizer])
