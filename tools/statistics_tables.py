"""The table of docs/statistics.md: false alarms and delays on a synthetic Adam moment."""

import math
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from page_tables import Rows, with_tables
from stuckat.detect import Detector, calibrate
from stuckat.detect.statistics.baseline import Floats

PAGE = Path(__file__).resolve().parent.parent / "docs" / "statistics.md"
STEPS, START = 1000, 240
CALIBRATION, CLEAN, FAULTY = range(200), range(1000, 1400), range(2000, 2100)  # seeds
FAULTS = {"+1σ": (1, 1), "−1σ": (-1, 1), "3× the noise": (0, 3)}  # noqa: RUF001


def moment(seed: int, steps: int = 400, shift: float = 0.0, scale: float = 1.0) -> Floats:
    """Give Adam's first moment, of gradients with Student's tails and a deviation of 1."""
    gradients = np.random.default_rng(seed).standard_t(3, steps) / math.sqrt(3)
    gradients[START:] = scale * gradients[START:] + shift
    averaged: Floats = lfilter([0.1], [1, -0.9], gradients)
    return averaged


def _detectors() -> Iterator[tuple[str, Detector]]:
    clean = [moment(seed, STEPS) for seed in CALIBRATION]
    for name in ("cusum", "bandit", "probabilistic_cusum"):
        yield f"`{name}`", calibrate(name, clean)
        yield f"`{name}`, self-calibrating", Detector(name, steps=STEPS)
    for name in ("published_cusum", "published_bandit"):
        yield f"`{name}`", Detector(name)


def _delay(detector: Detector, shift: float, scale: float) -> str:
    """A run that alarms before the fault is left out, and one that never does counts as last."""
    firsts = [detector.first_alarm(moment(seed, STEPS, shift, scale)) for seed in FAULTY]
    delays = [math.inf if e is None else e - START for e in firsts if e is None or e >= START]
    return f"{statistics.median(delays):g}" if 2 * len(delays) > len(firsts) else "-"


def _synthetic() -> Rows:
    yield "Detector", "False alarms", *FAULTS
    for name, detector in _detectors():
        alarms = sum(detector.first_alarm(moment(seed, STEPS)) is not None for seed in CLEAN)
        yield name, f"{alarms / len(CLEAN):.1%}", *(_delay(detector, *e) for e in FAULTS.values())


if __name__ == "__main__":
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(with_tables(text, {"synthetic": _synthetic}), encoding="utf-8")
    print(f"rewrote {PAGE}")
