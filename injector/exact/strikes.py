"""Draws the one operation of an active step in which a transient fault acts: its *strike*.

Each operation of the faulty unit, within the fault's layers and phases, should be equally likely.
But a matmul must be corrupted before the later ones are known. So a matmul with n operations is
struck with the chance n / (n + rest), unless an earlier one was, where `forecast.py` supplies the
rest. A true forecast makes the draw uniform. One that is too low still strikes exactly once. Only
if it ends with matmuls that never come can a step pass without a strike, which is then reported.

Each matmul has its own random numbers. So two forecasts that are close nearly always choose the
same strike, as a resumed run needs: its first step has no earlier one to go by.
"""

import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from stuckat.core.seeds import uniform_list
from stuckat.core.trace import FORWARD, OPTIMIZER
from stuckat.injector.exact.forecast import (
    CountedForecast,
    Forecast,
    Name,
    Work,
    is_first_pass,
)
from stuckat.injector.exact.model_forecast import ModelForecast
from stuckat.injector.executions import ExecutionCounter, ModelCall
from stuckat.injector.site import FaultSite
from stuckat.intercept.layers import Layer, find_layers
from stuckat.intercept.matmuls import Matmul
from stuckat.intercept.steps import StepCounter


@dataclass(slots=True)
class _Step:
    """One step that is active, or is counted because the next one is.

    Attributes:
        number: Its number.
        call: Without an optimizer, the call that it consists of.
        is_waiting: It is active, and has not been struck yet.
        forecast: Is set while it waits, from its first matmul on.
        is_estimated: There was no earlier step to go by.
        is_whole: No matmul was hidden from it, so that the next step can go by it.
        works: Its matmuls so far.
        strike: The matmul that was struck.
        passes: How many forward passes have begun after a backward pass.
        in_backward: Its latest matmul was no part of a forward pass.
        executions: Names its matmuls within each pass.
    """

    number: int
    call: ModelCall | None
    is_waiting: bool
    forecast: Forecast | None = None
    is_estimated: bool = False
    is_whole: bool = True
    works: dict[Name, Work] = field(default_factory=dict)
    strike: Name | None = None
    passes: int = 0
    in_backward: bool = False
    executions: ExecutionCounter = field(default_factory=ExecutionCounter)


