"""`LightningWatchCallback`, which runs `watch` under Lightning's `Trainer`.

The callback attaches a `Monitor` when training starts, and passes each loss to it. It also keeps
the monitor's step number in line with the trainer's.
"""

from typing import Any

from torch import Tensor

from stuckat.core.extras import require_extra
from stuckat.detect.integrations.callback import WatchDuringTraining
from stuckat.intercept.lightning_steps import LightningSteps

require_extra("lightning", "lightning")

from lightning.pytorch import Callback  # noqa: E402


class LightningWatchCallback(WatchDuringTraining, LightningSteps, Callback):
    """A callback that runs `watch` on the model during Lightning's `trainer.fit()`.

    A step ends when every optimizer has stepped. Steps count from 0 and carry on when a run is
    resumed; for that, checkpoints gain the key `stuckat_steps`. The loss that statistics see is the
    one on which Lightning last called `backward`, with any loss scale removed.

    Args:
        detectors: The checks and statistics to run. The choices and the default are `watch`'s.
        on_alarm: Is called with each `Alarm`. Without it, each detector warns once.
        seed: Chooses which matmuls are checked. Torch's generators are not used.
        budget: The multiply-adds that the checks may use in a step, as for `watch`.
        units: The most multiply-add units that the device may have, as for `watch`.
        evidence: A folder in which alarms save their evidence, as for `watch`.

    Attributes:
        monitor: The `Monitor`, which holds the alarms. It is None until training starts.

    For example::

        watching = stuckat.detect.LightningWatchCallback(on_alarm=print)
        Trainer(callbacks=[watching]).fit(model, data)
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(pl_module, trainer.optimizers or None, self._step_of(trainer))

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Tensor) -> None:
        if self.monitor:
            scaler = getattr(trainer.precision_plugin, "scaler", None)
            self.monitor.observe(loss.detach() / (scaler.get_scale() if scaler else 1))

    def on_train_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if self.monitor:
            self._catch_up(trainer, self.monitor)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self.monitor:
            self.monitor.__exit__(type(exception), exception, exception.__traceback__)
