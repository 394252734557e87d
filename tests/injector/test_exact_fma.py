"""Exact mode, which sends a matmul's operands through faulty gates, on FMAs and tensor cores.

Results are compared with the faulty netlist in Verilator. For a fault whose effect is easy to
predict, such as a stuck sign bit, they are compared with torch's own matmul.
"""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from exact_rigs import UNITS, K, M, N, assert_matches_reference, input_vectors
from rigs import fault_on, on_chip, whole_numbers
from stuckat.gates.simulate.bits import to_words


def sum_by_feedback(engine, faults, a, b):
    """Compute `a @ b` under each fault, feeding each step's result back as the next addend."""
    netlist = engine.netlist
    products = len(netlist.ports_with("a"))
    a, b = (np.pad(operand, ((0, 0), (0, -K % products))) for operand in (a, b.T))
    factors = {"a": np.repeat(a, N, axis=0), "b": np.tile(b, (M, 1))}  # a row for each output
    steps = []
    for start in range(0, a.shape[1], products):
        ports = {
            port.name: factors[role][:, k]
            for role in "ab"
            for k, port in enumerate(netlist.ports_with(role), start)
        }
        steps.append(input_vectors(netlist, M * N, **ports))
    sums = engine.accumulate(faults, np.stack(steps), netlist.ports_with("addend")[0])
    return [to_words(bits).reshape(M, N) for bits in sums]


@pytest.mark.slow
@pytest.mark.parametrize("unit", [unit for unit in UNITS if "systolic" not in unit])
def test_a_matmul_of_awkward_sizes_equals_verilators_bit_for_bit(unit):
    assert_matches_reference(unit, 48, sum_by_feedback, lambda *_: [(0, 0, 0)])


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 3), *[st.integers(1, 70)] * 3),
    sizes=st.tuples(st.integers(1, 7), st.integers(1, 9), st.integers(1, 9)),
    picks=st.tuples(*[st.integers(0, 100)] * 3),
    unit=st.sampled_from(["fma_fp32", "tensor_h100_bf16"]),
)
@pytest.mark.filterwarnings("ignore:the fault")
def test_tiles_are_dealt_to_the_cores_in_turn(shape, sizes, picks, unit):
    # `shape` is the batched matmul's, `sizes` is the chip's, and `picks` choose the faulty unit.
    (count, m, n, k), (cores, rows, cols) = shape, sizes
    place = tuple(pick % size for pick, size in zip(picks, sizes, strict=True))
    a, b = whole_numbers(count, m, k), whole_numbers(count, k, n, seed=1)
    # The fault clears the sign of the unit's first `a` input. A tensor core takes 16 numbers at
    # once, so that input gets every 16th number of a row.
    unsigned = a.clone()
    step = 16 if "tensor" in unit else 1
    unsigned[..., ::step] = a[..., ::step].abs()
    expected, faulty = a @ b, unsigned @ b
    for tile, (batch, top, left) in enumerate(np.ndindex(count, -(-m // rows), -(-n // cols))):
        element = batch, top * rows + place[1], left * cols + place[2]
        if tile % cores == place[0] and element[1] < m and element[2] < n:
            expected[element] = faulty[element]
    fault = fault_on(unit, "a" if step == 1 else "a0", -1, 0)
    actual, _ = on_chip(torch.bmm, fault, a, b, chip=stuckat.Chip(*sizes), place=place)
    assert torch.equal(actual, expected)


def test_a_non_finite_sum_replaces_torchs_value_even_with_a_narrow_accumulator():
    a = torch.tensor([[1.0], [1.5], [4.0]])  # The fault turns these into Inf, NaN and 4.
    actual, events = on_chip(
        torch.mm, fault_on("fma_bf16", "a", 14, 1), a, torch.ones(1, 1), chip=stuckat.Chip(1, 1, 1)
    )
    torch.testing.assert_close(actual.flatten(), torch.tensor([np.inf, np.nan, 4]), equal_nan=True)
    assert events.select(["elements", "non_finite"]).to_pylist() == [
        {"elements": 2, "non_finite": 2}
    ]
