"""The `Monitor`, which runs the detectors that `watch` has attached to a model.

There are two kinds of detector. A *check* verifies a matmul's arithmetic (`checks/schedule.py`) or
the weights. A *statistic* (`statistics/detector.py`) looks for a change in a *signal*, which is one
number for each step, such as the loss. `watch`, in `watching.py`, lists the checks and signals.

Before each update by the optimizer, a `Monitor` collects the scores of the checks on the
arithmetic. After the update it checks the weights, and gives each statistic its signal's value. A
score above its threshold becomes an `Alarm`.
"""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ParamSpec, Self, SupportsFloat

from torch import Tensor

from stuckat.core.errors import OptionError, StuckatError, unknown_name_error
from stuckat.core.workers.ranks import rank_and_world
from stuckat.detect.alarm import Alarm
from stuckat.detect.checks.budget import Budget
from stuckat.detect.checks.checkpointing import CheckpointComparison
from stuckat.detect.checks.findings import Finding
from stuckat.detect.checks.names import ALL_CHECKS, CHECKPOINTING, CHECKS, DEFAULT, RERUN, WEIGHTS
from stuckat.detect.checks.rerun import Loss, Rerun
from stuckat.detect.checks.schedule import Checks
from stuckat.detect.checks.weights import WeightsCheck
from stuckat.detect.evidence.saving import save_evidence
from stuckat.detect.statistics.detector import NAMES, SIGNAL_OF, Detector
from stuckat.detect.statistics.signals import SIGNALS
from stuckat.intercept.dispatch import bypass_interception
from stuckat.intercept.handler import Handler
from stuckat.intercept.steps import StepCounter

VERSION = 1  # The version of the format of `Monitor.state_dict`.
_MAX_ALARMS = 1000  # A monitor stores no more than this, so that its memory is bounded.
_MAX_EVIDENCE_FILES = 20  # A stuck gate alarms in every step, and must not fill the disk.
LOSS = "loss"
# Warn if the optimizer has not stepped after this many calls, which is more than any gradient
# accumulation takes.
_CALLS_BEFORE_WARNING = 1000
# Warn of a detector that has had nothing to look at after this many steps.
_STEPS_BEFORE_WARNING = 3

# One entry of `watch`'s `detectors`: a name, a `Detector`, or a pair of either and a signal's name.
Choice = str | Detector | tuple[str | Detector, str]
_Arguments = ParamSpec("_Arguments")


