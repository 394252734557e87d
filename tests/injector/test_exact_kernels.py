"""The kernels that sum dot products in exact mode, and the CPU arithmetic that stands in for gates.

The oracle is the fault simulator, which runs a netlist from a table and shares no code with them.
A *pattern* is the bits of a number, held as an unsigned integer.
"""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import stuckat
import support
from exact_rigs import GaussianMatmul, faults_from_every_stage, input_vectors, packed
from rigs import DB, fault_on
from stuckat.core.formats import FORMATS
from stuckat.gates.exact import instructions, multiplier, straight_line
from stuckat.gates.exact.acting import Duty
from stuckat.gates.exact.arithmetic import as_patterns, as_singles
from stuckat.gates.exact.multiplier import EXACT_NETLISTS, Carry, FeedbackUnit, arithmetic_of
from stuckat.gates.exact.step import scratch
from stuckat.gates.exact.systolic import systolic_unit
from stuckat.gates.exact.tiling import Cells, tiling_of
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.vectors import Vector
from stuckat.gates.netlist.fault_models import SLOW_TO_RISE
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, fault_of
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import bundled_records, current_units

engine_of, netlist_of = functools.cache(FastEngine), functools.cache(support.netlist_of)


def hard_patterns(fmt, shape, rng, specials=0.02):
    """Draw patterns that reach the corners of the arithmetic, with a style for each last-axis row.

    A row's exponents lie near one another, anywhere in the range. Its mantissas are random, all
    zeros or all ones, and its signs are mixed or equal. `specials` is the share of Inf and NaN.
    """
    top, ones, rows = (1 << fmt.exp_bits) - 1, (1 << fmt.man_bits) - 1, (*shape[:-1], 1)
    centres = np.where(rng.random(rows) < 0.5, fmt.bias, rng.integers(-1, top + 1, rows))
    spread = rng.normal(size=shape) * rng.choice([0, 1, 4, 16], rows)
    exponent = np.clip(centres + spread.astype(int), 0, top - fmt.has_inf)
    is_random = rng.random(shape) < rng.choice([0, 0.5, 1], rows)
    mantissa = np.where(is_random, rng.integers(0, ones + 1, shape), rng.choice([0, ones], rows))
    magnitude = np.minimum(exponent << fmt.man_bits | mantissa, (top << fmt.man_bits | ones) - 1)
    magnitude[rng.random(shape) < rng.choice([0, 0, 0.2, 1], rows)] = 0
    special = top << fmt.man_bits | rng.choice([0, 0, 1, ones], shape)
    magnitude = np.where(rng.random(shape) < specials, special, magnitude)
    sign = rng.random(shape) < rng.choice([0, 0.5, 0.5, 1], rows)
    return (magnitude | sign.astype(int) << fmt.width - 1).astype(np.uint64)


def one_step(netlist, a, b, c, fault=None):
    """Run (vectors, products) patterns `a` and `b`, and the addends `c`, through the simulator."""
    ports = {netlist.ports_with("addend")[0].name: c}
    for role, patterns in (("a", a), ("b", b)):
        ports |= {port.name: patterns[:, k] for k, port in enumerate(netlist.ports_with(role))}
    (outputs,) = engine_of(netlist).simulate([input_vectors(netlist, len(c), **ports)], fault)
    return to_words(outputs)


def simulated_sums(netlist, a, b, fault):
    """Sum the dot products of the (outputs, k) patterns `a` and `b`, one step after another."""
    products, sums = len(netlist.ports_with("a")), np.zeros(len(a), np.uint64)
    a, b = (np.pad(operand, ((0, 0), (0, -operand.shape[1] % products))) for operand in (a, b))
    for k in range(0, a.shape[1], products):
        sums = one_step(netlist, a[:, k : k + products], b[:, k : k + products], sums, fault)
    return sums


