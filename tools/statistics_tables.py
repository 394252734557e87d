"""Rewrite the tables of false alarms and delays in docs/results/statistics.md.

The tables compare statistical detectors, which look for a shift in a training signal. The first
uses the function `moment`, which makes a synthetic first moment of Adam. The tests of the detectors
use the same signal. The others count the alarms in real runs, which `healthy_logs.py` has recorded.
"""

import csv
import itertools
import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from page_tables import Rows, with_tables
from stuckat.detect import Detector, calibrate
from stuckat.detect.statistics.baseline import Floats
from stuckat.detect.statistics.scores import RESIDUAL_RULES

PAGE = Path(__file__).resolve().parent.parent / "docs" / "results" / "statistics.md"
HEALTHY_RUNS = PAGE.with_name("healthy_runs.csv")
DEFAULT = "stuckat detect"  # That file's column for the command's default.
WATCHED = ("loss", "grad_norm", "moment_mean", "moment_max")  # The signals that `watch` offers.
STEPS, START = 1000, 240  # The length of a run, and the step at which a fault begins.
CALIBRATION_SEEDS, CLEAN_SEEDS, FAULTY_SEEDS = range(200), range(1000, 1400), range(2000, 2100)
# Each fault's label in the table, with the `shift` and the `scale` that it gives the gradients.
FAULTS = {
    "mean up by 1σ": (1, 1),  # noqa: RUF001
    "mean down by 1σ": (-1, 1),  # noqa: RUF001
    "3× the noise": (0, 3),  # noqa: RUF001
}


def moment(seed: int, steps: int = 400, shift: float = 0.0, scale: float = 1.0) -> Floats:
    """Return Adam's first moment in each step of a run with random gradients.

    The gradients have a standard deviation of 1, and the heavy tails of Student's t distribution.

    Args:
        seed: Draws the gradients.
        steps: The length of the run.
        shift: A constant that is added to the gradients from step `START` on.
        scale: Multiplies the gradients from step `START` on.
    """
    gradients = np.random.default_rng(seed).standard_t(3, steps) / math.sqrt(3)
    gradients[START:] = scale * gradients[START:] + shift
    averaged: Floats = lfilter([0.1], [1, -0.9], gradients)
    return averaged


def _detectors() -> Iterator[tuple[str, Detector]]:
    """Yield (label, detector) for each row of the table."""
    clean = [moment(seed, STEPS) for seed in CALIBRATION_SEEDS]
    for name in ("cusum", "bandit", "probabilistic_cusum"):
        yield f"`{name}`", calibrate(name, clean)
        yield f"`{name}`, self-calibrating", Detector(name, steps=STEPS)
    for name in ("published_cusum", "published_bandit"):
        yield f"`{name}`", Detector(name)


def _median_delay(detector: Detector, shift: float, scale: float) -> str:
    """Return the median delay from a fault to its alarm, as a cell of the table.

    A run with an alarm before the fault is left out, and a run with no alarm has an infinite delay.
    The cell is a dash if at least half of the runs are left out.
    """
    alarms = [detector.first_alarm(moment(seed, STEPS, shift, scale)) for seed in FAULTY_SEEDS]
    delays = [
        math.inf if step is None else step - START
        for step in alarms
        if step is None or step >= START
    ]
    return f"{statistics.median(delays):g}" if 2 * len(delays) > len(alarms) else "-"


def _synthetic_table() -> Rows:
    yield "Detector", "Clean runs with an alarm", *(f"Delay, {label}" for label in FAULTS)
    for name, detector in _detectors():
        alarms = sum(detector.first_alarm(moment(seed, STEPS)) is not None for seed in CLEAN_SEEDS)
        delays = [_median_delay(detector, shift, scale) for shift, scale in FAULTS.values()]
        yield name, f"{alarms / len(CLEAN_SEEDS):.1%}", *delays


def _healthy_runs() -> list[dict[str, str]]:
    with HEALTHY_RUNS.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _alarms(runs: list[dict[str, str]], detector: str) -> str:
    return f"{sum(bool(run[detector]) for run in runs)} of {len(runs)}"


def _default_table() -> Rows:
    runs = _healthy_runs()
    yield "Kind of run", "Steps", "Logs with an alarm"
    kinds = itertools.groupby(runs, lambda run: f"`{run['kind']}`")
    for label, group in [*((kind, list(group)) for kind, group in kinds), ("**all**", runs)]:
        steps = [int(run["steps"]) for run in group]
        yield label, f"{min(steps):,} to {max(steps):,}", _alarms(group, DEFAULT)


def _watch_table() -> Rows:
    runs = _healthy_runs()
    yield "Statistic", *(f"On `{signal}`" for signal in WATCHED)
    for name in RESIDUAL_RULES:
        yield f"`{name}`", *(_alarms(runs, f"{name} on {signal}") for signal in WATCHED)


def with_current_tables(page: str) -> str:
    """Return the text of the `page` with each of its marked tables computed afresh."""
    tables = {"synthetic": _synthetic_table, "default": _default_table, "watch": _watch_table}
    return with_tables(page, tables)


if __name__ == "__main__":
    PAGE.write_text(with_current_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    print(f"rewrote {PAGE}")
