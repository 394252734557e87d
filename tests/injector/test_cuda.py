"""Injecting, recording and watching on a CUDA device. These tests skip if there is none.

Results are compared with the same fault on the CPU, with the eager run of a compiled model, or with
a fault-free run. The remaining tests cover what only a GPU has: waiting for the device, fused
attention kernels, CUDA graphs and Triton templates.

Exact mode sends a model's operands through faulty gates, and replay writes errors into its tensors.
`train` returns (losses, events, final weights).
"""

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
    labels_of,
    llama,
    loss_of,
    on_chip,
    replay,
    train,
    whole_numbers,
)
from stuckat.injector.exact import transfer

pytestmark = pytest.mark.cuda


@contextlib.contextmanager
def no_synchronisation():
    """Make torch raise an error if anything in the block waits for the GPU."""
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
def test_replay_gives_the_same_result_as_on_the_cpu(unit, dtype, profile):
    fault, x, outputs = find(unit, pc.field("wrong") > 0), torch.randn(64, 64).to(dtype), []
    for device in ("cpu", "cuda"):
        model = nn.Linear(64, 64, bias=False, dtype=dtype, device=device)
        nn.init.eye_(model.weight)
        with stuckat.inject(model, fault, spread=1, profile=profile):
            outputs.append(model(x.to(device)))
    assert outputs[1].is_cuda
    # "chain" scales its errors by the operands' RMS, which each device sums in a different order.
    tolerance = {"rtol": 0, "atol": 0} if profile == "mask" else {}
    torch.testing.assert_close(outputs[1].cpu(), outputs[0], equal_nan=True, **tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp8"])
@pytest.mark.parametrize("options", [{"profile": "mask", "rate": 0.5}, {"start": 40}])
def test_a_step_does_not_wait_for_the_gpu_if_the_fault_is_idle_or_replays_masks(precision, options):
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64)).cuda()
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(32, 64, device="cuda")
    run = replay(model, [MILD, stuckat.GradientBias(1e-3)], optimizer=optimizer, **options)
    with stuckat.emulate(model, precision), run:
        for step in range(80):
            with no_synchronisation() if step < 40 else contextlib.nullcontext():
                model(x).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
    assert set(run.events.filter(pc.field("outcome") == "hit")["phase"].to_pylist()) == set(PHASES)


@pytest.mark.parametrize("reentrant", [False, True])
def test_replay_is_the_same_under_checkpointing_and_a_masked_fault_changes_no_bit(reentrant):
    model = checkpointed(gpt2("cuda"), reentrant)
    assert train(MILD, model=model, steps=range(12), spread=0.5) == train(
        MILD, model=gpt2("cuda"), steps=range(12), spread=0.5
    )
    with pytest.warns(UserWarning, match="changed nothing"):
        masked = train(MILD, model=gpt2("cuda"), spread=1, density=0)
    assert masked[2] == train(model=gpt2("cuda"))[2]


def test_under_fp16_autocast_bits_flip_in_fp16_and_steps_that_the_scaler_skips_count():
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
    model = gpt2("cuda", attn_pdrop=0.0)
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
def test_exact_mode_gives_the_same_results_as_on_the_cpu(unit, dtype, convolving):
    outcomes = []
    for device in ("cpu", "cuda"):
        model = nn.Conv1d(8, 8, 3, padding=1) if convolving else nn.Linear(24, 24)
        model.to(device, dtype)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.copy_(whole_numbers(*parameter.shape, seed=1).sign())
        x = whole_numbers(4, 8, 24).sign().to(device, dtype).requires_grad_()
        with stuckat.inject(model, find(unit, pc.field("wrong") > 0), chip=stuckat.Chip()) as run:
            y = model(x)
            y.backward(x.detach())
        outcomes.append(
            [y.cpu(), x.grad.cpu(), model.weight.grad.cpu(), run.events["phase"].to_pylist()]
        )
    assert outcomes[0].pop() == outcomes[1].pop() == list(PHASES)
    torch.testing.assert_close(*outcomes, equal_nan=True)


