import math
import random

import pytest

from stuckat.study.analysis.outcomes import judge, yardstick_of
from stuckat.study.training.results import Result
from studies import result_of

FLAT = [2.0] * 40
CLEAN = result_of(FLAT)
QUIET = [result_of(FLAT[10:], start=10, perplexity=10.01, distance=0.02)]
RAMP = [2.0 + 0.02 * at for at in range(30)]  # 29% higher at the end, and never abruptly
SPIKE = [2.0] * 15 + [2.3] + [2.0] * 14


def verdict(losses=FLAT[10:], nudged=QUIET, **others):
    row = judge(result_of(losses, start=10, **others), yardstick_of(CLEAN, nudged))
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
def test_each_rule(run, expected):
    assert verdict(**run) == expected


def test_twins_that_stray_widen_every_limit():
    wild = [*QUIET, result_of(SPIKE, start=10, perplexity=9.7, distance=0.3)]
    assert verdict(SPIKE, wild, perplexity=10.59, distance=0.59) == ("unchanged", "none")
    assert verdict(SPIKE, wild, perplexity=10.61) == ("changed", "silent degradation")


def test_a_harmless_run_among_twins_that_stray_is_seldom_changed():
    generator, changed = random.Random(0), 0
    for _ in range(200):
        clean, harmless, *twins = (generator.gauss(10, 0.5) for _ in range(6))
        nudged = [result_of(FLAT[10:], start=10, perplexity=twin) for twin in twins]
        limits = yardstick_of(result_of(FLAT, perplexity=clean), nudged)
        row = judge(result_of(FLAT[10:], start=10, perplexity=harmless), limits)
        changed += row["outcome"] == "changed"
    assert changed <= 14  # The furthest twin alone would be passed about 40 times.


def test_skips_that_a_healthy_loss_scaler_makes_are_no_spike():
    once = [True] + [False] * 29
    scaled = [result_of(FLAT[10:], start=10, skipped=once)]
    assert verdict(nudged=scaled, skipped=once[::-1]) == ("unchanged", "none")


def test_an_error_is_no_crash_and_an_untrained_run_is_its_twin():
    yardstick = yardstick_of(CLEAN, QUIET)
    assert judge(Result(error="bug"), yardstick) == {"outcome": "error", "error": "bug"}
    row = judge(Result(identical=True), yardstick)
    assert (row["outcome"], row["activations"], row["perplexity"]) == ("unchanged", 0, 10.0)
