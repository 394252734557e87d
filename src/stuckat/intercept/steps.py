"""Counting the steps of a run, in the same way for the injector, the recorder and the detectors.

Each of those tools makes a `StepCounter`. The counter attaches itself to the model, along with the
tool's handlers, which are the objects that receive the model's matmuls (see `handler.py`).

The counter hears of steps from hooks on the optimizers. But loss scalers, DeepSpeed and Megatron
decide for themselves whether and how often to call an optimizer. We call the step method of such a
library a driver, and wrap it so that each call of the driver counts as exactly one step.
"""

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
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.layers import unwrapped
from stuckat.intercept.torch_internals import (
    running_optimizer_steps,
    takes_step_hooks,
    wrap_attribute,
)

Optimizers = Optimizer | Sequence[Optimizer] | None

_counters: list["StepCounter"] = []  # the attached counters that have optimizers
_hooks: dict[Optimizer, ExitStack] = {}  # each optimizer's pair of hooks, which its counters share
_patches: dict[tuple[type, str], ExitStack] = {}  # the wrapped drivers, by class and method name


def _unwrap(optimizer: Any) -> Iterator[Any]:
    """Yield `optimizer`, which may be a list or a wrapper, and then every optimizer within it."""
    yield optimizer
    if isinstance(optimizer, list | tuple):
        inner = optimizer
    elif takes_step_hooks(optimizer):
        return
    elif hasattr(optimizer, "chained_optimizers"):
        # This is Megatron's ChainedOptimizer. Reading its `optimizer` attribute fails an assertion
        # if it holds several optimizers.
        inner = optimizer.chained_optimizers
    else:
        inner = [getattr(optimizer, "optimizer", None)]
    for part in inner:
        if part is not None:
            yield from _unwrap(part)


def _torch_optimizers(optimizer: Any) -> list[Optimizer]:
    return list(dict.fromkeys(filter(takes_step_hooks, _unwrap(optimizer))))


def _call_all(calls: Iterable[Callable[[], None]]) -> None:
    """Make each call in order, even if an earlier one raises an error.

    A user's `on_alarm` callback may raise, and the other counters must not miss the step because of
    that.
    """
    with ExitStack() as stack:
        for call in reversed(list(calls)):
            stack.callback(call)


def _counters_of(optimizer: Optimizer) -> list["StepCounter"]:
    return [counter for counter in _counters if optimizer in counter.optimizers]


def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Run as an optimizer's pre-hook. Give its arguments back, with any closure wrapped."""
    counters = _counters_of(optimizer)
    if callable(kwargs.get("closure")):
        kwargs = kwargs | {"closure": _wrap_closure(kwargs["closure"], counters)}
    elif len(args) > 1 and callable(args[1]):
        args = (args[0], _wrap_closure(args[1], counters), *args[2:])
    else:
        _call_all(counter.before_update for counter in counters)
    for counter in counters:
        counter.depth += 1
        counter.stepping_thread = threading.get_ident()
    return args, kwargs


def _wrap_closure(
    closure: Callable[..., Any], counters: Sequence["StepCounter"]
) -> Callable[..., Any]:
    """Wrap the closure of an optimizer's step, which computes the gradients within that step.

    The closure's matmuls are the model's and not the optimizer's, and the gradients are complete
    only once it has returned.
    """

    @functools.wraps(closure, updated=())
    def wrapped_closure(*args: Any, **kwargs: Any) -> Any:
        depths = [counter.depth for counter in counters]
        for counter in counters:
            counter.depth = 0
        loss = closure(*args, **kwargs)
        _call_all(counter.before_update for counter in counters)
        # After an error the depths rightly stay at 0, since the error ends the optimizer's step
        # too.
        for counter, depth in zip(counters, depths, strict=True):
            counter.depth = depth
        return loss

    return wrapped_closure


def _after_step(optimizer: Optimizer, *_: object) -> None:
    _call_all(
        functools.partial(counter.end_update, optimizer) for counter in _counters_of(optimizer)
    )


