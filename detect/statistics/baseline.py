"""What clean runs have in common: their level and noise at each step, and their autocorrelation."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Run = tuple[NDArray[np.int64], Floats]  # the steps that have a value, rising, and those values

_GROWTH = 8  # a stretch is an eighth as long as the run before it, so that early ones are one step
_TRIMMED = 0.1
_LEAST_NOISE = 0.1  # of the usual; clipping or rounding can leave none at all in a stretch


@dataclass(frozen=True, slots=True, kw_only=True)
class Baseline:
    """Two curves, straight between the knots and flat beyond them."""

    knots: Sequence[float]
    levels: Sequence[float]
    noises: Sequence[float]  # the mean size of what the level and the last value do not predict
    autocorrelation: float

    def at(self, step: int) -> tuple[float, float]:
        right = bisect.bisect(self.knots, step)
        if right in (0, len(self.knots)):
            return self.levels[-bool(right)], self.noises[-bool(right)]
        left = right - 1
        share = (step - self.knots[left]) / (self.knots[right] - self.knots[left])
        return (
            self.levels[left] + share * (self.levels[right] - self.levels[left]),
            self.noises[left] + share * (self.noises[right] - self.noises[left]),
        )


def _stretches(steps: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    """Group the places in `steps`."""
    edges = [0]
    while edges[-1] <= steps.max():
        edges.append(edges[-1] + max(edges[-1] // _GROWTH, 1))
    order = np.argsort(steps, kind="stable")
    groups = np.split(order, np.searchsorted(steps[order], edges[1:-1]))
    return [each for each in groups if len(each)]


def _middle(values: Floats) -> float:
    cut = int(_TRIMMED * len(values))
    return float(np.sort(values)[cut : len(values) - cut].mean())


def fit_baseline(runs: Sequence[Run]) -> Baseline | None:
    """Give None where the runs do not differ, and so say nothing of the noise."""
    steps, values = (np.concatenate(each) for each in zip(*runs, strict=True))
    groups = _stretches(steps)
    knots = [float(steps[each].mean()) for each in groups]
    levels = [_middle(values[each]) for each in groups]
    errors = values - np.interp(steps, knots, levels)
    before = np.where(np.diff(steps, prepend=steps[0]) == 1, np.roll(errors, 1), 0.0)

    def noises(residuals: Floats) -> Floats:
        sizes = np.array([np.abs(residuals[each]).mean() for each in groups])
        real = sizes[sizes > 1e-6 * np.abs(levels)]
        return np.maximum(sizes, _LEAST_NOISE * np.median(real)) if len(real) else real

    if all(np.array_equal(runs[0][1], each) for _, each in runs) or not len(
        rough := noises(errors)
    ):
        return None
    unit = np.interp(steps, knots, rough)
    now, last = errors / unit, before / unit
    autocorrelation = float(np.clip(now @ last / (last @ last + 1), -0.9, 1))
    fine = noises(errors - autocorrelation * before)
    return Baseline(
        knots=knots,
        levels=levels,
        noises=(fine if len(fine) else rough).tolist(),
        autocorrelation=autocorrelation,
    )
