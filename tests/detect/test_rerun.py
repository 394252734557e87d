"""The check "rerun", which runs a forward and backward pass twice and compares the results.

The oracle for "changes no bit" is the same training without a monitor. A one-off error is imitated
by a hook that changes one value in only one of the two passes.
"""

import operator
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import stuckat
from stuckat import StuckatError
from stuckat.detect import watch
from stuckat.detect.checks.rerun import History
from studies import EXPLODING, NEGATING

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Stateful(nn.Module):
    """It has dropout, batch statistics, a buffer that it replaces, and sparse gradients."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 8, sparse=True)
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.unused = nn.Linear(1, 1)
        self.register_buffer("calls", torch.ones(()))

    def forward(self, tokens):
        self.calls = self.calls + 1
        hidden = checkpoint(self.first, self.table(tokens), use_reentrant=False)
        noise = random.random() + np.random.rand() + 1 / self.calls
        return self.last(nn.functional.dropout(self.norm(hidden), 0.2) + noise / 10)


def train(*, steps=10, parts=1, keeps_zeros=False, hook=None, fault=None, **options):
    """Train, with a monitor if it has `options`. Return the state, the alarms and the passes."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model, critic, passes = Stateful(), nn.Linear(4, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if hook:
        model.last.register_forward_hook(lambda _, __, out: hook(passes, out))

    def backward(step, tokens):
        passes.append(step)
        loss = critic(model(tokens)).square().mean() + 1
        loss.backward()
        return loss

    monitor = watch(model, optimizer, "rerun", on_alarm=id, **options) if options else None
    with stuckat.inject(model, **fault, optimizer=optimizer) if fault else torch.enable_grad():
        for step in range(steps):
            optimizer.zero_grad(set_to_none=not keeps_zeros)
            for _ in range(parts):
                tokens = torch.randint(10, (32,))
                (monitor.forward_backward if monitor else operator.call)(backward, step, tokens)
            optimizer.step()
    if monitor:
        monitor.close()
    tensors = [*model.state_dict().values(), critic.weight.grad, torch.rand(1)]
    state = [tensor.numpy().tobytes() for tensor in tensors], random.random()
    return state, [(alarm.step, alarm.layer) for alarm in monitor.alarms] if monitor else [], passes


def once(step, which, change):
    """Make a hook that changes the output in the first or the second pass of one step."""
    return lambda passes, out: (
        change(out) if passes[-1] == step and passes.count(step) == which else None
    )


def one_value(error):
    return lambda out: out + error * (torch.arange(out.numel()) == 5).view_as(out)


