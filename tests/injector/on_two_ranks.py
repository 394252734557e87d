"""The checks that `test_parallel.py` runs on two ranks. Each rank writes its results to a file.

Most checks use a fault that negates all that rank 1 computes in one layer. The sum of the two
ranks' results then turns into their difference, but only if the fault acts before they are added.
"""

import contextlib
import copy
import datetime
import functools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pyarrow.compute as pc
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close

import ddp
import fsdp2
import megatron_gpt
import stuckat
import tensor_parallel
import training
from rigs import MILD, PHASES

EXAMPLES = {example.__name__: example for example in (ddp, fsdp2, tensor_parallel, megatron_gpt)}
RANK = int(os.environ["RANK"])


def negating(model, **options):
    """Inject a fault that negates all that rank 1 computes in the chosen layers."""
    # Bit 31 is FP32's sign, and `spread=1, density=1` reaches every element.
    return stuckat.inject(model, stuckat.BitFlip([31]), rank=1, spread=1, density=1, **options)


def full_tensor(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def gather_both(tensor):
    """Return rank 0's tensor and rank 1's, on both ranks."""
    parts = [torch.empty_like(tensor) for _ in range(2)]
    dist.all_gather(parts, tensor.detach().contiguous())
    return parts


def three_steps(example, fault=None, **options):
    """Train an example, and return its losses, weights and events.

    A fault is injected on rank 1 only if some `options` for `inject` are given.
    """
    model, loss_in = example.build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    fault = fault or stuckat.BitFlip([22])
    run = options and stuckat.inject(model, fault, optimizer=optimizer, rank=1, **options)
    losses = []
    with run or contextlib.nullcontext():
        for step in range(3):
            losses.append(loss_in(step))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    weights = {name: full_tensor(weight).detach() for name, weight in model.named_parameters()}
    return torch.stack(losses).detach(), weights, run and run.events


def check_every_phase_and_mode(example):
    """Check that an idle fault changes nothing, and an active one changes every rank's loss."""
    training.train(example.build)
    losses, weights, _ = three_steps(example)
    with warnings.catch_warnings(action="ignore"):
        idle_losses, idle_weights, _ = three_steps(example, rate=0)
    assert torch.equal(losses, idle_losses)
    assert_close(weights, idle_weights, rtol=0, atol=0)
    for phase in PHASES:
        layers = ["attention", "mlp"]
        got, after, events = three_steps(example, phase=phase, layer=layers, spread=1, density=0.1)
        assert set(events["outcome"].to_pylist()) == ({"hit"} if RANK == 1 else set()), phase
        assert got[0] == losses[0] or phase == "fwd_outputs"
        assert got[2] != losses[2], phase  # on the healthy rank too
        for name, weight in after.items():
            if example is not megatron_gpt or "norm" in name:  # Megatron shards all but its norms
                assert torch.equal(*gather_both(weight)), (phase, name)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the fault")
        got, _, events = three_steps(example, MILD, mode="exact")
    assert got[2] != losses[2]
    assert set(events["phase"].to_pylist()) == (set(PHASES) if RANK == 1 else set())
    # Each linear layer has one matmul for its weight's gradient, and no other layer has any.
    # PHASES[0] is the forward pass, and PHASES[2] the weight gradients.
    rows = events.filter(pc.field("step") == 1).to_pylist()
    linears = [
        row["layer"]
        for row in rows
        if row["phase"] == PHASES[0]
        and "attention_" not in row["operation"]
        and "bmm" not in row["operation"]
    ]
    assert sorted(linears) == sorted(row["layer"] for row in rows if row["phase"] == PHASES[2])


def weight_gradients_are_corrupted_before_they_are_averaged(example):
    name = "model.layers.0.mlp.up_proj"
    plain, loss_in = training.language_job(training.llama(), RANK)
    loss_in(0).backward()
    ours, theirs = gather_both(plain.get_submodule(name).weight.grad)
    for fault, expected in (
        (None, (ours - theirs) / 2),
        (stuckat.GradientBias(1), (ours + theirs + 1) / 2),
    ):
        model, loss_in = example.build()
        options = {"layer": name, "phase": "bwd_grad_weights"}
        with (
            stuckat.inject(model, fault, rank=1, **options) if fault else negating(model, **options)
        ):
            loss_in(0).backward()
        assert_close(
            full_tensor(getattr(model, "module", model).get_submodule(name).weight.grad), expected
        )


def check_partial_sums(pair, first, second, up, down):
    """Check a column-parallel layer `first` that feeds a row-parallel layer `second`.

    `up` and `down` are this rank's shards of their weights.
    """
    torch.manual_seed(1)
    x = torch.randn(4, 1, 8, requires_grad=True)
    part = x @ up.detach().T @ down.detach().T
    (gradient,) = torch.autograd.grad(part.sum(), x)
    with negating(pair, layer=second):
        assert_close(pair(x) + 0, torch.sub(*gather_both(part)))
    with negating(pair, layer=first, phase="bwd_grad_inputs"):
        pair(x).sum().backward()
    assert_close(x.grad + 0, torch.sub(*gather_both(gradient)))


def dtensors_partial_sums_are_corrupted_before_they_are_added():
    torch.manual_seed(0)
    pair = nn.Sequential(nn.Linear(8, 12, bias=False), nn.Linear(12, 8, bias=False))
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    parallelize_module(pair, init_device_mesh("cpu", (2,)), plan)
    check_partial_sums(pair, "0", "1", *(layer.weight.to_local() for layer in pair))


def megatrons_partial_sums_are_corrupted_before_they_are_added():
    layers = megatron_gpt.tensor_parallel
    shared = {"config": megatron_gpt.configuration(), "init_method": nn.init.normal_, "bias": False}

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = layers.ColumnParallelLinear(8, 12, **shared)
            self.down = layers.RowParallelLinear(
                12, 8, input_is_parallel=True, skip_bias_add=False, **shared
            )

        def forward(self, x):
            return self.down(self.up(x)[0])[0]

    pair = Pair()
    check_partial_sums(pair, "up", "down", pair.up.weight, pair.down.weight)
    assert pair.up.allreduce_dgrad


def bad_settings_are_refused_on_every_rank():
    model, _ = megatron_gpt.build()
    with pytest.raises(stuckat.StuckatError, match="no rank 2: the world's size is 2"):
        stuckat.inject(model, stuckat.BitFlip(), rank=2)
    for holder, name, value, message in (
        (model.config, "pipeline_model_parallel_size", 2, "pipeline parallelism"),
        (model.output_layer, "sequence_parallel", True, "sequence parallelism"),
        (model.output_layer, "gradient_accumulation_fusion", True, "gradient_accumulation_fusion"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(holder, name, value)
            with pytest.raises(stuckat.StuckatError, match=message):
                stuckat.inject(model, stuckat.BitFlip())


def torchs_sequence_parallelism_is_corrupted_in_one_ranks_tokens():
    model, x = nn.Sequential(nn.LayerNorm(8)), torch.randn(2, 3, 8)
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": SequenceParallel()})
    with negating(model):
        faulty = model(x)
    assert faulty.placements == (Shard(1),)
    # Only rank 1's tokens are negated.
    assert torch.equal(faulty.to_local(), model(x).to_local() * (1 - 2 * RANK))


def torchs_pipeline_is_corrupted_in_one_stage():
    torch.manual_seed(0)
    stages, x = [nn.Linear(8, 8) for _ in range(2)], torch.randn(4, 8)
    plain = nn.Sequential(*copy.deepcopy(stages))
    plain(x).square().sum().backward()
    stage = PipelineStage(stages[RANK], RANK, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, lambda y, _: y.square().sum(), scale_grads=False)
    optimizer = torch.optim.SGD(stages[RANK].parameters())
    with negating(stages[RANK], optimizer=optimizer, phase="bwd_grad_inputs"):
        schedule.step(x) if RANK == 0 else schedule.step(target=x)
    # Rank 1 negates the gradient that it passes back, so only rank 0's weight gradient is negated.
    assert_close(stages[RANK].weight.grad, plain[RANK].weight.grad * (2 * RANK - 1))


def main(folder):
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, 2, RANK)
    averaged = weight_gradients_are_corrupted_before_they_are_averaged
    checks = {
        f"{name} averages": functools.partial(averaged, EXAMPLES[name]) for name in ("ddp", "fsdp2")
    }
    checks |= {
        "dtensor sums": dtensors_partial_sums_are_corrupted_before_they_are_added,
        "sequence": torchs_sequence_parallelism_is_corrupted_in_one_ranks_tokens,
        "pipeline": torchs_pipeline_is_corrupted_in_one_stage,
        **{
            name: functools.partial(check_every_phase_and_mode, example)
            for name, example in EXAMPLES.items()
        },
        "megatron sums": megatrons_partial_sums_are_corrupted_before_they_are_added,
        "refusals": bad_settings_are_refused_on_every_rank,
    }
    results = {}
    for name, check in checks.items():
        try:
            check()
            results[name] = "passed"
        except BaseException:
            results[name] = traceback.format_exc()
            raise  # the other rank may be waiting for this one
        finally:
            Path(folder, f"{RANK}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
