"""`WatchCallback`, which runs `watch` under Hugging Face's `Trainer`.

The callback attaches a `Monitor` when training begins, and passes each loss to it. It also keeps
the monitor's step number in line with the trainer's.
"""

from contextlib import ExitStack
from typing import Any

from stuckat.core.extras import require_extra
from stuckat.detect.integrations.callback import WatchDuringTraining
from stuckat.detect.monitor import Monitor
from stuckat.intercept.attachment import attach
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.layers import unwrapped

require_extra("study", "transformers")

from transformers import TrainerCallback  # noqa: E402


class _LossReader(Handler):
    """Listens to the model's calls and gives their loss to the monitor. Callbacks get no loss."""

    stage, is_idle = HandlerOrder.OBSERVE, True

    def __init__(self, model: Any, monitor: Monitor) -> None:
        self._model, self._monitor = model, monitor

    def end_call(self, output: Any) -> None:
        if self._model.training and isinstance(output, dict) and "loss" in output:
            self._monitor.observe(output["loss"].detach().mean())


class WatchCallback(WatchDuringTraining, TrainerCallback):
    """A callback that runs `watch` on the model during Hugging Face's `trainer.train()`.

    A step's number is the trainer's `global_step` when the step begins, which is one less than the
    number in the trainer's log. The count carries on when a run is resumed. The loss that
    statistics see is the one that the model returns for the step's last micro-batch. If training
    raises an error, call `close`.

    Args:
        detectors: The checks and statistics to run. The choices and the default are `watch`'s.
        on_alarm: Is called with each `Alarm`. Without it, each detector warns once.
        seed: Chooses which matmuls are checked. Torch's generators are not used.
        budget: The multiply-adds that the checks may use in a step, as for `watch`.
        units: The most multiply-add units that the device may have, as for `watch`.
        evidence: A folder in which alarms save their evidence, as for `watch`.

    Attributes:
        monitor: The `Monitor`, which holds the alarms. It is None until training begins.

    For example::

        watching = stuckat.detect.WatchCallback(on_alarm=print)
        Trainer(model, args, train_dataset=data, callbacks=[watching]).train()
    """

    _loss_reader: ExitStack | None = None

    def close(self) -> None:
        """Stop watching, and detach from the model. `monitor.alarms` can still be read."""
        if self._loss_reader:
            self._loss_reader.close()
        super().close()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model = unwrapped(kwargs["model"])
        monitor = self._begin(model, kwargs["optimizer"], state.global_step)
        self._loss_reader = ExitStack()
        self._loss_reader.enter_context(attach(model, _LossReader(model, monitor)))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Count any step in which the trainer did not call the optimizer.
        while self.monitor and self.monitor.step < state.global_step:
            self.monitor.skip_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()