def native_step(arithmetic, a, b, c):
    """Do as `one_step` with the CPU's arithmetic: one sum at a time, and then 8 side by side."""
    products, together = arithmetic.products, arithmetic.together

    def body(flow, a, b, sums, count, *, width):
        size = together if width == 1 else width
        with flow.each(count // width) as index:

            def fields(source, side, part):
                patterns = Vector.load(source + (index * (width * products) + part), size)
                return arithmetic.decode(patterns, side)

            parts = range(0, products * width, size)
            factors = [(fields(a, 0, part), fields(b, 1, part)) for part in parts]
            total = arithmetic.add(flow, factors, Vector.load(sums + index * width, width))
            arithmetic.finished(total).store(sums + index * width)

    results = np.array([c, c], np.uint32)
    for width, sums in zip((1, 8), results, strict=True):
        by_product = (x.reshape(-1, width, products).mT.astype(np.uint32, "C") for x in (a, b))
        Kernel(body)(*by_product, sums, len(c), width=width)
    return results


def assert_arithmetic_equals_gates(netlist, count, seed):
    rng, fmt = np.random.default_rng(seed), FORMATS[netlist.operand_format]
    products, zeros = len(netlist.ports_with("a")), np.zeros(count, np.uint64)
    a, b = (hard_patterns(fmt, (count, products), rng, 0.05 / products) for _ in "ab")
    # A tenth of the vectors have equal products with full mantissas, which give the widest sums.
    for operand in (a, b):
        operand[::10] = operand[::10, :1] | np.uint64((1 << fmt.man_bits) - 1)
    # Half of the addends are near the products' sum, or near its opposite, which they then cancel.
    near = one_step(netlist, a, b, zeros).astype(int) ^ rng.integers(0, 2, count) << 31
    near += rng.integers(-4, 5, count) << rng.integers(0, 26, count)
    near[::10] -= rng.integers(0, 8, len(near[::10])) << 23
    anywhere = hard_patterns(FORMATS["fp32"], (count, 1), rng)[:, 0]
    c = np.where(rng.random(count) < 0.5, near.astype(np.uint32), anywhere)
    expected = one_step(netlist, a, b, c)
    for actual in native_step(arithmetic_of(netlist), a, b, c):
        wrong = np.flatnonzero(actual != expected)
        assert not len(wrong), [[f"{x:x}" for x in np.ravel(y[wrong[0]])] for y in (a, b, c)]


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(EXACT_NETLISTS))
def test_the_arithmetic_that_replaces_a_netlists_gates_gives_their_bits(name):
    (netlist,) = (record.netlist for record in bundled_records() if record.netlist.name == name)
    assert_arithmetic_equals_gates(netlist, 40_000, seed=0)


def test_each_bundled_tensor_core_has_exact_arithmetic():
    # After a change to the RTL, list the new revision. The test above then checks its arithmetic.
    cores = [record for unit, record in current_units(DB).items() if unit.startswith("tensor")]
    assert {record.netlist.name for record in cores} <= EXACT_NETLISTS


@pytest.mark.slow
def test_an_older_revision_of_a_tensor_core_gets_its_fault_free_sums_from_its_own_gates():
    netlists = {record.netlist.name: record.netlist for record in bundled_records()}
    netlist, rng = netlists["tensor_h100_bf16.3eda78"], np.random.default_rng(0)
    unit = FeedbackUnit(netlist, fault_of(f"{netlist.name}.n3.sa1"))
    a, b = (hard_patterns(FORMATS["bf16"], (1, 20, 32), rng) for _ in "ab")
    tiling = tiling_of(stuckat.Chip(1, 1, 1), 0, Cells((0,), (0,)), (1, 20, 20))
    _, healthy = unit.sums(tiling, packed(unit, tiling, a, b), 32, 1)
    rows, columns = a[0, tiling.elements[1]], b[0, tiling.elements[2]]
    assert np.array_equal(healthy, simulated_sums(netlist, rows, columns, None))
    assert not np.array_equal(
        healthy, simulated_sums(netlist_of(netlist.unit), rows, columns, None)
    )


@pytest.mark.parametrize("name", ["bf16", "fp16", "e4m3", "e5m2"])
def test_every_pattern_of_a_narrow_format_converts_to_fp32_and_back(name):
    fmt = FORMATS[name]

    @Kernel
    def convert(flow, patterns, singles):
        with flow.each(1 << fmt.width) as index:
            single = as_singles(Vector.load(patterns + index, 1), fmt)
            single.store(singles + index)
            as_patterns(single, fmt).store(patterns + index)

    patterns = np.arange(1 << fmt.width, dtype=np.uint32)
    returned, singles = patterns.copy(), np.empty_like(patterns)
    convert(returned, singles)
    np.testing.assert_array_equal(FORMATS["fp32"].decode(singles), fmt.decode(patterns))
    assert np.array_equal(returned, patterns)


@functools.cache
def faults_of(unit):
    return [fault_of(row["id"]) for row in faults_from_every_stage(unit, 12)]


# These (cores, m, n) give the faulty unit 1, 3, 7, 30, 100, 289 and 1,600 outputs. The first three
# speculate, the middle ones fill the lanes by outputs, and the last two fill them by blocks.
SHAPES = [(1, 1, 1), (1, 1, 3), (1, 7, 1), (31, 30, 30), (101, 100, 100), (1, 17, 17), (1, 40, 40)]


