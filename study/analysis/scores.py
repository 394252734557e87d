"""From the detectors' first alarms to their recall, delay and false alarms."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from stuckat.core.runs import COVERAGE
from stuckat.study.analysis.estimates import Estimate, Row, changed, crashed, grouped, harmed, share

KIND_KEYS = ("sweep", "mode", "chip", "nan_check")  # runs that differ in these are never pooled


@dataclass(frozen=True, slots=True, kw_only=True)
class Recall:
    found: int
    runs: int
    share: Estimate | None  # weighted
    delay: float | None  # the weighted median, in steps, over the runs that were found


def _median_delay(rows: Sequence[Row]) -> float:
    delays, weights = ([row[key] for row in rows] for key in ("delay", "weight"))
    return float(np.quantile(delays, 0.5, weights=weights, method="inverted_cdf"))


def recall(rows: Sequence[Row], among: Callable[[Row], bool] = lambda _: True) -> Recall:
    """Take a detector's rows from `with_runs`."""
    own = [row for row in rows if among(row)]
    found = [row for row in own if row["delay"] is not None]
    return Recall(
        found=len(found),
        runs=len(own),
        share=share(own, lambda row: row["delay"] is not None) if own else None,
        delay=_median_delay(found) if found else None,
    )


def recalls(rows: Sequence[Row]) -> dict[str, Recall]:
    groups = {"harmful": harmed, "changed": changed, "crashed": crashed}
    return {name: recall(rows, among) for name, among in groups.items()} | {
        "harmless": recall(rows, lambda row: not harmed(row)),
        "all": recall(rows),
    }


def with_runs(detections: Sequence[Row], runs: Sequence[Row]) -> list[Row]:
    """Give each detection in a faulty run that run's columns too."""
    by_number = {row["run"]: row for row in runs}
    return [{**by_number[each["run"]], **each} for each in detections if each["run"] is not None]


def on_clean_runs(detections: Sequence[Row]) -> dict[str, tuple[Recall, float]]:
    """Give each detector's false alarms on the held-out clean runs, and its mean overhead."""
    rows = [
        {**each, "sweep": "", "draw": at, "site_seed": 0, "weight": 1.0, "delay": each["step"]}
        for at, each in enumerate(detections)
        if each["run"] is None
    ]
    return {
        name: (recall(own), statistics.fmean(row["overhead"] for row in own))
        for name, own in grouped(rows, "detector").items()
    }


def _coverage(detections: Sequence[Row], runs: Sequence[Row]) -> Iterator[dict[str, Any]]:
    clean, keys = on_clean_runs(detections), (*KIND_KEYS, "unit", "detector")
    for values, own in grouped(with_runs(detections, runs), *keys).items():
        row, found = dict(zip(keys, values, strict=True)), recalls(own)
        for name in ("harmful", "all"):
            row[f"{name}_runs"], each = found[name].runs, found[name].share
            if each:
                row |= {name: each.value, f"{name}_low": each.low, f"{name}_high": each.high}
        alarms, overhead = clean[row["detector"]]
        costs = {"false_alarm": alarms.found / alarms.runs, "overhead": overhead}
        yield row | costs | {"delay": found["harmful"].delay}


def coverage(detections: Sequence[Row], runs: Sequence[Row]) -> pa.Table:
    return pa.Table.from_pylist(list(_coverage(detections, runs)), COVERAGE)
