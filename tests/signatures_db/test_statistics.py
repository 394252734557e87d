"""Estimates from sampled faults, against a worked example and a population whose truth is known."""

import numpy as np
import pyarrow as pa
import pytest

from stuckat.signatures_db.analysis.statistics import effects, status_margin, status_shares


def test_result_shares_weight_a_fault_by_its_class_and_by_how_often_it_acts():
    """Each list below has an entry for each of three faults, whose classes have 3, 1 and 1 members.

    Only the two silent faults count. They give 3 * 10 and 1 * 30 wrong results, or 60 in all.
    `multiplicity` counts the results with one flipped bit and with two, so each kind makes up half.
    Of the 60 results, 3 * 5 are zeroed and 1 * 3 are NaN. Shapes and severities are shares of the
    faults, and so split 3 to 1.
    """
    table = pa.table(
        {
            "outcome": ["silent", "silent", "detected"],
            "wrong": [10, 30, 99],
            "multiplicity": [[10, 0], [0, 30], [99, 0]],
            "zeroed": [5, 0, 99],
            "nans": [0, 3, 0],
            "infs": [0, 0, 0],
            "shape": ["row", "element", "line"],
            "severity": [1e3, 0.001, None],
            "error_median": [8.0, 2.0, 1.0],
        }
    )
    summary = effects(table, np.array([3.0, 1.0, 1.0]))
    assert [summary.results[label] for label in ("1", "2 to 3", "8+")] == [0.5, 0.5, 0]
    assert (summary.results["zeroed"], summary.results["NaN"], summary.error_median) == (
        0.25,
        0.05,
        8.0,
    )
    assert summary.shapes == {"row": 0.75, "element": 0.25}
    assert summary.severities == {"catastrophic": 0.75, "minor": 0.25}


def test_the_interval_around_a_share_contains_the_truth_about_95_times_in_100():
    rng = np.random.default_rng(0)
    weights = rng.integers(1, 6, 2000)
    masked = rng.random(2000) < weights / 10
    truth, contains_truth = weights[masked].sum() / weights.sum(), []
    for _ in range(300):
        faults = pa.table({"status": np.where(masked, "masked", "silent"), "weight": weights})
        sampled = faults.take(rng.permutation(2000)[:800])
        error = abs(status_shares(sampled)["masked"] - truth)
        contains_truth.append(error <= status_margin(sampled, "masked", 0.4))
    assert np.mean(contains_truth) == pytest.approx(0.95, abs=0.035)
