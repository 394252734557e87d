"""The statistical detectors: their delays, false-alarm rates, formulas and saved state.

The signal is `moment`, a synthetic first moment of Adam whose gradients may change at step 240.
`shift` is then added to the gradients, and `scale` multiplies them. A clean run has no such change.
False-alarm rates are checked with a binomial test. The `published_` statistics come from a paper,
and are compared with their formulas in NumPy.
"""

import functools
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from statistics_tables import moment
from stuckat import StuckatError
from stuckat.detect import Detector, calibrate
from stuckat.detect.statistics.calibration import calibrate_together, split_runs
from stuckat.detect.statistics.detector import NAMES, as_run
from stuckat.detect.statistics.scores import RESIDUAL_RULES


@functools.cache
def calibrated(name):
    return calibrate(name, [moment(seed) for seed in range(100)])


def median_delay(detector, **fault):
    """Return the median number of steps from the fault to the alarm, ignoring earlier alarms."""
    delays = []
    for seed in range(500, 521):
        step = detector.first_alarm(moment(seed, **fault))
        if step is None:
            delays.append(math.inf)
        elif step >= 240:
            delays.append(step - 240)
    return np.median(delays)


@pytest.mark.parametrize("shift", [1, -1])
@pytest.mark.parametrize(("name", "steps"), [("cusum", 40), ("bandit", 80)])
def test_a_shift_of_one_standard_deviation_is_found_within_the_expected_steps(name, steps, shift):
    assert median_delay(calibrated(name), shift=shift) <= steps
    assert median_delay(Detector(name, steps=400), shift=shift) <= steps


@pytest.mark.parametrize("scale", [4, 0.05])
@pytest.mark.parametrize("name", ["cusum", "bandit", "probabilistic_cusum"])
def test_a_change_of_magnitude_is_found(name, scale):
    assert median_delay(calibrated(name), scale=scale) <= 80


def test_the_published_cusum_alarms_in_most_clean_runs_and_the_calibrated_one_in_few():
    runs = [moment(seed) for seed in range(1000, 1060)]
    ours, published = (
        sum(detector.first_alarm(run) is not None for run in runs)
        for detector in (calibrated("cusum"), Detector("published_cusum"))
    )
    assert ours <= 9
    assert published >= 50


def test_the_chance_of_a_false_alarm_is_the_one_asked_for_even_on_a_random_walk():
    walks = np.random.default_rng(0).standard_cauchy((300, 5, 30)).cumsum(axis=2)
    # Each trial calibrates on four runs, and tests on the fifth.
    alarms = sum(
        calibrate("cusum", runs[:4], 0.2).first_alarm(runs[4]) is not None for runs in walks
    )
    assert stats.binomtest(alarms, 300, 0.2).pvalue > 0.01


def test_detectors_that_are_calibrated_together_share_one_false_alarm_rate():
    noise = np.random.default_rng(1).standard_normal((200, 3, 5, 25))
    alarms = 0
    for signals in noise:
        # Each trial calibrates on four runs of three signals, and tests on the fifth run.
        watched = [("bound", list(map(as_run, runs[:4]))) for runs in signals]
        pairs = zip(calibrate_together(watched, 0.2), signals, strict=True)
        alarms += any(detector.first_alarm(runs[4]) for detector, runs in pairs)
    assert stats.binomtest(alarms, 200, 0.2).pvalue > 0.01


@given(st.integers(19, 2000))
def test_the_baseline_and_the_threshold_are_fitted_on_separate_runs(count):
    baseline_runs, threshold_runs, rank = split_runs(count, 0.05)
    assert sorted(baseline_runs + threshold_runs) == list(range(count))
    assert 1 <= rank <= 0.05 * (len(threshold_runs) + 1) + 1e-9


