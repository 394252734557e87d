"""Exact mode in whole models: its steps, layers and phases, its warnings, and its options.

Exact mode sends a model's operands through the faulty gates of a simulated chip. Many tests use a
stuck sign bit, which turns `A @ B` into `|A| @ B`, so that the expected result is known exactly.
`train` returns (losses, events, final weights). In an event, the layer "" is the model itself.
"""

import copy
import dataclasses

import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import stuckat
from rigs import (
    DB,
    MILD,
    PHASES,
    UNSIGNED,
    checkpointed,
    fault_on,
    filled,
    gpt2,
    loss_of,
    train,
    whole_numbers,
)

pytestmark = pytest.mark.filterwarnings("error:the fault")

FORWARD, GRAD_INPUTS, GRAD_WEIGHTS = PHASES
SMALL = {"mode": "exact", "chip": stuckat.Chip(1, 4, 4)}
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
# Only an addend of 2 or more would expose this fault, and none occurs in the tests that use it.
MASKED = fault_on("fma_fp32", "c", 30, 0)


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_gradient_that_is_computed_alone_keeps_its_phase(wanted):
    model, x = (
        nn.utils.parametrizations.weight_norm(nn.Linear(3, 3, bias=False)),
        torch.randn(3, 3, requires_grad=True),
    )
    with stuckat.inject(model, **UNSIGNED) as run:
        torch.autograd.grad(-model(x).sum(), [x, model.parametrizations.weight.original1][wanted])
    assert run.events["phase"].to_pylist() == [FORWARD, PHASES[1 + wanted]]


def test_attention_too_large_to_keep_is_computed_again_to_the_same_bits(monkeypatch):
    kept = train(MILD, model=gpt2(**NO_DROPOUT), steps=range(2), **SMALL)
    monkeypatch.setattr("stuckat.intercept.attention.forward._MAX_SAVED_WEIGHTS", 0)
    assert train(MILD, model=gpt2(**NO_DROPOUT), steps=range(2), **SMALL) == kept


@pytest.mark.parametrize("settings", [{}, NO_DROPOUT, {"attn_implementation": "eager"}])
def test_every_matmul_of_gpt2_is_logged_and_a_masked_fault_leaves_training_bit_identical(settings):
    with pytest.warns(UserWarning, match="changed nothing"):
        losses, events, weights = train(MASKED, model=gpt2(**settings), steps=range(2), **SMALL)
    state = torch.get_rng_state()
    assert (losses, None, weights) == train(model=gpt2(**settings), steps=range(2))
    assert torch.equal(state, torch.get_rng_state())
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        loss_of(gpt2(**settings), 0).backward()
    assert set(map(str, counter.get_flop_counts()["Global"])) == {
        "aten.addmm",
        "aten.mm",
        "aten.bmm",
    }
    counts = events.filter(pc.field("step") == 1).to_pandas().groupby(["layer", "phase"]).size()
    linears = [
        name
        for name, module in gpt2().named_modules()
        if type(module).__name__ in ("Conv1D", "Linear")
    ]
    expected = {(name, phase): 1 for name in linears for phase in PHASES}
    expected |= {
        (f"transformer.h.{at}.attn", p): n
        for at in (0, 1)
        for p, n in ((FORWARD, 2), (GRAD_INPUTS, 4))
    }
    assert counts.to_dict() == expected
    assert set(events["outcome"].to_pylist()) == {"masked"}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", [None, GRAD_WEIGHTS])
def test_checkpointing_changes_neither_the_run_nor_its_log(reentrant, phase):
    options = {"steps": range(2), "phase": phase, **SMALL}
    plain = train(MILD, model=gpt2(**NO_DROPOUT), **options)
    assert train(MILD, model=checkpointed(gpt2(**NO_DROPOUT), reentrant), **options) == plain
    assert plain[2] != train(model=gpt2(**NO_DROPOUT), steps=range(2))[2]


def test_layer_start_stop_and_rate_limit_where_and_when_the_fault_acts():
    options = {"layer": ["mlp", "lm_head"], "start": 2, "stop": 11, "rate": 0.5}
    losses, events, _ = train(MILD, steps=range(12), **SMALL, **options)
    steps = sorted(set(events["step"].to_pylist()))
    assert (
        steps == train(MILD, steps=range(12), spread=1, **options)[1]["step"].unique().to_pylist()
    )
    assert 2 <= steps[0] < steps[-1] < 11
    assert len(steps) < 9
    assert losses[: steps[0]] == train(steps=range(steps[0]))[0]
    assert {name.rpartition(".")[2] for name in events["layer"].to_pylist()} == {
        "c_fc",
        "c_proj",
        "lm_head",
    }
    assert not any("attn" in name for name in events["layer"].to_pylist())


