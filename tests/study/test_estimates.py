"""Weighted shares and their intervals, checked against SciPy and against known populations.

A run's weight corrects for faults that a study sampled more often than they occur.
"""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from stuckat.study.analysis.estimates import Estimate, counted_runs, estimate_share


def rows_for(events, weights):
    """Make a row for each independent run, with its weight and whether the event happened."""
    return [
        {"sweep": "", "draw": draw, "site_seed": 0, "weight": weight, "event": bool(event)}
        for draw, (event, weight) in enumerate(zip(events, weights, strict=True))
    ]


def happened(row):
    return row["event"]


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.floats(0.01, 100))
def test_equal_weights_give_clopper_and_pearsons_interval(events, weight):
    ours = estimate_share(rows_for(events, [weight] * len(events)), happened)
    theirs = binomtest(sum(events), len(events))
    expected = (theirs.statistic, *theirs.proportion_ci(method="exact"))
    assert (ours.value, ours.low, ours.high) == pytest.approx(expected, abs=1e-9)


def test_repeating_a_fault_does_not_narrow_the_interval():
    rows = rows_for([1, 0, 0, 1, 0], [1, 2, 3, 1, 2])
    once, often = estimate_share(rows, happened, 3), estimate_share(rows * 9, happened, 3)
    assert (often.low, often.high) == pytest.approx((once.low, once.high))


@pytest.mark.parametrize("harm", [(0.9, 0.2, 0.0), (0.5, 0.02, 0.02), (1.0, 0.9, 0.6)])
@pytest.mark.parametrize("size", [8, 60])
def test_intervals_cover_the_true_share_of_an_oversampled_population(harm, size):
    """`harm` is the chance of harm in each class of fault, and `size` the number of runs."""
    rng = np.random.default_rng(0)
    # Three classes of fault, each with a share of the population and an oversampling factor.
    shares, factors = np.array([0.05, 0.55, 0.4]), np.array([8, 1, 0.3])
    truth, chances, covered = shares @ harm, shares * factors / (shares @ factors), 0
    for _ in range(400):
        classes = rng.choice(3, size, p=chances)
        rows = rows_for(rng.random(size) < np.take(harm, classes), 1 / factors[classes])
        estimate = estimate_share(rows, happened, 1 / 0.3)
        covered += estimate.low <= truth <= estimate.high
    assert covered >= 0.95 * 400


def test_the_difference_of_two_shares_has_newcombes_interval():
    gap = Estimate(0.5, 0.2, 0.55) - Estimate(0.1, 0.0, 0.5)
    assert (gap.value, gap.low) == pytest.approx((0.4, -0.1))


def test_errors_and_faults_that_never_acted_are_not_counted():
    kinds = [("error", None), ("unchanged", 0), ("unchanged", 3), ("crashed", 1)]
    rows = [{"outcome": outcome, "activations": count} for outcome, count in kinds]
    assert counted_runs(rows) == rows[2:]
