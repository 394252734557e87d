"""Counting the steps of a run, for the injector, the recorder and the detectors alike."""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from stuckat.core.errors import OptionError
from stuckat.intercept.attachment import attach, checked_model
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label, Labeller
from stuckat.intercept.layers import unwrapped
from stuckat.intercept.torch_internals import replaced, running_optimizer_steps, takes_step_hooks

Optimizers = Optimizer | Sequence[Optimizer] | None

_counters: list["StepCounter"] = []  # those that are attached, and have optimizers
_patches, _patched = ExitStack(), set[tuple[type, str]]()


def _unwrap(given: Any) -> Iterator[Any]:
    """Give an optimizer or a list of them, and then all that each wraps, down to torch's own."""
    yield given
    if isinstance(given, list | tuple):
        inner = given
    elif takes_step_hooks(given):
        return
    else:  # Megatron chains several, and asserts if it is asked for one
        inner = getattr(given, "chained_optimizers", None) or [getattr(given, "optimizer", None)]
    for part in inner:
        if part is not None:
            yield from _unwrap(part)


def _torch_optimizers(given: Any) -> list[Optimizer]:
    return list(dict.fromkeys(filter(takes_step_hooks, _unwrap(given))))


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
        for counter, optimizers in claims:
            for optimizer in optimizers:
                counter.note_step(optimizer)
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


class StepCounter(Handler):
    """Numbers the steps for one user of a model.

    With optimizers, a step ends when each of them has stepped, or was skipped by a loss scaler. If
    one steps again before another has, that begins the next step. Without an optimizer, a step
    begins with each outermost call of the model or of a part of it.
    """

    stage = Stage.COUNT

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
        self._stepped: list[Optimizer] = []
        self._driven: list[Optimizer] = []
        self._depth = 0  # of calls of `step`: a subclass's may call its parent's
        self._in_closure = False
        self._labeller: Labeller | None = None

    @property
    def step(self) -> int:
        """The number of the running step."""
        return self.first_step + (self.count if self.optimizers else max(self.count - 1, 0))

    def step_of(self, label: Label) -> int:
        """Without an optimizer, a backward matmul is in the step of its forward one."""
        if self.optimizers or self._labeller is None:
            return self.step
        return self.step - (self._labeller.outermost_calls - label.call)

    @property
    def in_update(self) -> bool:
        return self._depth > 0 and not self._in_closure

    def advance(self) -> None:
        self.count += 1
        self._stepped = []
        try:
            self.on_step()
        finally:
            self.updated = []

    def begin_call(self, module: nn.Module | None) -> None:
        if not self.optimizers:
            self.advance()
        elif self.in_update:  # perhaps only because a step raised an error, and never ended
            self._depth = running_optimizer_steps(self.optimizers)

    @contextmanager
    def attached(self, *handlers: Handler) -> Iterator[None]:
        """Within the block, count steps, and tell these handlers what the model does."""
        self._depth = 0
        with ExitStack() as exits:
            self._labeller = exits.enter_context(attach(self.model, self, *handlers)).labeller
            # A compiled optimizer must not trace these.
            begin, end = map(torch.compiler.disable, (self._begin_update, self._end_update))
            for optimizer in self.optimizers:
                exits.enter_context(optimizer.register_step_pre_hook(begin))
                exits.enter_context(optimizer.register_step_post_hook(end))
            if self.optimizers:
                exits.enter_context(self._following_drivers())
            yield

    @contextmanager
    def _following_drivers(self) -> Iterator[None]:
        _counters.append(self)
        try:
            for owner, name, driven_by in _drivers(self._given):
                if (owner, name) not in _patched:
                    _patched.add((owner, name))
                    wrap = functools.partial(_counted_once, driven_by=driven_by)
                    _patches.enter_context(replaced(owner, name, wrap))
            yield
        finally:
            _counters.remove(self)
            if not _counters:
                _patches.close()
                _patched.clear()

    def claim(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Leave the counting of these optimizers' steps to a driver, unless another one has it."""
        free = [own for own in self.optimizers if own in optimizers and own not in self._driven]
        self._driven += free
        return free

    def release(self, optimizers: Sequence[Optimizer]) -> None:
        self._driven = [own for own in self._driven if own not in optimizers]

    def note_step(self, optimizer: Optimizer) -> None:
        """Count one optimizer's step, whether it was taken or skipped."""
        if optimizer in self._stepped:
            self.advance()
        self._stepped.append(optimizer)
        if len(self._stepped) == len(self.optimizers):
            self.advance()

    def _begin_update(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if callable(kwargs.get("closure")):
            kwargs = kwargs | {"closure": self._followed(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._followed(args[1]), *args[2:])
        else:
            self.before_update()
        self._depth += 1
        return args, kwargs

    def _followed(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """With a closure, the gradients are computed within the optimizer's step."""

        def followed(*args: Any, **kwargs: Any) -> Any:
            before, self._in_closure = self._in_closure, True
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._in_closure = before
            self.before_update()
            return loss

        return followed

    def _end_update(self, optimizer: Optimizer, *_: object) -> None:
        # A step that raised never came here, so the stack has the last word on nesting.
        self._depth = max(self._depth - 1 and running_optimizer_steps(self.optimizers) - 1, 0)
        if self._depth:
            return
        # A loss scaler calls a fused optimizer even after an overflow, and that skips the update.
        overflowed = getattr(optimizer, "found_inf", None)
        if optimizer not in self.updated and (overflowed is None or not float(overflowed)):
            self.updated.append(optimizer)
        if optimizer not in self._driven:
            self.note_step(optimizer)
