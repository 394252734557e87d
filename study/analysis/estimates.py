"""Estimate from a study's runs what share of faults have some effect, with a 95% interval.

The functions take rows of a study's table, one for each run. A study may sample some kinds of fault
more often than they occur, so each run has a sampling *weight* that corrects for this. A *draw* is
one sampled fault with one seed, and may have several runs. The report, the detectors' scores and
the tables in the docs all get their shares from `estimate_share`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from stuckat.core.study_tables import CHANGED, CRASHED, ERROR

Row = Mapping[str, Any]  # one run, with the columns of `RUNS`
Event = Callable[[Row], bool]  # whether something happened in a run

_TAIL = 0.025  # the chance that is left out on each side of an interval
# With fewer draws than this, an interval can be more than about 60 percentage points wide.
MIN_DRAWS = 10


@dataclass(frozen=True, slots=True)
class Estimate:
    """A share from 0 to 1, or a difference of two shares, with its 95% confidence interval.

    Attributes:
        value: The estimate itself.
        low: The interval's lower bound.
        high: The interval's upper bound.
        effective_draws: The runs' total weight, divided by the largest weight of one draw. With
            equal weights, this is the number of independent draws.
    """

    value: float
    low: float
    high: float
    effective_draws: float = math.inf

    @property
    def has_enough_runs(self) -> bool:
        """Whether the estimate is worth showing.

        This looks at the weights and not at the interval, whose width depends on the outcomes.
        Otherwise a report would show a small group only when its outcomes were extreme.
        """
        return round(self.effective_draws, 6) >= MIN_DRAWS

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Subtract two shares, and give their difference Newcombe's confidence interval.

        That interval is too wide if both shares were measured on the same faults.
        """
        gap = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        above = math.hypot(self.high - self.value, other.value - other.low)
        draws = min(self.effective_draws, other.effective_draws)
        return Estimate(gap, gap - below, gap + above, draws)


def changed(row: Row) -> bool:
    """Tell whether a run's last perplexity is finite, but moved further than rounding explains."""
    return bool(row["outcome"] == CHANGED)


def crashed(row: Row) -> bool:
    """Tell whether a run ended without a finite perplexity."""
    return bool(row["outcome"] == CRASHED)


def harmed(row: Row) -> bool:
    """Tell whether a run changed or crashed."""
    return changed(row) or crashed(row)


def counted_runs(rows: Iterable[Row]) -> list[Row]:
    """Keep the runs that count in a share.

    A run counts if its fault was active in at least one step, and it did not end in an error.
    """
    return [row for row in rows if row["outcome"] != ERROR and row["activations"]]


def grouped(rows: Iterable[Row], *keys: str) -> dict[Any, list[Row]]:
    """Group rows by their value in one column, or by the tuple of their values in several."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[keys[0]] if len(keys) == 1 else tuple(row[key] for key in keys)].append(row)
    return dict(groups)


def _share_quantile(hits: NDArray[np.float64], misses: NDArray[np.float64], level: float) -> float:
    """Return the quantile at `level` of the ratio sum(hits) / (sum(hits) + sum(misses)).

    `hits` and `misses` hold the weights of the draws with and without an event. Each of the two
    sums is approximated by a gamma distribution that has the sum's mean and variance.
    """
    if not hits.any() or not misses.any():
        return float(hits.any())
    hit_scale = np.square(hits).sum() / hits.sum()
    miss_scale = np.square(misses).sum() / misses.sum()
    beta = betaincinv(hits.sum() / hit_scale, misses.sum() / miss_scale, level)
    return float(hit_scale * beta / (hit_scale * beta + miss_scale * (1 - beta)))


def estimate_share(rows: Sequence[Row], event: Event, heaviest: float = 0.0) -> Estimate:
    """Estimate the share of all faults for which an event happens, from a sample of runs.

    The interval is Clopper and Pearson's, extended to weights as Fay and Feuer do: the lower bound
    assumes one extra draw without the event, and the upper bound one extra draw with it. The extra
    draw has the largest weight. All the runs with the same fault and `site_seed` count as a single
    draw, since they are not independent.

    Args:
        rows: The runs, at least one.
        event: Tells whether the event happened in a run.
        heaviest: The largest weight that one of these runs could have had. A small sample may by
            chance hold no run of that weight, and its interval would then be too narrow.
    """
    draws = grouped(rows, "sweep", "draw", "site_seed").values()
    weights = np.zeros((2, len(draws)))  # row 0: runs without the event; row 1: runs with it
    for index, draw_rows in enumerate(draws):
        for row in draw_rows:
            weights[int(event(row)), index] += row["weight"]
    misses, hits = weights
    total = hits.sum() + misses.sum()
    extra_draw = max(weights.sum(axis=0).max(), heaviest * max(map(len, draws)))
    value = float(hits.sum() / total)
    low = _share_quantile(hits, np.append(misses, extra_draw), _TAIL)
    high = _share_quantile(np.append(hits, extra_draw), misses, 1 - _TAIL)
    return Estimate(value, min(low, value), max(high, value), float(total / extra_draw))
