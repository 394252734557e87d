"""What `inject` does around a fault: when it acts, what is logged, and what is refused.

These tests use replay, which corrupts one tile of one randomly drawn layer in each step.
`test_exact_training.py` has their counterparts for exact mode, which simulates the faulty gates.

`train` and `train_replayed` return (losses, events, final weights). `PHASES` lists the forward
pass, the input gradients and the weight gradients, in that order.
"""

import copy
import dataclasses
import functools
import gc
import io
import weakref
from collections import Counter

import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.nn.modules import module as torch_modules
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import stuckat
from rigs import (
    EVERYWHERE,
    MILD,
    PHASES,
    SIGN,
    checkpointed,
    find,
    gpt2,
    loss_of,
    passthrough,
    replay,
    train,
    train_replayed,
)

DRAWN = ["step", "layer", "phase", "tile_row", "tile_column"]  # event columns that the draws decide


def test_training_is_bit_identical_until_the_fault_starts_and_generators_are_untouched():
    clean, _, _ = train()
    state = torch.get_rng_state()
    faulty, events, _ = train_replayed(MILD.id, start=3, stop=5, phase="fwd_outputs")
    assert faulty[:3] == clean[:3]
    assert faulty[3] != clean[3]
    assert events["step"].to_pylist() == [3, 4]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("phase", PHASES)
def test_a_fault_that_is_masked_everywhere_leaves_training_bit_identical_and_warns(phase):
    with pytest.warns(UserWarning, match="changed nothing"):
        losses, events, weights = train_replayed(MILD, phase=phase, spread=1, density=0)
    assert (losses, None, weights) == train()
    assert set(events["outcome"].to_pylist()) == {"masked"}


def test_a_fault_that_never_acts_installs_no_module_hook_and_warns():
    model = gpt2()
    hooks = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)
    hooks += tuple(module._forward_hooks for module in model.transformer.modules())
    model.register_forward_hook(lambda *_: pytest.fail("hooked") if any(hooks) else None)
    with pytest.warns(UserWarning, match="REACHED NOTHING: it was active in no step"):
        losses, events, weights = train_replayed(MILD, model=model, start=100)
    assert (losses, None, weights) == train()
    assert len(events) == 0


def test_on_another_rank_nothing_happens_and_nothing_warns(monkeypatch, recwarn):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    losses, events, weights = train_replayed(MILD, rank=1)
    assert (losses, None, weights) == train()
    assert len(events) == 0
    assert not [warning for warning in recwarn if "fault" in str(warning.message)]


def test_after_exit_even_a_graph_that_was_built_inside_is_healthy():
    model, x, step = nn.Linear(4, 4), torch.ones(2, 4), GradScaler.step
    optimizer = torch.optim.SGD(model.parameters())
    run = replay(model, SIGN, optimizer=optimizer, phase=PHASES[2], **EVERYWHERE)
    with pytest.warns(UserWarning, match="REACHED NOTHING in 1 active steps"), run:
        loss = model(x).sum()
    loss.backward()
    assert torch.equal(model.weight.grad, torch.full((4, 4), 2.0))
    assert run.events["outcome"].to_pylist() == ["not_reached"]
    assert GradScaler.step is step


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("options", [{}, {"spread": 0.5, "phase": PHASES}], ids=["one", "all"])
def test_results_are_the_same_under_activation_checkpointing(reentrant, options):
    plain = train_replayed(MILD, steps=range(14), **options)
    model = checkpointed(gpt2(), reentrant)
    assert train_replayed(MILD, model=model, steps=range(14), **options) == plain
    assert set(plain[1]["phase"].to_pylist()) == set(PHASES)
    assert train_replayed(MILD, steps=range(14), seed=1, **options)[0] != plain[0]


def test_checkpointing_needs_an_optimizer_only_if_two_calls_await_their_backward_pass():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4, 4, requires_grad=True)
    gradients = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        with replay(model, MILD, density=1):
            gradients += [torch.autograd.grad(call(x).sum(), x)[0].tolist() for _ in range(2)]
    assert gradients[:2] == gradients[2:]
    with pytest.raises(stuckat.StuckatError, match="pass optimizer="), replay(model, MILD):
        (call(x) + call(x)).sum().backward()


def test_every_micro_batch_of_a_step_is_corrupted_in_the_same_place():
    once, thrice = (train_replayed(MILD, micro_batches=count)[1].select(DRAWN) for count in (1, 3))
    assert thrice.to_pylist() == [row for row in once.to_pylist() for _ in range(3)]


