"""Train with Megatron's chained optimizers on a CPU, and write what stuckat saw to results.json.

Megatron needs a process group, so test_libraries.py runs this script in a separate process and then
checks the results. The arguments are a folder for the results, and the ID of a fault that makes
every sum negative.
"""

import json
import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig
from megatron.core.optimizer.grad_scaler import ConstantGradScaler
from megatron.core.optimizer.optimizer import ChainedOptimizer, Float16OptimizerWithFloat16Params
from torch import nn
from torch.overrides import TorchFunctionMode

import stuckat
from stuckat.detect import watch

FOLDER, NEGATING = Path(sys.argv[1]), sys.argv[2]
# The options of `inject` for each mode. Exact mode sends matmuls through the faulty gates. Replay
# writes errors into results: here it flips BF16's sign in every forward output.
FAULTS = {
    "exact": {"fault": NEGATING, "chip": stuckat.Chip(1, 2, 2)},
    "replay": {"fault": stuckat.BitFlip([15]), "phase": "fwd_outputs", "spread": 1, "density": 1},
}


class CpuAsGpu(TorchFunctionMode):
    """Pass the CPU off as a GPU, since Megatron's optimizers insist on "cuda" tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("device") == "cuda":
            kwargs = kwargs | {"device": "cpu"}
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def build_model_and_optimizer():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).bfloat16()
    config = OptimizerConfig(bf16=True, clip_grad=0.0)
    with CpuAsGpu():
        parts = [
            Float16OptimizerWithFloat16Params(
                torch.optim.AdamW(layer.parameters()), config, ConstantGradScaler(4.0), None
            )
            for layer in model[::2]
        ]
    return model, ChainedOptimizer(parts)


def train(model, optimizer):
    """Train five steps, of which step 1 overflows. Give the losses, and which steps updated."""
    losses, updates = [], []
    for step in range(5):
        optimizer.zero_grad()
        rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(step))
        loss = (model(rows.bfloat16()).float() - rows).square().mean()
        optimizer.scale_loss(loss).backward()
        if step == 1:
            model[0].weight.grad[0, 0] = math.inf
        with CpuAsGpu():
            updates.append(optimizer.step()[0])
        losses.append(loss.item())
    return losses, updates


def with_a_fault(fault):
    """Train with a fault in step 3, and give what each tool counted.

    "probed_steps" are the steps in which the probe, a matmul with a known answer, went wrong.
    """
    healthy, _ = train(*build_model_and_optimizer())
    model, optimizer = build_model_and_optimizer()
    with (
        watch(model, optimizer, on_alarm=id) as monitor,
        stuckat.inject(model, **fault, optimizer=optimizer, start=3, stop=4) as run,
        stuckat.record(model, FOLDER / "trace.arrow", optimizer=optimizer, tiles=8) as recording,
    ):
        losses, updates = train(model, optimizer)
    return {
        "updates": updates,
        "steps": {"inject": run.step, "watch": monitor.step, "record": recording.steps},
        "faulty_steps": sorted(set(run.events["step"].to_pylist())),
        "first_wrong_batch": [a == b for a, b in zip(losses, healthy, strict=True)].index(False),
        "probed_steps": [alarm.step for alarm in monitor.alarms if alarm.detector == "probe"],
    }


def with_a_nan():
    """Make the second layer's weights NaN in the first update, and give the alarms."""
    model, optimizer = build_model_and_optimizer()
    optimizer.param_groups[1]["lr"] = math.nan
    with watch(model, optimizer, "weights", on_alarm=id) as monitor:
        train(model, optimizer)
    return [(alarm.detector, alarm.step, alarm.layer) for alarm in monitor.alarms]


if __name__ == "__main__":
    dist.init_process_group("gloo", init_method=f"file://{FOLDER}/meeting", rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    results = {mode: with_a_fault(fault) for mode, fault in FAULTS.items()}
    (FOLDER / "results.json").write_text(json.dumps(results | {"nan": with_a_nan()}))
    dist.destroy_process_group()
