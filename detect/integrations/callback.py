"""What the watching callbacks of every trainer share."""

from collections.abc import Callable, Sequence

from torch import nn

from stuckat.detect.checks.names import DEFAULT
from stuckat.detect.monitor import Alarm, Choice, Monitor, watch
from stuckat.intercept.steps import Optimizers


class WatchDuringTraining:
    def __init__(
        self,
        detectors: Choice | Sequence[Choice] = DEFAULT,
        *,
        on_alarm: Callable[[Alarm], object] | None = None,
        seed: int = 0,
    ) -> None:
        """
        Args:
            detectors: As for `watch`.
            on_alarm: Is called with each `Alarm`. Without it, each detector warns once.
            seed: Chooses which matmuls are checked.
        """
        self._detectors, self._on_alarm, self._seed = detectors, on_alarm, seed
        self.monitor: Monitor | None = None  # once training has begun

    def close(self) -> None:
        """Detach from the model."""
        if self.monitor:
            self.monitor.close()

    def _begin(self, model: nn.Module, optimizer: Optimizers, step: int) -> Monitor:
        self.close()
        self.monitor = watch(
            model,
            optimizer,
            self._detectors,
            on_alarm=self._on_alarm,
            seed=self._seed,
            first_step=step,
        )
        return self.monitor