def test_a_loss_is_on_the_chip_and_other_work_is_not():
    model, x = filled(nn.Linear(4, 4)), whole_numbers(4, 4)
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    right, square = twin(x), x @ x
    with stuckat.inject(model, optimizer=optimizer, **UNSIGNED) as run:
        assert torch.equal(x @ x, square)
        again = twin(x)
        assert torch.equal(again, right)
        again.sum().backward()
        y = model(x)
        logits = y @ x
        assert torch.equal(logits, y.detach().abs() @ x)
        logits.div_(2).sum().backward()
    assert torch.equal(model(x), right)
    assert [tuple(row.values()) for row in run.events.select(["layer", "phase"]).to_pylist()] == [
        ("", FORWARD),
        ("<outside>", FORWARD),
        ("<outside>", GRAD_INPUTS),
        ("", GRAD_WEIGHTS),
    ]


def test_a_unit_that_a_small_model_never_reaches_suggests_a_smaller_chip():
    message = r"REACHED NOTHING.*\(300, 0, 0\).*at most \d+ tiles.*Chip\(cores=1, rows=8, cols=4\)"
    with pytest.warns(UserWarning, match=message):
        _, events, weights = train(
            MILD, steps=[0], mode="exact", chip=stuckat.Chip.h100(), place=(300, 0, 0)
        )
    assert set(events["outcome"].to_pylist()) == {"not_reached"}
    assert weights == train(steps=[0])[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"start": 9}, "active in no step"), ({"layer": "norm"}, "no matmul ran")],
)
def test_a_fault_that_met_no_matmul_warns(options, message):
    with pytest.warns(UserWarning, match=message):
        train(MILD, steps=[0], mode="exact", **options)


def test_an_error_in_the_block_leaves_torch_as_it_was():
    model, x = filled(nn.Linear(4, 4)), whole_numbers(4, 4)
    right = model(x)
    with (
        pytest.raises(RuntimeError, match="shapes cannot be multiplied"),
        stuckat.inject(model, **UNSIGNED),
    ):
        model(x[:, :3])
    assert torch.equal(model(x), right)
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")


@pytest.mark.slow
def test_exact_and_replayed_faults_act_together_and_are_logged_apart(tmp_path):
    unsampled = DB.faults.filter(
        (pc.field("unit") == "fma_fp32")
        & (pc.field("status") == "unsampled")
        & (pc.field("stage") == "ports")
    )
    site = stuckat.FaultSite(unsampled["id"][0].as_py(), place=[0, 1, 2], **SMALL)
    site.save(tmp_path / "site.json")
    assert stuckat.FaultSite.load(tmp_path / "site.json") == site
    sites = [
        tmp_path / "site.json",
        dataclasses.replace(site, place=(0, 2, 2)),
        stuckat.FaultSite(MILD, spread=1),
    ]
    events = train(sites, steps=range(2))[1].filter(pc.field("outcome") == "hit").to_pandas()
    assert events.groupby("site")["severity"].count().gt(0).tolist() == [True, True, False]
    assert events["step"].is_monotonic_increasing


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"place": (0, 16, 0)},
            r"no place \(0, 16, 0\); they run from \(0, 0, 0\) to \(0, 15, 15\)",
        ),
        ({"place": (1, 2)}, "three whole numbers"),
        ({"place": (0, 0.0, 0)}, "three whole numbers"),
        ({"chip": "h100"}, r"such as Chip.h100\(\)"),
        ({"density": 0.5}, "leave out profile, density, spread and target"),
        ({"profile": "mask"}, "leave out profile"),
        ({"fault": stuckat.BitFlip()}, "no gates"),
        ({"fault": MILD.id.replace(".n", ".n99")}, "unknown signature"),
        ({"mode": "replay", "chip": stuckat.Chip()}, "only with mode='exact'"),
    ],
)
def test_bad_options_are_refused_before_training(options, message):
    with pytest.raises(stuckat.StuckatError, match=message):
        stuckat.inject(nn.Linear(2, 2), **{"fault": MILD, "mode": "exact"} | options)


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "16", 10**9])
def test_a_chip_whose_size_is_not_a_whole_number_in_range_is_refused(size):
    with pytest.raises(stuckat.StuckatError, match="rows must be a whole number from 1 to 1,024"):
        stuckat.Chip(rows=size)


