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
from rigs import checkpointed, gpt2, loss_of
from stuckat.detect import watch
from stuckat.detect.checks import checkpointing, schedule
from stuckat.detect.checks.budget import budget_of
from stuckat.detect.checks.probe import DEPTH
from stuckat.intercept.attachment import attach
from stuckat.intercept.handler import Handler, HandlerOrder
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
    rounds = [number for step in range(steps) if (number := budget.round_of(step, 0)) is not None]
    assert rounds == list(range(steps // period))
    areas = sum(math.prod(shape) for number in rounds for shape in budget.probe_shapes(number, 0))
    spent = areas * DEPTH + len(rounds) * budget.window_macs(0)
    assert macs / 2 <= spent / steps <= macs


def test_the_default_is_a_share_of_the_work_between_a_floor_and_a_ceiling():
    budget = budget_of()
    areas = [math.prod(budget.probe_shapes(0, work)[0]) for work in (0, 10**9, 4 * 10**11, 10**15)]
    assert areas == [2**20, 2**20, 5 * 2**20, 2**23]
    assert 52e6 < budget.floor < 53e6


def test_the_probe_grows_with_a_long_prompt_and_shrinks_again_for_one_token(probes):
    model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
    with watch(model, None, "probe", units=16), torch.no_grad():
        for tokens in (1, 8192, 1, 8192):
            model(torch.ones(tokens, 512))
    macs = [math.prod(shape) * DEPTH for _, shape in probes]
    assert macs[0] == macs[2] < macs[1] == macs[3]
    assert 0.4 < macs[1] / (8192 * 512 * 512 * 2 / 2000) <= 1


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
        for _ in range(24):
            model(torch.ones(4))
    assert [alarm.step // 4 for alarm in monitor.alarms] == list(range(6))
    assert len({alarm.step % 4 for alarm in monitor.alarms}) > 1


def test_a_resumed_run_with_a_low_budget_gets_no_warning_before_its_first_checks():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, units=64, budget=100_000) as monitor:
        monitor.load_state_dict(monitor.state_dict() | {"step": 1001})
        for _ in range(30):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    assert 0 < monitor._checks.done["probe"] <= 3


def test_heads_that_alternate_behind_one_trunk_all_get_turns():
    class Tasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 2) for _ in "abcd")

        def forward(self, task):
            return self.heads[task](self.trunk(torch.ones(4)))

    with watch(model := Tasks(), None, "checksum") as monitor:
        for step in range(600):
            model(step % 4)
    assert len(monitor._checks._survey.sites) == 5


def test_nothing_is_checked_while_a_cuda_graph_is_being_captured(monkeypatch):
    model = checkpointed(gpt2())
    optimizer = torch.optim.SGD(model.parameters())
    with watch(model, optimizer, units=64) as monitor:
        for step in range(10):
            if step == 4:
                done, compared = monitor._checks.done.copy(), monitor._comparison._exact_steps
                for module in (schedule, checkpointing):
                    monkeypatch.setattr(module, "is_being_captured", lambda: True)
            loss_of(model, step).backward()
            optimizer.step()
    assert (monitor._checks.done, monitor._comparison._exact_steps) == (done, compared)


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


@pytest.mark.parametrize("wrap", [lambda model: model, checkpointed], ids=["plain", "checkpointed"])
def test_skipping_the_layers_that_no_check_wants_changes_no_score(wrap, monkeypatch):
    def findings(*other_handlers):
        model, found, tracked = wrap(gpt2(attn_pdrop=0.0)), [], []
        optimizer = torch.optim.SGD(model.parameters())
        with watch(model, optimizer, units=64) as monitor, attach(model, *other_handlers) as shared:
            take, leave = monitor._checks.take, shared.labeller.leave
            monkeypatch.setattr(monitor._checks, "take", lambda: found.extend(take()) or [])
            monkeypatch.setattr(shared.labeller, "leave", lambda out: tracked.append(leave(out)))
            for step in range(34):  # The 11 operations have three turns each.
                loss_of(model, step).backward()
                optimizer.step()
        return [(item.check, item.layer, item.phase, score) for item, score in found], len(tracked)

    class WithoutFocus(Handler):
        stage, reads_matmuls = HandlerOrder.OBSERVE, True

    (quick, few_calls), (whole, all_calls) = findings(), findings(WithoutFocus())
    assert quick == whole
    assert len({finding[1:3] for finding in quick if finding[0] == "checksum"}) > 24
    assert few_calls < all_calls * 0.6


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
