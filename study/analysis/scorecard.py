"""Apply every detector to the same logged runs, and find its first alarm in each run.

A detector is either a *check*, which tests arithmetic, or a *statistic*, which looks for a shift in
a signal such as the loss. Besides the faulty runs, this module reads two kinds of run with no
fault:

- The *clean runs* each have a different seed. The statistics are calibrated on the first half of
  them. The second half is held out, and any alarm there is a false alarm.
- The *clean twin* has the same seed as the faulty runs. An alarm in a faulty run counts only if the
  clean twin does not raise it too.

Machines that round differently each have their own clean runs and clean twin, called a *set of
twins*. `table.py` stores the alarms as detections.parquet, and `scores.py` sums them up.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.study_tables import DETECTIONS, has_other_defects
from stuckat.detect.checks.names import CHECKS, RECOMMENDED, RERUN, SCHEDULED, SUSPICIOUS
from stuckat.detect.logs.scan import default_alarms
from stuckat.detect.logs.series import Series
from stuckat.detect.statistics.baseline import Run as LoggedSeries
from stuckat.detect.statistics.calibration import calibrate_together
from stuckat.detect.statistics.detector import NAMES, SIGNAL_OF, Detector
from stuckat.detect.statistics.published import PUBLISHED
from stuckat.study.analysis.estimates import Row, counted_runs, grouped
from stuckat.study.analysis.outcomes import non_finite_steps
from stuckat.study.spec.settings import Detect
from stuckat.study.storage.folder import Folder, Manifest
from stuckat.study.training.results import (
    PROBE_AT_NAN,
    STEP_TIME,
    WIDER_CHECKS,
    Result,
    read_result,
)

COMBINED = "recommended"  # the name under which the recommended checks are scored together
COMMAND = "stuckat detect"  # the name of that command's default, on a run's loss and grad_norm
# These statistics are scored a second time without calibration, as for a user who has no clean
# runs. Each entry is (statistic, signal), where None means the statistic's usual signal.
_SELF_CALIBRATING = (
    ("cusum", None),
    ("bandit", None),
    ("bound", None),
    ("spike", None),
    ("cusum", "grad_norm"),
    ("bound", "grad_norm"),
)
# An alarm in these columns counts even in the first step with a NaN, because it is no echo of that
# NaN. The probe needs none of the model's values, and a healthy device would repeat the NaN.
_COUNTED_AT_A_NAN = ("probe", PROBE_AT_NAN, SCHEDULED, SUSPICIOUS)
Alarms = NDArray[np.bool_]  # whether there is an alarm, for each step of a run from step 0


def _logged_series(run: Result, column: str) -> LoggedSeries:
    """Return the steps in which a run logged a column, and its values in those steps."""
    steps = np.flatnonzero(np.asarray(run.curves[column].is_valid()))
    return steps, run.column(column)[steps]


@dataclass(frozen=True, slots=True, kw_only=True)
class LogDetector:
    """A detector that is applied to a run's log after the run has ended.

    Attributes:
        name: Its name in the tables.
        columns: The columns of the log that it reads.
        find: Takes the steps and values of each of those columns, and tells for each column which
            of its values raise an alarm.
    """

    name: str
    columns: tuple[str, ...]
    find: Callable[[Sequence[LoggedSeries]], Sequence[NDArray[np.bool_]]]

    def alarms(self, run: Result) -> dict[str, Alarms]:
        """Return each column's alarms in a run. A step that did not log the column raises none."""
        logged = [_logged_series(run, column) for column in self.columns]
        by_column = {}
        for column, (steps, _), found in zip(self.columns, logged, self.find(logged), strict=True):
            by_column[column] = np.zeros(len(run.curves), np.bool_)
            by_column[column][steps] = found
        return by_column


def _from_checks(name: str, checks: tuple[str, ...]) -> LogDetector:
    """Make the detector that raises an alarm when one of the `checks` fails.

    A check logs its error divided by the bound on rounding error, so a score above 1 is a failure.
    """
    return LogDetector(
        name=name, columns=checks, find=lambda log: [scores > 1 for _, scores in log]
    )


