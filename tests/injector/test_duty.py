"""Marginal defects in exact mode: a permanent fault that acts in only a share of its operations.

`UNSIGNED` drops the sign of A. If A is all -1 and B all 1, each operation in which it acts raises
an output by 2, so the outputs count those operations.
"""

import contextlib
import dataclasses
import json
import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import stuckat
from rigs import MILD, ONE_NEGATED, UNSIGNED, Calling, labels_of, on_chip
from stuckat.injector.exact import faulty_chip
from stuckat.intercept.dispatch import running_again, running_check

MARGINAL = UNSIGNED | {"duty": 0.1}


def times_acted(rows=8, length=32):
    """Multiply, and return the number of operations in which the fault acted for each output."""
    return (-torch.ones(rows, length) @ torch.ones(length, rows) + length) / 2


def mlp():
    torch.manual_seed(0)
    # With nothing but matmuls, Inductor has no C++ to compile.
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.Linear(16, 8, bias=False))


def backward(model, step):
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
    loss = model(inputs).square().mean()
    loss.backward()
    return loss


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def gradients_by_step(options, steps, extra=lambda model, step: None, wrap=lambda model: model):
    """Return the gradients of some steps. The weights stay, so a step needs no earlier one."""
    model, found = mlp(), []
    optimizer, called = torch.optim.SGD(model.parameters(), lr=0), wrap(model)
    with stuckat.inject(called, optimizer=optimizer, first_step=steps[0], **options) as run:
        for step in steps:
            extra(model, step)
            optimizer.zero_grad()
            backward(called, step)
            found.append(gradients(model).tolist())
            optimizer.step()
    return found, run.events


@pytest.mark.parametrize("duty", [0.5, 0.02, 1e-4])
def test_the_fault_acts_in_the_share_of_operations_that_duty_gives(duty):
    acted, _ = on_chip(lambda: times_acted(64, 256), **UNSIGNED, duty=duty)
    assert stats.binomtest(int(acted.sum()), 64 * 64 * 256, duty).pvalue > 1e-3


def test_duty_combines_with_rate_and_leaves_the_same_steps_active():
    def acted_by_step(duty):
        model = Calling(times_acted)
        with stuckat.inject(model, **UNSIGNED, rate=0.5, duty=duty):
            return torch.stack([model().mean() for _ in range(12)])

    always, marginal = acted_by_step(1), acted_by_step(0.25)
    assert set(always.tolist()) == {0, 32}
    assert marginal.tolist() == pytest.approx((always / 4).tolist(), rel=0.2)


def test_every_execution_has_its_own_draws_and_a_seed_repeats_them_all():
    def executions():
        found = [times_acted(), times_acted()]
        for block in (running_again, lambda: running_check("fwd_outputs")):
            with block():
                found += [times_acted(), times_acted()]
        return found

    def run(**options):
        model = Calling(executions)
        with stuckat.inject(model, **MARGINAL | options) as injection:
            found = [tuple(acted.flatten().tolist()) for _ in range(2) for acted in model()]
        assert injection.events["step"].to_pylist() == [0, 0, 1, 1]
        return found

    assert len({*run(), *run(seed=1)}) == 24
    assert run() == run()


def test_two_places_and_two_ranks_have_their_own_draws(monkeypatch):
    chip = stuckat.Chip(1, 2, 1)
    upper, lower = (
        on_chip(times_acted, **MARGINAL | {"chip": chip}, place=(0, row, 0))[0][row::2]
        for row in (0, 1)
    )
    assert not torch.equal(upper, lower)
    first = on_chip(times_acted, **MARGINAL)[0]
    for module in ("entry", "injection"):
        monkeypatch.setattr(f"stuckat.injector.{module}.rank_and_world", lambda: (1, 2))
    second = on_chip(times_acted, **MARGINAL, rank=1)[0]
    assert second.any()
    assert not torch.equal(first, second)


def rerun(model, step):
    with running_again():
        backward(model, step)


def evaluate(model, step):
    with torch.no_grad():
        model.eval()(torch.ones(40, 8))
    model.train()


@pytest.mark.parametrize(
    "options", [MARGINAL, ONE_NEGATED, {"fault": MILD, "spread": 1, "duty": 0.05}]
)
def test_a_step_is_the_same_after_a_resume_a_rerun_or_an_evaluation(options):
    whole, events = gradients_by_step(options, range(6))
    assert gradients_by_step(options | {"seed": 1}, range(6))[0] != whole
    assert gradients_by_step(options, range(3, 6))[0] == whole[3:]
    assert gradients_by_step(options, range(6), rerun) == (whole, events)
    assert gradients_by_step(options, range(6), evaluate)[0] == whole


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [MARGINAL, ONE_NEGATED])
def test_watch_does_not_change_the_models_own_draws(options):
    options = options | {"chip": stuckat.Chip(1, 4, 4)}

    def train(is_watched):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        watch, watched = None, contextlib.nullcontext()
        if is_watched:
            checks = ["probe", "checksum", "recompute", "rerun"]
            watch = watched = stuckat.detect.watch(
                model, optimizer, checks, on_alarm=id, rerun_every=1
            )
        with stuckat.inject(model, optimizer=optimizer, **options) as run, watched:
            for step in range(4):
                optimizer.zero_grad()
                for _ in range(2):
                    (watch.forward_backward if watch else operator.call)(backward, model, step)
                optimizer.step()
        return gradients(model).tolist(), run.events

    assert train(True) == train(False)


