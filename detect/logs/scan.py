"""Run detectors on the columns of a log, with one false-alarm rate for them all.

`stuckat detect` passes the series from `read_log` to `scan_log`. It prints a row for each
`ColumnScan` that comes back, and may hand them to `plot.py`. `statistics/detector.py` describes the
statistics that are named here, such as `cusum` and `spike`, and `rise.py` describes `rise`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import TableError, unknown_name_error
from stuckat.core.workers.progress import progress
from stuckat.detect.logs.names import is_loss, is_total_loss
from stuckat.detect.logs.rise import RISE, Rise
from stuckat.detect.logs.series import Series
from stuckat.detect.statistics.baseline import Floats, Run
from stuckat.detect.statistics.calibration import calibrate_together
from stuckat.detect.statistics.detector import NAMES, Detector, check_rate
from stuckat.detect.statistics.scores import RESIDUAL_RULES

# A loss that drops to 0 counts as NaN only if it was above this. A smaller one may simply have been
# rounded to 0.
_MIN_JUMP = 0.01


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class ColumnScan:
    """What one detector found in one column.

    Attributes:
        series: The column's steps and values.
        detector: The detector, with the threshold that it used.
        scores: Its score for each value.
        notes: Remarks for the user about the column, such as how many values are missing.
    """

    series: Series
    detector: Detector | Rise
    scores: Floats
    notes: Sequence[str]

    @property
    def alarming(self) -> NDArray[np.bool_]:
        """A mask of the values whose score is above the threshold."""
        return self.scores > self.detector.threshold

    @property
    def judged_from(self) -> int | None:
        """The first step after the detector's warm-up, or None if the column ends before that."""
        steps = self.series.steps[np.isfinite(self.series.values)][self.detector.warm_up :]
        return int(steps[0]) if len(steps) else None

    def row(self) -> dict[str, Any]:
        """Return the summary that `stuckat detect` prints, as a row of its table or as JSON."""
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
    """Return the commonest number of steps between two values."""
    gaps, counts = np.unique(np.diff(series.steps), return_counts=True)
    return int(gaps[counts.argmax()]) if len(gaps) else 1


