"""`inject`, `watch` and `record` under Accelerate, PEFT, `generate`, DeepSpeed and Megatron.

The oracles are each library's own count of steps, and a fault-free run. A faulty run must match the
fault-free one until the step in which the fault starts. DeepSpeed and Megatron run in processes of
their own, from `under_deepspeed.py` and `under_megatron.py`.

The probe is the detector that runs an extra matmul whose right answer is known. `on_alarm=id` makes
an alarm do nothing, apart from being listed in `monitor.alarms`.
"""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

import stuckat
from rigs import EVERYWHERE, gpt2, loss_of
from stuckat.detect import watch
from stuckat.detect.checks import schedule as checks
from studies import NEGATING

pytestmark = pytest.mark.filterwarnings("error:.*(never ran|saw no|the fault|stuckat):UserWarning")
# Exact mode sends matmuls through faulty gates. Here one of four units makes every sum negative.
EXACT = {"fault": NEGATING, "chip": stuckat.Chip(1, 2, 2)}
# Replay writes errors into results. Here it flips bit 15 of every forward output.
REPLAY = {"fault": stuckat.BitFlip([15]), "phase": "fwd_outputs", **EVERYWHERE}
in_both_modes = pytest.mark.parametrize("fault", [EXACT, REPLAY], ids=["exact", "replay"])
PROMPT = torch.tensor([[3, 1, 4, 1, 5]])


def steps_in(table):
    return sorted(set(table["step"].to_pylist()))


def probed_steps(monitor):
    """List the steps in which the probe raised an alarm."""
    return [alarm.step for alarm in monitor.alarms if alarm.detector == "probe"]


def first_difference(values, healthy):
    """Give the index of the first value that differs from the fault-free run's."""
    pairs = enumerate(zip(values, healthy, strict=True))
    return next(index for index, (value, expected) in pairs if value != expected)


@contextlib.contextmanager
def inject_watch_and_record(model, optimizer, folder, fault, **options):
    with (
        watch(model, optimizer, on_alarm=id) as monitor,
        stuckat.inject(model, **fault, optimizer=optimizer, **options) as run,
        stuckat.record(model, folder / "trace.arrow", optimizer=optimizer) as recording,
    ):
        yield run, monitor, recording


# Accelerate


@pytest.fixture
def accelerated():
    """Give a function from Accelerate's options to an accelerator, a model and its optimizer."""
    accelerate = pytest.importorskip("accelerate")

    def reset_accelerate():  # Accelerate keeps its options for the whole process
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()

    def prepare(**options):
        reset_accelerate()
        accelerator, model = accelerate.Accelerator(cpu=True, **options), gpt2()
        return accelerator, *accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

    yield prepare
    reset_accelerate()


def train_accelerated(accelerator, model, optimizer, batches):
    losses = []
    for batch in range(batches):
        with accelerator.accumulate(model):
            accelerator.backward(loss := loss_of(model, batch))
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@in_both_modes
def test_under_accelerates_bf16_the_probe_multiplies_bf16(
    fault, accelerated, tmp_path, monkeypatch
):
    probed, probe = [], checks.probe

    def note_dtype_and_probe(dtype, *args):
        probed.append(dtype)
        return probe(dtype, *args)

    monkeypatch.setattr(checks, "probe", note_dtype_and_probe)
    accelerator, model, optimizer = accelerated(mixed_precision="bf16")
    with inject_watch_and_record(model, optimizer, tmp_path, fault, layer="mlp", start=3) as (
        run,
        monitor,
        recording,
    ):
        train_accelerated(accelerator, model, optimizer, 4)
    assert probed == [torch.bfloat16] * 6  # Every second step has two probes.
    assert set(run.events["tensor_format"].to_pylist()) == {"bf16"}
    assert "bfloat16" in recording.trace.table["dtype"].to_pylist()
    assert {alarm.step for alarm in monitor.alarms} <= {3}


