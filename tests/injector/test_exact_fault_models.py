"""Transition faults, transient faults and marginal defects in exact mode's multiply-add units.

The oracles are Verilator and the naive simulator. The latter is given every operation as two
vectors: the operation before it, in which the fault is idle, and then the operation itself.
"""

import functools
import os
import random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import support
from exact_rigs import UNITS, GaussianMatmul
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.gates.exact import dot_products
from stuckat.gates.exact.acting import Duty, Once, marks
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.netlist.fault_models import FAULT_MODELS, FLIP, TRANSIENT, TRANSITION
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import to_words
from support import every_fault, make_netlist

netlist_of, faults_of = functools.cache(support.netlist_of), functools.cache(every_fault)

# These (cores, m, n) give the faulty unit 1, 3, 7, 100 and 289 outputs. The first two speculate,
# and the third may. The next fills the lanes by outputs, and the last fills them by blocks.
SHAPES = [(1, 1, 1), (1, 1, 3), (1, 7, 1), (101, 100, 100), (1, 17, 17)]
FEEDBACK_UNITS = [unit for unit in UNITS if "systolic" not in unit]
CHANCES = [1, 0.9, 0.5, 0.1, 0.003]


@functools.cache
def random_unit(seed):
    """Build random logic with a multiply-add's ports.

    Output 0 is an input, and output 1 ignores the addend. Each of the others is XORed with its own
    bit of the addend and with one of those two, so that an early error lasts to the end of a sum.
    """
    rng, gates = random.Random(seed), []
    for net in range(24, 60):
        kind = rng.choice(["and", "nand", "or", "nor", "xor", "xnor", "xor", "not"])
        sources = [*range(16), *range(24, net)] if net < 36 else range(net)
        gates.append((kind, *rng.choices(sources, k=1 if kind == "not" else rng.choice([2, 3]))))
    gates += [("xnor", 16 + bit, 16 + bit % 2, rng.randrange(24, 60)) for bit in range(2, 8)]
    inputs = tuple(
        Port(name=role, nets=tuple(range(8 * index, 8 * index + 8)), role=role, format="e5m2")
        for index, role in enumerate(["a", "b", "addend"])
    )
    nets = (rng.randrange(24), rng.randrange(24, 36), *range(60, 66))
    result = Port(name="y", nets=nets, role="result", format="e5m2")
    return make_netlist(24, gates, nets, input_ports=inputs, output_ports=(result,))


def acting_of(matmul, chance, key):
    if matmul.fault.model is TRANSIENT and chance > 0.5:
        return Once(key % matmul.unit.operations(matmul.tiling, matmul.k))
    return None if chance == 1 else Duty(chance, key)


@pytest.mark.slow
@pytest.mark.parametrize("model", FAULT_MODELS.values(), ids=str)
@given(
    seed=st.integers(0, 3),
    pick=st.integers(0, 10_000),
    shape=st.sampled_from(SHAPES),
    k=st.integers(1, 90),
    chance=st.sampled_from(CHANCES),
    key=st.integers(0, 2**64 - 1),
    threads=st.integers(1, 3),
)
def test_any_fault_of_random_logic_gives_the_naive_sums(
    model, seed, pick, shape, k, chance, key, threads
):
    netlist = random_unit(seed)
    faults = every_fault(netlist, model)
    matmul = GaussianMatmul(netlist, faults[pick % len(faults)], shape, k, seed)
    matmul.assert_equals_naive(acting_of(matmul, chance, key), threads)


@pytest.mark.slow
@pytest.mark.parametrize("fault_type", [*TRANSITION.types, FLIP])
def test_faults_on_the_ports_act_once_in_a_step_however_often_its_gates_are_run(fault_type):
    netlist = random_unit(0)
    nets = [0, 17, *netlist.result_nets[:4]]
    faults = [Fault(net, GATE_OUTPUT, fault_type) for net in nets]
    faults += [Fault(bit, OUTPUT_PORT, fault_type) for bit in range(3)]
    for fault in faults:
        GaussianMatmul(netlist, fault, SHAPES[1], 100).assert_equals_naive(Duty(0.7, 1), threads=1)


