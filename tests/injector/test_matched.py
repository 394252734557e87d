"""Matched mode, which changes the same outputs as exact mode, but by other amounts.

Exact mode keeps the errors that the faulty gates compute. In matched mode, `profile` chooses them:
"chain" takes those of simulated dot products, "mask" flips recorded bits, and "flip" a random bit.
"""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import stuckat
from rigs import MILD, Calling, checkpointed, find, gpt2, train, whole_numbers

CHIP = {"chip": stuckat.Chip(1, 4, 4), "place": (0, 1, 2)}
ROUNDING = find("fma_fp32", pc.field("stage") == "round")


def product(fault, **options):
    """Return one matmul's healthy result, and its result with the fault."""
    model, a, b = Calling(torch.mm), whole_numbers(32, 8) + 0.5, whole_numbers(8, 32, seed=1) + 0.25
    with stuckat.inject(model, fault, **CHIP, **options):
        return a @ b, model(a, b)


@pytest.mark.parametrize("profile", ["chain", "mask", "flip"])
def test_the_same_outputs_change_and_by_other_amounts(profile):
    healthy, exact = product(ROUNDING, mode="exact")
    _, matched = product(ROUNDING, mode="matched", profile=profile)
    wrong = exact != healthy
    assert 10 < wrong.sum() == wrong[1::4, 2::4].sum()
    changed = matched.view(torch.int32) != healthy.view(torch.int32)
    assert not (changed & ~wrong).any()
    assert changed.sum() >= (wrong.sum() if profile == "flip" else wrong.sum() / 2)
    assert not torch.equal(matched, exact)


def test_a_flip_changes_one_bit_which_can_be_any_bit_of_the_tensors_format():
    bits = []
    for seed in range(8):
        healthy, matched = product(ROUNDING, mode="matched", profile="flip", seed=seed)
        # The flip is applied by adding an error. If that nearly cancels the value, rounding loses
        # the low bits of what remains, so such results are left out.
        finite = matched.isfinite() & (matched.abs() > healthy.abs() * 2**-20)
        flips = (matched.view(torch.int32) ^ healthy.view(torch.int32))[finite].numpy()
        bits += np.log2(flips[flips != 0].view(np.uint32)).tolist()
    assert set(bits) <= set(range(32))
    assert len(set(bits)) > 24


def test_a_recomputed_layer_takes_the_same_errors():
    options = {"mode": "matched", "profile": "mask", "steps": range(2), **CHIP}
    losses, events, weights = train(MILD, model=gpt2(), **options)
    again = train(MILD, model=checkpointed(gpt2()), **options)
    assert (losses, weights) == (again[0], again[2])
    assert events


def test_a_matched_site_can_be_saved_and_the_profile_flip_needs_matched_mode(tmp_path):
    site = stuckat.FaultSite(MILD, mode="matched", profile="flip", **CHIP)
    site.save(tmp_path / "site.json")
    assert stuckat.FaultSite.load(tmp_path / "site.json") == site
    with pytest.raises(stuckat.StuckatError, match="needs mode='matched'"):
        stuckat.FaultSite(MILD, profile="flip")