@settings(max_examples=8, deadline=None, derandomize=True, phases=[Phase.generate])
@given(st.integers(1, 4), st.integers(1, 3), st.booleans(), st.integers(0, 99))
def test_healthy_training_keeps_every_bit_and_raises_no_alarm(every, parts, keeps_zeros, seed):
    loop = {"parts": parts, "keeps_zeros": keeps_zeros}
    state, alarms, passes = train(rerun_every=every, seed=seed, **loop)
    assert (state, alarms) == (train(**loop)[0], [])
    assert len(passes) >= (10 + 10 // every) * parts - 1


def test_after_three_trials_one_step_in_n_is_run_again():
    passes = train(steps=24, rerun_every=5)[2]
    again = [step for step in range(24) if passes.count(step) == 2]
    assert again[:3] == [1, 2, 3]
    assert set(np.diff(again[3:])) == {5}


@pytest.mark.parametrize("which", [1, 2])
def test_a_tiny_error_in_either_pass_is_an_alarm_and_the_first_pass_is_kept(which):
    hook = once(6, which, one_value(1e-4))
    state, alarms, _ = train(hook=hook, rerun_every=1)
    assert [step for step, _ in alarms] == [6]
    assert state == train(hook=hook)[0]


def test_an_error_in_the_backward_pass_names_the_last_layer_that_it_reached():
    def change(out):
        out.register_hook(one_value(1e-3))

    assert train(hook=once(6, 1, change), rerun_every=1)[1] == [(6, "last")]


@pytest.mark.parametrize(
    ("error", "alarms"), [(1e3, [(8, None)]), (np.nan, [(8, None)]), (0.1, [])]
)
def test_without_a_schedule_only_a_suspicious_pass_is_run_again(error, alarms):
    _, found, passes = train(steps=9, hook=once(8, 1, one_value(error)), seed=0)
    assert (found, passes.count(8)) == (alarms, 1 + len(alarms))


@pytest.mark.parametrize("error", [1e3, np.nan])
def test_a_spike_or_a_nan_that_repeats_is_no_alarm(error):
    def hook(passes, out):
        return one_value(error)(out) if passes[-1] == 8 else None

    _, alarms, passes = train(steps=9, hook=hook, seed=0)
    assert (alarms, passes.count(8)) == ([], 2)


def test_even_a_very_noisy_signal_is_seldom_suspicious():
    history, values = History(), np.random.default_rng(0).standard_cauchy(3000)
    assert 0 < sum(history.add(1.0, abs(value)) for value in values) < 3000 / 33


def test_kernels_that_do_not_repeat_leave_a_margin_which_a_large_error_still_exceeds():
    private = torch.Generator().manual_seed(0)

    def hook(passes, out):
        error = 1e3 if passes[-1] == 8 and passes.count(8) == 1 else 0
        return one_value(error)(out) * (1 + 1e-6 * torch.randn(out.shape, generator=private))

    with pytest.warns(UserWarning, match="only large differences"):
        assert train(hook=hook, rerun_every=1)[1] == [(8, None)]


def test_a_function_that_never_repeats_turns_the_check_off_with_a_warning():
    with pytest.warns(UserWarning, match="'rerun' is off"):
        _, alarms, passes = train(hook=lambda passes, out: out + len(passes), rerun_every=1)
    assert (alarms, len(passes)) == ([], 11)


def test_with_deterministic_algorithms_there_are_no_trials():
    torch.use_deterministic_algorithms(True)
    try:
        alarms = train(steps=3, hook=once(1, 1, one_value(1e-4)), rerun_every=1)[1]
    finally:
        torch.use_deterministic_algorithms(False)
    assert [step for step, _ in alarms] == [1]


@pytest.mark.parametrize(("duty", "steps"), [(1, []), (0.01, [5, 6, 7])])
def test_a_marginal_fault_is_found_but_not_a_permanent_one_and_neither_run_changes(duty, steps):
    fault = {"fault": NEGATING, "chip": stuckat.Chip(1, 1, 1), "duty": duty, "start": 5}
    state, alarms, _ = train(steps=8, fault=fault, rerun_every=1)
    assert [step for step, _ in alarms] == steps
    assert state == train(steps=8, fault=fault)[0] != train(steps=8)[0]


def test_the_probe_reports_a_marginal_fault_although_it_passes_in_the_other_steps():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    fault = {"chip": stuckat.Chip(1, 1, 1), "duty": 5e-5, "optimizer": optimizer}
    with (
        warnings.catch_warnings(action="ignore"),  # The model's own matmuls are never hit.
        watch(model, optimizer, "probe", on_alarm=id, units=64) as monitor,
        stuckat.inject(model, EXPLODING, **fault),
    ):
        for _ in range(30):
            model(torch.ones(1, 4)).sum().backward()
            optimizer.step()
    assert 0 < len(monitor.alarms) < 30


def test_misuse_is_named():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(StuckatError, match="'rerun' among the detectors"):
        watch(model, optimizer, "probe", rerun_every=5)
    with pytest.raises(StuckatError, match="rerun_every"):
        watch(model, optimizer, "rerun", rerun_every=0)
    with watch(model, optimizer, "rerun") as monitor:
        monitor.forward_backward(model, torch.ones(2))
        with pytest.raises(StuckatError, match="left no gradient"):
            monitor.forward_backward(model, torch.ones(2))
        with pytest.raises(StuckatError, match="must not step the optimizer"):
            monitor.forward_backward(optimizer.step)
    with pytest.warns(UserWarning, match="rerun never ran"), watch(model, optimizer, "rerun"):
        optimizer.step()