def _from_statistic(name: str, detector: Detector, signal: str | None = None) -> LogDetector:
    def find(log: Sequence[LoggedSeries]) -> list[NDArray[np.bool_]]:
        return [detector.scores(values, steps) > detector.threshold for steps, values in log]

    return LogDetector(name=name, columns=(signal or SIGNAL_OF[detector.name],), find=find)


def _from_command(columns: tuple[str, ...], false_alarm: float) -> LogDetector:
    """Make the detector that does what `stuckat detect` does with a log of these columns."""

    def find(log: Sequence[LoggedSeries]) -> list[NDArray[np.bool_]]:
        last = max(int(steps.max(initial=0)) for steps, _ in log)
        series = [
            Series(name=name, steps=steps, values=values, last_step=last, step_column="step")
            for name, (steps, values) in zip(columns, log, strict=True)
        ]
        return default_alarms(series, false_alarm)

    return LogDetector(name=COMMAND, columns=columns, find=find)


def _all_checks(detect: Detect, runs: pa.Table) -> Iterator[LogDetector]:
    """Yield the checks that a study with these settings and runs has logged."""
    # A study of only permanent stuck-at faults may hold runs that were logged before the probe was
    # repeated at a NaN. Such faults hardly need that, so it is left out for all of its runs.
    at_nan = (PROBE_AT_NAN,) if has_other_defects(runs) else ()
    yield _from_checks(COMBINED, (*RECOMMENDED, *at_nan))
    for check in CHECKS:
        yield _from_checks(check, (check,))
    if at_nan:
        yield _from_checks("probe, repeated at a NaN", ("probe", *at_nan))
    for column, check in WIDER_CHECKS.items():
        if count := getattr(detect, column):
            yield _from_checks(f"{check}, {count} matmuls a step", (column,))
    if detect.rerun_every:
        yield _from_checks(f"{RERUN}, 1 step in {detect.rerun_every}", (SCHEDULED,))
        yield _from_checks(f"{RERUN}, if suspicious", (SUSPICIOUS,))
        yield _from_checks(RERUN, (SCHEDULED, SUSPICIOUS))


def _all_statistics(
    calibration_runs: Sequence[Result], false_alarm: float
) -> Iterator[LogDetector]:
    """Yield every statistic whose signal was logged.

    Args:
        calibration_runs: The clean runs on which the statistics are calibrated.
        false_alarm: The chance of a false alarm in one run, which calibration aims for.
    """

    # An optimizer may keep no moments, and a user's function may log no gradient norm.
    def is_logged(column: str) -> bool:
        return all(len(_logged_series(run, column)[0]) for run in calibration_runs)

    for name in NAMES:
        if not is_logged(SIGNAL_OF[name]):
            continue
        if name in PUBLISHED or name == "nan":  # These have fixed thresholds.
            yield _from_statistic(name, Detector(name))
        else:
            series = [_logged_series(run, SIGNAL_OF[name]) for run in calibration_runs]
            yield _from_statistic(name, calibrate_together([(name, series)], false_alarm)[0])
    for name, signal in _SELF_CALIBRATING:
        if not is_logged(signal or SIGNAL_OF[name]):
            continue
        detector = Detector(name, false_alarm=false_alarm, steps=len(calibration_runs[0].curves))
        label = f"{name}, self-calibrating on {signal}" if signal else f"{name}, self-calibrating"
        yield _from_statistic(label, detector, signal)
    if columns := tuple(filter(is_logged, ("loss", "grad_norm"))):
        yield _from_command(columns, false_alarm)


def _first_useful_alarm(
    detector: LogDetector, run: Result, twin_alarms: dict[str, Alarms], first_active: int
) -> int | None:
    """Return the step of the first alarm in a faulty run that can be credited to the detector.

    The alarm must come at or after step `first_active`, where the fault first acted, and the
    clean twin must not raise it too. It must also come before the first NaN or Inf, which anyone
    would notice. In the step of that NaN or Inf, only the columns in `_COUNTED_AT_A_NAN` count.
    """
    non_finite = np.flatnonzero(non_finite_steps(run)[first_active:])
    first_non_finite = first_active + int(non_finite[0]) if len(non_finite) else len(run.curves)
    steps = []
    for column, alarms in detector.alarms(run).items():
        new_alarms = alarms & ~twin_alarms[column][: len(alarms)]
        end = first_non_finite + 1 if column in _COUNTED_AT_A_NAN else first_non_finite
        steps += (first_active + np.flatnonzero(new_alarms[first_active:end])).tolist()
    return min(steps, default=None)


