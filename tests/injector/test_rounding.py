"""How values are rounded to each number format, real or emulated, and how a fault changes them.

The expected values come from `ml_dtypes`, an independent implementation of the formats.
"""

import contextlib

import ml_dtypes
import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from torch import nn

import stuckat
from rigs import (
    DB,
    EVERYWHERE,
    MILD,
    PHASES,
    checkpointed,
    fault_on,
    gpt2,
    loss_of,
    passthrough,
    replay,
    train,
    train_replayed,
)
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.faults import look_up, source_of
from stuckat.injector.hardware import unit_of
from stuckat.injector.rounding import cast_operand, scale_and_round
from stuckat.intercept.matmuls import Matmul, MatmulOutput, operands_of

TYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def scale_of(tensor, fmt):
    """Return the power of two by which an FP8 tensor is scaled, or 1 for a wider format."""
    largest = float(ml_dtypes.finfo(TYPES[fmt]).max)
    return 2.0 ** np.floor(np.log2(largest / tensor.abs().max().item())) if fmt[0] == "e" else 1


def narrowed(tensor, fmt, mask=0):
    """Round a tensor to a format, flip the bits that `mask` sets, and return the values in FP32."""
    scale = np.float32(scale_of(tensor, fmt))
    numbers = (tensor.detach().float().numpy() * scale).astype(TYPES[fmt])
    flipped = (numbers.view(f"u{numbers.itemsize}") ^ mask).view(TYPES[fmt])
    return torch.from_numpy(flipped.astype(np.float32) / scale)