def _prepare_statistic(choice: object, first_step: int) -> tuple[Detector, str]:
    """Return a fresh copy of the chosen detector, moved on to `first_step`, and its signal."""
    detector, signal = choice if isinstance(choice, tuple) and len(choice) == 2 else (choice, None)
    if isinstance(detector, str):
        if detector not in NAMES:
            raise unknown_name_error("detector", detector, [*ALL_CHECKS, *NAMES])
        detector = Detector(detector)
    if not isinstance(detector, Detector):
        raise OptionError(f"a detector is a name or a Detector, not {type(detector).__name__}")
    signal = signal or SIGNAL_OF[detector.name]
    if signal not in (*SIGNALS, LOSS):
        raise unknown_name_error("signal", str(signal), [*SIGNALS, LOSS])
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
        budget: Budget,
        evidence: Path | None,
        rerun_every: int | None,
    ) -> None:
        self._steps, self._on_alarm, self._budget = steps, on_alarm, budget
        self._evidence, self._evidence_files = evidence, 0
        self._check_names = [name for name in CHECKS if name in choices]
        self._weights = self._comparison = self._rerun = None
        if WEIGHTS in choices and steps.optimizers:
            self._weights = WeightsCheck(steps.model, steps.optimizers)
        if CHECKPOINTING in choices and steps.optimizers:
            self._comparison = CheckpointComparison(steps.model)
        if RERUN in choices and steps.optimizers:
            self._rerun = Rerun(steps.model, steps.optimizers, rerun_every, seed)
        # The default is for models with and without activation checkpointing.
        self._expects_recomputation = tuple(choices) != DEFAULT
        self._statistics = [
            _prepare_statistic(choice, steps.first_step)
            for choice in choices
            if choice not in ALL_CHECKS
        ]
        for detector, signal in self._statistics:
            if signal != LOSS and not steps.optimizers:
                raise OptionError(f"{detector.name} watches {signal}, which needs the optimizer")
        self._checks = Checks(
            steps.model,
            self._check_names,
            seed,
            budget,
            self._after_call,
            in_inference=not steps.optimizers,
            keeps_evidence=evidence is not None,
        )
        self._alarms: list[Alarm] = []
        self._calls = 0
        self._probe_has_failed = False  # in this step
        self._warned: set[str] = set()  # The detectors that have shown an alarm as a warning.
        self._loss: Tensor | float | None = None
        self._seen: set[str] = set()  # The signals that had a value.
        self._warned_idle: set[str] = set()  # The detectors that were reported as idle.
        self._has_updated = False
        self._step_is_scored = False  # Whether the statistics have had this step's values.
        steps.on_step = self._end_step
        # Alarms come before the update. So if `on_alarm` raises an error, the wrong gradients never
        # reach the weights.
        steps.before_update = self._before_update
        self._exits: ExitStack | None = ExitStack()
        handlers: list[Handler] = [self._checks] if self._check_names else []
        handlers += [self._comparison] if self._comparison else []
        self._exits.enter_context(steps.attached(*handlers))
        if steps.optimizers:
            self._restart_checks()

    @property
    def step(self) -> int:
        """The number of the running step, counted from `watch`'s `first_step`."""
        return self._steps.step

    @property
    def alarms(self) -> tuple[Alarm, ...]:
        """The first 1,000 alarms, in order. `on_alarm` also gets all the later ones."""
        return tuple(self._alarms)

    def forward_backward(
        self,
        function: Callable[_Arguments, Loss],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Loss:
        """Run a forward and backward pass, and let the check `"rerun"` run it a second time.

        The gradients, the model's buffers and the global random generators of torch, Python and
        NumPy end as the first pass left them. In distributed training, every rank must make the
        same calls, since the ranks agree in each on whether to run the pass again.

        Args:
            function: Computes the loss, calls `backward` and returns the loss. It may be called
                twice, so it must not fetch data, log, or step the optimizer. With gradient
                accumulation, it may run one micro-batch or all of them.
            *args: Its arguments, such as the batch.
            **kwargs: Its keyword arguments.

        Returns:
            What the first call of `function` returned.

        Raises:
            StuckatError: The function stepped the optimizer, or left no gradient.

        For example::

            def backward(batch):
                loss = model(batch).loss
                loss.backward()
                return loss

            optimizer.zero_grad()
            loss = monitor.forward_backward(backward, batch)
            optimizer.step()
        """
        one_pass = functools.partial(function, *args, **kwargs)
        if self._rerun is None or self._exits is None:
            return one_pass()
        loss = self._rerun.run(one_pass, lambda: self.step)
        self._report_check_alarms()
        return loss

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
        self._findings()  # Discard any from before the checkpoint was loaded.
        if self._exits:
            self._restart_checks()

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
            if not self._checks.rounds:
                why = "the budget is so small that no step has had checks yet"
            elif name == "probe":
                why = "the model that was passed to watch has not been called"
            else:
                why = self._checks.why_unchecked or "the model has run no matmul"
            yield name, f"never ran: {why}"
        if self._expects_recomputation and self._comparison and not self._comparison.has_recomputed:
            yield CHECKPOINTING, "never ran: no matmul was recomputed in a backward pass"
        if self._rerun and not self._rerun.calls:
            yield RERUN, "never ran: give each forward and backward pass to forward_backward"
        if self._weights and self._has_updated and not self._weights.has_run:
            yield WEIGHTS, "never ran: no trainable weight was found in the optimizer"
        for detector, signal in self._statistics:
            if signal == LOSS and signal not in self._seen:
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
        self,
        step: int,
        name: str,
        layer: str | None,
        score: float,
        limit: float = 1.0,
        evidence: str | None = None,
    ) -> Alarm:
        rank, _ = rank_and_world()
        return Alarm(
            step=step,
            rank=rank,
            detector=name,
            layer=layer,
            score=score,
            threshold=limit,
            evidence=evidence,
        )

    def _has_had_a_round(self) -> bool:
        """Tell whether the checks on the arithmetic, if there are any, have had a chance to run."""
        # In a server, the first calls may all be running still.
        has_returned = bool(self._steps.optimizers) or self._calls >= _STEPS_BEFORE_WARNING
        return not self._check_names or (self._checks.rounds > 0 and has_returned)

    def _restart_checks(self) -> None:
        """Begin the running step's checks at a time when the step counter has not advanced."""
        self._begin_checks()
        self._steps.wake_handlers()

    def _begin_checks(self) -> None:
        self._probe_has_failed = False
        self._checks.begin(self.step)
        if self._comparison:
            self._comparison.begin()

    def _findings(self) -> list[tuple[Finding, float]]:
        """Remove and return what the checks on the arithmetic have found, with the scores."""
        checks = (self._checks, self._comparison, self._rerun)
        return [finding for check in checks if check for finding in check.take()]

    def _check_alarms(self, step: int) -> list[Alarm]:
        """Collect the arithmetic checks' scores, and return an alarm for each score above 1."""
        alarms = []
        for finding, score in self._findings():
            if score > 1:
                self._probe_has_failed |= finding.check == "probe"
                path = self._save_evidence(finding, step, score)
                alarms.append(self._new_alarm(step, finding.check, finding.layer, score, 1.0, path))
        return alarms

    def _save_evidence(self, finding: Finding, step: int, score: float) -> str | None:
        """Save what a check computed, if that is wanted, and return the file's path."""
        if (
            not self._evidence
            or not finding.computed
            or self._evidence_files >= _MAX_EVIDENCE_FILES
        ):
            return None
        self._evidence_files += 1
        try:
            with bypass_interception():
                path = save_evidence(
                    self._evidence,
                    finding.computed,
                    step=step,
                    rank=rank_and_world()[0],
                    check=finding.check,
                    layer=finding.layer,
                    phase=finding.phase,
                    score=score,
                )
        except (OSError, StuckatError) as error:  # A full disk must not cost the alarm itself.
            warnings.warn(f"stuckat could not save an alarm's evidence: {error}", stacklevel=1)
            return None
        return str(path)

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

    def _before_update(self) -> None:
        self._report_check_alarms()
        if not self._probe_has_failed:
            self._checks.probe_at_nan(self._steps.optimizers)
            self._report_check_alarms()

    def _report_check_alarms(self) -> None:
        try:
            self._report(self._check_alarms(self.step))
        except BaseException:
            # `on_alarm` stopped this step. If the caller repeats the step, check it again.
            self._restart_checks()
            raise

    def _signal_value(self, signal: str) -> float | None:
        if signal == LOSS:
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
        if not self._weights or not self._steps.updated:
            return []
        # Only the checks on the arithmetic measure the model's work.
        most = self._budget.weights_to_read(self._checks.step_work) if self._check_names else None
        broken = self._weights.newly_broken(step, most)
        if broken is None:
            return []
        return [self._new_alarm(step, WEIGHTS, self._weights.layer_of(broken), math.inf)]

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
        self._begin_checks()
        self._report(alarms)
        if steps_ended >= _STEPS_BEFORE_WARNING and self._has_had_a_round():
            self._warn_of_idle_detectors()
