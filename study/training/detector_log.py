"""Log, in each step of a run, the numbers that every detector would look at.

`TrainingRun` uses this when a study scores the detectors. No alarm is raised here:
`analysis/scorecard.py` later applies the detectors to the logged numbers, so that one training run
serves them all.
"""

import contextlib
import time
from collections import defaultdict

import torch
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.detect.checks.budget import budget_of
from stuckat.detect.checks.names import CHECKS
from stuckat.detect.checks.schedule import Checks
from stuckat.detect.statistics.signals import SIGNALS
from stuckat.intercept.attachment import attach
from stuckat.study.training.results import MOMENTS, STEP_TIME


class DetectorLog:
    """Runs every arithmetic check on a model's matmuls, and reads its optimizer's first moments.

    It also times both.

    Args:
        model: The model to check. It stays attached until `close`.
        optimizer: The optimizer whose moments are read after each update.
        seed: Chooses which matmuls are checked.
    """

    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, seed: int) -> None:
        self._checks, self._optimizer = Checks(model, CHECKS, seed, budget_of()), optimizer
        self._seconds: dict[str, float] = defaultdict(float)
        self._step_began = 0.0
        self._exits = contextlib.ExitStack()
        self._attachment = self._exits.enter_context(attach(model, self._checks))

    def begin(self, step: int) -> None:
        """Start the checks and the clock for a step."""
        self._checks.begin(step)
        self._attachment.review_handlers()
        self._step_began = time.perf_counter()

    def end(self, *, updated: bool) -> dict[str, float]:
        """End a step, and return each check's highest score in it.

        If the optimizer `updated` the weights, the result also has the signals in `MOMENTS`.
        """
        self._seconds[STEP_TIME] += time.perf_counter() - self._step_began
        self._checks.end()
        row: dict[str, float] = {}
        for finding, score in self._checks.take():
            row[finding.check] = max(score, row.get(finding.check, 0.0))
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
        without_checks = self._seconds[STEP_TIME] - sum(self._checks.seconds.values())
        return {**self._seconds, **self._checks.seconds, STEP_TIME: without_checks}
