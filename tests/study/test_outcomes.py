"""The rules that give a run its outcome and its failure mode, tried on made-up logs.

A run is compared with its *clean twin*, the same training without the fault. *Nudged twins* are
fault-free runs that show how far rounding alone moves a run, and so set the thresholds. A run's
`distance` is how far its final weights are from the clean twin's, as a share of their norm.
"""

import math
import random

import pytest

from stuckat.study.analysis.outcomes import judge, noise_thresholds
from stuckat.study.training.results import Result
from studies import result_of

FLAT = [2.0] * 40
CLEAN = result_of(FLAT)  # the clean twin, which ends at a perplexity of 10
# One nudged twin that stays close. The thresholds are then 1% for the perplexity, 10% for a jump of
# the loss, and 0.04 (twice this twin's) for the distance.
QUIET = [result_of(FLAT[10:], start=10, perplexity=10.01, distance=0.02)]
RAMP = [2.0 + 0.02 * step for step in range(30)]  # 29% higher at the end, and never abruptly
SPIKE = [2.0] * 15 + [2.3] + [2.0] * 14


def verdict(losses=FLAT[10:], nudged=QUIET, **others):
    """Return the outcome and the failure mode of a made-up run whose fault starts at step 10."""
    row = judge(result_of(losses, start=10, **others), noise_thresholds(CLEAN, nudged))
    return row["outcome"], row["failure_mode"]


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        ({"perplexity": 10.09, "distance": 0.039}, ("unchanged", "none")),
        ({"perplexity": 10.09, "distance": 0.041}, ("unchanged", "gradual drift")),
        ({"perplexity": 10.11}, ("changed", "silent degradation")),
        ({"perplexity": 9.8, "distance": 0.1}, ("changed", "gradual drift")),
        ({"losses": RAMP, "perplexity": 14.0}, ("changed", "silent degradation")),
        ({"losses": SPIKE}, ("unchanged", "spike-and-recover")),
        ({"losses": [2.0] * 15 + [2.19] + [2.0] * 14}, ("unchanged", "none")),
        ({"losses": SPIKE, "perplexity": 11.0}, ("changed", "spike-and-degrade")),
        ({"losses": [3.0] * 30, "perplexity": 20.0}, ("changed", "spike-and-degrade")),
        ({"losses": [math.nan] + [2.0] * 29}, ("unchanged", "spike-and-recover")),
        ({"grad_norm": [math.inf] + [1.0] * 29}, ("unchanged", "spike-and-recover")),
        ({"grad_norm": [None] * 30}, ("unchanged", "none")),
        ({"skipped": [True] * 30, "perplexity": 30.0}, ("changed", "spike-and-degrade")),
        ({"perplexity": 1e300}, ("changed", "silent degradation")),
        ({"perplexity": math.inf}, ("crashed", "none")),
        (
            {"losses": [2.0, math.nan], "perplexity": math.nan, "distance": None},
            ("crashed", "none"),
        ),
    ],
)
def test_a_run_gets_the_outcome_and_the_failure_mode_that_the_rules_give(run, expected):
    assert verdict(**run) == expected


def test_nudged_twins_that_stray_widen_every_threshold():
    wild = [*QUIET, result_of(SPIKE, start=10, perplexity=9.7, distance=0.3)]
    assert verdict(SPIKE, wild, perplexity=10.59, distance=0.59) == ("unchanged", "none")
    assert verdict(SPIKE, wild, perplexity=10.61) == ("changed", "silent degradation")


def test_a_harmless_run_is_seldom_called_changed_even_if_the_twins_stray():
    generator, changed = random.Random(0), 0
    for _ in range(200):
        clean, harmless, *twins = (generator.gauss(10, 0.5) for _ in range(6))
        nudged = [result_of(FLAT[10:], start=10, perplexity=twin) for twin in twins]
        limits = noise_thresholds(result_of(FLAT, perplexity=clean), nudged)
        row = judge(result_of(FLAT[10:], start=10, perplexity=harmless), limits)
        changed += row["outcome"] == "changed"
    assert changed <= 14  # Without the margin of two, about 40 would be called changed.


def test_a_skipped_step_is_not_a_spike_if_a_healthy_twin_skips_one_too():
    once = [True] + [False] * 29
    scaled = [result_of(FLAT[10:], start=10, skipped=once)]
    assert verdict(nudged=scaled, skipped=once[::-1]) == ("unchanged", "none")


def test_an_error_is_not_a_crash_and_a_run_that_needed_no_training_ends_as_its_twin():
    thresholds = noise_thresholds(CLEAN, QUIET)
    assert judge(Result(error="bug"), thresholds) == {"outcome": "error", "error": "bug"}
    row = judge(Result(identical=True), thresholds)
    assert (row["outcome"], row["activations"], row["perplexity"]) == ("unchanged", 0, 10.0)
