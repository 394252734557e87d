"""`watch`, which attaches detectors to a running model, and the `Monitor` and `Alarm`s it gives.

There are two kinds of detector. A *check* verifies a matmul's arithmetic (`checks/schedule.py`) or
the weights. A *statistic* (`statistics/detector.py`) looks for a change in a *signal*, which is one
number for each step, such as the loss. `watch`, at the end of this file, lists the checks and the
signals.

Before each update by the optimizer, a `Monitor` collects the scores of the checks on the
arithmetic. After the update it checks the weights, and gives each statistic its signal's value. A
score above its threshold becomes an `Alarm`.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, SupportsFloat

from torch import Tensor, nn

from stuckat.core.errors import OptionError, unknown_name_error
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
from stuckat.intercept.layers import name_without_wrappers
from stuckat.intercept.steps import Optimizers, StepCounter
from stuckat.intercept.torch_internals import shard_of

VERSION = 1  # The version of the format of `Monitor.state_dict`.
_MAX_ALARMS = 1000  # A monitor stores no more than this, so that its memory is bounded.
_LOSS = "loss"
# Warn if the optimizer has not stepped after this many calls, which is more than any gradient
# accumulation takes.
_CALLS_BEFORE_WARNING = 1000
# Warn of a detector that has had nothing to look at after this many steps.
_STEPS_BEFORE_WARNING = 3

# One entry of `watch`'s `detectors`: a name, a `Detector`, or a pair of either and a signal's name.
Choice = str | Detector | tuple[str | Detector, str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Alarm:
    """A report that one detector's score was above its threshold in one step.

    `watch` passes each alarm to `on_alarm`, and `Monitor.alarms` lists them. `str(alarm)` is one
    line for a log.

    Attributes:
        step: The number of the step.
        rank: The process that raised the alarm, or 0 outside distributed training. A check on the
            arithmetic alarms only on the faulty rank. The check of the weights and the statistics
            alarm on every rank that shares the gradients.
        detector: The name of the check or statistic, such as `"checksum"` or `"cusum"`.
        layer: For `"checksum"` and `"recompute"`, the layer whose matmul was being checked. A stuck
            gate errs in every layer, so this only says where it was seen. For `"weights"`, the
            first layer that holds a NaN or an infinity. For `"probe"` and the statistics, None.
        score: For a check on the arithmetic, the largest error divided by its tolerance. For
            `"weights"`, infinity. For a statistic, its `Detector.score`.
        threshold: The value that `score` exceeded. It is 1 for every check.
    """

    step: int
    rank: int
    detector: str
    layer: str | None
    score: float
    threshold: float

    def __str__(self) -> str:
        layer = "" if self.layer is None else f", layer {self.layer!r}"
        return (
            f"{self.detector} at step {self.step}, rank {self.rank}{layer}: "
            f"{self.score:.3g} against a limit of {self.threshold:.3g}"
        )


def _prepare_statistic(choice: object, first_step: int) -> tuple[Detector, str]:
    """Return a fresh copy of the chosen detector, moved on to `first_step`, and its signal."""
    detector, signal = choice if isinstance(choice, tuple) and len(choice) == 2 else (choice, None)
    if isinstance(detector, str):
        if detector not in NAMES:
            raise unknown_name_error("detector", detector, [*CHECKS, WEIGHTS, *NAMES])
        detector = Detector(detector)
    if not isinstance(detector, Detector):
        raise OptionError(f"a detector is a name or a Detector, not {type(detector).__name__}")
    signal = signal or SIGNAL_OF[detector.name]
    if signal not in (*SIGNALS, _LOSS):
        raise unknown_name_error("signal", str(signal), [*SIGNALS, _LOSS])
    detector = copy.copy(detector)
    detector.reset()
    detector.skip(first_step)
    return detector, signal


class Monitor:
    """The detectors that are attached to a model, and the alarms that they have raised.

    Get one from `watch`. It stays attached until you call `close`, or until the end of a `with`
    block if you use it as a context manager.
    """

    def __init__(
        self,
        steps: StepCounter,
        choices: Sequence[Choice],
        on_alarm: Callable[[Alarm], object] | None,
        seed: int,
    ) -> None:
        self._steps, self._on_alarm = steps, on_alarm
        self._check_names = [name for name in CHECKS if name in choices]
        self._checks_weights = WEIGHTS in choices and bool(steps.optimizers)
        self._statistics = [
            _prepare_statistic(choice, steps.first_step)
            for choice in choices
            if choice not in (*CHECKS, WEIGHTS)
        ]
        for detector, signal in self._statistics:
            if signal != _LOSS and not steps.optimizers:
                raise OptionError(f"{detector.name} watches {signal}, which needs the optimizer")
        self._checks = Checks(
            steps.model,
            self._check_names,
            seed,
            self._after_call,
            in_inference=not steps.optimizers,
        )
        self._alarms: list[Alarm] = []
        # A parameter that holds an infinity from the start, such as a mask, may keep it.
        self._infinite_from_start: set[int] = set()
        if self._checks_weights:
            self._infinite_from_start = infinite_among(list(parameters_of(steps.optimizers)))
        self._calls = 0
        self._warned: set[str] = set()  # The detectors that have shown an alarm as a warning.
        self._loss: Tensor | float | None = None
        self._seen: set[str] = set()  # The signals that had a value, and WEIGHTS if it has run.
        self._warned_idle: set[str] = set()  # The detectors that were reported as idle.
        self._weights_are_non_finite = self._has_updated = False
        self._step_is_scored = False  # Whether the statistics have had this step's values.
        steps.on_step = self._end_step
        # Alarms come before the update. So if `on_alarm` raises an error, the wrong gradients never
        # reach the weights.
        steps.before_update = self._report_check_alarms
        self._exits: ExitStack | None = ExitStack()
        handlers = [self._checks] if self._check_names else []
        self._exits.enter_context(steps.attached(*handlers))
        if steps.optimizers:
            self._checks.begin(self.step)

    @property
    def step(self) -> int:
        """The number of the running step, counted from `watch`'s `first_step`."""
        return self._steps.step

    @property
    def alarms(self) -> tuple[Alarm, ...]:
        """The first 1,000 alarms, in order. `on_alarm` also gets all the later ones."""
        return tuple(self._alarms)

    def observe(self, loss: SupportsFloat) -> None:
        """Give this step's loss to the statistics that watch the loss.

        With an optimizer, call this before the update; the step's last loss is the one that counts.
        Without an optimizer, call it after the model; the step's first loss counts, and may raise
        an alarm at once.

        Args:
            loss: A number or a one-element tensor, which is detached from its graph.
        """
        self._loss = loss.detach() if isinstance(loss, Tensor) else float(loss)
        if not self._steps.optimizers:
            self._report(self._statistics_alarms(self.step))

    def skip_step(self) -> None:
        """Count a step in which your own code did not call the optimizer.

        A step that a `GradScaler` skips is counted without this. If your `on_alarm` function raised
        an error, the monitor expects that step to be repeated. Call this method to drop the step
        instead.
        """
        self._steps.advance()

    def state_dict(self) -> dict[str, Any]:
        """Return the step number and the state of each statistic, for a checkpoint.

        Returns:
            Plain numbers and text, which JSON can hold. The alarms are not included.
        """
        states = [detector.state_dict() for detector, _ in self._statistics]
        step = self._steps.first_step + self._steps.count  # This is the next step to begin.
        return {
            "version": VERSION,
            "step": step,
            "watched": self._statistic_labels(),
            "states": states,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on from a checkpoint. Call this between two steps.

        Args:
            state: What `state_dict` returned, from a monitor with the same statistics on the same
                signals, in the same order.

        Raises:
            StuckatError: The state is damaged, has another version, or is for other statistics.
        """
        if state.get("version") != VERSION:
            raise OptionError(
                f"this is not a monitor's state of version {VERSION}; if a later release saved "
                "it, upgrade stuckat"
            )
        if state["watched"] != self._statistic_labels():
            raise OptionError(
                f"the state was saved for the statistics {state['watched']}, but this monitor has "
                f"{self._statistic_labels()}; pass the same detectors to watch"
            )
        for (detector, _), detector_state in zip(self._statistics, state["states"], strict=True):
            detector.load_state_dict(detector_state)
        self._steps.first_step = state["step"] - self._steps.count
        self._loss = None
        # Without an optimizer, the last call's step is still open, and must not be scored now.
        self._step_is_scored = self._steps.count > 0 and not self._steps.optimizers
        self._checks.take()  # Discard any findings from before the checkpoint was loaded.
        if self._exits:
            self._checks.begin(self.step)

    def close(self) -> None:
        """Detach from the model and the optimizer.

        This reports any alarm that is still pending, and warns of each detector that had nothing to
        look at. `alarms` can still be read afterwards, and closing again does nothing.
        """
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._exits is None:
            return
        self._exits.close()
        self._exits = None
        self._report_check_alarms()
        if error_type is not None:  # The error cut the run short, so warnings would only mislead.
            return
        if self._steps.count:
            self._warn_of_idle_detectors()
        elif 1 < self._calls < _CALLS_BEFORE_WARNING and not self._alarms:
            self._warn_of_no_steps()

    def _idle_detectors(self) -> Iterator[tuple[str, str]]:
        """Yield the name of each detector that has had nothing to look at, and the reason why."""
        for name in self._check_names:
            if self._checks.done[name]:
                continue
            if name == "probe":
                why = "the model that was passed to watch has not been called"
            elif self._checks.why_unchecked:
                why = self._checks.why_unchecked
            elif self._steps.count < _STEPS_BEFORE_WARNING:
                why = "the run was too short for any linear layer that ran to have its turn"
            else:
                why = "none of the model's linear layers has run"
            yield name, f"never ran: {why}"
        if self._checks_weights and self._has_updated and WEIGHTS not in self._seen:
            yield WEIGHTS, "never ran: no trainable weight was found in the optimizer"
        for detector, signal in self._statistics:
            if signal == _LOSS and signal not in self._seen:
                yield detector.name, "saw no loss; call monitor.observe(loss)"
            elif signal not in self._seen and self._has_updated:
                why = "since the gradients were freed within the optimizer's step"
                yield detector.name, f"saw no {signal}, {why}; watch another signal"

    def _warn_of_idle_detectors(self) -> None:
        for name, problem in self._idle_detectors():
            if name not in self._warned_idle:
                self._warned_idle.add(name)
                warnings.warn(f"{name} {problem}", stacklevel=3)

    def _statistic_labels(self) -> list[str]:
        return [f"{detector.name} on {signal}" for detector, signal in self._statistics]

    def _report(self, alarms: Sequence[Alarm]) -> None:
        """Store the alarms, and pass each to `on_alarm` or else show it as a warning."""
        self._alarms += alarms[: _MAX_ALARMS - len(self._alarms)]
        for alarm in alarms:
            if self._on_alarm:
                self._on_alarm(alarm)
            elif alarm.detector not in self._warned:
                self._warned.add(alarm.detector)
                warnings.warn(f"stuckat's first alarm from {alarm}", stacklevel=1)

    def _new_alarm(
        self, step: int, name: str, layer: str | None, score: float, limit: float
    ) -> Alarm:
        rank, _ = rank_and_world()
        return Alarm(step=step, rank=rank, detector=name, layer=layer, score=score, threshold=limit)

    def _check_alarms(self, step: int) -> list[Alarm]:
        """Collect the arithmetic checks' scores, and return an alarm for each score above 1."""
        return [
            self._new_alarm(step, finding.check, finding.layer, score, 1.0)
            for finding, score in self._checks.take()
            if score > 1
        ]

    def _after_call(self) -> None:
        self._calls += 1
        if self._calls == _CALLS_BEFORE_WARNING and not self._steps.count:
            self._warn_of_no_steps()
        self._report_check_alarms()

    def _warn_of_no_steps(self) -> None:
        warnings.warn(
            f"the checks ran only once in {self._calls:,} calls of the model, since its optimizer "
            "never stepped; give watch the optimizer that you use, or none for inference",
            stacklevel=3,
        )

    def _report_check_alarms(self) -> None:
        try:
            self._report(self._check_alarms(self.step))
        except BaseException:
            # `on_alarm` stopped this step. If the caller repeats the step, check it again.
            self._checks.begin(self.step)
            raise

    def _signal_value(self, signal: str) -> float | None:
        if signal == _LOSS:
            return None if self._loss is None else float(self._loss)
        return SIGNALS[signal](self._steps.updated) if self._steps.updated else None

    def _statistics_alarms(self, step: int) -> list[Alarm]:
        """Give each statistic its value for this step, at most once, and return any alarms."""
        if self._step_is_scored:
            return []
        self._step_is_scored = True
        signals = {signal for _, signal in self._statistics}
        values = {signal: self._signal_value(signal) for signal in signals}
        self._seen |= {signal for signal, value in values.items() if value is not None}
        alarms = []
        for detector, signal in self._statistics:
            if (value := values[signal]) is None:
                detector.skip()
            elif detector.update(value):
                alarms.append(
                    self._new_alarm(step, detector.name, None, detector.score, detector.threshold)
                )
        return alarms

    def _weights_alarms(self, step: int) -> list[Alarm]:
        """Return one alarm when the weights stop being finite, and none while they stay so."""
        if not self._checks_weights or not self._steps.updated:
            return []
        # Megatron trains copies of the weights, which have gradients but do not require them.
        trained = [
            weight
            for weight in parameters_of(self._steps.optimizers)
            if weight.requires_grad or weight.grad is not None
        ]
        if trained:
            self._seen.add(WEIGHTS)
        masks = [weight for weight in trained if id(weight) in self._infinite_from_start]
        others = [weight for weight in trained if id(weight) not in self._infinite_from_start]
        broken = first_non_finite(others)
        if broken is None:
            broken = next((mask for mask in masks if shard_of(mask).isnan().any()), None)
        was_broken = self._weights_are_non_finite
        self._weights_are_non_finite = broken is not None
        if broken is None or was_broken:
            return []
        names = {id(weight): name for name, weight in self._steps.model.named_parameters()}
        if id(broken) not in names:
            # DeepSpeed and Megatron update copies, which have no names. Search the model instead.
            model_weights = [
                weight for weight in self._steps.model.parameters() if weight.requires_grad
            ]
            broken = first_non_finite(model_weights)
        name = names.get(id(broken))
        layer = None if name is None else name_without_wrappers(name).rpartition(".")[0]
        return [self._new_alarm(step, WEIGHTS, layer, math.inf, 1.0)]

    def _end_step(self) -> None:
        """Report the alarms of the step that has just ended, and begin the next one."""
        # Without an optimizer, a step ends when the next call begins, so the first call ends none.
        steps_ended = self._steps.count if self._steps.optimizers else self._steps.count - 1
        step, alarms = self.step - 1, []
        self._has_updated |= bool(self._steps.updated)
        if steps_ended:
            alarms = (
                self._check_alarms(step)
                + self._weights_alarms(step)
                + self._statistics_alarms(step)
            )
            self._loss, self._step_is_scored = None, False
        self._checks.begin(self.step)
        self._report(alarms)
        if steps_ended >= _STEPS_BEFORE_WARNING:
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
    """Attach detectors to a model, and raise an alarm when its computation goes wrong.

    By default this runs two checks on the arithmetic, which need no calibration and never alarm
    because of rounding. It also checks that the weights stay finite. It changes no bit of training.
    In distributed training, call it on every rank; it adds no communication.

    These are the checks, and what each does in every step:

    - `"probe"` runs a small extra matmul, whose right answer is known.
    - `"checksum"` verifies sums of the outputs of one of the model's matmuls.
    - `"recompute"` computes part of that matmul again, on other multiply-add units of the device.
    - `"weights"` makes sure, after the update, that every trained weight is finite.

    An alarm about the arithmetic comes before the step's update, so if `on_alarm` raises an error,
    the weights stay as they were. `"weights"` and the statistics can alarm only after the update. A
    detector that has had nothing to look at in the first three steps warns, and says why.

    Args:
        model: The model, compiled or not.
        optimizer: One optimizer or a list of them, whose steps number the alarms. Without one, each
            outermost call of the model or of a part of it is a step, and only forward matmuls are
            checked.
        detectors: One detector or a list of them. Each is the name of a check, or is a statistic,
            which looks for a change in a signal such as the loss. Give a statistic by name (see
            `Detector`) to have it calibrate itself, or as a `Detector` from `calibrate`, which is
            copied. A pair such as `("cusum", "grad_norm")` also chooses the signal that it watches:
            `"moment_mean"` or `"moment_max"` (the mean or the largest magnitude of Adam's first
            moment, or of SGD's momentum), `"grad_norm"` (after any clipping), or `"loss"` (which
            you pass to `Monitor.observe`).
        on_alarm: Is called with each `Alarm`. Without it, each detector warns on its first alarm.
        seed: Chooses which matmuls are checked. Torch's generators are not used.
        first_step: The number of the first step, for a resumed run.

    Returns:
        A `Monitor`, which is already attached. Call its `close`, or use it in a `with` block.

    Raises:
        StuckatError: An argument is invalid, a detector or a signal is unknown, or a detector needs
            an optimizer or a linear layer and there is none.

    For example::

        with stuckat.detect.watch(model, optimizer, on_alarm=print) as monitor:
            train(model, optimizer)
        print(len(monitor.alarms), "alarms")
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
