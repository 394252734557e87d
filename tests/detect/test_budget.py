"""The checks keep to their budget, follow the model's work, and take turns on all its operations.

The multiply-adds that they spend are counted from the shapes of the probes. `NEGATING` is a stuck
gate that makes a unit's sums negative.
"""

import math
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import stuckat
from rigs import gpt2, loss_of
from stuckat.detect import watch
from stuckat.detect.checks import schedule
from stuckat.detect.checks.budget import budget_of
from stuckat.detect.checks.probe import DEPTH
from studies import NEGATING

pytestmark = pytest.mark.filterwarnings("error::UserWarning:stuckat")
FLOOR = budget_of().floor


@pytest.fixture
def probes(monkeypatch):
    """List the type and the shape of each probe, in place of running it at its full size."""
    seen, probe = [], schedule.probe

    def listed(dtype, device, shape, *rest):
        seen.append((dtype, shape))
        return probe(dtype, device, (13, 16), *rest)

    monkeypatch.setattr(schedule, "probe", listed)
    return seen


@given(macs=st.integers(10**6, 10**10), units=st.sampled_from([64, 16896, 2**18, 2**21]))
def test_a_users_budget_is_kept_and_at_least_half_of_it_is_used(macs, units):
    budget = budget_of(macs, units)
    period = math.ceil(budget.floor / macs)
    steps = period * 2 * max(len(budget.others), 1)
    rounds = [budget.round_of(step) for step in range(0, steps, period)]
    assert period == 1 or budget.round_of(period - 1) is None
    areas = sum(math.prod(shape) for number in rounds for shape in budget.probe_shapes(number, 0))
    spent = areas * DEPTH + len(rounds) * budget.window_macs(0)
    assert macs / 2 <= spent / steps <= macs


def test_the_default_is_a_thousandth_of_the_work_between_a_floor_and_a_ceiling():
    budget = budget_of()
    areas = [math.prod(budget.probe_shapes(0, work)[0]) for work in (0, 10**9, 2 * 10**11, 10**15)]
    assert areas == [2**20, 2**20, 5 * 2**20, 2**23]
    assert 52e6 < budget.floor < 53e6


def test_the_probe_grows_with_a_long_prompt_and_shrinks_again_for_one_token(probes):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    with watch(model, None, "probe", units=16), torch.no_grad():
        for tokens in (1, 4096, 1, 4096):
            model(torch.ones(tokens, 512))
    macs = [math.prod(shape) * DEPTH for _, shape in probes]
    assert macs[0] == macs[2] < macs[1] == macs[3]
    assert 0.4 < macs[1] / (4096 * 512 * 512 * 2 / 1000) <= 1


def test_the_probe_takes_the_type_in_which_most_of_the_work_is_done(probes):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.body = nn.Linear(8, 2), nn.Linear(8, 64, dtype=torch.bfloat16)

        def forward(self, x):
            return self.router(x), self.body(x.bfloat16())

    with watch(model := Routed()):
        model(torch.ones(4, 8))
    assert [dtype for dtype, _ in probes] == [torch.bfloat16]


@pytest.mark.filterwarnings("ignore:the fault")
def test_a_budget_below_the_floor_leaves_out_steps_and_still_reaches_the_whole_chip():
    model = nn.Linear(4, 4)
    chip = {"chip": stuckat.Chip(8, 128, 128), "place": (7, 127, 127)}
    with (
        watch(model, on_alarm=id, budget=FLOOR // 4 + 1) as monitor,
        stuckat.inject(model, NEGATING, **chip),
    ):
        for _ in range(10):
            model(torch.ones(4))
    assert [alarm.step for alarm in monitor.alarms] == [0, 4, 8]


def test_alarms_follow_from_the_seed_and_not_from_the_clock(monkeypatch):
    def alarms(seed):
        model = gpt2()
        optimizer = torch.optim.SGD(model.parameters())
        with (
            watch(model, optimizer, on_alarm=id, seed=seed, units=256) as monitor,
            stuckat.inject(model, NEGATING, optimizer=optimizer),
        ):
            for step in range(4):
                loss_of(model, step).backward()
                optimizer.step()
        return monitor.alarms

    first, ticks = alarms(0), iter(range(0, 10**12, 1000))
    assert first != alarms(1)
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks))
    assert first == alarms(0)


@pytest.mark.parametrize(
    "options",
    [{"budget": 0}, {"budget": 0.01}, {"budget": "1%"}, {"units": 0}, {"units": 2**25}],
    ids=str,
)
def test_a_bad_budget_or_number_of_units_is_refused_by_name(options):
    with pytest.raises(stuckat.StuckatError, match=f"{next(iter(options))} .*whole number from 1"):
        watch(nn.Linear(2, 2), **options)


class Mixed(nn.Module):
    """A convolution, fused attention, and a module that runs two bare matmuls."""

    class Attention(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x)

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Parameter(torch.randn(8, 8)) for _ in range(2))

        def forward(self, x):
            return x @ self.first @ self.second

    def __init__(self):
        super().__init__()
        self.conv, self.attention, self.pair = nn.Conv2d(4, 4, 1), self.Attention(), self.Pair()

    def forward(self, x):
        return self.pair(self.attention(self.conv(x)))


@pytest.mark.filterwarnings("ignore:the fault")
@pytest.mark.parametrize("phase", ["fwd_outputs", "bwd_grad_inputs"])
@pytest.mark.parametrize("layer", ["conv", "attention", "pair"])
def test_every_kind_of_layer_has_its_turn_in_both_passes(layer, phase):
    torch.manual_seed(0)
    model = Mixed()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    fault = {"layer": layer, "phase": phase, "chip": stuckat.Chip(1, 2, 2), "start": 1}
    with (
        watch(model, optimizer, "checksum", on_alarm=id) as monitor,
        stuckat.inject(model, NEGATING, optimizer=optimizer, **fault),
    ):
        for _ in range(16):  # Four operations have three turns each, in whole cycles from step 4.
            model(torch.randn(2, 4, 8, 8, requires_grad=True)).square().sum().backward()
            optimizer.step()
    assert {alarm.layer for alarm in monitor.alarms} == {layer}


@pytest.mark.parametrize("broken", [0, 1, 2])
def test_large_matrices_take_turns_in_the_check_of_the_weights(broken):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, on_alarm=id) as monitor, torch.no_grad():
        model[broken].weight[5, 7] = math.nan
        for _ in range(4):
            model(torch.ones(1024))
            optimizer.step()
    assert [(alarm.step, alarm.layer) for alarm in monitor.alarms] == [(broken, str(broken))]


@pytest.mark.parametrize("options", [{"budget": 2 * 10**8}, {"detectors": "weights"}], ids=str)
def test_every_weight_is_read_if_the_budget_allows_it_or_there_is_no_other_check(options):
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, on_alarm=id, **options) as monitor, torch.no_grad():
        model[2].weight[5, 7] = math.nan
        model(torch.ones(1024))
        optimizer.step()
    assert [(alarm.step, alarm.layer) for alarm in monitor.alarms] == [(0, "2")]
