"""Keeping our step numbers in line with Lightning's trainer, also across checkpoints.

stuckat counts one step when each optimizer has stepped, whereas Lightning counts one for each
optimizer. The Lightning callbacks of the injector and of the detectors both inherit from
`LightningSteps`.
"""

from typing import Any, Protocol


class _CountsSteps(Protocol):
    """An `Injection` from `inject`, or a `Monitor` from `watch`."""

    @property
    def step(self) -> int: ...

    def skip_step(self) -> None: ...


class LightningSteps:
    """A mixin that lets a Lightning callback go on with the right step after a checkpoint.

    Lightning's `global_step` adds up the steps of all optimizers, so it gives our step only if the
    optimizers step equally often. The mixin therefore stores both numbers in each checkpoint.
    """

    _KEY = "stuckat_steps"
    _latest = (0, 0)  # a `global_step`, and our step at that time

    def _step_of(self, trainer: Any) -> int:
        """Give our step: the last known one, plus the trainer's progress since then."""
        global_step, step = self._latest
        if trainer.global_step < global_step:  # The callback has joined a new run.
            global_step, step = self._latest = (0, 0)
        return step + int(trainer.global_step - global_step) // max(len(trainer.optimizers), 1)

    def _catch_up(self, trainer: Any, run: _CountsSteps) -> None:
        """Count the steps in which Lightning did not call the optimizer."""
        while run.step < self._step_of(trainer):
            run.skip_step()
        self._latest = trainer.global_step, run.step

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Store our step in the checkpoint that Lightning is about to write."""
        checkpoint[self._KEY] = self._latest

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Restore our step from a checkpoint, which may have been saved without this callback."""
        self._latest = checkpoint.get(self._KEY, (0, 0))
