"""Log, in each step of a run, the numbers that every detector would look at.

`TrainingRun` uses this when a study scores the detectors. No alarm is raised here:
`analysis/scorecard.py` later applies the detectors to the logged numbers, so that one training run
serves them all.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words
from stuckat.detect.checks.budget import budget_of
from stuckat.detect.checks.names import CHECKS
from stuckat.detect.checks.rerun import History, Loss, Rerun
from stuckat.detect.checks.schedule import Checks
from stuckat.detect.statistics.signals import SIGNALS
from stuckat.intercept.attachment import attach
from stuckat.study.spec.settings import Detect
from stuckat.study.training.results import MOMENTS, PROBE_AT_NAN, STEP_TIME, WIDER_CHECKS


class DetectorLog:
    """Runs every arithmetic check on a model's matmuls, and reads its optimizer's first moments.

    It also times both.

    Args:
        model: The model to check. It stays attached until `close`.
        optimizer: The optimizer whose moments are read after each update.
        seed: Chooses which matmuls are checked.
        detect: Names the further checks to run.
        history: The losses and gradient norms so far, from which "rerun" tells a suspicious one.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        seed: int,
        detect: Detect,
        history: History,
    ) -> None:
        self._optimizer, self._step, self._rerun = optimizer, 0, None
        # Each entry has the column that its scores go to, or None for the check's own name.
        self._checks: list[tuple[str | None, Checks]] = [
            (None, Checks(model, CHECKS, seed, budget_of()))
        ]
        for column, name in WIDER_CHECKS.items():
            seeds = (random_words(seed, column, getattr(detect, column) or 0) >> 1).tolist()
            self._checks += [(column, Checks(model, [name], other, budget_of())) for other in seeds]
        if detect.rerun_every:
            self._rerun = Rerun(model, [optimizer], detect.rerun_every, seed, history)
        self._row: dict[str, float] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._step_began = 0.0
        self._exits = contextlib.ExitStack()
        handlers = [checks for _, checks in self._checks]
        self._attachment = self._exits.enter_context(attach(model, *handlers))
        self._exits.enter_context(optimizer.register_step_pre_hook(self._before_update))

    def begin(self, step: int) -> None:
        """Start the checks and the clock for a step."""
        self._step, self._row = step, {}
        for _, checks in self._checks:
            checks.begin(step)
        self._attachment.review_handlers()
        self._step_began = time.perf_counter()

    def forward_backward(self, function: Callable[[], Loss]) -> Loss:
        """Run a forward and backward pass, and run it again if the check "rerun" asks for that."""
        if self._rerun is None:
            return function()
        loss = self._rerun.run(function, lambda: self._step)
        for _, score in self._rerun.take():
            for reason in self._rerun.reasons:
                self._keep(reason, score)
        return loss

    def _before_update(self, *_: object) -> None:
        """Run the further probes at a NaN as `watch` does, but log and time them apart."""
        self._collect_scores()
        if self._row.get("probe", 0.0) > 1:
            return
        checks = self._checks[0][1]
        started, probe_seconds = time.perf_counter(), checks.seconds["probe"]
        checks.probe_at_nan([self._optimizer])
        checks.seconds["probe"] = probe_seconds
        checks.seconds[PROBE_AT_NAN] += time.perf_counter() - started
        for _finding, score in checks.take():
            self._keep(PROBE_AT_NAN, score)

    def _collect_scores(self) -> None:
        for column, checks in self._checks:
            for finding, score in checks.take():
                self._keep(column or finding.check, score)

    def _keep(self, column: str, score: float) -> None:
        self._row[column] = max(score, self._row.get(column, 0.0))

    def end(self, *, updated: bool) -> dict[str, float]:
        """End a step, and return each check's highest score in it.

        If the optimizer `updated` the weights, the result also has the signals in `MOMENTS`.
        """
        self._seconds[STEP_TIME] += time.perf_counter() - self._step_began
        if self._rerun and not self._rerun.calls:
            raise OptionError(
                "[detect] has rerun_every, so the training function must give each forward and "
                "backward pass to run.forward_backward"
            )
        for _, checks in self._checks:
            checks.end()
        self._collect_scores()
        row = self._row
        # Only a detector's first alarm is scored, so the costly wider checks then stop.
        self._checks = [entry for entry in self._checks if row.get(entry[0] or "", 0.0) <= 1]
        for name in MOMENTS if updated else ():
            started = time.perf_counter()
            with contextlib.suppress(OptionError):  # The optimizer may keep no moments.
                if (value := SIGNALS[name]([self._optimizer])) is not None:
                    row[name] = value
            self._seconds[name] += time.perf_counter() - started
        return row

    def close(self) -> None:
        """Detach the checks from the model."""
        self._exits.close()

    def seconds(self) -> dict[str, float]:
        """Return the total time of each check and signal, and under `STEP_TIME` of training."""
        in_checks = defaultdict(float, self._rerun.seconds if self._rerun else {})
        for column, checks in self._checks:
            for name, seconds in checks.seconds.items():
                in_checks[column or name] += seconds
        without_checks = self._seconds[STEP_TIME] - sum(in_checks.values())
        return {**self._seconds, **in_checks, STEP_TIME: without_checks}