def tiling_and_operands(unit, shape, k, seed):
    """Draw a matmul for a chip of one-cell cores. An odd seed gives hard operands."""
    (cores, m, n), rng = shape, np.random.default_rng(seed)
    a, b = (
        hard_patterns(fmt, (1, rows, k), rng, 0.2 / k)
        if seed % 2
        else fmt.encode(rng.normal(size=(1, rows, k)))
        for fmt, rows in zip(unit.formats, (m, n), strict=True)
    )
    return tiling_of(stuckat.Chip(cores, 1, 1), 0, Cells((0,), (0,)), (1, m, n)), a, b


def assert_sums_equal_the_simulators(netlist, fault, shape, k, seed, threads, flushing=False):
    unit = FeedbackUnit(netlist, fault)
    tiling, a, b = tiling_and_operands(unit, shape, k, seed)
    operands = packed(unit, tiling, a, b)
    # OpenMP's workers inherit the setting and keep it. A new thread gets new workers.
    with ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=[flushing]) as pool:
        actual = pool.submit(unit.sums, tiling, operands, k, threads).result()
    rows, columns = a[0, tiling.elements[1]], b[0, tiling.elements[2]]
    expected = [simulated_sums(netlist, rows, columns, which) for which in (fault, None)]
    assert np.array_equal(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["tensor_h100_bf16", "tensor_h100_e4m3", "fma_fp32", "fma_e5m2"])
@given(
    pick=st.integers(0, 11),
    shape=st.sampled_from(SHAPES),
    k=st.integers(1, 150),
    seed=st.integers(0, 99),
    threads=st.integers(1, 3),
    flushing=st.booleans(),
)
@example(pick=1, shape=SHAPES[0], k=600, seed=0, threads=1, flushing=False)
@example(pick=2, shape=SHAPES[2], k=1300, seed=2, threads=1, flushing=False)
def test_every_kernel_gives_the_simulators_sums(unit, pick, shape, k, seed, threads, flushing):
    fault = faults_of(unit)[pick]
    assert_sums_equal_the_simulators(netlist_of(unit), fault, shape, k, seed, threads, flushing)


@pytest.mark.slow
def test_a_unit_whose_step_fills_no_whole_word_gives_the_simulators_sums():
    # A tensor core is left with three 8-bit products. Its other operands become idle resets.
    core, inputs = netlist_of("tensor_h100_e4m3"), []
    for port in core.inputs:
        if port.role == "addend" or int(port.name[1:]) < 3:
            inputs.append(port)
        else:
            inputs += [Port(name=f"n{net}", nets=(net,), role="reset") for net in port.nets]
    netlist = dataclasses.replace(core, inputs=tuple(inputs))
    for seed, shape in enumerate(SHAPES):
        fault = fault_of(f"{netlist.name}.n{seed}.sa1")
        assert_sums_equal_the_simulators(netlist, fault, shape, 130, seed, threads=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "port", "most_rounds"),
    [("tensor_h100_bf16", "a0", 6), ("fma_fp32", "a", 40), ("fma_fp32", "c", 60)],
)
def test_the_errors_of_a_stuck_mantissa_bit_are_guessed_in_few_rounds(name, port, most_rounds):
    # Bad guesses change no result, so only the number of rounds can show them. The fault on the
    # addend, `c`, needs its trigger bit.
    unit, rounds = FeedbackUnit(netlist_of(name), fault_of(fault_on(name, port, 5, 1))), []
    for seed in range(0, 10, 2):
        tiling, a, b = tiling_and_operands(unit, SHAPES[0], 576, seed)
        unit.sums(tiling, packed(unit, tiling, a, b), 576, 1)
        rounds.append(scratch.report)
    assert np.mean(rounds) <= most_rounds


