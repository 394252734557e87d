"""Injecting under Lightning's `Trainer`."""

from typing import Any

from stuckat.core.extras import require_extra
from stuckat.injector.integrations.callback import InjectionDuringTraining
from stuckat.intercept.lightning_steps import LightningSteps

require_extra("lightning", "lightning")

from lightning.pytorch import Callback  # noqa: E402


class LightningInjectionCallback(InjectionDuringTraining, LightningSteps, Callback):
    """Keeps faults in the model during `trainer.fit()`. A step ends when each optimizer has
    stepped, and a resumed run carries on from its checkpoint's step."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(pl_module, trainer.optimizers or None, self._step_of(trainer))

    def on_train_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if self.run:
            self._catch_up(trainer, self.run)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._exits.__exit__(type(exception), exception, exception.__traceback__)