class Computed(nn.Module):
    """Applies a function to its input and its one parameter."""

    def __init__(self, function, shape):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.w)


@pytest.mark.parametrize(
    ("function", "shape", "gradients"),
    [
        (lambda x, w: x @ (w + (w.sign() - w).detach()), (4, 4), [GRAD_WEIGHTS]),
        (lambda x, w: x @ (w * torch.ones(4, 4).tril()), (4, 4), [GRAD_WEIGHTS]),
        (lambda x, w: x @ (torch.ones(4, 4) + w @ w.T), (4, 2), [GRAD_WEIGHTS] * 3),
        (lambda x, w: x @ (w / (torch.ones(4) * w.sum(1)).sum()), (4, 4), [GRAD_WEIGHTS]),
        (lambda x, w: x[:, None] @ w[torch.tensor([0, 1, 1, 0])], (2, 4, 4), [GRAD_WEIGHTS]),
        (lambda x, w: x @ w.softmax(-1), (4, 4), [GRAD_WEIGHTS]),
        (lambda x, w: x @ nn.functional.layer_norm(w, [4]), (4, 4), [GRAD_WEIGHTS]),
        (lambda x, w: nn.functional.layer_norm(x + w, [4]) @ x, (4, 4), [GRAD_INPUTS]),
        (lambda x, w: (x @ w).softmax(-1) @ x, (4, 4), [GRAD_INPUTS, GRAD_WEIGHTS]),
        (lambda x, w: (x * w) @ x, (1, 4), [GRAD_INPUTS]),
        (lambda x, w: w[torch.tensor([0, 1, 1, 0])] @ x, (4, 4), [GRAD_INPUTS]),
        (lambda x, w: (x @ w).relu() @ x, (4, 4), [GRAD_INPUTS, GRAD_WEIGHTS]),
    ],
)
@pytest.mark.filterwarnings("ignore:the fault .* changed nothing")
def test_a_computed_weight_is_told_from_an_activation(function, shape, gradients, tmp_path):
    """`shape` is that of `w`, and `gradients` lists the phases that the backward matmuls get."""
    model = Computed(function, shape)
    with stuckat.inject(model, **UNSIGNED) as run:
        model(torch.randn(4, 4)).sum().backward()
    assert [phase for phase in run.events["phase"].to_pylist() if phase != FORWARD] == gradients
    with stuckat.record(model, tmp_path / "trace.arrow", tiles=1) as recording:
        model(torch.randn(4, 4)).sum().backward()
    assert {phase for phase, macs in recording.macs.items() if macs} == {FORWARD, *gradients}


def test_under_lbfgs_a_second_model_is_healthy_and_the_optimizers_products_are_labelled():
    model, x = filled(nn.Linear(4, 4)), whole_numbers(4, 4)
    teacher, optimizer = copy.deepcopy(model), torch.optim.LBFGS(model.parameters(), max_iter=2)
    right = teacher(x)

    def closure():
        with torch.no_grad():
            assert torch.equal(teacher(x), right)
        loss = (model(x) - right.detach()).square().mean()
        loss.backward()
        return loss

    with stuckat.inject(model, optimizer=optimizer, **UNSIGNED) as run:
        optimizer.step(closure)
    found = {(row["operation"], row["layer"], row["phase"]) for row in run.events.to_pylist()}
    assert found == {
        ("addmm", "", FORWARD),
        ("mm", "", GRAD_WEIGHTS),
        ("dot", "<outside>", "optimizer"),
    }


@pytest.mark.parametrize(("options", "step"), [({"stop": 6}, 5), ({"start": 6}, 6)])
def test_without_an_optimizer_a_backward_matmul_counts_in_the_step_of_its_forward_pass(
    options, step
):
    model, x = filled(nn.Linear(4, 4)), whole_numbers(4, 4)
    with stuckat.inject(model, **UNSIGNED, **options, first_step=5) as run:
        (-model(x) - model(x)).sum().backward()
    assert run.events.select(["step", "phase"]).to_pylist() == [
        {"step": step, "phase": phase} for phase in (FORWARD, GRAD_WEIGHTS)
    ]