class Strikes:
    """Follows the steps of one transient fault.

    Args:
        config: The fault and its options.
        steps: Counts the model's steps.
        count: Counts a matmul's operations in a step. It gives 0 outside the fault's layers and
            phases.
        stream: A name for the fault at its place, which selects the random numbers.

    Attributes:
        passes_per_step: The number of micro-batches in a step, where a trainer tells it.
    """

    def __init__(
        self, config: FaultSite, steps: StepCounter, count: Callable[[int, Work], int], stream: str
    ) -> None:
        self._config, self._steps, self._count, self._stream = config, steps, count, stream
        self.passes_per_step = 1
        self._step: _Step | None = None
        self._earlier: _Step | None = None
        self._active_steps = self._missed_steps = 0
        self._resumed_differently = False
        self._lock = threading.Lock()  # Autograd has a thread for each GPU.

    def _enter(self, call: ModelCall) -> _Step:
        """Return the running step, and begin it if need be."""
        number = self._steps.step
        if self._step is None or self._step.number != number:
            is_active = self._config.draws(number) is not None
            self._active_steps += is_active
            step = _Step(number, None if self._steps.optimizers else call, is_active)
            self._earlier, self._step = self._step, step
        return self._step

    def _layers_of(self, step: _Step) -> list[Layer]:
        layers = find_layers(self._steps.model, None, among="all")
        if step.call is None or step.call.module is None:
            return layers
        called = set(map(id, step.call.module.modules()))
        return [layer for layer in layers if id(layer.module) in called]

    def _forecast_for(self, step: _Step) -> Forecast:
        def count(work: Work) -> int:
            return self._count(step.number, work)

        earlier, phases = self._earlier, self._config.phase
        is_alike = earlier and (earlier.number + 1, earlier.call) == (step.number, step.call)
        if earlier and is_alike and earlier.is_whole and earlier.works:
            return CountedForecast(earlier.works, count)
        step.is_estimated = True
        # Without an optimizer, gradients are often on although no backward pass follows.
        has_backward = step.call is None or (phases is not None and FORWARD not in phases)
        later_passes = max(self.passes_per_step - 1 - step.passes, 0)
        return ModelForecast(
            self._layers_of(step), count, has_backward=has_backward, later_passes=later_passes
        )

    def _draw(self, step: int, name: Name, operations: int, rest: int) -> int | None:
        """Draw whether a matmul is struck, and if so give the number of the operation."""
        purpose = f"{self._stream} step {step} pass {name[0]} {name[1]}"
        chance, pick = uniform_list(self._config.seed, purpose, 2)
        return int(pick * operations) if chance * (operations + rest) < operations else None

    def see(self, call: ModelCall, kind: str, work: Work, matmul: Matmul) -> int | None:
        """Hear of a matmul of the running step, in any layer and phase.

        Args:
            call: The model's latest call.
            kind: The kind of the execution.
            work: The matmul's layer, phase and sizes.
            matmul: The matmul.

        Returns:
            If it is struck, the number of the operation among those of the faulty unit in it.
        """
        with self._lock:
            return self._see(self._enter(call), kind, work, matmul)

    def _see(self, step: _Step, kind: str, work: Work, matmul: Matmul) -> int | None:
        execution = step.executions.next(step.passes, kind, work.layer, work.phase)
        if step.in_backward and is_first_pass(execution):
            step.passes += 1
            execution = step.executions.next(step.passes, kind, work.layer, work.phase)
            if step.is_estimated:
                step.forecast = None
        step.in_backward = not is_first_pass(execution) and work.phase != OPTIMIZER
        name = step.passes, execution
        step.works[name] = work
        if not step.is_waiting:
            return None
        step.forecast = step.forecast or self._forecast_for(step)
        rest = step.forecast.after(name, work, matmul)
        operation = self._draw(step.number, name, self._count(step.number, work), rest)
        if operation is not None:
            step.strike, step.is_waiting, step.forecast = name, False, None
        return operation

    def note_hidden_matmuls(self, call: ModelCall) -> None:
        """Hear that an inactive step has hidden matmuls, which an active one may show."""
        self._enter(call).is_whole = False

    def _strike_if_counted(self, step: _Step) -> Name | None:
        """Give the matmul that a true forecast would have struck in a step that has ended."""
        counts = {name: self._count(step.number, work) for name, work in step.works.items()}
        rest = sum(counts.values())
        for name, operations in counts.items():
            rest -= operations
            if self._draw(step.number, name, operations, rest) is not None:
                return name
        return None

    def end_step(self) -> int | None:
        """End the latest step, and give its number if it was active but nothing was struck."""
        if (step := self._step) is None:
            return None
        if step.is_estimated and step.number == self._steps.first_step > 0:
            step.is_estimated = False
            self._resumed_differently = self._strike_if_counted(step) != step.strike
        if not step.is_waiting:
            return None
        step.is_waiting, step.forecast = False, None
        self._missed_steps += any(self._count(step.number, work) for work in step.works.values())
        return step.number

    def problems(self) -> Iterator[str]:
        """Yield the text of a warning for each way in which the strikes were not as asked."""
        if self._missed_steps:
            yield (
                f"struck nothing in {self._missed_steps:,} of its {self._active_steps:,} active "
                "steps, because it drew a matmul that was expected but did not run; choose a layer "
                "and a phase that every step has"
            )
        if self._resumed_differently:
            yield (
                f"struck step {self._steps.first_step} elsewhere than an uninterrupted run would, "
                "because it had no earlier step to count; resume a step earlier, or at a step in "
                "which it is not active"
            )
