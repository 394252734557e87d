"""Watching under Lightning's `Trainer`."""

from typing import Any

from torch import Tensor

from stuckat.core.extras import require_extra
from stuckat.detect.integrations.callback import WatchDuringTraining
from stuckat.intercept.lightning_steps import LightningSteps

require_extra("lightning", "lightning")

from lightning.pytorch import Callback  # noqa: E402


class LightningWatchCallback(WatchDuringTraining, LightningSteps, Callback):
    """Does `watch` during `trainer.fit()`. A step ends when each optimizer has stepped. The loss is
    the one that Lightning last called `backward` on, without any loss scale."""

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
