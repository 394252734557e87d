"""The check "checkpointing", which compares the two passes of activation checkpointing.

A transient error is imitated by a hook that changes one value in only one of the two passes.
`NEGATING` is a stuck gate, which makes the same error in both.
"""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import stuckat
from rigs import checkpointed, gpt2, loss_of
from stuckat.detect import watch
from studies import NEGATING

pytestmark = pytest.mark.filterwarnings("error::UserWarning:stuckat", "ignore:None of the inputs")
TRANSIENT_STEP = 6


def alarms_of(model, change=None, *, steps=8, micro_batches=1, autocast=None, **options):
    """Train with dropout, and list the alarms. `change` is a layer, a call of it, and an error."""
    optimizer, calls = torch.optim.SGD(model.parameters(), lr=0.01), []

    def corrupt(_, __, output):
        calls.append(monitor.step)
        if monitor.step == TRANSIENT_STEP and calls.count(TRANSIENT_STEP) == change[1]:
            output.data.view(-1)[5] += change[2]

    if change:
        model.get_submodule(change[0]).register_forward_hook(corrupt)
    with watch(model, optimizer, on_alarm=id, units=64, **options) as monitor:
        for step in range(steps):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                losses = [
                    loss_of(model.train(), step + 100 * part) for part in range(micro_batches)
                ]
            with torch.no_grad():
                loss_of(model.eval(), 999)
            model.train()
            optimizer.zero_grad()
            for loss in losses:
                loss.backward()
            optimizer.step()
    return [(alarm.detector, alarm.step, alarm.layer) for alarm in monitor.alarms]


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_healthy_model_with_dropout_and_overlapping_batches_raises_no_alarm(reentrant, autocast):
    model = checkpointed(gpt2(), reentrant)
    assert alarms_of(model, micro_batches=3, autocast=autocast, detectors="checkpointing") == []


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("call", [1, 3], ids=["first pass", "second pass"])
@pytest.mark.parametrize(("block", "layer"), [(0, "ln_1"), (1, "attn.c_proj"), (1, "ln_2")])
def test_by_default_an_error_in_one_pass_is_found_and_names_its_block(
    block, layer, call, reentrant
):
    """The layer's second call in a step is an evaluation."""
    prefix = f"transformer.h.{block}."
    alarms = alarms_of(checkpointed(gpt2(), reentrant), (prefix + layer, call, 1.0))
    ((detector, step, named),) = alarms
    assert (detector, step, named.startswith(prefix)) == ("checkpointing", TRANSIENT_STEP, True)


def test_an_error_as_small_as_rounding_is_an_alarm_only_if_torch_is_set_to_be_deterministic():
    change = "transformer.h.0.ln_2", 1, 1e-5
    assert alarms_of(checkpointed(gpt2()), change) == []
    torch.use_deterministic_algorithms(True)
    try:
        assert len(alarms_of(checkpointed(gpt2()), change)) == 1
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_stuck_gate_errs_alike_in_both_passes_and_is_left_to_the_other_checks():
    model = checkpointed(gpt2())
    optimizer = torch.optim.SGD(model.parameters())
    with (
        watch(model, optimizer, ["probe", "checkpointing"], on_alarm=id, units=256) as monitor,
        stuckat.inject(model, NEGATING, optimizer=optimizer),
    ):
        for step in range(7):
            loss_of(model, step).backward()
            optimizer.step()
    assert {alarm.detector for alarm in monitor.alarms} == {"probe"}


def test_a_model_that_does_not_repeat_itself_gets_one_warning_and_no_alarm():
    model = nn.Sequential(nn.Dropout(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    optimizer = torch.optim.SGD(model.parameters())
    with (  # noqa: PT031
        pytest.warns(UserWarning, match="'checkpointing' is off, because layer '1'") as warned,
        watch(model, optimizer, units=64) as monitor,
    ):
        for _ in range(8):
            inputs = torch.ones(4, 16, requires_grad=True)
            output = checkpoint(model, inputs, use_reentrant=False, preserve_rng_state=False)
            output.sum().backward()
            optimizer.step()
    assert (len(warned), monitor.alarms) == (1, ())


def test_an_observer_that_is_turned_on_later_gives_warnings_and_no_alarm():
    torch.manual_seed(0)
    quantise = torch.ao.quantization.FakeQuantize()
    model = nn.Sequential(nn.Linear(16, 16), quantise, nn.Linear(16, 16), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="recomputed") as warned:  # noqa: PT031, SIM117
        with watch(model, optimizer, units=64) as monitor:
            for step in range(12):
                quantise.enable_fake_quant(step >= 8)
                checkpoint(model, torch.randn(32, 16), use_reentrant=False).sum().backward()
                optimizer.step()
    assert ["is off" in str(warning.message) for warning in warned] == [False, True]
    assert monitor.alarms == ()


@pytest.mark.parametrize("layer", ["gate_proj", "up_proj"])
def test_an_error_in_either_half_of_a_gated_mlp_is_found(layer):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 50}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, use_cache=False))
    for block in model.model.layers:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    name, mlp = f"model.layers.0.mlp.{layer}", model.model.layers[0].mlp
    # The error goes into this layer's own copy of the input, so that it spoils only this matmul.
    copying = nn.Identity()
    copying.forward = torch.clone
    setattr(mlp, layer, nn.Sequential(copying, getattr(mlp, layer)))
    alarms = alarms_of(model, (f"{name}.0", 1, 5.0))
    assert alarms == [("checkpointing", TRANSIENT_STEP, f"{name}.1")]


def test_a_model_without_checkpointing_is_warned_of_only_if_the_check_was_asked_for():
    assert alarms_of(gpt2(), steps=4) == []
    with pytest.warns(UserWarning, match="checkpointing never ran: no matmul was recomputed"):
        alarms_of(gpt2(), steps=4, detectors=["probe", "checkpointing"])
