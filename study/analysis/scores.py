"""Sum up the detectors' first alarms as recall, delay and false alarms.

The functions take rows of detections.parquet, which `scorecard.py` made. The report shows the
scores, and `coverage_table` lists them by hardware unit for the design explorer. Shares and medians
use each run's sampling weight, which corrects for faults that were sampled more often than they
occur.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from stuckat.core.study_tables import COVERAGE, DEFECT_COLUMNS
from stuckat.study.analysis.estimates import (
    Estimate,
    Row,
    changed,
    crashed,
    estimate_share,
    grouped,
    harmed,
)

# Runs that differ in any of these columns are never pooled in a detector's score.
GROUP_COLUMNS = ("sweep", "mode", "chip", "nan_check", *DEFECT_COLUMNS)


@dataclass(frozen=True, slots=True, kw_only=True)
class Recall:
    """How often, and how soon, one detector raised an alarm in some runs.

    Attributes:
        detected: The number of runs with an alarm.
        runs: The number of runs.
        share: The weighted share of the runs with an alarm, or None if there are no runs.
        delay: The weighted median number of steps from the fault's first active step to the alarm,
            or None if there was no alarm.
    """

    detected: int
    runs: int
    share: Estimate | None
    delay: float | None


def _median_delay(rows: Sequence[Row]) -> float:
    delays, weights = [row["delay"] for row in rows], [row["weight"] for row in rows]
    return float(np.quantile(delays, 0.5, weights=weights, method="inverted_cdf"))


def _has_alarm(row: Row) -> bool:
    return row["delay"] is not None


def _recall(rows: Sequence[Row]) -> Recall:
    detected = [row for row in rows if _has_alarm(row)]
    return Recall(
        detected=len(detected),
        runs=len(rows),
        share=estimate_share(rows, _has_alarm) if rows else None,
        delay=_median_delay(detected) if detected else None,
    )


def recall_by_outcome(rows: Sequence[Row]) -> dict[str, Recall]:
    """Return a recall for the "harmful", "changed", "crashed" and "harmless" runs, and for "all".

    Args:
        rows: One detector's rows from `join_with_runs`.
    """
    return {
        "harmful": _recall([row for row in rows if harmed(row)]),
        "changed": _recall([row for row in rows if changed(row)]),
        "crashed": _recall([row for row in rows if crashed(row)]),
        "harmless": _recall([row for row in rows if not harmed(row)]),
        "all": _recall(rows),
    }


def join_with_runs(detections: Sequence[Row], runs: Sequence[Row]) -> list[Row]:
    """Keep the `detections` of faulty runs, and add to each the columns of its row in `runs`."""
    by_number = {row["run"]: row for row in runs}
    return [{**by_number[row["run"]], **row} for row in detections if row["run"] is not None]


def false_alarms_and_overhead(detections: Sequence[Row]) -> dict[str, tuple[Recall, float]]:
    """Return each detector's false alarms, and its mean time as a share of the training time.

    Both are measured on the fault-free runs that were held out from calibration.
    """
    # `estimate_share` needs these columns to treat each run as independent, with a weight of 1.
    rows = [
        {**row, "sweep": "", "draw": index, "site_seed": 0, "weight": 1.0, "delay": row["step"]}
        for index, row in enumerate(detections)
        if row["run"] is None
    ]
    return {
        name: (_recall(group), statistics.fmean(row["overhead"] for row in group))
        for name, group in grouped(rows, "detector").items()
    }


def coverage_table(detections: Sequence[Row], runs: Sequence[Row]) -> pa.Table:
    """Score each detector on each unit, from the rows of a study's `detections` and `runs`."""
    on_clean_runs = false_alarms_and_overhead(detections)
    keys, table_rows = (*GROUP_COLUMNS, "unit", "detector"), []
    for values, group in grouped(join_with_runs(detections, runs), *keys).items():
        row, recalls = dict(zip(keys, values, strict=True)), recall_by_outcome(group)
        for name in ("harmful", "all"):
            row[f"{name}_runs"] = recalls[name].runs
            if share := recalls[name].share:
                row |= {name: share.value, f"{name}_low": share.low, f"{name}_high": share.high}
        false_alarms, row["overhead"] = on_clean_runs[row["detector"]]
        row["false_alarm"] = false_alarms.detected / false_alarms.runs
        row["delay"] = recalls["harmful"].delay
        table_rows.append(row)
    return pa.Table.from_pylist(table_rows, COVERAGE)
