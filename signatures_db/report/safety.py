"""The words and figures with which the web page and the terminal both present the safety metrics.

`analysis/safety.py` computes the metrics. Whoever reads them must also read what they assume, so
the assumptions are kept here once, and are shown wherever the metrics are.
"""

import math
from collections.abc import Mapping
from typing import Any

from stuckat.core.errors import join_names
from stuckat.signatures_db.analysis.fault_classes import GROUPS
from stuckat.signatures_db.storage.record import UnitRecord

METRIC_NAMES = {
    "spfm": "Single-point fault metric",
    "lfm": "Latent fault metric",
    "dc": "Diagnostic coverage",
}
ASSUMPTIONS = (
    "Faults are single, permanent stuck-at faults, and every site has the same failure rate. The "
    "clock itself is never stuck.",
    "Any wrong data that is read, with no alarm in time, violates the safety goal. One such error "
    "makes a fault violating (single-point or residual).",
    "A fault is safe only if it has no path to data or to an alarm. It is detected if it raised an "
    "alarm and caused no silent error. It is latent if it was corrected with no alarm, or if it is "
    "proved untestable, as a fault that disables a checker is.",
    "Every verdict holds only for the stimulus that was simulated. An unexposed or undecided fault "
    "counts against a metric in the worst case, and for it in the best case.",
    "The metrics follow the formulas of ISO 26262-5, annex C. They are estimates from simulation "
    "by a tool that is not qualified, and they certify nothing.",
)


def metric_percent(share: float | None) -> str:
    """Write a metric as a percentage, rounded down so that it never seems to meet a target."""
    return "-" if share is None else f"{math.floor(share * 10_000 + 1e-9) / 100:.2f}%"


def metric_interval(row: Mapping[str, Any], metric: str) -> str:
    """Write a metric's 95% interval, from a row of `safety_metrics`, or "" if it is exact.

    Its ends are rounded outwards.
    """
    low, high = row[f"{metric}_low"], row[f"{metric}_high"]
    if low == high:
        return ""
    return f"{math.floor(low * 1000 + 1e-9) / 10:.1f} to {math.ceil(high * 1000 - 1e-9) / 10:.1f}%"


def groups_shown(design: Mapping[str, Any]) -> list[str]:
    """Name the groups of faults to show for a design. Few designs have undecided faults."""
    return [group for group in GROUPS if group != "undecided" or design[group]]


def alarm_names(record: UnitRecord) -> list[str]:
    """Name the outputs by which a unit reports errors."""
    outputs = record.info["outputs"]
    return [port["name"] for port in outputs if port["role"] in ("alarm", "alarm_n")]


def conditions(record: UnitRecord) -> str:
    """Say in a sentence on which faults, vectors and alarms a unit's metrics rest."""
    info, alarms = record.info, alarm_names(record)
    faults = f"All {info['collapsed']:,}"
    if info["sampled"] < info["collapsed"]:
        faults = f"{info['sampled']:,} of {info['collapsed']:,}"
    window = info["alarm_window"] or 0
    if not alarms:
        detection = "No output is marked as an alarm"
    elif window:
        cycles = "1 cycle" if window == 1 else f"{window:,} cycles"
        detection = f"The alarm ({join_names(alarms, 5)}) may come up to {cycles} after wrong data"
    else:
        detection = f"The alarm ({join_names(alarms, 5)}) must come together with wrong data"
    return f"{faults} collapsed faults were simulated on {info['vectors']:,} vectors. {detection}."