@pytest.mark.slow
def test_a_tensor_core_gives_the_naive_sums_in_both_kernels():
    netlist = netlist_of("tensor_h100_bf16")
    fault = Fault(netlist.result_nets[12], GATE_OUTPUT, TRANSITION.types[0])
    for shape, chance in ((SHAPES[2], 0.8), (SHAPES[4], 0.1)):
        matmul = GaussianMatmul(netlist, fault, shape, 40)
        matmul.assert_equals_naive(Duty(chance, 5), threads=2)
        assert np.not_equal(*matmul.sums(Duty(chance, 5))).any()


@pytest.mark.slow
@given(
    pick=st.integers(0, 11),
    chance=st.sampled_from(CHANCES),
    shape=st.sampled_from(SHAPES[:3]),
    k=st.integers(1, 700),
)
@settings(max_examples=8)
@example(pick=0, chance=0.5, shape=SHAPES[0], k=700)
def test_speculation_gives_the_sums_of_chains_in_long_dot_products(pick, chance, shape, k):
    netlist = netlist_of("fma_bf16")
    fault = random.Random(pick).choice(faults_of(netlist, TRANSITION))
    acting = Duty(chance, pick)
    sums = []
    for most_outputs in (0, 64):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dot_products, "_most_speculated", lambda *_, most=most_outputs: most)
            sums.append(GaussianMatmul(netlist, fault, shape, k).sums(acting))
    assert np.array_equal(*sums)


@pytest.mark.slow
def test_a_duty_of_one_is_a_permanent_fault_and_a_carry_goes_on_drawing():
    netlist = netlist_of("fma_bf16")
    fault = Fault(netlist.result_nets[3], GATE_OUTPUT, TRANSITION.types[0])
    matmul, carry, duty = GaussianMatmul(netlist, fault, SHAPES[4], 9), Carry(), Duty(0.4, 7)
    assert np.array_equal(matmul.sums(Duty(1.0, 7)), matmul.sums(None))
    first, second = (matmul.sums(duty, carry=carry)[0] for _ in range(2))
    acts = marks(duty, np.arange(2 * matmul.outputs), matmul.steps)[matmul.outputs :]
    assert np.array_equal(first, matmul.sums(duty)[0])
    assert np.array_equal(second, matmul.naive_sums(acts))
    assert not np.array_equal(first, second)


@pytest.mark.slow
@pytest.mark.parametrize(
    "unit", FEEDBACK_UNITS if os.environ.get("STUCKAT_EVERY_UNIT") else ["fma_bf16"]
)
def test_100_transition_faults_and_100_transient_ones_equal_verilators_bit_for_bit(unit):
    netlist, rng = netlist_of(unit), random.Random(0)
    slow, flips = (rng.sample(faults_of(netlist, model), 100) for model in (TRANSITION, TRANSIENT))
    k, steps = 6 * len(netlist.ports_with("a")), range(6)
    matmuls = {fault: GaussianMatmul(netlist, fault, (1, 3, 3), k) for fault in slow + flips}
    actual = {fault: matmuls[fault].sums(None) for fault in slow}
    for fault in flips:
        # Each output is struck in a matmul of its own, which leaves the other outputs out.
        for step in rng.sample(steps, 2):
            strikes = (Once(output * len(steps) + step) for output in range(9))
            actual[fault._replace(cycle=step)] = sum(map(matmuls[fault].sums, strikes))
    with verilator_engine(netlist, slow + flips) as engine:
        vectors, addend = matmuls[slow[0]].vectors(), netlist.ports_with("addend")[0]
        healthy, *expected = map(to_words, engine.accumulate([None, *actual], vectors, addend))
    for (fault, sums), faulty in zip(actual.items(), expected, strict=True):
        assert np.array_equal(sums, [faulty, healthy]), fault
    changing = {fault[:3] for fault, sums in actual.items() if np.not_equal(*sums).any()}
    counts = [sum(fault[:3] in changing for fault in faults) for faults in (slow, flips)]
    assert min(counts) > 50, counts
