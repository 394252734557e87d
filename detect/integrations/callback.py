"""The base class of the callbacks that watch a model under a training library.

A callback is made before the trainer has a model and an optimizer. So this class keeps the options,
and calls `watch` when a subclass reports that training has begun.
"""

import functools
import os
from collections.abc import Callable, Sequence

from torch import nn

from stuckat.detect.alarm import Alarm
from stuckat.detect.checks.budget import DEFAULT_UNITS
from stuckat.detect.checks.names import DEFAULT
from stuckat.detect.monitor import Choice, Monitor
from stuckat.detect.watching import watch
from stuckat.intercept.steps import Optimizers


class WatchDuringTraining:
    """Keeps the options for `watch` until training begins. The subclasses describe each one."""

    def __init__(
        self,
        detectors: Choice | Sequence[Choice] = DEFAULT,
        *,
        on_alarm: Callable[[Alarm], object] | None = None,
        seed: int = 0,
        budget: int | None = None,
        units: int = DEFAULT_UNITS,
        evidence: str | os.PathLike[str] | None = None,
    ) -> None:
        self._watch = functools.partial(
            watch,
            detectors=detectors,
            on_alarm=on_alarm,
            seed=seed,
            budget=budget,
            units=units,
            evidence=evidence,
        )
        self.monitor: Monitor | None = None  # This is set when training begins.

    def close(self) -> None:
        """Stop watching, and detach from the model. `monitor.alarms` can still be read."""
        if self.monitor:
            self.monitor.close()

    def _begin(self, model: nn.Module, optimizer: Optimizers, step: int) -> Monitor:
        """Start watching from `step`, after closing the monitor of any earlier run."""
        self.close()
        self.monitor = self._watch(model, optimizer, first_step=step)
        return self.monitor
