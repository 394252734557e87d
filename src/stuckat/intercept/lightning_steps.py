"""Step numbers under Lightning, for the callbacks that inject and that watch."""

from typing import Any, Protocol


class _Counting(Protocol):
    @property
    def step(self) -> int: ...

    def skip_step(self) -> None: ...


class LightningSteps:
    """Lets a Lightning callback number steps across checkpoints. Lightning's `global_step` adds up
    the steps of all optimizers, and gives ours only if they step equally often."""

    _KEY = "stuckat_steps"
    _latest = (0, 0)  # a `global_step`, and our step at that time

    def _step_of(self, trainer: Any) -> int:
        global_step, step = self._latest
        if trainer.global_step < global_step:  # this is another run
            global_step, step = self._latest = (0, 0)
        return step + int(trainer.global_step - global_step) // max(len(trainer.optimizers), 1)

    def _catch_up(self, trainer: Any, run: _Counting) -> None:
        """Count the steps in which Lightning did not call the optimizer."""
        while run.step < self._step_of(trainer):
            run.skip_step()
        self._latest = trainer.global_step, run.step

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[self._KEY] = self._latest

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._latest = checkpoint.get(self._KEY, (0, 0))
