"""The same faults on a GPU. These skip without one."""

import contextlib

import pyarrow.compute as pc
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import stuckat
from rigs import (
    MILD,
    PHASES,
    UNSIGNED,
    Calling,
    checkpointed,
    fault_on,
    find,
    gpt2,
    loss_of,
    on_chip,
    train,
    whole_numbers,
)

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
@pytest.mark.parametrize("profile", ["mask", "chain"])
def test_a_strike_gives_what_it_gives_on_the_cpu(unit, dtype, profile):
    fault, x, outputs = find(unit, pc.field("wrong") > 0), torch.randn(64, 64).to(dtype), []
    for device in ("cpu", "cuda"):
        model = nn.Linear(64, 64, bias=False, dtype=dtype, device=device)
        nn.init.eye_(model.weight)
        with stuckat.inject(model, fault, spread=1, profile=profile):
            outputs.append(model(x.to(device)))
    assert outputs[1].is_cuda
    exactly = {"rtol": 0, "atol": 0} if profile == "mask" else {}  # scales are sums in any order
    torch.testing.assert_close(outputs[1].cpu(), outputs[0], equal_nan=True, **exactly)


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
@pytest.mark.parametrize("options", [{"profile": "mask", "rate": 0.5}, {"start": 40}])
def test_neither_an_idle_step_nor_one_with_masks_waits_for_the_device(precision, options):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(32, 64, device="cuda")
    run = stuckat.inject(model, [MILD, stuckat.GradientBias(1e-3)], optimizer=optimizer, **options)
    with stuckat.emulate(model, precision), run:
        for step in range(80):
            with no_synchronisation() if step < 40 else contextlib.nullcontext():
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


@pytest.mark.filterwarnings("ignore:the fault")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "unit", ["fma_bf16", "fma_e4m3", "systolic_fp16", "tensor_h100_bf16", "cache"]
)
@pytest.mark.parametrize("convolving", [False, True])
def test_exact_mode_gives_what_it_gives_on_the_cpu(unit, dtype, convolving):
    outcomes = []
    for device in ("cpu", "cuda"):
        model = (nn.Conv1d(8, 8, 3, padding=1) if convolving else nn.Linear(24, 24)).to(
            device, dtype
        )
        with torch.no_grad():
            for each in model.parameters():
                each.copy_(whole_numbers(*each.shape, seed=1).sign())
        x = whole_numbers(4, 8, 24).sign().to(device, dtype).requires_grad_()
        with stuckat.inject(model, find(unit, pc.field("wrong") > 0), mode="exact") as run:
            y = model(x)
            y.backward(x.detach())
        outcomes.append(
            [y.cpu(), x.grad.cpu(), model.weight.grad.cpu(), run.events["phase"].to_pylist()]
        )
    assert outcomes[0].pop() == outcomes[1].pop() == list(PHASES)
    torch.testing.assert_close(*outcomes, equal_nan=True)


def test_exact_mode_moves_only_the_faulty_units_lines(monkeypatch):
    moved, to_cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda self: moved.append(self.numel()) or to_cpu(self)
    )
    a, b = (torch.randn(256, 256, device="cuda") for _ in range(2))
    found, _ = on_chip(torch.mm, UNSIGNED["fault"], a, b)
    assert sorted(moved) == [16 * 16, 16 * 256, 16 * 256]
    assert (found != a @ b).sum() == 16 * 16


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("phase", PHASES[:2])
def test_each_fused_attention_is_struck_as_the_cpus_is(kernel, causal, phase):
    torch.manual_seed(0)
    *tensors, gradient = torch.randn(4, 2, 2, 64, 64).bfloat16()
    model = Calling(lambda *qkv: nn.functional.scaled_dot_product_attention(*qkv, is_causal=causal))
    outcomes = []
    for device, backend in (("cpu", "FLASH_ATTENTION"), ("cuda", kernel)):
        own = [each.to(device).requires_grad_() for each in tensors]
        run = stuckat.inject(model, fault_on("fma_fp32", "b", 31, 0), mode="exact", phase=phase)
        with sdpa_kernel(getattr(SDPBackend, backend)), run:
            y = model(*own)
            outcomes.append(
                [each.cpu() for each in (y, *torch.autograd.grad(y, own, gradient.to(device)))]
            )
        assert set(run.events["outcome"].to_pylist()) == {"hit"}
    torch.testing.assert_close(*outcomes, atol=0.05, rtol=0.05)


def test_dropout_within_a_fused_kernel_is_reported_with_its_remedy():
    with pytest.warns(UserWarning, match=r"could not reach .*SDPBackend.MATH"):
        train(MILD, model=gpt2("cuda"), steps=[0], mode="exact")
    with sdpa_kernel(SDPBackend.MATH):
        events = train(MILD, model=gpt2("cuda"), steps=[0], mode="exact")[1]
    assert events["operation"].to_pylist().count("bmm") == 12


@pytest.mark.parametrize("reentrant", [False, True])
def test_exact_training_is_the_same_under_checkpointing_and_bit_identical_when_masked(reentrant):
    def model():
        return gpt2("cuda", attn_pdrop=0.0)

    options = {"steps": range(3), "mode": "exact"}
    assert train(MILD, model=checkpointed(model(), reentrant), **options) == train(
        MILD, model=model(), **options
    )
    with pytest.warns(UserWarning, match="changed nothing"):
        masked = train(fault_on("fma_fp32", "c", 30, 0), model=model(), **options)
    assert masked[2] == train(model=model(), steps=range(3))[2]
