"""Injecting under Hugging Face's `Trainer`."""

from typing import Any

from stuckat.core.extras import require_extra
from stuckat.injector.integrations.callback import InjectionDuringTraining

require_extra("study", "transformers")

from transformers import TrainerCallback  # noqa: E402


class InjectionCallback(InjectionDuringTraining, TrainerCallback):
    """Keeps faults in the model during `trainer.train()`. A step is the trainer's own, so a resumed
    run carries on. If training raises, call `close`."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._begin(parts["model"], parts["optimizer"], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        while self.run and self.run.step < state.global_step:
            self.run.skip_step()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self.close()
