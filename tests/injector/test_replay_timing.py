"""Marginal, transition and transient faults in replay and in matched mode.

The oracle is exact mode on a chip that is just the faulty unit. It runs the layer's own Gaussian
operands through the gates, where replay's chains have random ones with heavier tails.
"""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.checkpoint import checkpoint

import stuckat
from rigs import DB, MILD, find, passthrough
from stuckat.intercept.dispatch import running_again

pytestmark = pytest.mark.filterwarnings("ignore:the fault")
ONE_UNIT = stuckat.Chip(1, 1, 1)


def signature_of(model, unit, condition):
    """Return the first of a unit's signatures that meets a condition."""
    table = stuckat.open_db(fault_model=model).signatures
    return DB.signature(table.filter((pc.field("unit") == unit) & condition)["id"][0].as_py())


def is_active(least, most):
    activation = pc.field("activation")
    return (activation > least) & (activation < most) & (pc.field("stage") == "multiply")


def wrong_elements(fault, side, calls, length=64, **options):
    """Count the elements that a fault changes in each call of a layer with side x side outputs."""
    torch.manual_seed(0)
    layer, x = nn.Linear(length, side, bias=False), torch.randn(side, length)
    with torch.no_grad(), stuckat.inject(layer, fault, **options) as run:
        for _ in range(calls):
            layer(x)
    return run.events["elements"].to_numpy()


@pytest.mark.parametrize(
    ("duty", "side", "calls", "length"),
    [
        (1, 32, 1, 64),
        (0.3, 32, 1, 64),
        (1e-3, 256, 1, 64),
        pytest.param(1e-6, 512, 32, 512, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("model", ["stuck-at", "transition"])
def test_chains_corrupt_about_as_many_elements_as_exact_mode_at_any_duty(
    model, duty, side, calls, length
):
    fault = signature_of(model, "fma_bf16", is_active(0.1, 0.3))
    exact, replayed = (
        wrong_elements(fault, side, calls, length, duty=duty, **options).sum()
        for options in ({"chip": ONE_UNIT}, {"spread": 1})
    )
    assert exact > 50
    assert 2 / 3 < replayed / exact < 3 / 2


def test_masks_are_thinned_by_the_duty():
    count = wrong_elements(MILD, 512, 1, profile="mask", spread=1, duty=0.01).sum()
    assert stats.binomtest(count, 512**2, MILD["density"] * 0.01).pvalue > 1e-3


def test_a_replayed_marginal_fault_differs_in_each_execution_but_keeps_its_tile():
    layer, x = passthrough(64), torch.ones(64, 64, requires_grad=True)
    optimizer = torch.optim.SGD([x])
    options = {"profile": "mask", "duty": 0.2, "phase": "fwd_outputs", "optimizer": optimizer}
    with stuckat.inject(layer, MILD, **options) as run:
        found = [layer(x), layer(x)]
        with running_again():
            found.append(layer(x))
        checkpoint(lambda x: layer(x).square(), x, use_reentrant=False).sum().backward()
    assert len({tuple(y.flatten().tolist()) for y in found}) == 3
    assert run.events["recomputed"].to_pylist() == [False, False, False, True]
    assert len(run.events.group_by(["tile_row", "tile_column"]).aggregate([])) == 1


@pytest.mark.parametrize(("unit", "side"), [("fma_bf16", 1), ("systolic_bf16", 16)])
def test_a_replayed_strike_corrupts_as_much_as_in_exact_mode(unit, side):
    stage = pc.field("stage") == ("multiply" if side == 1 else "operand_a")
    fault = signature_of("transient", unit, stage & (pc.field("activation") > 0.5))
    place = 0, fault["shape_rows"]["start"], fault["shape_columns"]["start"]
    chip = stuckat.Chip(1, side, side)
    exact, replayed, masked = (
        wrong_elements(fault, 16, 60, 32, **options)
        for options in ({"chip": chip, "place": place}, {"profile": "chain"}, {"profile": "mask"})
    )
    assert len(replayed) == 60
    assert replayed.max() == exact.max() <= side
    assert replayed.mean() == pytest.approx(exact.mean(), rel=0.25)
    assert masked.mean() == pytest.approx(exact.mean(), rel=0.35)


@pytest.mark.parametrize("unit", ["fma_bf16", "regfile"])
def test_a_strike_from_masks_is_masked_as_often_as_its_signature_says(unit):
    is_partly_masked = (pc.field("activation") > 0.3) & (pc.field("activation") < 0.7)
    fault = signature_of("transient", unit, is_partly_masked & (pc.field("shape") == "element"))
    counts = wrong_elements(fault, 4, 150, 4, profile="mask")
    assert counts.max() == 1
    assert stats.binomtest(counts.sum(), 150, fault["density"]).pvalue > 1e-3


def test_a_strike_that_only_changed_a_flag_corrupts_nothing_in_replay():
    fault = stuckat.open_db().signature("cache.5b597c.n15052.flip")
    assert fault["strikes_seen"] > 4 * fault["strikes_silent"]  # Most only turn a hit into a miss.
    hits = np.count_nonzero(wrong_elements(fault, 16, 150, 16, mode="replay"))
    assert stats.binomtest(hits, 150, fault["strikes_silent"] / fault["strikes"]).pvalue > 1e-3


def test_a_replayed_strike_comes_once_in_a_step_and_not_in_a_rerun():
    fault = signature_of("transient", "fma_bf16", pc.field("activation") > 0.99)
    layer, x = passthrough(8), torch.ones(8, 8, requires_grad=True)
    options = {"profile": "mask", "phase": "fwd_outputs", "optimizer": torch.optim.SGD([x])}
    with stuckat.inject(layer, fault, **options) as run:
        found = [layer(x)]
        with running_again():
            found.append(layer(x))
        found.append(layer(x))
    assert [int((y != x).sum()) for y in found] == [1, 0, 0]
    assert len(run.events) == 1


@pytest.mark.parametrize("profile", ["chain", "mask", "flip"])
@pytest.mark.parametrize(("model", "duty"), [("transition", 0.01), ("transient", 1)])
def test_matched_mode_corrupts_the_elements_that_exact_mode_does(model, duty, profile):
    fault = signature_of(model, "fma_bf16", is_active(0.1, 0.9))
    exact, matched = (
        wrong_elements(fault, 16, 20, 16, chip=ONE_UNIT, duty=duty, **options)
        for options in ({}, {"mode": "matched", "profile": profile})
    )
    assert exact.any()
    assert np.array_equal(matched, exact)


def test_a_fault_that_never_erred_is_sent_to_exact_mode_only_if_that_can_run_it(monkeypatch):
    fault = find("cache", pc.field("wrong") == 0)
    with pytest.raises(stuckat.StuckatError, match="mode='exact' can run this one"):
        stuckat.FaultSite(fault, mode="replay")
    monkeypatch.setattr("stuckat.injector.site.why_not_exact", lambda *_: "it has no operands")
    with pytest.raises(stuckat.StuckatError, match=r"draws faults that do$"):
        stuckat.FaultSite(fault, mode="replay")