def test_exact_mode_copies_only_the_faulty_units_rows_and_columns_to_the_cpu(monkeypatch):
    # Exact mode checks a device when it first uses it. Do that now, so that it is not counted.
    on_chip(torch.mm, UNSIGNED["fault"], *torch.ones(2, 2, 2).cuda())
    moved, to_cpu = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda self: moved.append(self.nbytes) or to_cpu(self))
    a, b = (torch.randn(256, 256, device="cuda") for _ in range(2))
    found, _ = on_chip(torch.mm, UNSIGNED["fault"], a, b, chip=stuckat.Chip())
    # The faulty unit reads 16 rows of A and 16 columns of B, and computes 16 x 16 outputs. The last
    # number is the result's norm.
    assert moved == [4 * (2 * 16 * 256 + 16 * 16 + 1)]
    assert (found != a @ b).sum() == 16 * 16


def test_exact_mode_waits_for_the_gpu_only_to_fetch_a_matmuls_operands(monkeypatch):
    model, tokens = llama("cuda").bfloat16(), torch.randint(50, (2, 64), device="cuda")
    fetches, fetch = [], transfer.fetch

    def allowed_fetch(tensors):
        fetches.append(torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("default")
        copies = fetch(tensors)
        torch.cuda.set_sync_debug_mode(fetches[-1])
        return copies

    class Strict(nn.Module):
        """Runs one attention layer of the model, since its other code may wait by itself."""

        def __init__(self):
            super().__init__()
            self.layer = model.model.layers[0].self_attn

        def forward(self, x, positions):
            with no_synchronisation():
                self.layer(x, positions, None)[0].float().square().sum().backward()

    x = model.model.embed_tokens(tokens).detach().requires_grad_()
    inputs = x, model.model.rotary_emb(x, torch.arange(64, device="cuda")[None])
    on_chip(torch.mm, MILD, *torch.ones(2, 2, 2).cuda())  # checks the device
    monkeypatch.setattr(transfer, "fetch", allowed_fetch)
    with stuckat.inject(strict := Strict(), MILD, chip=stuckat.Chip()) as run:
        strict(*inputs)
    assert len(fetches) == len(run.events) == 4 * 3 + 6


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("phase", PHASES[:2])
def test_each_fused_attention_kernel_is_corrupted_like_the_one_on_the_cpu(kernel, causal, phase):
    torch.manual_seed(0)
    *tensors, gradient = torch.randn(4, 2, 2, 64, 64).bfloat16()
    model = Calling(lambda *qkv: nn.functional.scaled_dot_product_attention(*qkv, is_causal=causal))
    outcomes = []
    for device, backend in (("cpu", "FLASH_ATTENTION"), ("cuda", kernel)):
        inputs = [tensor.to(device).requires_grad_() for tensor in tensors]
        run = stuckat.inject(model, fault_on("fma_fp32", "b", 31, 0), mode="exact", phase=phase)
        with sdpa_kernel(getattr(SDPBackend, backend)), run:
            y = model(*inputs)
            gradients = torch.autograd.grad(y, inputs, gradient.to(device))
            outcomes.append([tensor.cpu() for tensor in (y, *gradients)])
        assert set(run.events["outcome"].to_pylist()) == {"hit"}
    torch.testing.assert_close(*outcomes, atol=0.05, rtol=0.05)


def test_dropout_within_a_fused_kernel_is_reported_with_its_remedy():
    with pytest.warns(UserWarning, match=r"could not reach .*SDPBackend.MATH"):
        train(MILD, model=gpt2("cuda"), steps=[0], mode="exact")
    with sdpa_kernel(SDPBackend.MATH):
        events = train(MILD, model=gpt2("cuda"), steps=[0], mode="exact")[1]
    # Each of the two blocks has 2 forward and 4 backward matmuls in its attention.
    assert events["operation"].to_pylist().count("bmm") == 12


@pytest.mark.parametrize("reentrant", [False, True])
def test_exact_mode_is_the_same_under_checkpointing_and_a_masked_fault_changes_no_bit(reentrant):
    def model():
        return gpt2("cuda", attn_pdrop=0.0)

    options = {"steps": range(3), "mode": "exact"}
    assert train(MILD, model=checkpointed(model(), reentrant), **options) == train(
        MILD, model=model(), **options
    )
    with pytest.warns(UserWarning, match="changed nothing"):
        masked = train(fault_on("fma_fp32", "c", 30, 0), model=model(), **options)
    assert masked[2] == train(model=model(), steps=range(3))[2]


def test_the_default_chip_is_an_h100_and_a_gpu_that_disagrees_with_the_cpu_is_refused(monkeypatch):
    model, x = nn.Linear(64, 64).cuda(), torch.randn(64, 64, device="cuda")
    with stuckat.inject(model, UNSIGNED["fault"]) as run:
        model(x)
    assert (run.sites[0].chip, run.events["chip"].to_pylist()) == (stuckat.Chip.h100(), ["528x8x4"])
    # Imitate a device that gives wrong values.
    fetch = transfer.fetch
    monkeypatch.setattr(transfer, "fetch", lambda tensors: [copy + 1 for copy in fetch(tensors)])
    with (
        pytest.raises(stuckat.StuckatError, match="other results on cuda:0 than on the CPU"),
        stuckat.inject(model, fault_on("fma_fp32", "b", 30, 1)),
    ):
        model(x)


@pytest.mark.filterwarnings("ignore:the fault")
def test_a_compiled_llama_has_the_same_labels_as_an_eager_one_and_an_idle_fault_changes_no_bit():
    def trained(compiled, **options):
        """Train for three steps. Return one layer's weights, the injection and the monitor."""
        model = llama("cuda", hidden_size=64, intermediate_size=128)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        running = torch.compile(model, fullgraph=True) if compiled else model
        with contextlib.ExitStack() as blocks:
            run = monitor = None
            if options:
                monitor = blocks.enter_context(stuckat.detect.watch(model, optimizer, on_alarm=id))
                run = blocks.enter_context(stuckat.inject(model, optimizer=optimizer, **options))
            for step in range(3):
                with torch.autocast("cuda", torch.bfloat16):
                    loss = loss_of(running, step)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        # Not all weights are repeatable: the embedding's gradient is summed in no fixed order.
        return model.model.layers[0].mlp.up_proj.weight.detach(), run, monitor

    torch.compiler.reset()
    clean, _, _ = trained(compiled=True)
    weights, _, monitor = trained(compiled=True, fault=MILD, start=9)
    assert torch.equal(weights, clean)
    assert (monitor.alarms, monitor._checks.done) == ((), {"probe": 3, "checksum": 3})
    _, eager, _ = trained(compiled=False, **UNSIGNED)
    _, compiled, monitor = trained(compiled=True, **UNSIGNED)
    assert labels_of(compiled.events, "outcome") == labels_of(eager.events, "outcome")
    assert monitor.alarms[0].step == 0


def test_cuda_graphs_are_refused_and_a_triton_template_is_reported():
    torch.compiler.reset()
    model, x = nn.Sequential(nn.Linear(64, 64)).cuda(), torch.randn(64, 64, device="cuda")
    with pytest.raises(stuckat.StuckatError, match="CUDA graphs"), stuckat.inject(model, MILD):
        torch.compile(model, mode="reduce-overhead")(x)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    with (
        pytest.warns(UserWarning, match="could not reach .*a template of its own"),
        stuckat.inject(model, MILD) as run,
    ):
        torch.compile(model, options=options)(x).sum().backward()
    assert labels_of(run.events, "outcome") == {
        (0, "0", phase, "unreachable"): 1 for phase in PHASES[::2]
    }