@pytest.mark.parametrize("options", [UNSIGNED, {"fault": MILD, "spread": 1}])
def test_a_rerun_repeats_the_errors_of_a_fault_that_always_acts(options):
    model = mlp()
    with stuckat.inject(model, **options, optimizer=torch.optim.SGD(model.parameters())) as run:
        backward(model, 0)
        first, events = gradients(model), run.events
        model.zero_grad()
        rerun(model, 0)
        assert torch.equal(gradients(model), first)
        assert run.events == events


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_second_pass_of_checkpointing_differs_and_is_logged(reentrant):
    """The gradient of `scale` is the product as the second pass computed it."""
    scale = torch.ones(8, 8, requires_grad=True)
    model = Calling(lambda: checkpoint(lambda x: times_acted() * x, scale, use_reentrant=reentrant))
    with stuckat.inject(model, **UNSIGNED, duty=0.02) as run:
        first = model()
        first.sum().backward()
    assert not torch.equal(first, scale.grad)
    assert run.events.select(["recomputed", "elements"]).to_pylist() == [
        {"recomputed": False, "elements": first.count_nonzero()},
        {"recomputed": True, "elements": scale.grad.count_nonzero()},
    ]


def test_fused_attention_computes_its_scores_afresh_in_the_backward_pass():
    x = torch.randn(1, 2, 16, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    model = Calling(lambda: functional.scaled_dot_product_attention(x, x, x))
    with stuckat.inject(model, **MARGINAL, phase="fwd_outputs") as run:
        model().sum().backward()
    first, _, again = run.events.to_pylist()
    assert (first["recomputed"], again["recomputed"], again["outcome"]) == (False, True, "hit")
    assert first["elements"] != again["elements"]


def test_each_block_of_attention_has_its_own_draws(monkeypatch):
    monkeypatch.setattr(faulty_chip, "_MOST_SCORES", 16 * 16)
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(0)).repeat(1, 4, 1, 1)
    heads, events = on_chip(
        functional.scaled_dot_product_attention,
        MARGINAL["fault"],
        x,
        x,
        x,
        chip=MARGINAL["chip"],
        duty=0.1,
    )
    assert len({tuple(head.flatten().tolist()) for head in heads[0]}) == 4
    assert events["outcome"].to_pylist() == ["hit", "masked"]  # No weight has a sign to drop.


@pytest.mark.slow
def test_a_compiled_model_meets_the_same_draws():
    options = {"fault": [stuckat.FaultSite(**MARGINAL), stuckat.FaultSite(**ONE_NEGATED)]}
    eager, eager_events = gradients_by_step(options, range(8))
    compiled, events = gradients_by_step(options, range(8), wrap=torch.compile)
    assert torch.allclose(torch.tensor(compiled), torch.tensor(eager), atol=1e-6)
    assert labels_of(events, "site", "strike") == labels_of(eager_events, "site", "strike")


@pytest.mark.parametrize(("duty", "expected"), [(1e-9, "2e-06"), (1e-300, "2e-297")])
def test_the_warning_at_a_tiny_duty_says_how_often_the_fault_could_act(duty, expected):
    with pytest.warns(
        UserWarning, match=f"act in {expected} of its unit's 2,048 operations; raise"
    ):
        on_chip(times_acted, **UNSIGNED, duty=duty)


@pytest.mark.parametrize(
    ("fault", "options", "message"),
    [
        *[
            (MILD, {"duty": bad}, "duty must be above 0 and at most 1")
            for bad in (0, 1.5, "0.1", None, float("nan"))
        ],
        (stuckat.BitFlip(), {"duty": 0.5}, "is in no unit; use rate or density"),
        (stuckat.GradientBias(1), {"duty": 0.5}, "is in no unit; use rate"),
        (MILD, {"duty": 0.5, "target": "weights"}, "a stored weight is wrong in all"),
        (MILD, {"duty": 0.5, "density": 0.1}, "duty and density both"),
        (ONE_NEGATED["fault"], {"duty": 0.5}, "duty is for permanent faults, so use rate"),
        (ONE_NEGATED["fault"], {"spread": 1, "mode": "exact"}, "leave out density and spread"),
    ],
)
def test_a_duty_that_has_no_meaning_is_refused(fault, options, message):
    with pytest.raises(stuckat.StuckatError, match=message):
        stuckat.FaultSite(fault, **options)


@given(st.just(1.0) | st.floats(1e-12, 1))
def test_only_a_site_with_a_duty_is_saved_in_the_newer_format(tmp_path_factory, duty):
    path = tmp_path_factory.getbasetemp() / "marginal.json"
    site = dataclasses.replace(stuckat.FaultSite(MILD), duty=duty)
    site.save(path)
    stored = json.loads(path.read_text())
    assert (stored["version"], "duty" in stored) == ((1, False) if duty == 1 else (2, True))
    assert stuckat.FaultSite.load(path) == site
    assert site.mode == "exact"
