"""The rules that give a faulty run its outcome and its failure mode.

A run is compared with its *clean twin*, which is the same training without the fault. *Nudged
twins* have no fault either, but each of their weights was moved by one ulp, so they show the effect
of rounding alone. A run counts as different only if it strays much further from the clean twin than
the nudged twins do. `noise_thresholds` works out those limits. `judge` applies them, both for a
study (in `table.py`) and for `stuckat train`.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view

from stuckat.core.study_tables import CHANGED, CRASHED, ERROR, UNCHANGED
from stuckat.study.training.results import Result

FAILURE_MODES = RECOVER, DEGRADE, SILENT, DRIFT = (
    "spike-and-recover",
    "spike-and-degrade",
    "silent degradation",
    "gradual drift",
)
NO_FAILURE_MODE = "none"

# The thresholds are never below these, however closely the nudged twins follow the clean one.
MIN_CHANGE = 0.01  # a share of the perplexity
MIN_DRIFT = 0.01  # a share of the weights' norm
MIN_SPIKE = 0.1  # a share of the loss
# A threshold is this many times the largest deviation of any nudged twin. With a margin of 1, a
# harmless run would often exceed the threshold by chance.
MARGIN = 2.0
_SPIKE_WINDOW = 10  # A jump of the loss is measured from the median of this many steps before it.


@dataclass(frozen=True, slots=True, kw_only=True)
class NoiseThresholds:
    """How far a run may stray from its clean twin by rounding alone.

    Attributes:
        twin: The clean twin's result.
        tolerance: The largest relative change of the last perplexity.
        drift_limit: The largest distance between the run's final weights and the twin's, as a share
            of the norm of the twin's.
        spike_limit: The largest jump of the loss, as a share of the twin's loss.
        skipped_or_non_finite: The largest number of steps that were skipped or not finite. A loss
            scaler causes some such steps in a healthy run.
    """

    twin: Result
    tolerance: float
    drift_limit: float
    spike_limit: float
    skipped_or_non_finite: int


def non_finite_steps(result: Result) -> Any:
    """Return a boolean array that marks the steps whose loss or gradient norm is not finite."""
    loss_is_finite = pc.is_finite(result.curves["loss"])
    norm_is_finite = pc.is_finite(result.curves["grad_norm"]).fill_null(True)
    return ~np.asarray(pc.and_(loss_is_finite, norm_is_finite))


def count_skipped_or_non_finite(result: Result, start: int = 0) -> int:
    """Count a run's steps, from step `start` on, that were skipped or not finite."""
    marks = non_finite_steps(result) | result.column("skipped")
    return int(marks[result.column("step") >= start].sum())


def _largest_jump(result: Result, twin: Result) -> float:
    """Return the largest sudden rise of a run's loss, as a share of the clean twin's loss.

    A step's excess is (loss - twin's loss) / |twin's loss|. Its jump is the excess minus the median
    excess of the `_SPIKE_WINDOW` steps before it.
    """
    twin_loss = twin.column("loss")[result.column("step")]
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        excess = (result.column("loss") - twin_loss) / np.abs(twin_loss)
    excess = np.concatenate([np.zeros(_SPIKE_WINDOW), excess[np.isfinite(excess)]])
    recent_median = np.median(sliding_window_view(excess, _SPIKE_WINDOW), axis=1)[:-1]
    return float(np.max(excess[_SPIKE_WINDOW:] - recent_median, initial=0.0))


def _perplexity_change(result: Result, twin: Result) -> float:
    return result.last("perplexity") / twin.last("perplexity") - 1


def _distance_growth(result: Result) -> float | None:
    """Return how often, from one evaluation to the next, the weights moved away from the twin's.

    The result is a share from 0 to 1, or None if fewer than two evaluations found any distance.
    """
    distances = result.column("distance")
    rises = np.diff(distances[distances > 0]) > 0
    return float(rises.mean()) if len(rises) else None


def perplexity_tolerance(twin: Result, nudged: Iterable[Result]) -> float:
    """Return the largest relative change from the `twin`'s perplexity that rounding explains."""
    return max([MIN_CHANGE, *(MARGIN * abs(_perplexity_change(run, twin)) for run in nudged)])


def noise_thresholds(twin: Result, nudged: Sequence[Result]) -> NoiseThresholds:
    """Work out the thresholds from a clean `twin` and `nudged` twins that all start at one step."""
    start = int(nudged[0].column("step")[0])
    return NoiseThresholds(
        twin=twin,
        tolerance=perplexity_tolerance(twin, nudged),
        drift_limit=max(MIN_DRIFT, *(MARGIN * run.last("distance") for run in nudged)),
        spike_limit=max(MIN_SPIKE, *(MARGIN * _largest_jump(run, twin) for run in nudged)),
        skipped_or_non_finite=max(
            count_skipped_or_non_finite(run, start) for run in (twin, *nudged)
        ),
    )


def _failure_mode(result: Result, thresholds: NoiseThresholds, *, ended_worse: bool) -> str:
    has_spike = (
        count_skipped_or_non_finite(result) > thresholds.skipped_or_non_finite
        or _largest_jump(result, thresholds.twin) > thresholds.spike_limit
    )
    if has_spike:
        return DEGRADE if ended_worse else RECOVER
    if ended_worse:
        return SILENT
    return NO_FAILURE_MODE if result.last("distance") <= thresholds.drift_limit else DRIFT


def from_another_machine(result: Result, twin: Result) -> bool:
    """Tell whether a run was trained on another machine than its twin.

    Only a study's folder in the old layout (version 1) can hold such a run, because that layout had
    one clean twin for all machines.
    """
    return not result.kind and len(result.curves) > 0 and result.machine != twin.machine


def judge(result: Result, thresholds: NoiseThresholds) -> dict[str, Any]:
    """Compare a run's `result` with the `thresholds`, and return its measured columns of `RUNS`."""
    if result.error:
        return {"outcome": ERROR, "error": result.error}
    # If the fault's rate selected no step, the run was not trained, and ends as its twin does.
    was_trained = len(result.curves) > 0
    ending = result if was_trained else thresholds.twin
    change = _perplexity_change(ending, thresholds.twin)
    failure_mode = NO_FAILURE_MODE
    if not math.isfinite(change):
        outcome = CRASHED
    else:
        outcome = CHANGED if abs(change) > thresholds.tolerance else UNCHANGED
        if was_trained:
            ended_worse = change > thresholds.tolerance
            failure_mode = _failure_mode(result, thresholds, ended_worse=ended_worse)
    return {
        "outcome": outcome,
        "failure_mode": failure_mode,
        "activations": int(result.column("active").sum()),
        "identical": result.identical,
        "perplexity": ending.last("perplexity"),
        "change": change,
        "tolerance": thresholds.tolerance,
        "distance": ending.last("distance"),
        "drift_limit": thresholds.drift_limit,
        "distance_growth": None if outcome == CRASHED else _distance_growth(ending),
        "elements": int(result.column("elements").sum()),
        "unreachable": int(result.column("unreachable").sum()),
        "non_finite_steps": int(non_finite_steps(result).sum()),
        "skipped_steps": int(result.column("skipped").sum()),
        "same_machine": not from_another_machine(ending, thresholds.twin),
    }