def _counted_once(
    method: Callable[..., Any], optimizer_of: Callable[..., Any]
) -> Callable[..., Any]:
    """Wrap a driver, so that each call counts as one step of the optimizers that it drives."""

    @functools.wraps(method)
    def step(*args: Any, **kwargs: Any) -> Any:
        driven = _torch_optimizers(optimizer_of(*args, **kwargs))
        claims = [(counter, counter.claim(driven)) for counter in _counters]
        try:
            result = method(*args, **kwargs)
        finally:
            for counter, optimizers in claims:
                counter.release(optimizers)
        _call_all(
            functools.partial(counter.note_steps, claimed) for counter, claimed in claims if claimed
        )
        return result

    return step


def _drivers(user_optimizers: object) -> Iterator[tuple[type, str, Callable[..., Any]]]:
    """List the drivers: methods that take one training step, however often they call an optimizer.

    A loss scaler calls the optimizer, or skips it after an overflow. If a skipped step were not
    counted, the fault that caused the overflow would act forever. DeepSpeed also calls the
    optimizer once for each parameter group. None of these libraries has a hook for its steps.

    Yields:
        A class, the name of its method, and a function from that method's arguments to the
        optimizer that it drives.
    """
    yield GradScaler, "step", lambda _, optimizer, *__, **___: optimizer
    if deepspeed := sys.modules.get("deepspeed.runtime.engine"):
        yield deepspeed.DeepSpeedEngine, "_take_model_step", lambda engine, *_: engine.optimizer
    for wrapper in _unwrap(user_optimizers):
        if type(wrapper).__module__.startswith("megatron") and not takes_step_hooks(wrapper):
            yield type(wrapper), "step", lambda megatron_optimizer, *_, **__: megatron_optimizer


@contextmanager
def _step_hooks_installed(counter: "StepCounter", user_optimizers: Optimizers) -> Iterator[None]:
    """Within the block, a counter hears from its optimizers, and from whatever drives them."""
    _counters.append(counter)
    try:
        for optimizer in counter.optimizers:
            if optimizer not in _hooks:
                hooks = _hooks[optimizer] = ExitStack()
                # The compiler must not trace the hooks, if the optimizer's step is compiled.
                before, after = map(torch.compiler.disable, (_before_step, _after_step))
                hooks.enter_context(optimizer.register_step_pre_hook(before))
                hooks.enter_context(optimizer.register_step_post_hook(after))
        for owner, name, optimizer_of in _drivers(user_optimizers):
            if (owner, name) not in _patches:
                wrap = functools.partial(_counted_once, optimizer_of=optimizer_of)
                patch = _patches[owner, name] = ExitStack()
                patch.enter_context(wrap_attribute(owner, name, wrap))
        yield
    finally:
        _counters.remove(counter)
        for optimizer in [hooked for hooked in _hooks if not _counters_of(hooked)]:
            _hooks.pop(optimizer).close()
        while _patches and not _counters:
            _patches.popitem()[1].close()


