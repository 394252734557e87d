"""Watching under Hugging Face's `Trainer`."""

from contextlib import ExitStack
from typing import Any

from stuckat.core.extras import require_extra
from stuckat.detect.integrations.callback import WatchDuringTraining
from stuckat.detect.monitor import Monitor
from stuckat.intercept.attachment import attach
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.layers import unwrapped

require_extra("study", "transformers")

from transformers import TrainerCallback  # noqa: E402


class _LossReader(Handler):
    """The trainer shows its callbacks no loss, so it is taken from what the model returns."""

    stage, is_idle = Stage.OBSERVE, True

    def __init__(self, model: Any, monitor: Monitor) -> None:
        self._model, self._monitor = model, monitor

    def end_call(self, output: Any) -> None:
        if self._model.training and isinstance(output, dict) and "loss" in output:
            self._monitor.observe(output["loss"].detach().mean())


class WatchCallback(WatchDuringTraining, TrainerCallback):
    """Does `watch` during `trainer.train()`, where a step's number is `global_step` as it begins:
    one less than in the trainer's log. The loss is the model's, for the last micro-batch. If
    training raises, call `close`."""

    _reading: ExitStack | None = None

    def close(self) -> None:
        """Detach from the model."""
        if self._reading:
            self._reading.close()
        super().close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        model = unwrapped(parts["model"])
        monitor = self._begin(model, parts["optimizer"], state.global_step)
        self._reading = ExitStack()
        self._reading.enter_context(attach(model, _LossReader(model, monitor)))

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        while self.monitor and self.monitor.step < state.global_step:
            self.monitor.skip_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.close()
