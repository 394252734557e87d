"""`watch`: detectors and checks on a training run, and the alarms that they raise."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, SupportsFloat

from torch import Tensor, nn

from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.seeds import check_seed
from stuckat.core.workers.ranks import rank_and_world
from stuckat.detect.checks.names import CHECKS, DEFAULT, WEIGHTS
from stuckat.detect.checks.schedule import Checks
from stuckat.detect.statistics.detector import NAMES, SIGNAL_OF, Detector
from stuckat.detect.statistics.signals import (
    SIGNALS,
    first_non_finite,
    infinite_among,
    parameters_of,
)
from stuckat.intercept.layers import plain_name
from stuckat.intercept.steps import Optimizers, StepCounter
from stuckat.intercept.torch_internals import shard_of

VERSION = 1
_MOST_ALARMS = 1000
_LOSS = "loss"
_CALLS_BEFORE_WARNING = 1000  # without a step; more than any accumulation of gradients takes
_STEPS_BEFORE_WARNING = 3  # of a detector that has had nothing to look at

Choice = str | Detector | tuple[str | Detector, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Alarm:
    """A check of the arithmetic fires only on the faulty rank. The check of the weights, and a
    statistic, fire on every rank that shares the gradients."""

    step: int
    rank: int
    detector: str
    layer: str | None  # of the matmul or the weight; the probe and the statistics have none
    score: float
    threshold: float

    def __str__(self) -> str:
        layer = "" if self.layer is None else f", layer {self.layer!r}"
        return (
            f"{self.detector} at step {self.step}, rank {self.rank}{layer}: "
            f"{self.score:.3g} against a limit of {self.threshold:.3g}"
        )


def _statistic(choice: object, first_step: int) -> tuple[Detector, str]:
    """Give a fresh copy of the detector, set to the step, and its signal."""
    detector, signal = choice if isinstance(choice, tuple) and len(choice) == 2 else (choice, None)
    if isinstance(detector, str):
        if detector not in NAMES:
            raise unknown_name("detector", detector, [*CHECKS, WEIGHTS, *NAMES])
        detector = Detector(detector)
    if not isinstance(detector, Detector):
        raise OptionError(f"a detector is a name or a Detector, not {type(detector).__name__}")
    if (signal := signal or SIGNAL_OF[detector.name]) not in (*SIGNALS, _LOSS):
        raise unknown_name("signal", str(signal), [*SIGNALS, _LOSS])
    detector = copy.copy(detector)
    detector.reset()
    detector.skip(first_step)
    return detector, signal


class Monitor:
    """Get one from `watch`. It stays attached until `close`, or the end of a `with` block."""

    def __init__(
        self,
        steps: StepCounter,
        choices: Sequence[Choice],
        on_alarm: Callable[[Alarm], object] | None,
        seed: int,
    ) -> None:
        self._steps, self._on_alarm = steps, on_alarm
        self._names = [name for name in CHECKS if name in choices]
        self._checks_weights = WEIGHTS in choices and bool(steps.optimizers)
        self._statistics = [
            _statistic(choice, steps.first_step)
            for choice in choices
            if choice not in (*CHECKS, WEIGHTS)
        ]
        for detector, signal in self._statistics:
            if signal != _LOSS and not steps.optimizers:
                raise OptionError(f"{detector.name} watches {signal}, which needs the optimizer")
        self._checks = Checks(
            steps.model, self._names, seed, self._after_call, in_inference=not steps.optimizers
        )
        self._alarms: list[Alarm] = []
        # A parameter that holds an infinity from the start, such as a mask, may keep it.
        self._masks = (
            infinite_among(list(parameters_of(steps.optimizers))) if self._checks_weights else set()
        )
        self._calls = 0
        self._warned: set[str] = set()  # the detectors whose first alarm has been a warning
        self._loss: Tensor | float | None = None
        self._seen: set[str] = set()  # the signals that have had a value, and WEIGHTS
        self._idle: set[str] = set()  # the detectors that have warned of having nothing to look at
        self._weights_are_broken = self._has_updated = False
        self._is_scored = False  # the statistics have had the running step's values
        # A handler that raises before the update keeps the wrong gradients from the weights.
        steps.on_step, steps.before_update = self._end_step, self._deliver
        self._exits: ExitStack | None = ExitStack()
        self._exits.enter_context(steps.attached(*([self._checks] if self._names else [])))
        if steps.optimizers:
            self._checks.begin(self.step)

    @property
    def step(self) -> int:
        """The number of the running step."""
        return self._steps.step

    @property
    def alarms(self) -> tuple[Alarm, ...]:
        """The first thousand. The handler gets them all."""
        return tuple(self._alarms)

    def observe(self, loss: SupportsFloat) -> None:
        """Give the step's loss to the detectors that watch it.

        With an optimizer, call this before the update, and the step's last loss counts. Without
        one, call it after the model: the step's first loss counts, and may raise an alarm at once.
        """
        self._loss = loss.detach() if isinstance(loss, Tensor) else float(loss)
        if not self._steps.optimizers:
            self._raise(self._statistics_alarms(self.step))

    def skip_step(self) -> None:
        """Count a step in which your own code did not call the optimizer."""
        self._steps.advance()

    def state_dict(self) -> dict[str, Any]:
        """Give plain numbers and text, which JSON can hold too."""
        states = [detector.state_dict() for detector, _ in self._statistics]
        step = self._steps.first_step + self._steps.count  # the next to begin
        return {"version": VERSION, "step": step, "watched": self._watched(), "states": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, between two steps."""
        if state.get("version") != VERSION:
            raise OptionError(f"this is no monitor's state of version {VERSION}; upgrade stuckat")
        if state["watched"] != self._watched():
            raise OptionError(f"the state is of {state['watched']}, and not of {self._watched()}")
        for (detector, _), own in zip(self._statistics, state["states"], strict=True):
            detector.load_state_dict(own)
        self._steps.first_step = state["step"] - self._steps.count
        self._loss, self._is_scored = None, self._steps.count > 0 and not self._steps.optimizers
        self._checks.take()
        if self._exits:
            self._checks.begin(self.step)

    def close(self) -> None:
        """Detach, and warn of any detector that had nothing to look at."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._exits is None:
            return
        self._exits.close()
        self._exits = None
        self._deliver()
        if self._steps.count and error_type is None:  # an error may have cut the run short
            self._warn_of_idle_detectors()
        elif 1 < self._calls < _CALLS_BEFORE_WARNING and error_type is None and not self._alarms:
            self._warn_of_stall()

    def _idle_detectors(self) -> Iterator[tuple[str, str]]:
        """Give each detector that has had nothing to look at, and what to say of it."""
        for name in self._names:
            if self._checks.done[name]:
                continue
            if name == "probe":
                why = "it needs a call of this very model"
            elif self._checks.why_unchecked:
                why = self._checks.why_unchecked
            elif self._steps.count < _STEPS_BEFORE_WARNING:
                why = "the run ended before the turn of a linear layer that runs"
            else:
                why = "it needs a linear layer that runs"
            yield name, f"never ran: {why}"
        if self._checks_weights and self._has_updated and WEIGHTS not in self._seen:
            yield WEIGHTS, "never ran: the optimizer shows no weight that it trains"
        for detector, signal in self._statistics:
            if signal == _LOSS and signal not in self._seen:
                yield detector.name, "saw no loss; call monitor.observe(loss)"
            elif signal not in self._seen and self._has_updated:
                why = "since the gradients were freed within the optimizer's step"
                yield detector.name, f"saw no {signal}, {why}; watch another signal"

    def _warn_of_idle_detectors(self) -> None:
        for name, problem in self._idle_detectors():
            if name not in self._idle:
                self._idle.add(name)
                warnings.warn(f"{name} {problem}", stacklevel=3)

    def _watched(self) -> list[str]:
        return [f"{detector.name} on {signal}" for detector, signal in self._statistics]

    def _raise(self, alarms: Sequence[Alarm]) -> None:
        self._alarms += alarms[: _MOST_ALARMS - len(self._alarms)]
        for alarm in alarms:
            if self._on_alarm:
                self._on_alarm(alarm)
            elif alarm.detector not in self._warned:
                self._warned.add(alarm.detector)
                warnings.warn(f"stuckat's first alarm from {alarm}", stacklevel=1)

    def _alarm(self, step: int, name: str, layer: str | None, score: float, limit: float) -> Alarm:
        rank, _ = rank_and_world()
        return Alarm(step=step, rank=rank, detector=name, layer=layer, score=score, threshold=limit)

    def _found(self, step: int) -> list[Alarm]:
        return [
            self._alarm(step, finding.check, finding.layer, score, 1.0)
            for finding, score in self._checks.take()
            if score > 1
        ]

    def _after_call(self) -> None:
        self._calls += 1
        if self._calls == _CALLS_BEFORE_WARNING and not self._steps.count:
            self._warn_of_stall()
        self._deliver()

    def _warn_of_stall(self) -> None:
        warnings.warn(
            f"the checks ran only once in {self._calls:,} calls of the model, since its optimizer "
            "never stepped; give watch the optimizer that you use, or none for inference",
            stacklevel=3,
        )

    def _deliver(self) -> None:
        try:
            self._raise(self._found(self.step))
        except BaseException:
            self._checks.begin(self.step)  # or a second try of this step would go unchecked
            raise

    def _value(self, signal: str) -> float | None:
        if signal == _LOSS:
            return None if self._loss is None else float(self._loss)
        return SIGNALS[signal](self._steps.updated) if self._steps.updated else None

    def _statistics_alarms(self, step: int) -> list[Alarm]:
        """Give each statistic its one value of the step."""
        if self._is_scored:
            return []
        self._is_scored = True
        values = {signal: self._value(signal) for signal in {own for _, own in self._statistics}}
        self._seen |= {signal for signal, value in values.items() if value is not None}
        alarms = []
        for detector, signal in self._statistics:
            if (value := values[signal]) is None:
                detector.skip()
            elif detector.update(value):
                alarms.append(
                    self._alarm(step, detector.name, None, detector.score, detector.threshold)
                )
        return alarms

    def _weights_alarms(self, step: int) -> list[Alarm]:
        """Raise one alarm when the weights stop being finite, and no more while they stay so."""
        if not self._checks_weights or not self._steps.updated:
            return []
        trained = [
            weight
            for weight in parameters_of(self._steps.optimizers)
            if weight.requires_grad or weight.grad is not None  # as Megatron's copies do
        ]
        if trained:
            self._seen.add(WEIGHTS)
        masks = [weight for weight in trained if id(weight) in self._masks]
        broken = first_non_finite([weight for weight in trained if id(weight) not in self._masks])
        if broken is None:
            broken = next((mask for mask in masks if shard_of(mask).isnan().any()), None)
        was_broken = self._weights_are_broken
        self._weights_are_broken = broken is not None
        if broken is None or was_broken:
            return []
        names = {id(weight): name for name, weight in self._steps.model.named_parameters()}
        if id(broken) not in names:  # DeepSpeed and Megatron update copies of the weights
            own = [weight for weight in self._steps.model.parameters() if weight.requires_grad]
            broken = first_non_finite(own)
        name = names.get(id(broken))
        layer = None if name is None else plain_name(name).rpartition(".")[0]
        return [self._alarm(step, WEIGHTS, layer, math.inf, 1.0)]

    def _end_step(self) -> None:
        """Without an optimizer, a step ends as the next begins, and the first call ends none."""
        ended = self._steps.count - (not self._steps.optimizers)
        step, alarms = self.step - 1, []
        self._has_updated |= bool(self._steps.updated)
        if ended:
            alarms = self._found(step) + self._weights_alarms(step) + self._statistics_alarms(step)
            self._loss, self._is_scored = None, False
        self._checks.begin(self.step)
        self._raise(alarms)
        if ended >= _STEPS_BEFORE_WARNING:
            self._warn_of_idle_detectors()


def watch(
    model: nn.Module,
    optimizer: Optimizers = None,
    detectors: Choice | Sequence[Choice] = DEFAULT,
    *,
    on_alarm: Callable[[Alarm], object] | None = None,
    seed: int = 0,
    first_step: int = 0,
) -> Monitor:
    """Check a model while it runs, and raise an alarm when it goes wrong. Call it on every rank.

    An alarm about the arithmetic comes before the step's update, so a handler that raises leaves
    the weights as they were. A detector that has had nothing to look at warns after three steps.

    Args:
        model: The model, compiled or not.
        optimizer: One optimizer or a list, whose steps number the alarms. Without one, each
            outermost call of the model or of a part of it is a step.
        detectors: Checks ("probe", "checksum", "recompute", "weights") and statistics. A statistic
            is a name, which calibrates itself, a `Detector`, or a pair of either and its signal.
        on_alarm: Is called with each `Alarm`. Without it, each detector warns once.
        seed: Chooses which matmuls are checked. Torch's generators are not used.
        first_step: The number of the first step, for a resumed run.
    """
    check_seed(seed)
    if on_alarm is not None and not callable(on_alarm):
        raise OptionError(f"on_alarm must be a function, not {type(on_alarm).__name__}")
    is_pair = (
        isinstance(detectors, tuple) and len(detectors) == 2 and detectors[1] in (*SIGNALS, _LOSS)
    )
    choices: list[Any] = (
        [detectors] if is_pair or isinstance(detectors, str | Detector) else list(detectors)
    )
    if not choices:
        raise OptionError("detectors is empty; give at least one")
    if choices == [WEIGHTS] and optimizer is None:
        raise OptionError("the check of the weights follows each update, so it needs the optimizer")
    return Monitor(StepCounter(model, optimizer, first_step), choices, on_alarm, seed)