def three_tensors(model, x, upstream, context):
    """Return a layer's output, its input's gradient and its weight's gradient."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    with context:
        y = model(x)
    y.backward(upstream.to(y.dtype))
    return [y.detach().float(), x.grad, model.weight.grad]


@pytest.fixture
def linear():
    torch.manual_seed(0)
    return nn.Linear(24, 20, bias=False), torch.randn(18, 24), 1e-3 * torch.randn(18, 20)


@pytest.mark.parametrize(
    ("precision", "forward", "backward"), [("fp16",) * 3, ("bf16",) * 3, ("fp8", "e4m3", "e5m2")]
)
def test_emulation_rounds_what_each_matmul_takes_and_gives(linear, precision, forward, backward):
    model, x, upstream = linear
    got = three_tensors(*linear, stuckat.emulate(model, precision))
    x, weight, upstream = (
        narrowed(x, forward),
        narrowed(model.weight, forward),
        narrowed(upstream, backward),
    )
    exact = [(x @ weight.T, forward), (upstream @ weight, backward), (upstream.T @ x, backward)]
    torch.testing.assert_close(got, [narrowed(*pair) for pair in exact], rtol=0, atol=0)
    assert torch.equal(model(linear[1]), linear[1] @ model.weight.T)


@pytest.mark.parametrize("phase", range(3))
@pytest.mark.parametrize(
    ("precision", "real"),
    [("bf16", True), ("fp16", True), ("bf16", False), ("fp16", False), ("fp8", False)],
)
def test_a_flip_meets_the_real_bits_of_an_autocast_or_emulated_format(
    linear, precision, real, phase
):
    model, fmt = linear[0], ("e5m2" if phase else "e4m3") if precision == "fp8" else precision
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    with contextlib.nullcontext() if real else stuckat.emulate(model, precision):
        cast = torch.autocast("cpu", dtype, enabled=real)
        expected = three_tensors(*linear, cast)
        with replay(model, stuckat.BitFlip([1]), phase=PHASES[phase], **EVERYWHERE) as run:
            got = three_tensors(*linear, cast)
    expected[phase] = narrowed(expected[phase], fmt, mask=2)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert run.events["tensor_format"].to_pylist() == [fmt]


@pytest.mark.parametrize("fmt", TYPES)
def test_a_signature_moves_an_fp32_value_by_what_it_would_move_the_rounded_one(fmt):
    rows = stuckat.open_db().signatures.filter(pc.field("unit") == f"fma_{fmt}").to_pylist()
    # Find a fault whose every error is a flip of bit 1 alone.
    single = (row for row in rows if row["multiplicity"][0] == row["wrong"])
    fault = next(row["id"] for row in single if row["rises"][1] + row["falls"][1] == row["wrong"])
    model, x = passthrough(16), 0.01 * (torch.rand(16, 16) + 1)
    with replay(model, fault, density=1, profile="mask") as run:
        y = model(x)
    moved = narrowed(x, fmt, mask=2).double() - narrowed(x, fmt)
    torch.testing.assert_close(y, (x + moved).float(), rtol=0, atol=0, equal_nan=True)
    (event,) = run.events.to_pylist()
    assert (event["fault_format"], event["tensor_format"], event["elements"]) == (fmt, "fp32", 256)


def test_every_matmul_of_gpt2_is_corrupted_in_autocasts_own_format():
    model = gpt2()
    with replay(model, stuckat.BitFlip([0]), layer="linear", phase=PHASES, spread=1) as run:
        for step in range(8):
            with torch.autocast("cpu"):
                loss = loss_of(model, step)
            loss.backward()
    assert set(run.events["phase"].to_pylist()) == set(PHASES)
    assert set(run.events["tensor_format"].to_pylist()) == {"bf16"}


def test_low_fp32_flips_vanish_in_bf16_and_are_logged_as_masked():
    rows = stuckat.open_db().signatures.filter(pc.field("unit") == "fma_fp32").to_pylist()
    low = next(row["id"] for row in rows if not any(row["rises"][4:] + row["falls"][4:]))
    model, x = passthrough(16), torch.rand(16, 16) + 1
    for context in (torch.autocast("cpu"), stuckat.emulate(model, "bf16")):
        run = replay(model, low, density=1)
        with pytest.warns(UserWarning, match="rounded away"), context, run:
            assert torch.equal(model(x).float(), narrowed(x, "bf16"))
        assert run.events["outcome"].to_pylist() == ["masked"]


def test_emulated_fp16_overflows_so_that_loss_scaling_notices():
    model, scaler = nn.Linear(4, 4), torch.amp.GradScaler("cpu", init_scale=2.0**17)
    optimizer = torch.optim.SGD(model.parameters())
    with stuckat.emulate(model, "fp16"):
        for _ in range(4):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(1, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 2.0**15


def test_gpt2_trains_in_fp8_with_a_fault_and_with_checkpointing():
    runs = []
    for prepare in (lambda model: model, checkpointed):
        model = prepare(gpt2())
        with stuckat.emulate(model, "fp8"):
            runs.append(train_replayed(MILD, model=model, layer="linear", density=1))
    assert runs[0] == runs[1]
    assert set(runs[0][1]["tensor_format"].to_pylist()) == {"e4m3", "e5m2"}
    assert runs[0][0] == pytest.approx(train()[0], rel=0.05)


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2"])
@pytest.mark.parametrize("size", [1e-25, 1e-6, 1.0, 448.0, 1e12, 1e25])
def test_fp8_emulation_rounds_ties_subnormals_and_signed_zeros_as_ml_dtypes_does(fmt, size):
    values = (torch.randn(4000) * (4 * torch.randn(4000)).exp()).bfloat16().float()
    values = (values / values.abs().max() * size).bfloat16().float()
    scale = np.float32(scale_of(values, fmt))
    expected = (values.numpy() * scale).astype(TYPES[fmt]).astype(np.float32) / scale
    assert scale_and_round(values, fmt).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize(("fmt", "largest"), [("e4m3", 448), ("e5m2", 57344), ("fp16", torch.inf)])
def test_an_fp8_unit_takes_an_infinite_operand_as_the_largest_number(fmt, largest):
    cast = cast_operand(torch.tensor([torch.inf, -torch.inf, torch.nan]), fmt).float()
    assert cast[:2].tolist() == [largest, -largest]
    assert cast[2].isnan()


@pytest.mark.slow
def test_exact_mode_casts_an_operand_that_holds_inf_with_a_scale_of_one():
    drops_the_sign = fault_on("tensor_h100_e4m3", "a0", 7, 0)
    a, b = torch.tensor([[-torch.inf, 2.0]]), torch.ones(2, 1)
    unit = unit_of(*source_of(look_up(drops_the_sign, DB, "exact")))
    matmul = Matmul(*operands_of(a, b), MatmulOutput(tensor=a @ b))
    results = multiplied(unit, matmul, stuckat.Chip(1, 1, 1), (0, 0, 0))
    # -Inf becomes -448, so the faulty sum is 450 and the healthy one -446. B is scaled by 256.
    assert (results.sums.ravel().tolist(), results.factor) == ([450 * 256, -446 * 256], 2**-8)


def test_emulated_fp8_saturates_an_inf_in_an_operand_as_transformer_engine_does():
    """A tensor that holds Inf is cast with a scale of 1, so the Inf stays far above the rest."""
    model, x = passthrough(2), torch.tensor([[torch.inf, 0.5]], requires_grad=True)
    with stuckat.emulate(model, "fp8"):
        y = model(x)
    y.backward(torch.tensor([[-torch.inf, 0.5]]))
    assert y.tolist() == [[448, 0.5]]
    assert x.grad.tolist() == [[-57344, 0.5]]


def test_emulated_fp8_hides_no_nan_in_an_operand():
    model = passthrough(2)
    with stuckat.emulate(model, "fp8"):
        assert model(torch.tensor([[torch.nan, 0.5]])).isnan().all()


def test_emulated_fp8_hides_no_inf_in_a_result_or_a_gradient():
    """NVIDIA's FP8 training casts only operands, so such an Inf reaches the loss and optimizer."""
    model, large = nn.Linear(1, 1, bias=False), torch.full((1, 1), 2.0**100)
    with torch.no_grad():
        model.weight.copy_(large)
    got = three_tensors(model, large, -large, stuckat.emulate(model, "fp8"))
    assert [tensor.item() for tensor in got] == [torch.inf, -torch.inf, -torch.inf]
