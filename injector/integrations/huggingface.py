"""The callback that injects faults under Hugging Face's `Trainer`.

Importing this module needs `transformers`, so `stuckat` loads it only on first use.
"""

from typing import Any

from stuckat.core.extras import require_extra
from stuckat.injector.integrations.callback import InjectionDuringTraining

require_extra("study", "transformers")

from transformers import TrainerCallback  # noqa: E402


class InjectionCallback(InjectionDuringTraining, TrainerCallback):
    """Keeps faults in the model during `trainer.train()`. Pass it in the `Trainer`'s `callbacks`.

    Steps are the trainer's, but they count from 0, whereas the trainer's log counts from 1. A
    resumed run carries on from its checkpoint's step. An evaluation that runs while a permanent
    fault is active is corrupted too. If training raises an error, call `close` to take the faults
    out.

    Args:
        fault: One fault or a list of them, as for `inject`.
        **options: Any of `inject`'s keyword arguments, except `optimizer` and `first_step`.

    Attributes:
        run: The `Injection`, or None until training begins.

    Raises:
        OptionError: If `options` has `model`, `optimizer` or `first_step`, which the trainer
            supplies. The other options are checked when training begins.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        micro_batches = args.gradient_accumulation_steps
        self._begin(kwargs["model"], kwargs["optimizer"], state.global_step, micro_batches)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The trainer also counts steps in which it did not call the optimizer.
        while self.run and self.run.step < state.global_step:
            self.run.skip_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.close()