def test_resuming_at_a_step_gives_the_uninterrupted_run():
    model = gpt2()
    train_replayed(MILD, model=model, steps=range(4))
    losses, events, weights = train_replayed(MILD, model=model, steps=range(4, 6), first_step=4)
    whole = train_replayed(MILD)
    assert (losses, events, weights) == (whole[0][4:], whole[1].slice(4), whole[2])


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_loss_scaler_skips_counts_so_the_fault_moves_on(fused):
    model, scaler = nn.Linear(4, 4), GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    infinite = stuckat.BitFlip([30])  # turns a gradient of 1 into Inf
    options = {"phase": PHASES[2], "start": 1, "stop": 2}
    with replay(model, infinite, optimizer=optimizer, **options) as run:
        for _ in range(4):
            scaler.scale(model(torch.ones(1, 4)).sum() / 4).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (run.step, scaler.get_scale(), optimizer.state[model.weight]["step"]) == (4, 2, 3)
    assert run.events.select(["step", "non_finite"]).to_pylist() == [{"step": 1, "non_finite": 1}]


def test_skip_step_counts_a_step_that_has_no_update():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with replay(model, SIGN, optimizer=optimizer, phase=PHASES[0]) as run:
        for finish in (optimizer.step, run.skip_step, optimizer.step):
            model(torch.ones(4))
            finish()
    assert run.events["step"].to_pylist() == [0, 1, 2]


def test_an_optimizer_that_calls_its_parents_step_counts_once():
    class Logged(torch.optim.SGD):
        def step(self):
            super().step()

    model = nn.Linear(16, 16)
    torch.optim.SGD(model.parameters())  # Building an SGD installs the hooks on `SGD.step`.
    optimizer = Logged(model.parameters())
    with replay(model, MILD, optimizer=optimizer, phase=PHASES[0]) as run:
        for _ in range(3):
            model(torch.ones(16, 16))
            optimizer.step()
    assert run.events["step"].to_pylist() == [0, 1, 2]


def test_the_rate_is_the_share_of_active_steps_and_phases_and_layers_are_equally_likely():
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
    with replay(model, SIGN, rate=0.4, phase=PHASES) as run:
        for _ in range(1500):
            model(torch.rand(2, 2)).sum().backward()
    rows = run.events.to_pylist()
    counts = Counter((row["layer"], row["phase"]) for row in rows)
    # 40% of 1,500 steps, shared among two layers and three phases.
    assert len(rows) == pytest.approx(600, abs=55)
    assert list(counts.values()) == pytest.approx([100] * 6, abs=30)
    # The data needs no gradient, so the first layer never computes one for its input.
    missed = {(row["layer"], row["phase"]) for row in rows if row["outcome"] == "not_reached"}
    assert missed == {("0", "bwd_grad_inputs")}


def test_several_faults_act_together_as_each_does_alone_and_are_logged_apart():
    faults = [MILD, stuckat.FaultSite(stuckat.BitFlip([3]), rate=0.5), stuckat.GradientBias(1e-3)]
    together = train_replayed(faults)[1]
    for number, fault in enumerate(faults):
        own = together.filter(pc.field("site") == number)
        assert own.select([*DRAWN, "fault"]) == train_replayed(fault)[1].select([*DRAWN, "fault"])
    assert len(together["fault"].unique()) == 3


def test_a_gradient_bias_is_added_once_to_every_gradient():
    clean, faulty = gpt2().eval(), gpt2().eval()
    loss_of(clean, 0).backward()
    with replay(faulty, stuckat.GradientBias(0.25)):
        loss_of(faulty, 0).backward()
    for right, wrong in zip(clean.parameters(), faulty.parameters(), strict=True):
        assert torch.equal(wrong.grad, right.grad + 0.25)
    assert not any(parameter._backward_hooks for parameter in faulty.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "fc3"}, "unknown layer 'fc3'"),
        ({"layer": ["0", "norm"]}, "no layer of the kind 'norm'"),
        ({"layer": 3}, "layer must be a name or a list of names, not 3"),
        ({"seed": None}, "whole number"),
        ({"mode": "gates"}, "unknown mode 'gates'; choose from replay, exact"),
        ({"rate": 1.5}, "between 0 and 1"),
        ({"rate": -0.1}, "between 0 and 1"),
        ({"density": float("nan")}, "between 0 and 1"),
        ({"rank": 1}, "no rank 1: the world's size is 1"),
        ({"rank": -1}, "whole number"),
        ({"start": 5, "stop": 5}, "must come after"),
        ({"first_step": 0.5}, "whole number"),
        ({"phase": "backward"}, "unknown phase"),
        ({"phase": PHASES[2], "model": passthrough(2)}, "no chosen layer has a weight"),
        ({"phase": PHASES[0], "fault": stuckat.GradientBias(1)}, "leave out phase"),
        ({"profile": "bits"}, "unknown profile"),
        ({"db": "my_db"}, "open_db"),
        ({"optimizer": "adam"}, "must be a torch Optimizer"),
        ({"fault": []}, "empty list"),
        ({"fault": 7}, "not int"),
        ({"fault": stuckat.FaultSite(MILD, mode="replay"), "rate": 0.5}, "has its own rate"),
        ({"fault": MILD.id + "0"}, f"nearest signatures are .*{MILD.id}"),
        ({"fault": find("cache_secded", pc.field("wrong") == 0)}, "nothing to replay"),
        ({"model": nn.ReLU()}, "no Linear"),
        ({"model": "gpt2"}, "must be a torch.nn.Module"),
    ],
)
def test_bad_arguments_are_refused_before_training(options, message):
    with pytest.raises(stuckat.StuckatError, match=message):
        replay(**{"model": nn.Sequential(nn.Linear(2, 2)), "fault": MILD} | options)