class StepCounter(Handler):
    """Numbers the steps of a run for one tool, such as an injection or a monitor.

    With optimizers, a step ends when each of them has stepped, or was skipped by a loss scaler.
    Once one has stepped twice while another has not stepped, steps no longer wait for the slower
    one. Without an optimizer, a step begins whenever code outside the model calls the model or a
    part of it.

    Args:
        model: The model. Its wrappers, such as `DistributedDataParallel`, are taken off.
        optimizer: An optimizer, a list of them, or None. A library's wrapper around one will do
            too.
        first_step: The number of the first step, as in a run that is resumed.

    Attributes:
        optimizers: The torch optimizers within `optimizer`.
        count: How many steps have ended or, without an optimizer, have begun.
        updated: The optimizers that have changed weights in this step.
        on_step: The tool's callback for when `count` has risen.
        before_update: The tool's callback for when the gradients are complete, and an optimizer is
            about to use them.
        depth: How many calls of an optimizer's `step` are running. There may be several, since a
            subclass may call its parent's `step`. It is 0 within a closure.
        stepping_thread: The ID of the thread that last entered an optimizer's `step`.
    """

    stage, is_idle = HandlerOrder.COUNT, True

    def __init__(self, model: nn.Module, optimizer: Optimizers, first_step: int = 0) -> None:
        self.model, self._user_optimizers = unwrapped(checked_model(model)), optimizer
        self.optimizers = _torch_optimizers(optimizer)
        parts = optimizer if isinstance(optimizer, list | tuple) and optimizer else [optimizer]
        for part in parts:
            if optimizer is not None and not _torch_optimizers(part):
                raise OptionError(
                    "optimizer must be a torch Optimizer or a list of them, "
                    f"not {type(part).__name__}"
                )
        self.first_step, self.count = first_step, 0
        self.updated: list[Optimizer] = []
        self.on_step: Callable[[], None] = lambda: None
        self.before_update: Callable[[], None] = lambda: None
        self.depth = 0
        self.stepping_thread: int | None = None
        self._awaited = self.optimizers  # the optimizers that a step waits for
        self._stepped: list[Optimizer] = []  # the optimizers that have stepped in this step
        self._driven: list[Optimizer] = []  # the optimizers that a running driver has claimed
        self._attachment: Attachment | None = None

    @property
    def step(self) -> int:
        """The number of the running step."""
        return self.first_step + (self.count if self.optimizers else max(self.count - 1, 0))

    def step_of(self, label: Label) -> int:
        """Give the step of the matmul with this label.

        Without an optimizer, a backward matmul is in the step of its forward one.
        """
        if self.optimizers or self._attachment is None:
            return self.step
        return self.step - (self._attachment.labeller.outermost_calls - label.call)

    @property
    def in_update(self) -> bool:
        return self.depth > 0 and self.stepping_thread == threading.get_ident()

    def advance(self) -> None:
        """Go on to the next step, and call `on_step`."""
        self.count += 1
        self._stepped = []
        try:
            self.on_step()
        finally:
            self.updated = []
            self.wake_handlers()

    def wake_handlers(self) -> None:
        """Start or stop intercepting matmuls, according to what the handlers need now."""
        if self._attachment is not None:
            self._attachment.review_handlers(may_lag=not self.optimizers)

    def begin_call(self, module: nn.Module | None) -> None:
        if not self.optimizers:
            self.advance()
        elif self.in_update:
            # `depth` is stale if an optimizer's step raised an error, so count it afresh.
            self.depth = running_optimizer_steps(self.optimizers)

    @contextmanager
    def attached(self, *handlers: Handler) -> Iterator[None]:
        """Within the block, count steps, and tell these handlers what the model does."""
        self.depth = 0
        with ExitStack() as exits:
            self._attachment = exits.enter_context(attach(self.model, self, *handlers))
            if self.optimizers:
                exits.enter_context(_step_hooks_installed(self, self._user_optimizers))
            yield

    def claim(self, optimizers: Sequence[Optimizer]) -> list[Optimizer]:
        """Leave the counting of some optimizers' steps to a driver, until `release`.

        Returns:
            The given optimizers that belong to this counter, and that no outer driver has claimed.
        """
        claimed = [
            optimizer
            for optimizer in self.optimizers
            if optimizer in optimizers and optimizer not in self._driven
        ]
        self._driven += claimed
        return claimed

    def release(self, optimizers: Sequence[Optimizer]) -> None:
        """Let the optimizers' hooks count their steps again, now that the driver has returned."""
        self._driven = [optimizer for optimizer in self._driven if optimizer not in optimizers]

    def note_steps(self, optimizers: Sequence[Optimizer]) -> None:
        """Count a step of each of these optimizers, whether it was taken or skipped."""
        if any(optimizer in self._stepped for optimizer in optimizers):
            # An optimizer is stepping for the second time while others have not stepped at all, so
            # those others step more rarely. End the running step now, and do not wait for them in
            # future.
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
        """Hear that an optimizer's `step` is about to return, and count it unless a driver will."""
        # A `step` that raised an error never called this method, and so left `depth` too high. So
        # what looks like a nested call is checked against Python's stack.
        self.depth = max(running_optimizer_steps(self.optimizers) - 1, 0) if self.depth > 1 else 0
        if self.depth:
            return
        # A loss scaler calls a fused optimizer even after an overflow; the optimizer then skips.
        overflowed = getattr(optimizer, "found_inf", None)
        if optimizer not in self.updated and (overflowed is None or not float(overflowed)):
            self.updated.append(optimizer)
        if optimizer not in self._driven:
            self.note_steps([optimizer])
