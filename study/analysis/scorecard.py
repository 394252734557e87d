"""Every detector on the same faulty and clean runs: when each first alarms, and what it costs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.core.runs import DETECTIONS
from stuckat.detect.checks.names import CHECKS, RECOMMENDED
from stuckat.detect.statistics.baseline import Floats, Run
from stuckat.detect.statistics.calibration import calibrate_together
from stuckat.detect.statistics.detector import NAMES, SIGNAL_OF, Detector
from stuckat.detect.statistics.published import PUBLISHED
from stuckat.study.analysis.estimates import counted, grouped
from stuckat.study.analysis.outcomes import non_finite
from stuckat.study.storage.folder import Folder, Manifest
from stuckat.study.training.results import WHOLE_STEP, Result, read_result

COMBINED = "recommended"
# With their usual signals, and as `stuckat detect` runs them on a log's gradient norm.
SELF_CALIBRATING = (
    *((name, None) for name in ("cusum", "bandit", "bound", "spike")),
    *((name, "grad_norm") for name in ("cusum", "bound")),
)
Marks = NDArray[np.bool_]  # for each step of a run, from 0


def _logged(run: Result, column: str) -> Run:
    steps = np.flatnonzero(np.asarray(run.curves[column].is_valid()))
    return steps, run.column(column)[steps]


@dataclass(frozen=True, slots=True, kw_only=True)
class Entrant:
    name: str
    columns: tuple[str, ...]  # of a run's log
    alarms: Callable[[Floats, NDArray[np.intp]], Marks]  # of one column's values, at their steps

    def marks(self, run: Result) -> dict[str, Marks]:
        """A step that did not log a column, as a skipped first one cannot, raises no alarm."""
        found = {}
        for column in self.columns:
            steps, values = _logged(run, column)
            found[column] = np.zeros(len(run.curves), np.bool_)
            found[column][steps] = self.alarms(values, steps)
        return found


def _statistic(name: str, detector: Detector, signal: str | None = None) -> Entrant:
    def alarms(series: Floats, steps: NDArray[np.intp]) -> Marks:
        return detector.scores(series, steps) > detector.threshold

    return Entrant(name=name, columns=(signal or SIGNAL_OF[detector.name],), alarms=alarms)


def entrants(clean: Sequence[Result], false_alarm: float) -> Iterator[Entrant]:
    for name, columns in [(COMBINED, RECOMMENDED), *((each, (each,)) for each in CHECKS)]:
        yield Entrant(name=name, columns=columns, alarms=lambda scores, _: scores > 1)

    def is_logged(column: str) -> bool:
        """An optimizer may keep no moment, and a user's function may log no gradient norm."""
        return all(len(_logged(run, column)[0]) for run in clean)

    for name in (name for name in NAMES if is_logged(SIGNAL_OF[name])):
        if name in PUBLISHED or name == "nan":
            yield _statistic(name, Detector(name))
        else:
            series = [_logged(run, SIGNAL_OF[name]) for run in clean]
            yield _statistic(name, calibrate_together([(name, series)], false_alarm)[0])
    for name, signal in SELF_CALIBRATING:
        if not is_logged(signal or SIGNAL_OF[name]):
            continue
        detector = Detector(name, false_alarm=false_alarm, steps=len(clean[0].curves))
        label = f"{name}, self-calibrating" + f" on {signal}" * bool(signal)
        yield _statistic(label, detector, signal)


def _first_in_time(
    entrant: Entrant, whole: Result, twin: dict[str, Marks], first: int
) -> int | None:
    """Give the first alarm from the fault's first step that the clean twin does not raise too, and
    that comes before any NaN. Within the step of that NaN, only the probe runs before it."""
    broken = np.flatnonzero(non_finite(whole)[first:])
    end = first + int(broken[0]) if len(broken) else len(whole.curves)
    steps = []
    for column, marks in entrant.marks(whole).items():
        own = marks & ~twin[column][: len(marks)]
        steps += (first + np.flatnonzero(own[first : end + (column == "probe")])).tolist()
    return min(steps, default=None)


def _overhead(entrant: Entrant, runs: Sequence[Result]) -> float:
    spent = sum(run.seconds.get(column, 0.0) for run in runs for column in entrant.columns)
    return spent / sum(run.seconds[WHOLE_STEP] for run in runs)


def _rows(
    folder: Folder, manifest: Manifest, fmt: str, rows: Sequence[Any], share: slice
) -> Iterator[Any]:
    """Score the runs of one set of twins, and its `share` of the held-out seeds."""
    assert manifest.detect
    clean = [read_result(folder.other_seed(fmt, at)) for at in range(manifest.detect.clean_runs)]
    held_out, twin = clean[len(clean) // 2 :], read_result(folder.clean(fmt))
    field = list(entrants(clean[: len(clean) // 2], manifest.detect.false_alarm))
    for entrant in field:
        cost = {"overhead": _overhead(entrant, held_out)}
        for run in held_out[share]:
            steps = np.flatnonzero(functools.reduce(np.logical_or, entrant.marks(run).values()))
            step = int(steps[0]) if len(steps) else None
            yield {"detector": entrant.name, "format": fmt, "step": step} | cost
    usual = [entrant.marks(twin) for entrant in field]
    for row in rows:
        own = read_result(folder.run(row["run"])).curves
        whole = Result(curves=pa.concat_tables([twin.curves.slice(0, row["start"]), own]))
        first = int(np.flatnonzero(whole.column("active"))[0])
        for entrant, marks in zip(field, usual, strict=True):
            step = _first_in_time(entrant, whole, marks, first)
            delay = None if step is None else step - first
            yield {
                "detector": entrant.name,
                "format": fmt,
                "run": row["run"],
                "step": step,
                "delay": delay,
            }


def detections(folder: Folder, manifest: Manifest, table: pa.Table) -> pa.Table:
    """Calibrate on the first half of the clean runs; try the second half, and the faulty runs.

    Each set of twins is calibrated on its own clean runs. They all have the same seeds, so the
    held-out seeds are dealt among the sets, and none counts twice.
    """
    rows: list[Any] = []
    for fmt, own in grouped(counted(table.to_pylist()), "format").items():
        sets = grouped(own, "twins")
        for turn, (name, judged) in enumerate(sets.items()):
            rows += _rows(
                folder.of_twins(name), manifest, fmt, judged, slice(turn, None, len(sets))
            )
    return pa.Table.from_pylist(rows, DETECTIONS)
