"""Self-calibrating statistics: silent on what healthy training does, and not on what faults do.

`trainer_logs/` holds the logs of a tiny Llama, which Hugging Face's `Trainer` trained with no
fault. The synthetic signals each imitate one trait of healthy training.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import statistics_tables
from stuckat.detect import Detector
from stuckat.detect.statistics.scores import RESIDUAL_RULES
from support import run

STEPS = np.arange(600)
NOISE = np.random.default_rng(0).lognormal(0, 0.03, len(STEPS))
LOGS = sorted(Path(__file__).with_name("trainer_logs").glob("*.csv"))

# Each trait, with whether it can be a loss's. `spike` is for losses, and is tried only on those.
HEALTHY = {
    "short last batches": (False, NOISE * np.where(STEPS % 100 == 99, 8, 1)),
    "a burst of spikes": (False, NOISE * np.where(abs(STEPS - 300) < 2, 10, 1)),
    "a rise at each epoch": (False, NOISE * 1.3 ** (STEPS // 150)),
    "a drop at each epoch": (True, NOISE * 0.5 ** (STEPS // 150)),
    "a clipping plateau": (True, np.minimum(NOISE * np.linspace(1.5, 0.7, len(STEPS)), 1)),
    "hard batches": (True, NOISE * np.where(STEPS == 550, 1, 1e-3 + np.exp(-STEPS / 20))),
    "rounding to zero": (True, (NOISE * np.exp(-STEPS / 30)).round(4)),
    "a late start": (True, NOISE * (STEPS >= 200)),
}


def first_alarm(name, values):
    return Detector(name, steps=len(values)).first_alarm(values)


@pytest.mark.parametrize("trait", HEALTHY)
def test_a_trait_of_healthy_training_raises_no_alarm(trait):
    is_loss, values = HEALTHY[trait]
    names = [name for name in RESIDUAL_RULES if is_loss or name != "spike"]
    assert [name for name in names if first_alarm(name, values) is not None] == []


@pytest.mark.parametrize("log", LOGS, ids=lambda log: log.stem)
def test_the_default_passes_a_healthy_trainer_log_and_not_one_with_a_fault(log, tmp_path):
    assert run("detect", log).exit_code == 0
    table = np.loadtxt(log, delimiter=",", skiprows=1)
    table[200:, 2] *= 10
    faulty = tmp_path / "faulty.csv"
    np.savetxt(faulty, table, delimiter=",", header="step,loss,grad_norm", comments="")
    rows = json.loads(run("detect", faulty, "--json").stdout)
    assert 201 <= min(row["first_alarm"] for row in rows if row["alarms"]) <= 215


@pytest.mark.parametrize("factor", [3, 1e-3])
@pytest.mark.parametrize("name", ["cusum", "bandit", "probabilistic_cusum"])
def test_a_lasting_change_far_beyond_the_range_is_found(name, factor):
    assert 400 <= first_alarm(name, NOISE * np.where(STEPS >= 400, factor, 1)) <= 415


def test_bound_finds_a_huge_value_at_once_and_a_smaller_jump_when_it_has_lasted():
    assert first_alarm("bound", NOISE * np.where(STEPS == 400, 50, 1)) == 400
    assert 403 < first_alarm("bound", NOISE * np.where(STEPS >= 400, 5, 1)) < 410


def test_a_spike_in_a_negative_loss_is_found_though_its_magnitude_falls():
    assert first_alarm("spike", np.where(STEPS == 400, 50, -100 * NOISE)) == 400


@given(st.sampled_from(list(RESIDUAL_RULES)), st.integers(-60, 60), st.integers(0, 99))
def test_the_scores_do_not_depend_on_the_signals_unit(name, exponent, seed):
    values = np.random.default_rng(seed).lognormal(0, 0.3, 150) * np.where(STEPS[:150] > 99, 20, 1)
    scores = Detector(name).scores(values)
    assert Detector(name).scores(values * 2.0**exponent) == pytest.approx(scores, abs=1e-6)


@pytest.mark.parametrize("factor", [1, 10])
def test_a_state_of_version_1_carries_on_with_no_new_warm_up(factor):
    detector = Detector("cusum")
    for value in NOISE[:300]:
        detector.update(value)
    state = detector.state_dict() | {"version": 1}
    del state["run"]["envelope"]
    loaded = Detector("cusum")
    loaded.load_state_dict(state)
    alarms = [loaded.update(factor * value) for value in NOISE[300:320]]
    assert alarms == [detector.update(factor * value) for value in NOISE[300:320]]
    assert any(alarms) == (factor > 1)


@pytest.mark.slow
def test_the_tables_of_the_statistics_results_are_current():
    page = statistics_tables.PAGE.read_text()
    assert page.count("<!-- table") == 3
    assert page == statistics_tables.with_current_tables(page), "run `make figures`"


@pytest.mark.slow
def test_the_tool_for_healthy_logs_gives_a_row_like_the_published_ones(tmp_path):
    import healthy_logs

    healthy_logs.train("mlp_fp16", 0, tmp_path)
    row = healthy_logs.first_alarms(tmp_path)
    header = statistics_tables.HEALTHY_RUNS.read_text().partition("\n")[0].replace('"', "")
    assert ["kind", "seed", *row] == header.split(",")
    # The loss scaler skipped some steps, which are in the log but have no signals.
    assert 500 < row["steps"] < len((tmp_path / "log.csv").read_text().splitlines()) - 1
