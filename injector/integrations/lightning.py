"""The callback that injects faults under Lightning's `Trainer`.

Importing this module needs `lightning`, so `stuckat` loads it only on first use.
"""

from typing import Any

from stuckat.core.extras import require_extra
from stuckat.injector.integrations.callback import InjectionDuringTraining
from stuckat.intercept.lightning_steps import LightningSteps

require_extra("lightning", "lightning")

from lightning.pytorch import Callback  # noqa: E402


class LightningInjectionCallback(InjectionDuringTraining, LightningSteps, Callback):
    """Keeps faults in the model during `trainer.fit()`. Pass it in the `Trainer`'s `callbacks`.

    Steps count from 0, and one ends when every optimizer has stepped. A resumed run carries on from
    its checkpoint's step, which is saved under the key `stuckat_steps`. An evaluation that runs
    while a permanent fault is active is corrupted too. The faults are taken out when training ends
    or raises an error.

    Args:
        fault: One fault or a list of them, as for `inject`.
        **options: Any of `inject`'s keyword arguments, except `optimizer` and `first_step`.

    Attributes:
        run: The `Injection`, or None until training begins.

    Raises:
        OptionError: If `options` has `model`, `optimizer` or `first_step`, which the trainer
            supplies. The other options are checked when training begins.
    """

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        step, micro_batches = self._step_of(trainer), trainer.accumulate_grad_batches
        self._begin(pl_module, trainer.optimizers or None, step, micro_batches)

    def on_train_batch_end(self, trainer: Any, *_: object, **__: object) -> None:
        if self.run:
            self._catch_up(trainer, self.run)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        # Unlike `close`, this tells the `Injection` of the error, so that it gives no warnings.
        self._exits.__exit__(type(exception), exception, exception.__traceback__)
