"""The checks' tolerances: never passed by rounding, in any order, and passed by small errors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stuckat.detect.checks.arithmetic import OF_PRODUCTS, Product, checksum, probe

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
CPU = torch.device("cpu")
checks = pytest.mark.parametrize("check", OF_PRODUCTS.values(), ids=OF_PRODUCTS)
types = pytest.mark.parametrize("dtype", TYPES, ids=str)


def score(check, a, b, result, bias=None):
    return float(check(Product(a, b, bias, result), torch.Generator().manual_seed(0)))


def operands(dtype, m=40, k=64, n=70, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(*shape, generator=generator).to(dtype) for shape in ((m, k), (k, n), (n,)))


def truncated(values, dtype):
    near = values.to(dtype)
    return torch.where(near.abs() > values.abs(), near.nextafter(torch.zeros_like(near)), near)


@checks
@types
@given(
    sizes=st.tuples(*[st.integers(1, 150)] * 3),
    scales=st.tuples(*[st.integers(-80, 70)] * 2),
    tails=st.sampled_from([0, 3]),
    positive=st.booleans(),
    biased=st.booleans(),
)
def test_a_healthy_matmul_passes_whatever_its_scales(
    check, dtype, sizes, scales, tails, positive, biased
):
    a, b, bias = operands(torch.float64, *sizes)
    narrower = 5 if dtype == torch.float16 else 1
    a, b = (
        (each.abs() if positive else each) * (tails * each).exp() * 2.0 ** (scale // narrower)
        for each, scale in zip((a, b), scales, strict=True)
    )
    a, b, bias = a.to(dtype), b.to(dtype), bias.to(dtype) if biased else None
    assert score(check, a, b, torch.addmm(bias, a, b) if biased else a @ b, bias) <= 1


@checks
@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_an_accumulator_that_always_truncates_passes(check, dtype):
    """All the errors have one sign, as in a tensor core at its worst."""
    a, b, _ = (each.abs() + 1 for each in operands(dtype, 8, 2000, 64))
    total = torch.zeros(8, 64)
    for at in range(2000):
        total = truncated(total.double() + a[:, at, None].double() * b[at].double(), torch.float32)
    assert 0.02 < score(check, a, b, truncated(total, dtype)) <= 1


@checks
@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float64, 1e-9), (torch.float32, 0.01), (torch.float16, 0.05), (torch.bfloat16, 0.4)],
    ids=str,
)
@pytest.mark.parametrize("where", [(0, 0), (39, 69)])
def test_one_output_that_is_off_by_a_part_of_the_rms_is_found(check, dtype, error, where):
    a, b, bias = operands(dtype)
    result = torch.addmm(bias, a, b)
    result[where] += error * 8
    assert score(check, a, b, result, bias) > 1


def test_every_part_of_a_large_product_has_its_turn_under_the_checksum():
    a, b, bias = operands(torch.float32, 300, 8, 520)
    result, generator = torch.addmm(bias, a, b), torch.Generator().manual_seed(0)
    for corner in [(0, 0), (0, 519), (299, 300)]:
        wrong = result.clone()
        wrong[corner] += 1
        found = [checksum(Product(a, b, bias, wrong), generator) > 1 for _ in range(120)]
        assert 8 < sum(found) < 35  # it is in one window of six


@checks
@pytest.mark.parametrize("wrong", [torch.nan, torch.inf])
def test_a_nan_is_blamed_on_the_matmul_only_if_its_operands_cannot_explain_it(check, wrong):
    a, b, _ = operands(torch.float16)
    result = a @ b
    result[3, 3] = wrong
    assert score(check, a, b, result) == torch.inf
    assert score(check, a * 200, b * 200, (a * 200) @ (b * 200)) <= 1  # FP16 overflows
    a[3, 5] = wrong
    assert score(check, a, b, a @ b) <= 1


@checks
def test_the_tolerance_follows_torchs_leave_to_multiply_in_bf16(check):
    a, b, _ = operands(torch.float32)
    narrow = a.bfloat16().float() @ b.bfloat16().float()
    assert score(check, a, b, narrow) > 1
    torch.set_float32_matmul_precision("medium")
    try:
        assert score(check, a, b, narrow) <= 1
    finally:
        torch.set_float32_matmul_precision("highest")


@types
def test_a_healthy_cpu_passes_the_probe_and_one_wrong_output_does_not(dtype, monkeypatch):
    generator, bmm = torch.Generator().manual_seed(0), torch.bmm
    assert max(float(probe(dtype, CPU, generator)) for _ in range(50)) <= 1

    def wrong(a, b):
        result = bmm(a, b)
        result[:, 15, 7] *= 1.05
        return result

    monkeypatch.setattr(torch, "bmm", wrong)
    assert probe(dtype, CPU, generator) > 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@checks
@types
def test_a_healthy_gpu_passes(check, dtype):
    a, b, bias = (each.cuda() for each in operands(dtype, 64, 8192, 96))
    assert score(check, a, b, torch.addmm(bias, a, b), bias) <= 1
    assert probe(dtype, a.device, torch.Generator()) <= 1
