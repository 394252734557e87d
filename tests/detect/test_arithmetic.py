"""The checks' tolerances: rounding never exceeds them, and small errors do.

A check's score is its largest error divided by its tolerance, so above 1 is an alarm. The checksum
and the recomputation verify a given matmul.

Healthy results come from torch's own matmuls, and from a worst-case accumulator that always
truncates. Faulty results are healthy ones with an error of a known size added.
"""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stuckat.detect.checks.arithmetic import PRODUCT_CHECKS
from stuckat.detect.checks.products import Product
from stuckat.detect.checks.tolerance import rounding_of

TYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
CPU = torch.device("cpu")
for_each_check = pytest.mark.parametrize("check", PRODUCT_CHECKS.values(), ids=PRODUCT_CHECKS)
for_each_dtype = pytest.mark.parametrize("dtype", TYPES, ids=str)


def score(check, a, b, result, bias=None):
    rounding = rounding_of(result.dtype, result.device)
    product = Product(a, b, bias, result, rounding, (1, *result.shape))
    return float(check(product, torch.Generator().manual_seed(0)).score)


def operands(dtype, m=40, k=64, n=70, seed=0):
    """Yield a random (m, k) matrix, a (k, n) matrix and a bias of n elements."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randn(*shape, generator=generator).to(dtype) for shape in ((m, k), (k, n), (n,)))


def truncated(values, dtype):
    """Convert values to `dtype`, rounding toward zero."""
    near = values.to(dtype)
    return torch.where(near.abs() > values.abs(), near.nextafter(torch.zeros_like(near)), near)


@for_each_check
@for_each_dtype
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
    """`scales` are powers of two for `a` and `b`, and `tails` above 0 gives heavy-tailed values."""
    a, b, bias = operands(torch.float64, *sizes)
    narrower = 5 if dtype == torch.float16 else 1  # FP16 has a smaller range of exponents.
    a, b = (
        (side.abs() if positive else side) * (tails * side).exp() * 2.0 ** (scale // narrower)
        for side, scale in zip((a, b), scales, strict=True)
    )
    a, b, bias = a.to(dtype), b.to(dtype), bias.to(dtype) if biased else None
    assert score(check, a, b, torch.addmm(bias, a, b) if biased else a @ b, bias) <= 1


@for_each_check
@pytest.mark.parametrize("dtype", TYPES[1:], ids=str)
def test_an_accumulator_that_always_truncates_passes(check, dtype):
    """Every rounding error has the same sign here, which is a tensor core's worst case."""
    a, b, _ = (side.abs() + 1 for side in operands(dtype, 8, 2000, 64))
    total = torch.zeros(8, 64)
    for k in range(2000):
        total = truncated(total.double() + a[:, k, None].double() * b[k].double(), torch.float32)
    assert 0.02 < score(check, a, b, truncated(total, dtype)) <= 1


@for_each_check
@pytest.mark.parametrize(
    ("dtype", "error"),
    [(torch.float64, 1e-9), (torch.float32, 0.01), (torch.float16, 0.05), (torch.bfloat16, 0.4)],
    ids=str,
)
@pytest.mark.parametrize("where", [(0, 0), (39, 69)])
def test_one_output_that_is_off_by_a_fraction_of_the_rms_is_found(check, dtype, error, where):
    a, b, bias = operands(dtype)
    result = torch.addmm(bias, a, b)
    result[where] += error * 8  # The outputs' RMS is about 8, the root of their 64 terms.
    assert score(check, a, b, result, bias) > 1


@for_each_check
@pytest.mark.parametrize("wrong", [torch.nan, torch.inf])
def test_a_nan_is_blamed_on_the_matmul_only_if_its_operands_cannot_explain_it(check, wrong):
    a, b, _ = operands(torch.float16)
    result = a @ b
    result[3, 3] = wrong
    assert score(check, a, b, result) == torch.inf
    assert score(check, a * 200, b * 200, (a * 200) @ (b * 200)) <= 1  # This overflows FP16.
    a[3, 5] = wrong
    assert score(check, a, b, a @ b) <= 1


@for_each_check
def test_the_tolerance_widens_when_torch_may_multiply_fp32_in_bf16(check):
    a, b, _ = operands(torch.float32)
    narrow = a.bfloat16().float() @ b.bfloat16().float()
    assert score(check, a, b, narrow) > 1
    torch.set_float32_matmul_precision("medium")
    try:
        assert score(check, a, b, narrow) <= 1
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.cuda
@for_each_check
@for_each_dtype
def test_a_healthy_gpu_passes(check, dtype):
    a, b, bias = (tensor.cuda() for tensor in operands(dtype, 64, 8192, 96))
    assert score(check, a, b, torch.addmm(bias, a, b), bias) <= 1
