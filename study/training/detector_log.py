"""What every detector needs of a study's run, logged step by step for the scorecard."""

import contextlib
import time
from collections import defaultdict

import torch
from torch import nn

from stuckat.core.errors import OptionError
from stuckat.detect.checks.names import CHECKS
from stuckat.detect.checks.schedule import Checks
from stuckat.detect.statistics.signals import SIGNALS
from stuckat.intercept.attachment import attach
from stuckat.study.training.results import MOMENTS, WHOLE_STEP


class Watching:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, seed: int) -> None:
        self._checks, self._optimizer = Checks(model, CHECKS, seed, lambda: None), optimizer
        self._seconds: dict[str, float] = defaultdict(float)
        self._began = 0.0
        self._exits = contextlib.ExitStack()
        self._exits.enter_context(attach(model, self._checks))

    def begin(self, step: int) -> None:
        self._checks.begin(step)
        self._began = time.perf_counter()

    def end(self, *, updated: bool) -> dict[str, float]:
        """Give the step's signals, and each check's highest score."""
        self._seconds[WHOLE_STEP] += time.perf_counter() - self._began
        self._checks.end()
        row: dict[str, float] = {}
        for finding, score in self._checks.take():
            row[finding.check] = max(score, row.get(finding.check, 0.0))
        for name in MOMENTS if updated else ():
            started = time.perf_counter()
            with contextlib.suppress(OptionError):  # the optimizer keeps no moment
                if (value := SIGNALS[name]([self._optimizer])) is not None:
                    row[name] = value
            self._seconds[name] += time.perf_counter() - started
        return row

    def close(self) -> None:
        self._exits.close()

    def seconds(self) -> dict[str, float]:
        """Give the time within each check and signal, and that of the steps without them."""
        bare = self._seconds[WHOLE_STEP] - sum(self._checks.seconds.values())
        return {**self._seconds, **self._checks.seconds, WHOLE_STEP: bare}