def test_a_copy_or_checkpoint_made_during_injection_is_healthy():
    model, x, saved = passthrough(16), torch.rand(16, 16), io.BytesIO()
    with replay(model, MILD):
        twin = copy.deepcopy(model)
        torch.save(model, saved)
        assert not torch.equal(model(x), x)
        assert torch.equal(twin(x), x)
    assert b"stuckat" not in saved.getvalue()


def test_the_same_site_twice_is_refused_until_it_has_another_seed():
    model, site = passthrough(16), stuckat.FaultSite(MILD, mode="replay")
    with pytest.raises(stuckat.StuckatError, match="undo or repeat each other"):
        replay(model, [MILD, dataclasses.replace(site, stop=9)]).__enter__()
    with replay(model, [site, dataclasses.replace(site, seed=1)]) as run:
        model(torch.ones(16, 16))
    assert run.events["site"].to_pylist() == [0, 1]


def test_steps_lost_to_a_layer_that_never_runs_are_logged_and_reported():
    model = passthrough(16)
    model.spare = nn.Linear(2, 2)
    run = replay(model, MILD)
    with pytest.warns(UserWarning, match="'spare'"), run:  # noqa: PT031
        for _ in range(20):
            model(torch.ones(16, 16))
    outcomes = {(row["layer"], row["outcome"]) for row in run.events.to_pylist()}
    assert outcomes == {("", "hit"), ("spare", "not_reached")}


@pytest.mark.parametrize("phase", PHASES)
def test_an_active_steps_tensors_are_freed_without_the_garbage_collector(phase):
    model, first = nn.Linear(4, 4), torch.ones(4, 4, requires_grad=True)
    gc.disable()
    try:
        with replay(model, SIGN, phase=phase):
            model(first).sum().backward()
            x = first * 2
            freed = weakref.ref(x)
            model(x)
            del x
            assert freed() is None
    finally:
        gc.enable()


def test_a_step_that_raised_does_not_stop_the_count():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    with replay(model, SIGN, optimizer=optimizer, phase=PHASES[0], stop=2) as run:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(4):
            optimizer.step(lambda: model(torch.ones(4)).sum())
    assert (run.step, run.events["step"].to_pylist()) == (4, [0, 1])


def test_a_compiled_loss_and_optimizer_work_with_any_backend():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.ones(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    loss = torch.compile(lambda y, mse=nn.MSELoss(): mse(y, x), backend="eager", fullgraph=True)  # noqa: B008
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    with replay(model, SIGN, optimizer=optimizer, phase=PHASES[0]) as run:
        for _ in range(12):
            loss(model(x)).backward()
            step()
        run.skip_step()
    assert run.events["outcome"].to_pylist() == ["hit"] * 12 + ["not_reached"]


def test_blocks_that_overlap_restore_torchs_fast_path():
    model = gpt2()
    optimizer = torch.optim.SGD(model.parameters())
    run = replay(model, SIGN, optimizer=optimizer, phase=PHASES[0], stop=1)
    with run, stuckat.emulate(model, "bf16"):
        loss_of(model, 0)
        optimizer.step()
        assert not torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_frozen_backbone_warns_and_a_weight_is_corrupted_only_once_it_is_unfrozen():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))
    model[:3].requires_grad_(False)
    run = replay(model, SIGN, phase=PHASES)
    with pytest.warns(UserWarning, match="acted below its rate"), run:  # noqa: PT031
        for step in range(120):
            model[2].requires_grad_(step >= 90)
            model(torch.ones(2)).sum().backward()
    events = run.events.filter((pc.field("phase") == PHASES[2]) & (pc.field("layer") == "2"))
    assert min(events["step"].to_pylist()) >= 90


def test_an_optimizer_that_never_steps_warns():
    model, x = nn.Sequential(passthrough(4)), torch.ones(4)
    unused = torch.optim.SGD([nn.Parameter(x)])
    run = replay(model, SIGN, optimizer=unused, phase=PHASES[0])
    with pytest.warns(UserWarning, match="its optimizer never stepped"), run:
        model(model(x))


def test_a_nan_that_stays_nan_does_not_count_as_a_change():
    model = passthrough(4)
    with pytest.warns(UserWarning, match="changed nothing"), replay(model, SIGN):
        model(torch.full((4,), torch.nan))


def test_a_selective_checkpoint_that_saves_everything_gives_the_same_gradient():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(4, 4, requires_grad=True)
    saving = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: True)
    gradients = []
    for call in (model, lambda x: checkpoint(model, x, use_reentrant=False, context_fn=saving)):
        with replay(model, MILD, density=1):
            gradients.append(torch.autograd.grad(call(x).sum(), x)[0])
    assert torch.equal(*gradients)