def _overhead(detector: LogDetector, runs: Sequence[Result]) -> float:
    """Return the time that a detector took in some runs, as a share of their training time."""
    seconds = sum(run.seconds.get(column, 0.0) for run in runs for column in detector.columns)
    return seconds / sum(run.seconds[STEP_TIME] for run in runs)


def _detections_in_set(
    folder: Folder,
    manifest: Manifest,
    fmt: str,
    rows: Sequence[Row],
    held_out_part: slice,
    checks: Sequence[LogDetector],
) -> Iterator[dict[str, Any]]:
    """Yield the rows of `DETECTIONS` for one set of twins: first clean runs, then faulty runs.

    Args:
        folder: The study's folder, with the paths of that set.
        manifest: The study's settings.
        fmt: The runs' number format.
        rows: The faulty runs that belong to the set, as rows of the study's table.
        held_out_part: Selects the held-out clean runs whose false alarms are counted in this set.
        checks: The checks to score, besides the statistics.
    """
    assert manifest.detect
    count = manifest.detect.clean_runs
    clean_runs = [read_result(folder.clean_run(fmt, number)) for number in range(count)]
    calibration_runs, held_out = clean_runs[: count // 2], clean_runs[count // 2 :]
    twin = read_result(folder.clean_twin(fmt))
    detectors = [*checks, *_all_statistics(calibration_runs, manifest.detect.false_alarm)]
    for detector in detectors:
        overhead = _overhead(detector, held_out)
        for run in held_out[held_out_part]:
            steps = np.flatnonzero(functools.reduce(np.logical_or, detector.alarms(run).values()))
            step = int(steps[0]) if len(steps) else None
            yield {"detector": detector.name, "format": fmt, "step": step, "overhead": overhead}
    twin_alarms = [detector.alarms(twin) for detector in detectors]
    for row in rows:
        # A faulty run's log begins at its fault's start. The steps before that are the twin's.
        curves = [twin.curves.slice(0, row["start"]), read_result(folder.run(row["run"])).curves]
        whole_run = Result(curves=pa.concat_tables(curves))
        first_active = int(np.flatnonzero(whole_run.column("active"))[0])
        for detector, alarms in zip(detectors, twin_alarms, strict=True):
            step = _first_useful_alarm(detector, whole_run, alarms, first_active)
            yield {
                "detector": detector.name,
                "format": fmt,
                "run": row["run"],
                "step": step,
                "delay": None if step is None else step - first_active,
            }


def detections_table(folder: Folder, manifest: Manifest, runs: pa.Table) -> pa.Table:
    """Find each detector's first alarm in every faulty run and every held-out clean run.

    The detectors are calibrated separately for each set of twins, on that set's clean runs. All
    sets use the same seeds. So that no seed counts twice, the held-out seeds are divided among the
    sets.

    Args:
        folder: The study's folder, with every run's log.
        manifest: The study's settings, which must include `[detect]`.
        runs: The study's table of runs.

    Returns:
        A table with the schema `DETECTIONS`.
    """
    assert manifest.detect
    checks = list(_all_checks(manifest.detect, runs))
    detections: list[dict[str, Any]] = []
    for fmt, format_rows in grouped(counted_runs(runs.to_pylist()), "format").items():
        sets = grouped(format_rows, "twins")
        for index, (name, rows) in enumerate(sets.items()):
            part = slice(index, None, len(sets))
            twin_set = folder.for_twin_set(name)
            detections += _detections_in_set(twin_set, manifest, fmt, rows, part, checks)
    return pa.Table.from_pylist(detections, DETECTIONS)
