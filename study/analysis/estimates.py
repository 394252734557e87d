"""Weighted shares of runs, with 95% confidence intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from stuckat.core.runs import CHANGED, CRASHED, ERROR

Row = Mapping[str, Any]  # of `RUNS`
Event = Callable[[Row], bool]

_TAIL = 0.025


@dataclass(frozen=True, slots=True)
class Estimate:
    value: float
    low: float
    high: float

    def __sub__(self, other: "Estimate") -> "Estimate":
        """Newcombe's interval. It is wider than it need be where both are of the same faults."""
        gap = self.value - other.value
        below = math.hypot(self.value - self.low, other.high - other.value)
        above = math.hypot(self.high - self.value, other.value - other.low)
        return Estimate(gap, gap - below, gap + above)


def changed(row: Row) -> bool:
    return bool(row["outcome"] == CHANGED)


def crashed(row: Row) -> bool:
    return bool(row["outcome"] == CRASHED)


def harmed(row: Row) -> bool:
    return changed(row) or crashed(row)


def counted(rows: Iterable[Row]) -> list[Row]:
    """Keep the runs that say something of their fault."""
    return [row for row in rows if row["outcome"] != ERROR and row["activations"]]


def grouped(rows: Iterable[Row], *keys: str) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[keys[0]] if len(keys) == 1 else tuple(row[key] for key in keys)].append(row)
    return dict(groups)


def _quantile(ours: NDArray[np.float64], others: NDArray[np.float64], level: float) -> float:
    """Take each side's weights as one gamma variable of the same mean and variance."""
    if not ours.any() or not others.any():
        return float(ours.any())
    scales = [np.square(each).sum() / each.sum() for each in (ours, others)]
    beta = betaincinv(ours.sum() / scales[0], others.sum() / scales[1], level)
    return float(scales[0] * beta / (scales[0] * beta + scales[1] * (1 - beta)))


def share(rows: Sequence[Row], event: Event, heaviest: float = 0.0) -> Estimate:
    """Estimate the share of the population in which an event happens, from some of its runs.

    This is Clopper and Pearson's interval, for weights as Fay and Feuer take them: each bound
    allows for one more draw against it, as heavy as any. A small group may have missed the heavy
    draws, so give the weight of the `heaviest` run that it could have had. The runs of one fault
    count as one draw.
    """
    draws = grouped(rows, "sweep", "draw", "site_seed").values()
    sides = np.zeros((2, len(draws)))
    for at, own in enumerate(draws):
        for row in own:
            sides[int(event(row)), at] += row["weight"]
    without, within = sides
    spare = max(sides.sum(axis=0).max(), heaviest * max(map(len, draws)))
    value = float(within.sum() / (within.sum() + without.sum()))
    low = _quantile(within, np.append(without, spare), _TAIL)
    high = _quantile(np.append(within, spare), without, 1 - _TAIL)
    return Estimate(value, min(low, value), max(high, value))
