"""The recommended statistics, each of which turns residuals into a score.

The input is a signal with one value in each step, such as the loss. `whitening.py` gives each
step's residual, which is the part of the value that was not predicted, in standard deviations. It
also gives the residual's `size`. That is its magnitude, with a lower limit if the signal was
rounded when it was logged. A score is evidence of a change, in nats, and `Detector` compares it
with a threshold. Each statistic keeps its state in an array, `sums`, which it changes in place.
This is a kernel's code, as `compiled.py` explains.

To add a statistic, list it in `RESIDUAL_RULES`, and give it a signal in `detector.SIGNAL_OF`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from stuckat.detect.statistics.compiled import (
    Number,
    Numbers,
    clip,
    erfc,
    hypot,
    least,
    log,
    most,
    pick,
    sqrt,
)

# Healthy residuals may have tails as heavy as Student's t with this many degrees of freedom.
_DEGREES = 4
_CLIP = 2.0  # Residuals are clipped to this, so that one outlier cannot pass for a lasting shift.
_WIDER, _NARROWER = 2.0, 0.125  # The statistics look for the spread to change by these factors.
_MEMORIES = (8, 32)  # The probabilistic CUSUM's sums forget over about this many steps.


class Rule(NamedTuple):
    """One statistic on residuals.

    Attributes:
        update: Takes the state, a residual and its size, updates the state, and returns the score.
        state_size: How many numbers the state has.
        tests: How many tests a step amounts to. In a clean run, one step's score exceeds `s` with a
            chance of about `tests * exp(-s)` or less. An uncalibrated threshold follows from this.
        tail: For a self-calibrating detector, how rare a single healthy value far above the
            signal's usual range is, as `Envelope.limit` defines it. A gradient norm has healthy
            spikes of ten times its range and more.
    """

    update: Callable[[Numbers, Number, Number], Number]
    state_size: int
    tests: float
    tail: float = 3.0


def _surprise(size: Number) -> Number:
    """Return how unlikely a size is under Student's t, as -log(density at `size` / density at 0).

    This grows slowly. So the outliers of a heavy-tailed but healthy signal count for little, while
    the huge value from a corrupted exponent still counts for much.
    """
    return (_DEGREES + 1) * log(hypot(size / math.sqrt(_DEGREES - 1), 1))


def _evidence(residual: Number, size: Number, shift: float) -> tuple[Number, ...]:
    """Return one step's log-likelihood ratios for four kinds of change, against no change.

    They are a shift up by `shift` standard deviations, the same shift down, a wider spread, and a
    narrower spread.
    """
    clipped, surprise = clip(residual, _CLIP), _surprise(size)
    wider = surprise - _surprise(size / _WIDER) - math.log(_WIDER)
    narrower = surprise - _surprise(size / _NARROWER) - math.log(_NARROWER)
    allowance = shift * shift / 2
    return (
        shift * clipped - allowance,
        -shift * clipped - allowance,
        wider,
        most(narrower, -_CLIP) / 2,
    )


def _outlier(size: Number) -> Number:
    """Return -log of the chance of a residual this large, if that chance falls as 1 / size**3."""
    return 3 * log(hypot(size / 1.15, 1))


def cusum(sums: Numbers, residual: Number, size: Number) -> Number:
    """Score the evidence that the signal's level or spread has changed, with Page's CUSUM.

    Four sums add up the evidence for a shift up, a shift down, a wider spread and a narrower one.
    A sum that would fall below 0 starts again from 0. The score is the largest sum, so it alarms
    when a change lasts for some steps. One very large residual alarms at once.
    """
    for index, evidence in enumerate(_evidence(residual, size, 1.0)):
        sums[index] = most(sums[index] + evidence, 0.0)
    return most(_outlier(size) - 3, *(sums[index] for index in range(4)))


def bandit(sums: Numbers, residual: Number, size: Number) -> Number:
    """Score the same four kinds of evidence as `cusum`, in two-armed-bandit sums.

    A step's evidence is added to a sum that is 0 or more, and subtracted from a negative one. So
    a sum stays near 0 in a clean run, and runs away from 0 when a change lasts, which alarms. To
    keep the score low in a clean run, the form in `published.py` divides by the square root of the
    number of steps, and so grows less sensitive with time. This form relies instead on the
    allowance that `_evidence` subtracts in each step. One very large residual alarms at once.
    """
    for index, evidence in enumerate(_evidence(residual, size, 0.75)):
        sums[index] += pick(sums[index] >= 0, evidence, -evidence)
    return most(_outlier(size) - 3, *(abs(sums[index]) for index in range(4)))


def probabilistic_cusum(sums: Numbers, residual: Number, size: Number) -> Number:
    """Score how unlikely the recent residuals' mean or spread would be in a clean run.

    Exponentially weighted sums follow the residuals and their sizes, over about 8 and 32 steps, and
    are scaled to be standard normal. The score is -log of the smallest of their p-values, so it
    alarms when the last few dozen steps are shifted, noisier or quieter. One very large residual
    alarms at once.
    """
    clipped = clip(residual, _CLIP)
    # The square root of a size is nearly normal, and this standardises it.
    spread = (sqrt(most(least(size, 3.0), 0.02)) - 0.8) / 0.4
    for index, memory in enumerate(_MEMORIES):
        retained = 1 - 1 / memory
        added = math.sqrt(1 - retained * retained)
        sums[2 * index] = retained * sums[2 * index] + added * clipped
        sums[2 * index + 1] = retained * sums[2 * index + 1] + added * spread
    largest = most(*(abs(sums[index]) for index in range(2 * len(_MEMORIES))))
    return most(-log(erfc(largest / math.sqrt(2))), _outlier(size) - 3)


def bound(sums: Numbers, residual: Number, size: Number) -> Number:
    """Score one step by itself. It alarms when a value is far above or below its prediction."""
    return _outlier(size)


def spike(sums: Numbers, residual: Number, size: Number) -> Number:
    """Score one step by itself. It alarms only when a value is far above its prediction.

    This suits a loss, where a sudden fall is no cause for alarm.
    """
    return _outlier(most(residual, 0.0))


RESIDUAL_RULES = {
    "cusum": Rule(cusum, 4, 2.0),
    "bandit": Rule(bandit, 4, 3.0),
    "bound": Rule(bound, 0, 1.0),
    "probabilistic_cusum": Rule(probabilistic_cusum, 2 * len(_MEMORIES), 4.0),
    # `spike` is meant for a loss, which seldom leaps far above its range in healthy training.
    "spike": Rule(spike, 0, 0.5, tail=100.0),
}
