"""The rules that give a run its outcome and its failure mode. docs/outcomes.md has them too."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from stuckat.core.runs import CHANGED, CRASHED, ERROR, UNCHANGED
from stuckat.study.training.results import Result

FAILURE_MODES = RECOVER, DEGRADE, SILENT, DRIFT = (
    "spike-and-recover",
    "spike-and-degrade",
    "silent degradation",
    "gradual drift",
)
NO_MODE = "none"

LEAST_CHANGE = 0.01  # of the perplexity
LEAST_DRIFT = 0.01  # of the weights' norm
LEAST_SPIKE = 0.1  # of the loss
MARGIN = 2.0  # over the furthest nudged twin, which a harmless run would often pass
_SPIKE_WINDOW = 10  # steps


@dataclass(frozen=True, slots=True, kw_only=True)
class Yardstick:
    """How far a run may stray from its clean twin by rounding alone."""

    clean: Result
    tolerance: float
    drift_limit: float
    spike_limit: float
    upsets: int  # steps that were skipped or not finite, as a loss scaler has in a healthy run


def non_finite(result: Result) -> Any:
    """Mark the steps whose loss or gradient norm is NaN or Inf."""
    loss, norm = (pc.is_finite(result.curves[name]) for name in ("loss", "grad_norm"))
    return ~np.asarray(pc.and_(loss, norm.fill_null(True)))


def upsets_in(result: Result, start: int = 0) -> int:
    upset = non_finite(result) | result.column("skipped")
    return int(upset[result.column("step") >= start].sum())


def _largest_jump(result: Result, clean: Result) -> float:
    """Give the largest rise of the loss over the twin's, from the median of the steps before."""
    theirs = clean.column("loss")[result.column("step")]
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        excess = (result.column("loss") - theirs) / np.abs(theirs)
    excess = np.concatenate([np.zeros(_SPIKE_WINDOW), excess[np.isfinite(excess)]])
    usual = np.median(sliding_window_view(excess, _SPIKE_WINDOW), axis=1)[:-1]
    return float(np.max(excess[_SPIKE_WINDOW:] - usual, initial=0.0))


def _change(result: Result, clean: Result) -> float:
    return result.last("perplexity") / clean.last("perplexity") - 1


def _growth(result: Result) -> float | None:
    """Give the share of the gaps between evaluations over which the distance rose."""
    distances = result.column("distance")
    rises = np.diff(distances[distances > 0]) > 0
    return float(rises.mean()) if len(rises) else None


def tolerance_of(clean: Result, nudged: Iterable[Result]) -> float:
    """Give the largest relative change of the perplexity that still counts as none."""
    return max([LEAST_CHANGE, *(MARGIN * abs(_change(twin, clean)) for twin in nudged)])


def yardstick_of(clean: Result, nudged: Sequence[Result]) -> Yardstick:
    start = int(nudged[0].column("step")[0])
    return Yardstick(
        clean=clean,
        tolerance=tolerance_of(clean, nudged),
        drift_limit=max(LEAST_DRIFT, *(MARGIN * each.last("distance") for each in nudged)),
        spike_limit=max(LEAST_SPIKE, *(MARGIN * _largest_jump(each, clean) for each in nudged)),
        upsets=max(upsets_in(each, start) for each in (clean, *nudged)),
    )


def _failure_mode(result: Result, yardstick: Yardstick, worse: bool) -> str:
    if (
        upsets_in(result) > yardstick.upsets
        or _largest_jump(result, yardstick.clean) > yardstick.spike_limit
    ):
        return DEGRADE if worse else RECOVER
    if worse:
        return SILENT
    return NO_MODE if result.last("distance") <= yardstick.drift_limit else DRIFT


def from_another_machine(result: Result, clean: Result) -> bool:
    """Only format 1 of a study's folder can hold such a run, as it had one twin for all."""
    return not result.kind and len(result.curves) > 0 and result.machine != clean.machine


def judge(result: Result, yardstick: Yardstick) -> dict[str, Any]:
    """Give the columns of `RUNS` that are not planned."""
    if result.error:
        return {"outcome": ERROR, "error": result.error}
    clean = yardstick.clean
    trained = result if len(result.curves) else clean  # or else no step drew the fault
    change = _change(trained, clean)
    if not math.isfinite(change):
        outcome, mode = CRASHED, NO_MODE
    else:
        outcome = CHANGED if abs(change) > yardstick.tolerance else UNCHANGED
        worse = change > yardstick.tolerance
        mode = _failure_mode(result, yardstick, worse) if trained is result else NO_MODE
    return {
        "outcome": outcome,
        "failure_mode": mode,
        "activations": int(result.column("active").sum()),
        "identical": result.identical,
        "perplexity": trained.last("perplexity"),
        "change": change,
        "tolerance": yardstick.tolerance,
        "distance": trained.last("distance"),
        "drift_limit": yardstick.drift_limit,
        "distance_growth": None if outcome == CRASHED else _growth(trained),
        "elements": int(result.column("elements").sum()),
        "unreachable": int(result.column("unreachable").sum()),
        "non_finite_steps": int(non_finite(result).sum()),
        "skipped_steps": int(result.column("skipped").sum()),
        "same_machine": not from_another_machine(trained, clean),
    }