@pytest.mark.slow
@in_both_modes
def test_accelerates_micro_batches_make_one_step(fault, accelerated, tmp_path):
    healthy = train_accelerated(*accelerated(gradient_accumulation_steps=2), 8)
    accelerator, model, optimizer = accelerated(gradient_accumulation_steps=2)
    with inject_watch_and_record(model, optimizer, tmp_path, fault, start=2, stop=3) as (
        run,
        monitor,
        recording,
    ):
        losses = train_accelerated(accelerator, model, optimizer, 8)
    assert run.step == monitor.step == recording.steps == 4
    assert optimizer.state[model.lm_head.weight]["step"] == 4
    assert (steps_in(run.events), first_difference(losses, healthy)) == ([2], 4)
    assert probed_steps(monitor) == ([2] if fault is EXACT else [])


# PEFT and `generate`


def with_lora():
    peft = pytest.importorskip("peft")
    options = {"fan_in_fan_out": True, "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=4, target_modules=["c_attn"], **options))


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    return T5ForConditionalGeneration(T5Config(**sizes, num_heads=2, decoder_start_token_id=0))


def logits_of_four_tokens(model):
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "pad_token_id": 0, "use_cache": True}
    generated = model.generate(
        input_ids=PROMPT, output_logits=True, return_dict_in_generate=True, **options
    )
    return [logits.tolist() for logits in generated.logits]


@in_both_modes
@pytest.mark.parametrize(("build", "encoder_steps"), [(with_lora, 0), (t5, 1)])
def test_generate_takes_a_step_for_each_token_and_one_for_an_encoder(
    fault, build, encoder_steps, tmp_path
):
    """Without an optimizer, each call of the model or of its encoder counts as a step."""
    model, start = build().eval(), encoder_steps + 2
    healthy = logits_of_four_tokens(model)
    with inject_watch_and_record(model, None, tmp_path, fault, layer="*lm_head", start=start) as (
        run,
        _,
        recording,
    ):
        logits = logits_of_four_tokens(model)
    assert first_difference(logits, healthy) == 2
    assert steps_in(run.events) == [start, start + 1]
    assert recording.steps == encoder_steps + 4
    rows = recording.trace.table.to_pylist()
    in_encoder = {row["step"] for row in rows if row["layer"].startswith("encoder")}
    assert in_encoder == set(range(encoder_steps))


@pytest.mark.parametrize(("build", "step"), [(with_lora, 2), (t5, 0), (t5, 3)])
def test_the_probe_alarms_in_the_faults_step_of_generate(build, step):
    model = build().eval()
    with (
        stuckat.inject(model, **EXACT, start=step, stop=step + 1),
        watch(model, on_alarm=id) as monitor,
    ):
        logits_of_four_tokens(model)
    assert probed_steps(monitor) == [step]


def train_lora(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach()


def adamw_of(model):
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])


@pytest.mark.parametrize("fault", [EXACT, REPLAY | {"phase": None}], ids=["exact", "replay"])
def test_with_lora_only_the_adapters_have_weight_gradients(fault, tmp_path):
    model = with_lora()
    optimizer = adamw_of(model)
    adapters = {name for name, _ in model.named_modules() if name.endswith(".default")}
    adapters -= {name for name in adapters if "dropout" in name}
    fault = fault | {"phase": "bwd_grad_weights"}
    with inject_watch_and_record(model, optimizer, tmp_path, fault, layer="linear") as (
        run,
        _,
        recording,
    ):
        train_lora(model, optimizer, 3)
    assert len(adapters) == 4
    assert set(run.events["layer"].to_pylist()) == adapters
    # There are 3 steps, each on 3 sequences of 12 tokens.
    tokens, trained = 3 * 3 * 12, sum(weight.numel() for weight in optimizer.state)
    assert recording.macs["bwd_grad_weights"] == tokens * trained


@pytest.mark.parametrize("seed", range(4))
def test_with_a_frozen_backbone_every_check_runs_and_changes_nothing(seed):
    twin = with_lora()
    healthy = train_lora(twin, adamw_of(twin), 4)
    model = with_lora()
    optimizer = adamw_of(model)
    with watch(
        model, optimizer, ["probe", "checksum", "recompute", "weights"], seed=seed
    ) as monitor:
        assert torch.equal(train_lora(model, optimizer, 4), healthy)
    assert monitor.alarms == ()