def test_only_an_upward_spike_raises_an_alarm_and_a_falling_loss_does_not():
    steps = np.arange(600)
    noises = np.random.default_rng(2).standard_normal((20, 600))
    losses = 2 + 4 * np.exp(-steps / 80) + 0.05 * noises * (1 + np.exp(-steps / 200))
    assert sum(Detector("cusum", steps=600).first_alarm(run) is not None for run in losses) <= 3
    losses[0, 400] += 2
    assert Detector("spike", steps=600).first_alarm(losses[0]) == 400
    assert Detector("spike", steps=600).first_alarm(-losses[0]) is None


def test_the_published_statistics_match_their_formulas():
    """The first 50 values give the mean and the deviation. The bandit tests every fifth step."""
    x = moment(3)
    standard = (x[50:] - x[:50].mean()) / x[:50].std(ddof=1)
    roots = np.sqrt(np.arange(1, len(standard) + 1))
    assert Detector("published_cusum").scores(x)[50:] == pytest.approx(
        abs(standard.cumsum()) / roots
    )

    def walk(values):
        total = 0.0
        for value in values:
            total += value if total >= 0 else -value
            yield abs(total)

    both = np.maximum(list(walk(standard)), list(walk(-standard))) / roots
    assert Detector("published_bandit").scores(x)[54::5] == pytest.approx(both[4::5])
    assert Detector("published_bound").first_alarm([1, -19.9, 20, -20.1]) == 3


@pytest.mark.parametrize("name", [*RESIDUAL_RULES, "nan"])
def test_nan_alarms_at_once_and_a_constant_never_does(name):
    assert Detector(name).first_alarm([1.0, math.nan]) == 1
    assert Detector(name).first_alarm([0.25] * 300) is None
    assert Detector(name).first_alarm([0.0] * 300 + [math.inf]) == 300


@given(st.sampled_from(NAMES), st.lists(st.floats(), max_size=60), st.integers(0, 90))
def test_a_detector_resumed_from_json_scores_as_an_uninterrupted_one_does(name, values, cut):
    values = [*moment(0, 55), *values]
    first, second = Detector(name), Detector(name)
    for value in values[:cut]:
        first.update(value)
    second.load_state_dict(json.loads(json.dumps(first.state_dict(), allow_nan=False)))
    resumed = []
    for value in values[cut:]:
        second.update(value)
        resumed.append(second.score)
    assert resumed == Detector(name).scores(values)[cut:].tolist()
    assert not np.isnan(resumed).any()


def test_a_saved_detector_keeps_its_calibration_and_its_state_does_not_grow(tmp_path):
    path = tmp_path / "cusum.json"
    calibrated("cusum").save(path)
    loaded, run = Detector.load(path), moment(7, shift=1)
    assert loaded.scores(run).tolist() == calibrated("cusum").scores(run).tolist()
    assert loaded.threshold == calibrated("cusum").threshold
    for value in moment(8, 5000):
        loaded.update(value)
    assert len(json.dumps(loaded.state_dict())) < 1.2 * path.stat().st_size


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 3}, "version 3"), ({"run": {}}, "damaged"), ({"kind": ""}, "not a saved")],
)
def test_a_file_that_is_not_a_valid_saved_detector_is_refused(tmp_path, change, message):
    path = tmp_path / "d.json"
    path.write_text(json.dumps(Detector("cusum").state_dict() | change))
    with pytest.raises(StuckatError, match=message):
        Detector.load(path)


@pytest.mark.parametrize(
    ("name", "runs", "message"),
    [
        ("cusum", [moment(0)] * 18, "at least 19 clean runs, and there are 18"),
        ("cusum", [moment(0)] * 19, "clean runs 0 and 1, counting from 0, have the same values"),
        ("cusum", [[1.0, math.nan]] * 19, "clean run 0 has nan at step 1"),
        ("cusum", [moment(seed, 10) for seed in range(19)], "more than 20 values"),
        ("cusum", moment(0), "must be a 1-D array"),
        ("cusun", [], "the nearest is cusum"),
    ],
)
def test_clean_runs_that_cannot_calibrate_are_refused(name, runs, message):
    with pytest.raises(StuckatError, match=message):
        calibrate(name, runs)
