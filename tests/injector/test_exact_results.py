"""How exact mode turns a unit's sums into a matmul's result, for every family of units.

Exact mode sends a matmul's operands through a faulty unit's gates. The operands are scaled and
rounded first. A faulty sum then either replaces torch's value, or has its error added to that
value. Results are compared with the same arithmetic in torch, using a fault whose effect is known.
They must also be the same on a CPU with narrower SIMD registers.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import stuckat
from exact_rigs import matmul_of
from rigs import DB, fault_on, on_chip, whole_numbers
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.faults import look_up, source_of
from stuckat.injector.hardware import unit_of


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fits", [False, True])
def test_only_an_fp32_sum_of_unrounded_operands_replaces_torchs_value(dtype, fits):
    """Any other faulty sum adds its error to torch's value."""
    torch.manual_seed(0)
    a, b, bias = (torch.randn(*shape).to(dtype) for shape in ((30, 7), (7, 20), (20,)))
    a[::2] = a[::2].abs()  # The fault clears A's signs, so it is masked in these rows.
    fits = fits or dtype == torch.bfloat16  # whether BF16 holds the operands exactly
    if fits:
        a, b = a.bfloat16().to(dtype), b.bfloat16().to(dtype)

    def sum_in_order(left, accumulator):
        sums = torch.zeros(30, 20, dtype=torch.float64)
        for x, y in zip(left.bfloat16().double().T, b.bfloat16().double(), strict=True):
            sums = (sums + x[:, None] * y).to(accumulator).double()
        return sums

    healthy, chip = torch.addmm(bias, a, b), stuckat.Chip(1, 1, 1)
    for unit, port, accumulator in (
        ("systolic_bf16", "a0", torch.float32),
        ("fma_bf16", "a", torch.bfloat16),
    ):
        faulty, fault_free = sum_in_order(a.abs(), accumulator), sum_in_order(a, accumulator)
        replaces = fits and accumulator == torch.float32
        corrupted = faulty + bias if replaces else healthy + (faulty - fault_free)
        actual, events = on_chip(torch.addmm, fault_on(unit, port, -1, 0), bias, a, b, chip=chip)
        assert torch.equal(actual, torch.where(faulty != fault_free, corrupted.to(dtype), healthy))
        assert events["elements"].to_pylist() == [int((actual != healthy).sum())]
        assert events["max_error"][0].as_py() == (actual.double() - healthy.double()).abs().max()
        severity = (faulty - fault_free).abs().max() / healthy.double().square().mean().sqrt()
        assert events["severity"][0].as_py() == pytest.approx(float(severity), rel=0.005)


@pytest.mark.parametrize("mode", ["exact", "matched"])
@pytest.mark.parametrize(
    "fault", ["systolic_bf16.2c1f46.n180.sa1", "systolic_e4m3.d7d762.n465.sa1"]
)
def test_a_slight_fault_is_not_blamed_for_the_rounding_of_its_operands(fault, mode):
    torch.manual_seed(0)
    a, b = torch.randn(128, 256), torch.randn(256, 128)
    actual, events = on_chip(torch.mm, fault, a, b, mode=mode)
    change = float((actual - a @ b).abs().max() / (a @ b).square().mean().sqrt())
    assert 0 < change < 1e-4
    assert change == pytest.approx(events["severity"][0].as_py(), abs=3e-7)


@pytest.mark.slow
def test_storage_and_a_scaled_matmul_of_another_format_add_only_the_faults_error():
    torch.manual_seed(0)
    a, b, one = torch.randn(128, 256), torch.randn(128, 256).T, torch.ones(())
    actual, events = on_chip(torch.mm, fault_on("cache", "wdata", 0, 1), a, b)
    assert events["max_error"][0].as_py() == pytest.approx(
        events["severity"][0].as_py() * float((a @ b).square().mean().sqrt()), rel=1e-3
    )

    def scaled(a, b):
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)

    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    actual, _ = on_chip(scaled, fault_on("systolic_e5m2", "a0", 0, 0), a, b)
    narrow_a, narrow_b = (operand.float().to(torch.float8_e5m2) for operand in (a, b))
    error = (narrow_a.view(torch.uint8) & 0xFE).view(narrow_a.dtype).float() - narrow_a.float()
    expected = scaled(a, b)
    # On the default chip of 16 x 16 units, the fault reaches every 16th row.
    expected[::16] += error[::16] @ narrow_b.float()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("threads", "dtype"), [(1, torch.float32), (3, torch.float32), (1, torch.float64)]
)
@pytest.mark.parametrize("unit", ["systolic_bf16", "systolic_fp16", "systolic_e4m3"])
def test_one_rounded_value_is_noticed_wherever_the_unit_reads_it(unit, threads, dtype):
    compiled = unit_of(*source_of(look_up(fault_on(unit, "a0", -1, 0), DB, "exact")))

    def replaces(side, row, value):
        """Tell whether the faulty sums replace torch's, with `value` in one operand's row."""
        factors = [whole_numbers(8, 5), whole_numbers(8, 5, seed=1)]
        factors[side][row, 3] = value
        matmul = matmul_of(factors[0].to(dtype), factors[1].T.to(dtype))
        return multiplied(compiled, matmul, stuckat.Chip(1, 2, 1), (0, 0, 0)).replace

    usual_threads = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for side, row in np.ndindex(2, 8):
            # The chip has 2 x 1 units, so the faulty one reads A's even rows and all of B.
            is_read = side == 1 or row % 2 == 0
            assert replaces(side, row, 1 + 2.0**-20) != is_read
        # A NaN does not count as rounded, even if it loses some of its bits.
        assert replaces(0, 0, torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32))
    finally:
        torch.set_num_threads(usual_threads)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_faulty_result_is_rounded_as_torch_rounds(dtype):
    """The products of random 16-bit patterns include ties, subnormals, overflow and NaN."""
    rng = np.random.default_rng(0)
    a, b = (
        torch.from_numpy(rng.integers(0, 2**15, shape, np.int16)).view(dtype)
        for shape in ((400, 1), (1, 400))
    )
    actual, events = on_chip(
        torch.mm, fault_on("fma_fp32", "a", -1, 1), a, b, chip=stuckat.Chip(1, 1, 1)
    )
    expected = (-a.double() * b.double()).float().to(dtype)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert events["elements"][0].as_py() > 100_000


@pytest.mark.parametrize(("unit", "port"), [("systolic_e4m3", "a0"), ("fma_e4m3", "a")])
def test_fp8_operands_are_scaled_into_range_and_the_result_is_scaled_back(unit, port):
    a, b = whole_numbers(9, 1).sign() * 2.0**-30, whole_numbers(1, 9, seed=1) * 2.0**20
    actual, _ = on_chip(torch.mm, fault_on(unit, port, -1, 0), a, b, chip=stuckat.Chip(1, 1, 1))
    assert torch.equal(actual, a.abs() @ b)


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_a_cpu_without_wide_vectors_gives_the_same_results(cpu):
    script = """
import torch, stuckat
torch.manual_seed(0)
db = stuckat.open_db()
for unit, stage in [("fma_e5m2", "add"), ("systolic_bf16", "operand_a")]:
    for dtype in (torch.float16, torch.float32):
        model = torch.nn.Linear(40, 40, dtype=dtype)
        with stuckat.inject(model, db.sample(unit, stage=stage), mode="exact") as run:
            print(model(torch.randn(40, 40, dtype=dtype)).tolist(), run.events["elements"][0])
"""
    on_this_cpu, on_other_cpu = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"STUCKAT_CPU": name}
        )
        for name in ("", cpu)
    )
    assert on_this_cpu == on_other_cpu
