"""The three statistics of Zhang, Zhang and Yan (2025), with the paper's fixed thresholds.

They are here for comparison, and are not recommended: the CUSUM and the bandit alarm in most clean
runs. `Detector` gives them the signal's raw values, with no drift or autocorrelation removed.

The CUSUM and the bandit compare each value with the *reference*, which is the first 50 values of
the run. Both keep their state in an array, `sums`, which they change in place. `sums[0]` counts the
values. `sums[1]` is the reference's mean, and `sums[2]` is the sum of its squared deviations from
that mean. The later entries are the statistic's running sums.
"""

from collections.abc import Callable
from typing import NamedTuple

from stuckat.detect.statistics.compiled import Number, Numbers, floor, most, pick, sqrt

REFERENCE_STEPS = 50  # This many values at the start give the mean and the standard deviation.
_BANDIT_INTERVAL = 5  # The bandit tests its sums once in this many steps.


class PublishedRule(NamedTuple):
    """One statistic from the paper.

    Attributes:
        update: Takes the state and a value, updates the state, and returns the score.
        state_size: How many numbers the state has.
        limit: The paper's threshold.
    """

    update: Callable[[Numbers, Number], Number]
    state_size: int
    limit: float


def _standardised(sums: Numbers, value: Number) -> tuple[Number, Number]:
    """Return the number of steps since the reference ended, and the value's z-score against it.

    While the reference is still being collected, the value is added to it and both results are 0.
    """
    count, mean, squares = sums[0] + 1, sums[1], sums[2]
    sums[0] = count
    collecting = count <= REFERENCE_STEPS
    # This is Welford's update of a mean and a variance.
    sums[1] = pick(collecting, mean + (value - mean) / count, mean)
    sums[2] = pick(collecting, squares + (value - mean) * (value - sums[1]), squares)
    deviation = most(sqrt(squares / (REFERENCE_STEPS - 1)), 1e-100)
    return most(count - REFERENCE_STEPS, 0), pick(collecting, 0, (value - mean) / deviation)


def bound(sums: Numbers, value: Number) -> Number:
    """Score the value's magnitude. It alarms when a moment is larger than 20, of either sign."""
    return abs(value)


def cusum(sums: Numbers, value: Number) -> Number:
    """Score how far the mean of all values since the reference has moved from the reference's.

    The score is |Z|, where Z is the sum of the z-scores divided by the root of their number. The
    paper alarms when the two-sided p-value is below 5%, which is when |Z| is above 1.96.
    """
    steps, x = _standardised(sums, value)
    sums[3] += x
    return pick(steps > 0, abs(sums[3]) / sqrt(steps), 0)


def bandit(sums: Numbers, value: Number) -> Number:
    """Score a change of mean with the two-armed-bandit statistic, in our reconstruction of it.

    A sum adds each z-score while it is 0 or more, and subtracts it while it is negative. One sum
    does this for the z-scores and another for their negatives. Every fifth step, the score is the
    larger magnitude divided by the root of the number of steps, and above 1.96 is an alarm. In the
    other steps the score is 0.
    """
    steps, x = _standardised(sums, value)
    sums[3] += pick(sums[3] >= 0, x, -x)
    sums[4] += pick(sums[4] >= 0, -x, x)
    tested = (steps > 0) & steps.equals(floor(steps / _BANDIT_INTERVAL) * _BANDIT_INTERVAL)
    return pick(tested, most(abs(sums[3]), abs(sums[4])) / sqrt(steps), 0)


PUBLISHED = {
    "published_bound": PublishedRule(bound, 0, 20.0),
    "published_cusum": PublishedRule(cusum, 4, 1.96),
    "published_bandit": PublishedRule(bandit, 5, 1.96),
}
