"""`rise`: a loss that goes up and stays is an alarm, and the ways of a healthy loss are not."""

import numpy as np
import pytest

from stuckat.detect.logs.rise import RISE
from support import run

STEPS = np.arange(300)


def pretraining(steps=STEPS, noise=0.03):
    return 3 + 8 * np.exp(-steps / 40) + np.random.default_rng(0).normal(0, noise, len(steps))


def alarms(loss):
    return np.flatnonzero(RISE.scores(loss) > RISE.threshold)


@pytest.mark.parametrize("start", [100, 200])
@pytest.mark.parametrize(
    "factor",
    [
        lambda age: 1.5,
        lambda age: 2,
        lambda age: 1 + 2.5 * np.minimum(age / 20, 1),
        lambda age: 1.02**age,
    ],
)
def test_a_lasting_rise_is_an_alarm_by_default(tmp_path, start, factor):
    loss = pretraining() * np.where(start <= STEPS, factor(STEPS - start), 1)
    assert start <= alarms(loss)[0] < start + 40
    np.savetxt(tmp_path / "log.csv", loss, header="loss", comments="")
    assert run("detect", tmp_path / "log.csv").exit_code == 1


@pytest.mark.parametrize(("length", "factor"), [(3, 0.0), (8, 2.0), (100, 1.1), (100, 0.3)])
def test_a_dip_a_burst_a_small_rise_or_a_fall_is_no_alarm(length, factor):
    loss = pretraining()
    loss[200 : 200 + length] *= factor
    assert not len(alarms(loss))


@pytest.mark.parametrize("noise", [0.03, 1.0, 10.0])
def test_a_long_noisy_run_has_no_alarm(noise):
    assert not len(alarms(pretraining(np.arange(1_000_000), noise)))


def test_a_part_of_the_loss_may_rise(tmp_path):
    table = np.column_stack([pretraining(), 1 + STEPS / 300])
    np.savetxt(tmp_path / "log.csv", table, delimiter=",", header="loss,kl_loss", comments="")
    assert run("detect", tmp_path / "log.csv").exit_code == 0
    assert run("detect", tmp_path / "log.csv", "--detector", "rise").exit_code == 1
