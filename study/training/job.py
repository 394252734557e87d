"""`Job`: all that a worker needs to train one run, with a fault or without.

The *clean twin* is the training without any fault, which saves the checkpoints that most other runs
resume from. `run/campaign.py` makes its job, and `run/twins.py` and `run/dispatch.py` derive the
other jobs from that one. `TrainingRun` carries a job out.
"""

from dataclasses import dataclass
from pathlib import Path

from stuckat.study.spec.settings import Conditions, Detect, Training

BRIEF_STEPS = 3


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One run to train. By default it resumes from the clean twin at step `conditions.start`.

    Attributes:
        training: What is trained.
        conditions: The format, the first step, and the fault if there is one.
        text: The file of token windows that the built-in GPT-2 trains on.
        checkpoint_folder: Where the clean twin's checkpoints and evaluated weights are.
        checkpoint_steps: The steps before which to save a checkpoint. It is None for every job
            but the clean twin's.
        has_transients: Whether any run that shares the clean twin has a transient fault. Such a
            run resumes one step early, so that the injector can count a whole step's operations
            before it draws one. The clean twin then saves those checkpoints too.
        nudge_seed: If set, every weight is first moved up or down by one ulp, in directions that
            this seed draws. Such a run, a *nudged twin*, measures rounding noise.
        detect: How the study scores the detectors, if it does.
        logs_detectors: Whether to log the detectors' signals in each step.
        standalone: Whether the run starts from step 0 and is not compared with the clean twin. The
            runs that calibrate the detectors are standalone.
        brief: Whether the run ends after `BRIEF_STEPS` steps, with an evaluation.
        forces_nan: Whether to fill the weights with NaN in the last step, if the function has not
            read `run.nan_check` by then.
        databases: The folders of the user's databases, where the fault is looked up.
        function_digest: The digest that the user's function had when the study began.
        launch_id: A random string that is new for each `stuckat study run`. A cluster's worker
            outlives a study, and uses this to tell when its caches are out of date.
    """

    training: Training
    conditions: Conditions
    text: Path
    checkpoint_folder: Path
    checkpoint_steps: tuple[int, ...] | None = None
    has_transients: bool = False
    nudge_seed: int | None = None
    detect: Detect | None = None
    logs_detectors: bool = False
    standalone: bool = False
    brief: bool = False
    forces_nan: bool = False
    databases: tuple[Path, ...] = ()
    function_digest: str | None = None
    launch_id: str = ""

    @property
    def saved_steps(self) -> list[int]:
        """The steps before which this job saves a checkpoint."""
        starts = set(self.checkpoint_steps or ())
        return sorted(starts | {start - 1 for start in starts if start and self.has_transients})

    def checkpoint(self, step: int) -> Path:
        """Return the file of the clean twin's whole state before a step."""
        return self.checkpoint_folder / f"before-{step}.safetensors"

    def weights(self, step: int) -> Path:
        """Return the file of the clean twin's weights after an evaluated step."""
        return self.checkpoint_folder / f"after-{step}.safetensors"

    def saved_files(self) -> list[Path]:
        """List the files that the clean twin saves for the other runs."""
        checkpoints = [self.checkpoint(step) for step in self.saved_steps]
        return checkpoints + [self.weights(step) for step in self.training.evaluated_steps]
