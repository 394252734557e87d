"""Estimate how a signal, such as the loss, behaves in fault-free (clean) training runs.

A `Baseline` gives the signal's usual value (its level) and its noise at each step, and its
autocorrelation. `calibrate` fits one when it has more clean runs than the threshold needs.
`whitening.py` then subtracts the level from each value, so the normal course of training raises no
alarm and no warm-up is needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
# One signal of one run: the steps that have a value, in rising order, and those values.
Run = tuple[NDArray[np.int64], Floats]

# Steps are pooled in bins, each an eighth as long as the run before it. So the first bins, where
# training changes fastest, hold one step each.
_BIN_DIVISOR = 8
_TRIMMED_SHARE = 0.1  # A bin's level ignores this share of its values at each end.
# A bin's noise is at least this share of the median bin's. Clipping or rounding can leave a bin
# with no noise at all, and then any change there would be an alarm.
_MIN_NOISE = 0.1


@dataclass(frozen=True, slots=True, kw_only=True)
class Baseline:
    """The usual level and noise of a signal, as curves over the steps.

    Each curve is straight between two knots, and is flat before the first and after the last.

    Attributes:
        knots: The steps at which the curves are given, in rising order.
        levels: The signal's usual value at each knot.
        noises: At each knot, the mean size of what the level and the previous value do not predict.
        autocorrelation: The share of a step's distance from the level that the next step repeats.
    """

    knots: Sequence[float]
    levels: Sequence[float]
    noises: Sequence[float]
    autocorrelation: float

    def at(self, steps: Floats) -> tuple[Floats, Floats]:
        """Return the level and the noise at each of some steps."""
        return np.interp(steps, self.knots, self.levels), np.interp(steps, self.knots, self.noises)


def _bins_of(steps: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    """Pool steps into ever longer bins, and return the indices into `steps` that each bin holds."""
    edges = [0]
    while edges[-1] <= steps.max():
        edges.append(edges[-1] + max(edges[-1] // _BIN_DIVISOR, 1))
    order = np.argsort(steps, kind="stable")
    groups = np.split(order, np.searchsorted(steps[order], edges[1:-1]))
    return [group for group in groups if len(group)]


def _trimmed_mean(values: Floats) -> float:
    cut = int(_TRIMMED_SHARE * len(values))
    return float(np.sort(values)[cut : len(values) - cut].mean())


def fit_baseline(runs: Sequence[Run]) -> Baseline | None:
    """Fit a baseline to clean runs.

    Return None if the runs are identical or have no noise, since the noise cannot then be measured.
    """
    if all(np.array_equal(runs[0][1], run_values) for _, run_values in runs):
        return None
    steps, values = (np.concatenate(arrays) for arrays in zip(*runs, strict=True))
    bins = _bins_of(steps)
    knots = [float(steps[indices].mean()) for indices in bins]
    levels = [_trimmed_mean(values[indices]) for indices in bins]
    errors = values - np.interp(steps, knots, levels)
    # The first value of a run, or after a gap, has no previous error.
    previous_errors = np.where(np.diff(steps, prepend=steps[0]) == 1, np.roll(errors, 1), 0.0)

    def noises(residuals: Floats) -> Floats:
        """Return each bin's mean |residual|, or an empty array if all are as small as rounding."""
        sizes = np.array([np.abs(residuals[indices]).mean() for indices in bins])
        real = sizes[sizes > 1e-6 * np.abs(levels)]
        return np.maximum(sizes, _MIN_NOISE * np.median(real)) if len(real) else real

    # A first estimate of the noise puts the errors of all bins on one scale. From the scaled errors
    # we estimate the autocorrelation, and then the noise that is left once it is removed.
    rough = noises(errors)
    if not len(rough):
        return None
    scale = np.interp(steps, knots, rough)
    now, last = errors / scale, previous_errors / scale
    autocorrelation = float(np.clip(now @ last / (last @ last + 1), -0.9, 1))
    fine = noises(errors - autocorrelation * previous_errors)
    return Baseline(
        knots=knots,
        levels=levels,
        noises=(fine if len(fine) else rough).tolist(),
        autocorrelation=autocorrelation,
    )