# DeepSpeed and Megatron, which need a process group


def results_of(script, library, folder):
    """Run a script that needs `library` in its own process, and give the JSON that it writes."""
    if importlib.util.find_spec(library) is None:  # importing it would take seconds
        pytest.skip(f"{library} is not installed")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "CUDA_VISIBLE_DEVICES": "",
        "TORCHDYNAMO_DISABLE": "1",
    }
    command = [sys.executable, Path(__file__).with_name(script), folder, NEGATING]
    subprocess.run(command, env=environment, cwd=folder, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def under_deepspeed(tmp_path_factory):
    return results_of("under_deepspeed.py", "deepspeed", tmp_path_factory.mktemp("deepspeed"))


@pytest.fixture(scope="module")
def under_megatron(tmp_path_factory):
    return results_of("under_megatron.py", "megatron", tmp_path_factory.mktemp("megatron"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "replay"])
@pytest.mark.parametrize(
    "attach_to", ["engine wrapped", "engine raw", "model wrapped", "model raw"]
)
@pytest.mark.parametrize("stage", range(4))
def test_deepspeeds_steps_count_once(under_deepspeed, stage, attach_to, mode):
    """Each of four steps has two micro-batches and two parameter groups. The fault is in step 2.

    `attach_to` says what stuckat is given: DeepSpeed's engine or the bare model, and DeepSpeed's
    wrapped optimizer or the raw one.
    """
    layer_macs = 8 * 4 * 8 * 8  # micro-batches, rows, inputs, outputs
    assert under_deepspeed[f"{stage} {attach_to} {mode}"] == {
        "steps": {"deepspeed": 4, "inject": 4, "watch": 4, "record": 4},
        "faulty_steps": [2],
        "layers": ["0", "2"],
        "first_wrong_batch": 4,
        "probed_steps": [2] if mode == "exact" else [],
        "macs": {
            "fwd_outputs": 2 * layer_macs,
            "bwd_grad_inputs": layer_macs,
            "bwd_grad_weights": 2 * layer_macs,
        },
        "warnings": [],
    }


@pytest.mark.slow
@pytest.mark.parametrize("stage", range(4))
def test_under_deepspeed_a_nan_in_the_weights_raises_an_alarm(under_deepspeed, stage):
    """`stage` is the ZeRO stage. An alarm is given as [detector, step, layer]."""
    assert under_deepspeed[f"{stage} nan"] == {
        "alarms": [["weights", 1, "2"]],
        "warnings": [],
    }


@pytest.mark.slow
def test_under_zero_a_statistic_of_the_gradients_says_that_it_sees_none(under_deepspeed):
    (warning,) = under_deepspeed["grad_norm"]["warnings"]
    assert warning.startswith("nan saw no grad_norm")


@pytest.mark.slow
def test_a_step_that_deepspeed_skips_after_an_overflow_counts(under_deepspeed):
    counts = {"skipped": 1, "deepspeed": 4, "watch": 4}
    assert under_deepspeed["overflow"] == counts | {"alarms": [], "warnings": []}


@pytest.mark.slow
def test_the_callbacks_follow_a_trainer_that_uses_deepspeed(under_deepspeed):
    assert under_deepspeed["trainer"] == {
        "steps": {"deepspeed": 4, "inject": 4, "watch": 4},
        "faulty_steps": [2],
        "probed_steps": [2],
        "warnings": [],
    }


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["exact", "replay"])
def test_megatrons_chained_optimizers_make_one_step_even_if_they_skip_it(under_megatron, mode):
    """Of five steps, the second overflows and the fourth has the fault."""
    assert under_megatron[mode] == {
        "updates": [True, False, True, True, True],
        "steps": {"inject": 5, "watch": 5, "record": 5},
        "faulty_steps": [3],
        "first_wrong_batch": 3,
        "probed_steps": [3] if mode == "exact" else [],
    }


@pytest.mark.slow
def test_a_nan_in_megatrons_copy_of_a_weight_raises_an_alarm_that_names_the_layer(under_megatron):
    assert under_megatron["nan"] == [["weights", 0, "2"]]  # [detector, step, layer]
