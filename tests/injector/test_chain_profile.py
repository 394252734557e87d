"""`profile="chain"`, which corrupts elements by adding the errors of simulated dot products.

A *chain* is the run of multiply-adds that makes one dot product. The other profile, "mask", flips
bits instead. The expected errors come from exact mode, which runs the real operands on the faulty
gates, or from plain arithmetic on a fault that drops a sign.
"""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import stuckat
from rigs import DB, MILD, PHASES, fault_on, find, gpt2, loss_of, replay
from stuckat.injector.replay import patterns
from stuckat.signatures_db.signature import severity_class

pytestmark = pytest.mark.filterwarnings("ignore:the fault")


def test_chain_is_the_default_profile_only_for_compute_units():
    faults = [DB.sample(unit) for unit in ("fma_bf16", "systolic_e4m3", "cache", "regfile")]
    for profile in (None, "chain"):
        found = [
            stuckat.FaultSite(fault, mode="replay", profile=profile).profile
            for fault in [*faults, stuckat.BitFlip()]
        ]
        assert found == ["chain", "chain", "mask", "mask", "mask"]


@pytest.mark.parametrize(
    ("layer", "shape", "lengths"),
    [
        (nn.Linear(6, 10), (3, 5, 6), (6, 10, 15)),
        (Conv1D(10, 6), (3, 5, 6), (6, 10, 15)),
        (nn.utils.parametrizations.weight_norm(nn.Linear(6, 10)), (15, 6), (6, 10, 15)),
        (nn.Conv2d(4, 6, 3, padding=1, groups=2), (2, 4, 5, 5), (18, 27, 50)),
    ],
)
@pytest.mark.parametrize("phase", range(3))
def test_chains_have_the_length_and_scales_of_the_corrupted_matmul(
    layer, shape, lengths, phase, monkeypatch
):
    """`shape` is the input's, and `lengths` gives the dot products' length in each phase."""
    asked, simulate = [], patterns.chain_errors
    monkeypatch.setattr(
        patterns, "chain_errors", lambda *args: asked.append(args[1]) or simulate(*args)
    )
    x = torch.full(shape, 3.0, requires_grad=True)
    with replay(layer, MILD, phase=PHASES[phase]):
        layer(x).mul_(0.25).sum().backward()
    weight = float(layer.weight.detach().square().mean().sqrt())
    # The RMS of A and of B in each phase. The input is all 3, and the output's gradient all 0.25.
    scales = [(3, weight), (0.25, weight), (3, 0.25) if isinstance(layer, Conv1D) else (0.25, 3)]
    assert asked == [pytest.approx((lengths[phase], *scales[phase]))]


@pytest.mark.parametrize("scale", [1e-6, 0.7, 300])
def test_errors_have_the_size_that_the_fault_gives_whole_dot_products(scale):
    """Dropping A's sign negates half the products, so the error has twice the sum's variance."""
    torch.manual_seed(0)
    layer, x = nn.Linear(100, 64, bias=False), scale * torch.randn(64, 100)
    with replay(layer, fault_on("fma_bf16", "a", -1, 0), spread=1):
        faulty = layer(x).detach()
    clean = layer(x).detach()
    assert (faulty - clean).std() / clean.std() == pytest.approx(2**0.5, rel=0.15)


def test_density_is_the_share_of_wrong_chains_unless_it_is_given():
    fault = find("fma_bf16", (pc.field("activation") < 0.02) & (pc.field("stage") == "round"))
    shares = []
    for length, density in ((2, None), (200, None), (200, 0.25)):
        layer = nn.Linear(length, 128)
        with replay(layer, fault, spread=1, density=density) as run:
            layer(torch.randn(128, length))
        shares.append(run.events["elements"][0].as_py() / 128**2)
    assert shares[0] < 0.1 < shares[1]
    assert shares[2] == pytest.approx(0.25, abs=0.02)


def test_a_systolic_fault_keeps_its_shape():
    fault = find("systolic_bf16", (pc.field("stage") == "operand_a") & (pc.field("shape") == "row"))
    layer, x = nn.Linear(64, 16), torch.randn(16, 64)
    with replay(layer, fault):
        faulty = layer(x)
    assert (faulty != layer(x)).any(1).nonzero().tolist() == [[fault["shape_rows"]["start"]]]


@pytest.mark.slow
def test_chains_give_most_faults_the_severity_of_exact_mode_and_masks_do_not():
    model, seen = gpt2(), []
    layer = model.transformer.h[1].mlp.c_proj
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach())):
        for step in range(8):
            loss_of(model, step)
    x, agreed = torch.cat(seen).flatten(0, 1), {"chain": [], "mask": []}
    clean = layer(x).detach()

    def severity(fault, **options):
        with replay(layer, fault, **options):
            errors = (layer(x).detach() - clean).abs().nan_to_num(np.inf)
        return severity_class(float(errors.max() / clean.square().mean().sqrt()))

    for seed in range(60):
        fault = DB.sample("fma_bf16", seed=seed)
        exact = severity(fault, mode="exact", chip=stuckat.Chip(1, 4, 8))
        for profile, votes in agreed.items():
            votes.append(severity(fault, profile=profile) == exact)
    assert np.mean(agreed["chain"]) >= 0.85 > np.mean(agreed["mask"])


def test_a_layers_second_argument_is_not_taken_for_its_weight_and_a_sparse_input_works():
    class Masked(nn.Linear):
        def forward(self, x, mask=None):
            return super().forward(x)

    layer, x, outputs = Masked(32, 32), torch.randn(32, 32), []
    for arguments in ([x], [x, torch.ones(32, 32)], [x.to_sparse()]):
        with replay(layer, MILD, density=1):
            outputs.append(layer(*arguments))
    assert torch.equal(*outputs[:2])
    assert (outputs[2] - layer(x)).abs().max() > 1e-4
