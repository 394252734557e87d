"""Detectors on a log's columns, with one false-alarm rate for them all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import TableError
from stuckat.core.workers.progress import progress
from stuckat.detect.logs.series import Series, metric
from stuckat.detect.statistics.baseline import Floats, Run
from stuckat.detect.statistics.calibration import calibrate_together
from stuckat.detect.statistics.detector import Detector
from stuckat.detect.statistics.scores import SOUND

_LEAST_JUMP = 0.01  # a smaller loss may well be rounded to 0 next


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Scan:
    series: Series
    detector: Detector
    scores: Floats
    notes: Sequence[str]

    @property
    def alarming(self) -> NDArray[np.bool_]:
        return self.scores > self.detector.threshold

    @property
    def judged_from(self) -> int | None:
        """The first step after the warm-up."""
        steps = self.series.steps[np.isfinite(self.series.values)][self.detector.warm_up :]
        return int(steps[0]) if len(steps) else None

    def row(self) -> dict[str, Any]:
        (alarms,) = self.alarming.nonzero()
        return {
            "column": self.series.name,
            "detector": self.detector.name,
            "values": len(self.scores),
            "judged_from": self.judged_from,
            "first_alarm": int(self.series.steps[alarms[0]]) if len(alarms) else None,
            "alarms": len(alarms),
            "peak": float(self.scores.max(initial=0)),
            "threshold": self.detector.threshold,
            "note": "; ".join(self.notes),
        }


def _stride(series: Series) -> int:
    """Give the usual number of steps between two values."""
    gaps, counts = np.unique(np.diff(series.steps), return_counts=True)
    return int(gaps[counts.argmax()]) if len(gaps) else 1


def _as_run(series: Series, stride: int) -> Run:
    """Count in values that were due, so that logging every tenth step leaves no gaps."""
    due = np.maximum(np.rint(np.diff(series.steps) / stride).astype(np.int64), 1)
    return np.cumsum(np.concatenate([series.steps[:1] // stride, due])), series.values


def _is_loss(series: Series) -> bool:
    return "loss" in metric(series.name)


def _zeros_for_nan(series: Series) -> NDArray[np.bool_]:
    """Mark where a loss has jumped to exactly 0, for good."""
    before = np.trim_zeros(series.values, "b")
    jumped = _is_loss(series) and len(before) > 0 and before[-1] > _LEAST_JUMP
    return (np.arange(len(series.values)) >= len(before)) & jumped


def _clean_run(path: Path, own: Series, watched: Series) -> Run:
    if len(broken := own.steps[~np.isfinite(own.values)]):
        raise TableError(f"{path} is no clean run: {own.name} is not finite at step {broken[0]}")
    if len(own.values) < 2:
        raise TableError(f"{path} has too few values of {own.name}")
    if (stride := _stride(own)) != _stride(watched):
        raise TableError(
            f"{path} has {own.name} every {stride} steps, and the watched log every "
            f"{_stride(watched)}; clean runs must be logged alike"
        )
    return _as_run(own, stride)


def _notes(series: Series, detector: Detector, clean_end: int | None) -> Iterator[str]:
    finite = series.values[np.isfinite(series.values)]
    if not len(series.values):
        yield "no values"
        return
    if len(broken := series.steps[~np.isfinite(series.values)]) and broken[0] != series.empty_from:
        yield f"not finite at step {broken[0]}"
    if series.empty_from is not None:
        yield (
            f"empty from step {series.empty_from}, which is how many tools log NaN (if it was "
            "simply no longer logged, give --nan gap)"
        )
    if (zeros := _zeros_for_nan(series)).any():
        yield f"0 from step {series.steps[zeros][0]}, as Hugging Face's Trainer logs NaN"
    if len(finite) > 1 and finite.min() == finite.max():
        yield "constant"
    if len(finite) <= detector.warm_up:
        yield f"too few values: it needs {detector.warm_up + 1}"
    due = _as_run(series, stride := _stride(series))[0]
    if missing := int(due[-1] - due[0]) + 1 - len(due):
        yield f"{missing:,} missing"
    if series.last_step >= series.steps[-1] + stride:
        yield f"ends at step {series.steps[-1]}"
    if clean_end is not None and series.steps[-1] > clean_end:
        yield f"the clean runs end at step {clean_end}, and so does the rate's guarantee"


def scan(
    log: Sequence[Series],
    names: Sequence[str],
    clean: Mapping[Path, Sequence[Series]],
    false_alarm: float,
) -> list[Scan]:
    """Run each named detector on each column; or with none named, `spike` on a loss, and `cusum`
    and `bound` on the rest. The sound forms share `false_alarm`; the others keep their limits."""
    pairs = [
        (at, name)
        for at, series in enumerate(log)
        for name in dict.fromkeys(names or (["spike"] if _is_loss(series) else ["cusum", "bound"]))
    ]
    sound = [(at, name) for at, name in pairs if name in SOUND and len(log[at].values) > 1]
    detectors = {pair: Detector(pair[1], false_alarm) for pair in pairs}
    if clean and sound:
        watched = [
            (name, [_clean_run(path, own[at], log[at]) for path, own in clean.items()])
            for at, name in sound
        ]
        with progress("calibrating"):
            detectors |= zip(sound, calibrate_together(watched, false_alarm), strict=True)
    else:
        for at, name in sound:
            detectors[at, name] = Detector(name, false_alarm / len(sound), len(log[at].values))
    scans = []
    with progress("scoring", len(pairs)) as advance:
        for (at, _), detector in detectors.items():
            due, values = _as_run(series := log[at], _stride(series))
            end = (
                max(int(own[at].steps[-1]) for own in clean.values())
                if detector.clean_runs
                else None
            )
            notes = list(_notes(series, detector, end))
            scores = detector.scores(np.where(_zeros_for_nan(series), np.nan, values), due)
            scans.append(Scan(series=series, detector=detector, scores=scores, notes=notes))
            advance(1)
    if all(each.judged_from is None and not each.alarming.any() for each in scans):
        first = max(scans, key=lambda each: len(each.scores))
        raise TableError(
            f"the log has {len(first.scores)} values of {first.series.name}, and "
            f"{first.detector.name} needs {first.detector.warm_up} to warm up; give a longer log, "
            "or --detector nan"
        )
    return scans
