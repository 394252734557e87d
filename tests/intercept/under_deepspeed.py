"""Train a small model under DeepSpeed on one CPU rank, and write what stuckat saw to results.json.

DeepSpeed needs a process group, so test_libraries.py runs this script in a separate process and
then checks the results. The arguments are a folder for the results, and the ID of a fault that
makes every sum negative.
"""

import itertools
import json
import math
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
os.environ |= {"MASTER_ADDR": "127.0.0.1"}

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

import stuckat
from stuckat.detect import watch

FOLDER, NEGATING = Path(sys.argv[1]), sys.argv[2]
# The options of `inject` for each mode. Exact mode sends matmuls through the faulty gates. Replay
# writes errors into results: here it flips the sign of every forward output.
FAULTS = {
    "exact": {"fault": NEGATING, "chip": stuckat.Chip(1, 2, 2)},
    "replay": {"fault": stuckat.BitFlip([31]), "phase": "fwd_outputs", "spread": 1, "density": 1},
}


def zero_config(stage):
    # The default buckets take gigabytes.
    return {"stage": stage, "reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}


def build_engine(stage):
    """Set DeepSpeed up at a ZeRO stage.

    Returns:
        The "engine", the bare "model", DeepSpeed's "wrapped" optimizer, and torch's "raw" one.
    """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    raw = torch.optim.AdamW([{"params": layer.parameters()} for layer in model[::2]])
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": zero_config(stage),
    }
    engine, wrapped, *_ = deepspeed.initialize(model=model, optimizer=raw, config=config)
    return {"engine": engine, "model": model, "wrapped": wrapped, "raw": raw}


def train(engine, steps):
    losses = []
    for batch in steps:
        for part in range(2):
            rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * batch + part))
            loss = (engine(rows) - rows).square().mean()
            losses.append(loss.item())
            engine.backward(loss)
            engine.step()
    return losses


def distinct(table, column):
    return sorted(set(table[column].to_pylist()))


def probed_steps(monitor):
    """List the steps in which the probe, an extra matmul with a known answer, raised an alarm."""
    return [alarm.step for alarm in monitor.alarms if alarm.detector == "probe"]


def with_a_fault(stage, attach_to, mode, healthy):
    """Train four steps with a fault in step 2, and give what each tool counted.

    Args:
        stage: The ZeRO stage.
        attach_to: Two keys of `build_engine`'s result: the model and the optimizer to give stuckat.
        mode: "exact" or "replay".
        healthy: The losses of a fault-free run.
    """
    parts = build_engine(stage)
    model, optimizer = (parts[name] for name in attach_to.split())
    with (
        watch(model, optimizer, on_alarm=id) as monitor,
        stuckat.inject(model, **FAULTS[mode], optimizer=optimizer, start=2, stop=3) as run,
        stuckat.record(model, FOLDER / "trace.arrow", optimizer=optimizer, tiles=8) as recording,
    ):
        losses = train(parts["engine"], range(4))
    steps = {"inject": run.step, "watch": monitor.step, "record": recording.steps}
    return {
        "steps": steps | {"deepspeed": parts["engine"].global_steps},
        "faulty_steps": distinct(run.events, "step"),
        "layers": distinct(run.events, "layer"),
        "first_wrong_batch": [a == b for a, b in zip(losses, healthy, strict=True)].index(False),
        "probed_steps": probed_steps(monitor),
        "macs": recording.macs,
    }


def with_a_nan(stage):
    """Make the second layer's weights NaN in step 1, and give the alarms."""
    parts = build_engine(stage)
    engine, optimizer = parts["engine"], parts["wrapped"]
    with watch(engine, optimizer, ["weights", ("nan", "moment_max")], on_alarm=id) as monitor:
        train(engine, [0])
        parts["raw"].param_groups[1]["lr"] = math.nan  # ZeRO would skip a step for a NaN gradient
        train(engine, [1])
    return {"alarms": [(alarm.detector, alarm.step, alarm.layer) for alarm in monitor.alarms]}


def watching_the_gradients():
    parts = build_engine(2)
    with watch(parts["engine"], parts["wrapped"], ("nan", "grad_norm")):
        train(parts["engine"], range(3))
    return {}


def with_an_overflow():
    """Make a gradient infinite in step 1, so that DeepSpeed skips that step."""
    parts = build_engine(2)
    engine = parts["engine"]
    with watch(engine, parts["wrapped"], on_alarm=id) as monitor:
        train(engine, [0])
        with parts["model"][2].bias.register_hook(lambda grad: grad * math.inf):
            train(engine, [1])
        train(engine, [2, 3])
    counts = {"skipped": engine.skipped_steps, "deepspeed": engine.global_steps}
    return counts | {"watch": monitor.step, "alarms": list(map(str, monitor.alarms))}


def under_a_trainer():
    """Inject and watch through the callbacks of a Hugging Face `Trainer` that uses DeepSpeed."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys((*automatic, "gradient_clipping"), "auto")
    settings = TrainingArguments(
        FOLDER,
        deepspeed=config | {"zero_optimization": zero_config(2)},
        max_steps=4,
        gradient_accumulation_steps=2,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (80, 8))]
    injecting = stuckat.InjectionCallback(**FAULTS["exact"], start=2, stop=3)
    watching = stuckat.detect.WatchCallback(["probe", "checksum", "weights", "nan"], on_alarm=id)
    trainer = Trainer(model, settings, train_dataset=data, callbacks=[injecting, watching])
    trainer.train()
    steps = {"inject": injecting.run.step, "watch": watching.monitor.step}
    return {
        "steps": steps | {"deepspeed": trainer.model_wrapped.global_steps},
        "faulty_steps": distinct(injecting.events, "step"),
        "probed_steps": probed_steps(watching.monitor),
    }


def run_and_collect_warnings(function, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*args)
    our_phrases = ("never ran", "saw no", "the fault", "leaves out", "stuckat")
    messages = (str(warning.message) for warning in caught)
    return result | {
        "warnings": [text for text in messages if any(word in text for word in our_phrases)]
    }


def main():
    # DeepSpeed would compile C++ for collectives in shared memory, which one rank does not need.
    mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None).start()
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/meeting", rank=0, world_size=1)
    deepspeed.init_distributed("gloo")
    results = {}
    for stage in range(4):
        healthy = train(build_engine(stage)["engine"], range(4))
        for model, optimizer, mode in itertools.product(
            ("engine", "model"), ("wrapped", "raw"), FAULTS
        ):
            attach_to = f"{model} {optimizer}"
            result = run_and_collect_warnings(with_a_fault, stage, attach_to, mode, healthy)
            results[f"{stage} {attach_to} {mode}"] = result
        results[f"{stage} nan"] = run_and_collect_warnings(with_a_nan, stage)
    results["grad_norm"] = run_and_collect_warnings(watching_the_gradients)
    results["overflow"] = run_and_collect_warnings(with_an_overflow)
    results["trainer"] = run_and_collect_warnings(under_a_trainer)
    (FOLDER / "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