@pytest.mark.slow
@pytest.mark.parametrize("name", ["systolic_bf16", "systolic_e4m3"])
def test_a_systolic_element_gives_the_same_sums_in_every_kernel(name):
    # Other tests compare the sums by blocks with Verilator's. Here they are the reference.
    netlist = netlist_of(name)
    rows = current_units(DB)[name].faults.select(["id", "instance"]).to_pylist()
    identifiers = [row["id"] for row in rows if row["instance"].startswith("g_row[1].g_col[2]")]
    # With `valid` stuck at 1, an element adds its last product again.
    identifiers = [*identifiers[:: len(identifiers) // 14], fault_on(name, "valid", 0, 1)]
    for seed, identifier in enumerate(identifiers):
        unit, k = systolic_unit(netlist, fault_of(identifier)), 300
        tiling, a, b = tiling_and_operands(unit, (1, 32, 32), k, seed)
        carry = Carry()
        whole = unit.sums(tiling, packed(unit, tiling, a, b), k, 2, carry).reshape(2, 32, 32)
        # A sum that is carried from tile to tile depends on which tiles the core has.
        for cores in (1024, 257, 9) if carry.totals is None else ():
            part = tiling_of(stuckat.Chip(cores, 1, 1), 0, Cells((0,), (0,)), (1, 32, 32))
            sums = unit.sums(part, packed(unit, part, a, b), k, 1)
            assert np.array_equal(sums, whole[:, *part.elements[1:]]), (identifier, cores)


@pytest.mark.slow
@pytest.mark.parametrize(("port", "side"), [(None, 4), (None, 64), ("a0", 64), ("first", 64)])
def test_workers_that_still_flush_subnormals_do_not_change_a_sum(port, side):
    netlist = netlist_of("systolic_bf16")
    fault = fault_on(netlist.unit, port, 0, 0) if port else f"{netlist.name}.n30426.sa1"
    unit, k = systolic_unit(netlist, fault_of(fault)), 2000
    tiling = tiling_of(stuckat.Chip(1, 2, 2), 0, Cells((0, 1), (0, 1)), (1, side, side))
    tiny = FORMATS["bf16"].encode(np.full((1, side, k), 2.0**-72))
    operands = packed(unit, tiling, tiny, tiny)

    def after_flushing():
        torch.set_flush_denormal(True)
        unit.sums(tiling, operands, k, 3)  # This starts the workers.
        torch.set_flush_denormal(False)  # This reaches only the calling thread.
        return [unit.sums(tiling, operands, k, 3) for _ in range(10)]

    with ThreadPoolExecutor(1) as pool:
        repeats = pool.submit(after_flushing).result()
    assert (np.array(repeats) == unit.sums(tiling, operands, k, 1)).all()


@pytest.mark.slow
def test_the_code_for_avx512_gives_the_simulators_sums(monkeypatch, tmp_path):
    # The three-input instruction is replaced by a function, so that any CPU can run the code.
    row, minterms = "<8 x i64>", ["%sum0 = add <8 x i64> zeroinitializer, zeroinitializer"]
    for case in range(8):
        x, y, z = (f"splat (i64 {(case >> place & 1) - 1})" for place in (2, 1, 0))
        minterms += [
            f"%x{case} = xor {row} %x, {x}\n%y{case} = xor {row} %y, {y}",
            f"%z{case} = xor {row} %z, {z}\n%xy{case} = and {row} %x{case}, %y{case}",
            f"%xyz{case} = and {row} %xy{case}, %z{case}\n%bit{case} = and i32 %truth, {1 << case}",
            f"%on{case} = icmp ne i32 %bit{case}, 0",
            f"%term{case} = select i1 %on{case}, {row} %xyz{case}, {row} zeroinitializer",
            f"%sum{case + 1} = or {row} %sum{case}, %term{case}",
        ]
    header = f"define {row} @ternary({row} %x, {row} %y, {row} %z, i32 %truth) {{"
    definition = "\n".join([header, *minterms, f"ret {row} %sum8", "}"])
    monkeypatch.setenv("STUCKAT_CACHE", str(tmp_path))
    monkeypatch.setattr(instructions, "_TERNARY", "@ternary")
    monkeypatch.setattr(straight_line, "declarations", lambda _: definition)
    monkeypatch.setattr(straight_line, "target_cpu", lambda: ("", "+avx512f"))
    uncached = functools.cache(multiplier.feedback_chains.__wrapped__)
    monkeypatch.setattr(multiplier, "feedback_chains", uncached)
    for seed, (fault, shape) in enumerate(zip(faults_of("fma_e5m2"), SHAPES, strict=False)):
        k = 70 if seed else 600
        assert_sums_equal_the_simulators(netlist_of("fma_e5m2"), fault, shape, k, seed, threads=2)
    late = Fault(netlist_of("fma_e5m2").result_nets[1], GATE_OUTPUT, SLOW_TO_RISE)
    for shape in SHAPES[2::2]:
        matmul = GaussianMatmul(netlist_of("fma_e5m2"), late, shape, 80 if shape[2] == 1 else 9)
        matmul.assert_equals_naive(Duty(0.3, 1), threads=2)
