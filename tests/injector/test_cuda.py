"""The same faults on a GPU. These skip without one."""

import contextlib

import pyarrow.compute as pc
import pytest
import torch
from torch import nn

import stuckat
from rigs import MILD, PHASES, checkpointed, find, gpt2, loss_of, train

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "unit", ["fma_fp32", "fma_fp16", "fma_bf16", "fma_e4m3", "fma_e5m2", "cache"]
)
def test_a_strike_gives_what_it_gives_on_the_cpu(unit, dtype):
    fault, x, outputs = find(unit, pc.field("wrong") > 0), torch.randn(64, 64).to(dtype), []
    for device in ("cpu", "cuda"):
        model = nn.Linear(64, 64, bias=False, dtype=dtype, device=device)
        nn.init.eye_(model.weight)
        with stuckat.inject(model, fault, spread=1):
            outputs.append(model(x.to(device)))
    assert outputs[1].is_cuda
    torch.testing.assert_close(outputs[1].cpu(), outputs[0], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
def test_neither_an_idle_nor_an_active_step_waits_for_the_device(precision):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(32, 64, device="cuda")
    run = stuckat.inject(model, [MILD, stuckat.GradientBias(1e-3)], optimizer=optimizer, rate=0.5)
    with stuckat.emulate(model, precision), run, no_synchronisation():
        for _ in range(40):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert set(run.events.filter(pc.field("outcome") == "hit")["phase"].to_pylist()) == set(PHASES)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gpt2_gives_the_same_under_checkpointing_and_is_bit_identical_when_masked(reentrant):
    model = checkpointed(gpt2("cuda"), reentrant)
    assert train(MILD, model=model, steps=range(12), spread=0.5) == train(
        MILD, model=gpt2("cuda"), steps=range(12), spread=0.5
    )
    with pytest.warns(UserWarning, match="changed nothing"):
        masked = train(MILD, model=gpt2("cuda"), spread=1, density=0)
    assert masked[2] == train(model=gpt2("cuda"))[2]


def test_fp16_autocast_is_struck_in_its_own_bits_and_skipped_steps_count():
    model, scaler = gpt2("cuda"), torch.amp.GradScaler(init_scale=2.0**20)
    optimizer = torch.optim.AdamW(model.parameters())
    with stuckat.inject(model, stuckat.BitFlip([0]), optimizer=optimizer, layer="attention") as run:
        for step in range(30):
            with torch.autocast("cuda", torch.float16):
                loss = loss_of(model, step)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**20
    assert run.events["step"].to_pylist() == list(range(30))
    assert set(run.events["tensor_format"].to_pylist()) == {"fp16"}


def test_a_trace_is_recorded_in_all_three_phases(tmp_path):
    model = gpt2("cuda")
    with stuckat.record(model, tmp_path / "trace.arrow", tiles=32) as recording:
        loss_of(model, 0).backward()
    forward, *backward = recording.macs.values()
    assert sum(backward) == 2 * forward > 0
