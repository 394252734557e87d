"""One run, as a worker is sent it."""

from dataclasses import dataclass
from pathlib import Path

from stuckat.study.spec.settings import Conditions, Training

BRIEF_STEPS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    training: Training
    conditions: Conditions  # without a fault, for a twin
    text: Path  # the windows of the built-in GPT-2
    twin: Path  # the folder of the clean twin's weights and checkpoints
    saves: tuple[int, ...] | None = None  # for that twin itself: the steps to checkpoint before
    nudge: int | None = None  # the seed of a move of every weight by one ulp
    watched: bool = False  # it logs what the detectors need
    alone: bool = False  # a clean run of another seed, which has no twin and is none
    brief: bool = False  # it ends after `BRIEF_STEPS`, with an evaluation
    provoking: bool = False  # it makes the weights NaN, unless the function asks for the NaN check
    databases: tuple[Path, ...] = ()
    source: str | None = None  # the digest that the user's function had when the study began
    launch: str = ""  # new for each `study run`, which a cluster's worker and its caches outlive

    def checkpoint(self, step: int) -> Path:
        return self.twin / f"before-{step}.safetensors"

    def weights(self, step: int) -> Path:
        return self.twin / f"after-{step}.safetensors"

    def saved_files(self) -> list[Path]:
        """List what a clean twin leaves for the other runs."""
        steps = self.training.evaluated_steps
        return [*map(self.checkpoint, self.saves or ()), *map(self.weights, steps)]