def _as_run(series: Series, stride: int) -> Run:
    """Renumber the steps in units of `stride`, so that a log of every tenth step has no gaps."""
    due = np.maximum(np.rint(np.diff(series.steps) / stride).astype(np.int64), 1)
    return np.cumsum(np.concatenate([series.steps[:1] // stride, due])), series.values


def _zeros_for_nan(series: Series) -> NDArray[np.bool_]:
    """Mark a loss's final run of exact zeros, which is how Hugging Face's `Trainer` logs NaN."""
    before = np.trim_zeros(series.values, "b")
    jumped = is_loss(series.name) and len(before) > 0 and before[-1] > _MIN_JUMP
    return (np.arange(len(series.values)) >= len(before)) & jumped


def _clean_run(path: Path, clean: Series, watched: Series) -> Run:
    """Check that a clean log's column can be compared with the watched one, and return it."""
    broken = clean.steps[~np.isfinite(clean.values)]
    if len(broken):
        raise TableError(
            f"{path} is not a clean run: {clean.name} is not finite at step {broken[0]}"
        )
    if len(clean.values) < 2:
        raise TableError(f"{path} has too few values of {clean.name}")
    stride = _stride(clean)
    if stride != _stride(watched):
        raise TableError(
            f"{path} has {clean.name} every {stride} steps, and the watched log every "
            f"{_stride(watched)}; clean runs must be logged alike"
        )
    return _as_run(clean, stride)


def _notes(series: Series, detector: Detector | Rise, clean_end: int | None) -> Iterator[str]:
    """Yield remarks on a column. `clean_end` is the last step of any clean runs that were used."""
    finite = series.values[np.isfinite(series.values)]
    if not len(series.values):
        yield "no values"
        return
    yield from series.notes
    broken = series.steps[~np.isfinite(series.values)]
    if len(broken) and broken[0] != series.empty_from:
        yield f"not finite at step {broken[0]}"
    if series.empty_from is not None:
        yield (
            f"empty from step {series.empty_from}, which is how many tools log NaN (if it was "
            "simply no longer logged, give --nan gap)"
        )
    zeros = _zeros_for_nan(series)
    if zeros.any():
        yield f"0 from step {series.steps[zeros][0]}, which is how Hugging Face's Trainer logs NaN"
    if len(finite) > 1 and finite.min() == finite.max():
        yield "constant"
    if len(finite) <= detector.warm_up:
        yield f"too few values: this detector needs {detector.warm_up + 1}"
    stride = _stride(series)
    due, _ = _as_run(series, stride)
    if missing := int(due[-1] - due[0]) + 1 - len(due):
        yield f"{missing:,} missing"
    if series.last_step >= series.steps[-1] + stride:
        yield f"ends at step {series.steps[-1]}"
    if clean_end is not None and series.steps[-1] > clean_end:
        yield f"the false-alarm rate holds only up to step {clean_end}, where the clean runs end"


def detector_named(name: str, false_alarm: float) -> Detector | Rise:
    """Return an uncalibrated detector, or raise `StuckatError` for a bad name or rate."""
    if name not in (names := (*NAMES, RISE.name)):
        raise unknown_name_error("detector", name, names)
    check_rate(false_alarm)
    return RISE if name == RISE.name else Detector(name, false_alarm)


def _detectors(
    log: Sequence[Series],
    names: Sequence[str],
    clean: Mapping[Path, Sequence[Series]],
    false_alarm: float,
) -> dict[tuple[int, str], Detector | Rise]:
    """Make a detector for each pair of a column's index and a statistic, as `scan_log` says."""
    pairs: list[tuple[int, str]] = []  # Each is a column's index and a statistic's name.
    losses = [series.name for series in log if is_loss(series.name)]
    for column, series in enumerate(log):
        defaults = ["spike"] if series.name in losses else ["cusum", "bound"]
        # One part of a loss may rise in healthy training. And the fixed threshold of `rise` would
        # void the guarantee that clean runs give.
        if not clean and (is_total_loss(series.name) or losses == [series.name]):
            defaults.append(RISE.name)
        pairs += [(column, name) for name in dict.fromkeys(names or defaults)]
    sharing_rate = [
        (column, name)
        for column, name in pairs
        if name in RESIDUAL_RULES and len(log[column].values) > 1
    ]
    detectors = {pair: detector_named(pair[1], false_alarm) for pair in pairs}
    if clean and sharing_rate:
        watched = [
            (
                name,
                [
                    _clean_run(path, clean_log[column], log[column])
                    for path, clean_log in clean.items()
                ],
            )
            for column, name in sharing_rate
        ]
        with progress("calibrating"):
            detectors |= zip(sharing_rate, calibrate_together(watched, false_alarm), strict=True)
    else:
        for column, name in sharing_rate:
            detectors[column, name] = Detector(
                name, false_alarm / len(sharing_rate), len(log[column].values)
            )
    return detectors


def _scores(series: Series, detector: Detector | Rise) -> Floats:
    due, values = _as_run(series, _stride(series))
    return detector.scores(np.where(_zeros_for_nan(series), np.nan, values), due)


def default_alarms(log: Sequence[Series], false_alarm: float) -> list[NDArray[np.bool_]]:
    """Mark the values of each column at which `stuckat detect` alarms, without clean logs."""
    alarms = [np.zeros(len(series.values), np.bool_) for series in log]
    for (column, _), detector in _detectors(log, (), {}, false_alarm).items():
        alarms[column] |= _scores(log[column], detector) > detector.threshold
    return alarms


def scan_log(
    log: Sequence[Series],
    names: Sequence[str],
    clean: Mapping[Path, Sequence[Series]],
    false_alarm: float,
) -> list[ColumnScan]:
    """Run detectors on every column of a log.

    Args:
        log: The watched columns.
        names: The statistics to run on each column. If there are none, a loss gets `spike`, and any
            other column gets `cusum` and `bound`. Without clean logs, the main loss also gets
            `rise`.
        clean: For each log of a fault-free run, the columns of `log` in the same order. If there
            are no clean logs, the detectors calibrate themselves.
        false_alarm: The chance of any alarm in a clean run, from all the detectors together. The
            exceptions are `nan`, `rise` and the `published_` ones, whose thresholds are fixed.

    Returns:
        A result for each pair of a column and a statistic.

    Raises:
        StuckatError: The clean logs cannot calibrate the detectors, or the log is so short that
            nothing was judged.
    """
    detectors = _detectors(log, names, clean, false_alarm)
    scans = []
    with progress("scoring", len(detectors)) as advance:
        for (column, _), detector in detectors.items():
            series = log[column]
            clean_end = None
            if detector.clean_runs:
                clean_end = max(int(clean_log[column].steps[-1]) for clean_log in clean.values())
            notes = list(_notes(series, detector, clean_end))
            scores = _scores(series, detector)
            scans.append(ColumnScan(series=series, detector=detector, scores=scores, notes=notes))
            advance(1)
    if all(scan.judged_from is None and not scan.alarming.any() for scan in scans):
        longest = max(scans, key=lambda scan: len(scan.scores))
        raise TableError(
            f"the log has {len(longest.scores)} values of {longest.series.name}, and "
            f"{longest.detector.name} needs {longest.detector.warm_up} to warm up; give a longer "
            "log, or --detector nan"
        )
    return scans
