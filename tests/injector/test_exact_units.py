"""Exact mode's arithmetic, against cocotb driving the faulty netlist in Verilator, and by hand."""

import os
import re
import subprocess
import sys

import ml_dtypes
import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from rigs import DB, fault_on, on_chip, whole_numbers
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.gates.exact.systolic import parts_of
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import from_words, to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.hardware import unit_of
from stuckat.injector.site import look_up, source_of
from stuckat.intercept.matmuls import Matmul, Output, operands_of
from stuckat.signatures_db.database import current_units
from support import naive_outputs, netlist_of, run

M, K, N = 17, 33, 5
TYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}
CHECKED = ["fma_bf16", "fma_e4m3", "systolic_bf16", "tensor_h100_bf16"]
if os.environ.get("STUCKAT_EVERY_UNIT"):
    CHECKED = [each for each in current_units(DB) if not re.match("cache|reg", each)]


def matmul_of(a, b):
    return Matmul(*operands_of(a, b), Output(tensor=torch.empty(0)))


def operands(fmt, shape, seed):
    """Values of a format over several binades, with zeros and subnormals, and their patterns."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=shape) * 2.0 ** rng.integers(-3, 2, shape)
    values[rng.random(shape) < 0.05] = 0
    values[0, 0] = float(ml_dtypes.finfo(TYPES[fmt]).smallest_subnormal)
    values = values.astype(TYPES[fmt])
    return values, values.view(f"u{values.itemsize}").astype(np.uint64)


def as_tensor(values, fmt):
    kinds = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
    dtype = getattr(torch, kinds.get(fmt, np.dtype(TYPES[fmt]).name))
    return torch.from_numpy(values.astype(np.float32)).to(dtype)


def in_every_stage(unit, count):
    """Faults with and without signatures, the stages in turn."""
    rows = current_units(DB)[unit].faults.select(["id", "stage", "instance"]).to_pandas()
    rows = rows.sample(frac=1, random_state=0)
    rows["turn"] = rows.groupby("stage").cumcount()
    return rows.sort_values("turn", kind="stable")[:count].to_dict("records")


def vectors(netlist, count, **ports):
    bits = np.zeros((count, netlist.input_bits), np.uint8)
    for port in netlist.inputs:
        values = np.broadcast_to(ports.get(port.name, 0), count).astype(np.uint64)
        bits[:, port.nets] = from_words(values, port.width)
    return bits


def fed_back(engine, faults, a, b):
    netlist = engine.netlist
    names = [[port.name for port in netlist.ports_with(role)] for role in "ab"]
    a, b = (np.pad(each, ((0, 0), (0, -K % len(names[0])))) for each in (a, b.T))
    lines = np.repeat(a, N, axis=0), np.tile(b, (M, 1))
    steps = [
        vectors(
            netlist,
            M * N,
            **{
                n: x[:, at + i]
                for ns, x in zip(names, lines, strict=True)
                for i, n in enumerate(ns)
            },
        )
        for at in range(0, a.shape[1], len(names[0]))
    ]
    sums = engine.accumulate(faults, np.stack(steps), netlist.ports_with("addend")[0])
    return [to_words(each).reshape(M, N) for each in sums]


def tile_by_tile(engine, fault, a, b):
    """The tiles follow each other in one simulation, so the array keeps its state between them."""
    a, b = np.pad(a, ((0, -M % 4), (1, 12))), np.pad(b, ((1, 12), (0, -N % 4)))
    a[:, K + 1], b[K + 1] = a[:, K], b[K]  # held for a cycle after `valid` has fallen
    cycle, sums = np.arange(len(b)), np.zeros((len(a), b.shape[1]), np.uint64)
    control = {
        "valid": (cycle >= 1) & (cycle <= K),
        "first": cycle == 1,
        "row": (cycle - len(b)) % 4,
    }
    tiles, cycles = list(np.ndindex(len(a) // 4, b.shape[1] // 4)), []
    for top, left in tiles:
        ports = {f"a{i}": a[4 * top + i] for i in range(4)} | {
            f"b{i}": b[:, 4 * left + i] for i in range(4)
        }
        cycles.append(vectors(engine.netlist, len(b), **control, **ports))
    (all_outputs,) = engine.simulate([np.concatenate(cycles)], fault)
    for (top, left), outputs in zip(tiles, np.split(all_outputs, len(tiles)), strict=True):
        sums[4 * top :, 4 * left :][:4, :4] = to_words(outputs[-4:].reshape(16, 32)).reshape(4, 4)
    return sums[:M, :N]


def own_places(netlist, row):
    """Where a fault lies in the RTL's own array. The readout's names do not say."""
    fault = fault_of(row["id"])
    name = row["instance"]
    if name == "ports":
        name = next(port.name for port in netlist.inputs if fault.gate in port.nets)
    down = re.search(r"(?:g_row\[|g_left\[|^a)(\d)", name)
    across = re.search(r"(?:g_col\[|g_top\[|^b)(\d)", name)
    if name in ("readout", "row"):
        return [(0, *each) for each in np.ndindex(4, 4)]
    return [(0, *(int(each[1]) if each else 0 for each in (down, across)))]


def kernels_sums(identifier, a, b, chip, place, healthy):
    unit = unit_of(*source_of(look_up(identifier, DB, "exact")))
    results, sums = multiplied(unit, matmul_of(a, b), chip, place), np.stack([healthy] * 2)
    if results:
        narrow = results.sums.astype(TYPES[unit.result.name])
        sums[:, *results.elements[1:]] = narrow.view(f"u{narrow.itemsize}")
    return sums


def one_nan(patterns, fmt):
    """A narrow result reaches us as its value."""
    kind = np.dtype(TYPES[fmt])
    nan = np.isnan(patterns.astype(f"u{kind.itemsize}").view(kind).astype(np.float32))
    return patterns if fmt == "fp32" else np.where(nan, 1 << 40, patterns)


@pytest.mark.parametrize("unit", CHECKED)
def test_a_matmul_of_awkward_sizes_equals_verilators_bit_for_bit(unit):
    netlist, rows = netlist_of(unit), in_every_stage(unit, 64 if "systolic" in unit else 48)
    fmt, faults = netlist.operand_format, [fault_of(row["id"]) for row in rows]
    (a, a_bits), (b, b_bits) = operands(fmt, (M, K), 1), operands(fmt, (K, N), 2)
    with verilator_engine(netlist, faults) as engine:
        if netlist.flip_flops:
            healthy, *expected = (tile_by_tile(engine, f, a_bits, b_bits) for f in [None, *faults])
        else:
            healthy, *expected = fed_back(engine, [None, *faults], a_bits, b_bits)
    chip, tensors = stuckat.Chip(1, *netlist.grid), (as_tensor(a, fmt), as_tensor(b, fmt))
    for row, faulty in zip(rows, expected, strict=True):
        places = own_places(netlist, row) if netlist.flip_flops else [(0, 0, 0)]
        found = (kernels_sums(row["id"], *tensors, chip, each, healthy) for each in places)
        right = one_nan(np.stack([faulty, healthy]), netlist.result_format.name)
        assert any(
            np.array_equal(one_nan(each, netlist.result_format.name), right) for each in found
        ), row
    assert sum(not np.array_equal(each, healthy) for each in expected) > len(rows) / 2


def that_may_carry_a_total(netlist):
    """Both values of each control port and register, and of an accumulator's gates for its sign,
    for an exponent bit and for the bits that all share."""
    rows = current_units(DB)[netlist.unit].faults.select(["id", "instance"]).to_pylist()
    instance = "g_row[1].g_col[2].pe.accumulator"
    own = [row for row in rows if row["instance"] == instance]
    registers, total = parts_of(netlist).state((1, 2))
    controls, bits = {registers["valid", 0], registers["first", 0]}, {total[31], total[27]}

    def is_chosen(row):
        gate = fault_of(row["id"]).gate
        return (
            netlist.kinds[gate] == "not"
            if controls >= {*netlist.fanin[gate]}
            else bits & {*netlist.fanin[gate]}
        )

    ports = [
        fault_on(netlist.unit, name, 0, value) for name in ("valid", "first") for value in (0, 1)
    ]
    lines = ("g_left[2].skew_control", "g_row[1].g_col[2].pe.control")
    # The gates that let the new sum into those bits.
    merging = {netlist.fanin[net][0] for net in bits}
    own_gates = {pin for gate in merging for pin in netlist.fanin[gate]}
    return [
        *(row for row in own if is_chosen(row) or fault_of(row["id"]).gate in own_gates),
        *({"id": identifier, "instance": "ports"} for identifier in ports),
        *(row for row in rows if row["instance"] in lines and "p" not in row["id"].split(".")[2]),
    ]


@pytest.mark.parametrize("unit", [unit for unit in CHECKED if "systolic" in unit])
def test_a_total_that_a_fault_carries_into_the_next_tile_equals_the_whole_netlists(unit):
    netlist = netlist_of(unit)
    fmt, engine, wrong = netlist.operand_format, FastEngine(netlist), 0
    (a, a_bits), (b, b_bits) = operands(fmt, (M, K), 3), operands(fmt, (K, N), 4)
    tensors, healthy = (
        (as_tensor(a, fmt), as_tensor(b, fmt)),
        tile_by_tile(engine, None, a_bits, b_bits),
    )
    threads = torch.get_num_threads()
    for row in that_may_carry_a_total(netlist):
        faulty = tile_by_tile(engine, fault_of(row["id"]), a_bits, b_bits)
        (place,) = own_places(netlist, row)
        for count, flushing in ((1, False), (3, False), (1, True)):
            torch.set_num_threads(count), torch.set_flush_denormal(flushing)
            try:
                found = kernels_sums(row["id"], *tensors, stuckat.Chip(1, 4, 4), place, healthy)
            finally:
                torch.set_num_threads(threads), torch.set_flush_denormal(False)
            assert np.array_equal(found, [faulty, healthy]), (row, count, flushing)
        wrong += not np.array_equal(faulty, healthy)
    assert wrong > 15


@given(
    shape=st.tuples(st.integers(1, 3), *[st.integers(1, 40)] * 3),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
)
@pytest.mark.filterwarnings("ignore:the fault")
def test_an_array_that_never_restarts_adds_up_its_own_cores_tiles(shape, sizes):
    (count, m, n, k), (cores, rows, cols) = shape, sizes
    a, b = whole_numbers(count, m, k), whole_numbers(count, k, n, seed=1)
    expected, total = torch.nn.functional.pad(a @ b, (0, cols, 0, rows)), 0
    for batch, top, left in list(np.ndindex(count, -(-m // rows), -(-n // cols)))[::cores]:
        tile = expected[batch, top * rows :, left * cols :][:rows, :cols]
        total = tile.add_(total)
    fault = fault_on("systolic_bf16", "first", 0, 0)
    found, _ = on_chip(torch.bmm, fault, a, b, chip=stuckat.Chip(*sizes))
    assert torch.equal(found, expected[:, :m, :n])


def test_an_array_whose_valid_is_stuck_high_adds_its_last_product_again():
    a, b = whole_numbers(20, 7), whole_numbers(7, 20, seed=1)
    found, _ = on_chip(torch.mm, "systolic_bf16.2c1f46.n49532p0.sa1", a, b)
    assert torch.equal(found, a @ b + a[:, -1:] @ b[-1:])


@pytest.mark.parametrize("cpu", ["generic", "haswell"])
def test_a_cpu_without_wide_vectors_gives_the_same(cpu):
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
    here, there = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"STUCKAT_CPU": each}
        )
        for each in ("", cpu)
    )
    assert here == there


@given(
    shape=st.tuples(st.integers(1, 3), *[st.integers(1, 70)] * 3),
    sizes=st.tuples(st.integers(1, 7), st.integers(1, 9), st.integers(1, 9)),
    picks=st.tuples(*[st.integers(0, 100)] * 3),
    unit=st.sampled_from(["fma_fp32", "tensor_h100_bf16"]),
)
@pytest.mark.filterwarnings("ignore:the fault")
def test_tiles_are_dealt_to_the_cores_in_turn(shape, sizes, picks, unit):
    (count, m, n, k), (cores, rows, cols) = shape, sizes
    place = tuple(pick % size for pick, size in zip(picks, sizes, strict=True))
    a, b = whole_numbers(count, m, k), whole_numbers(count, k, n, seed=1)
    unsigned = a.clone()
    step = 16 if "tensor" in unit else 1
    unsigned[..., ::step] = a[..., ::step].abs()
    expected, wrong = a @ b, unsigned @ b
    for tile, (batch, top, left) in enumerate(np.ndindex(count, -(-m // rows), -(-n // cols))):
        at = batch, top * rows + place[1], left * cols + place[2]
        if tile % cores == place[0] and at[1] < m and at[2] < n:
            expected[at] = wrong[at]
    fault = fault_on(unit, "a" if step == 1 else "a0", -1, 0)
    found, _ = on_chip(torch.bmm, fault, a, b, chip=stuckat.Chip(*sizes), place=place)
    assert torch.equal(found, expected)


def register_of(instance, bit_from):
    """The flip-flop of an instance that holds a bit of an input port."""
    netlist = netlist_of("systolic_bf16")
    port = next(port for port in netlist.inputs if port.name == bit_from)
    for net in netlist.flip_flops:
        source = net
        while re.match("operand|control|skew", netlist.stages[netlist.stage_of[source]].kind):
            (source,) = netlist.fanin[source]
        if source == port.nets[-1] and netlist.stages[netlist.stage_of[net]].name == instance:
            return f"{netlist.name}.n{net}.sa0"
    raise AssertionError(instance)


@pytest.mark.parametrize("flushing", [False, True])
@pytest.mark.parametrize(
    ("instance", "port", "reach"),
    [
        ("g_row[1].g_col[2].pe.operand_a", "a1", np.s_[5, 9:]),
        ("g_row[1].g_col[2].pe.operand_b", "b2", np.s_[5:, 9]),
        ("g_row[3].g_col[3].pe.control", "valid", np.s_[5, 9:]),
        ("g_left[1].skew_a", "a1", np.s_[5, :]),
        ("g_top[1].skew_b", "b1", np.s_[:, 9]),
        ("g_left[2].skew_control", "valid", np.s_[5:, :]),
    ],
)
def test_a_systolic_fault_spreads_to_the_edge_of_a_larger_array(instance, port, reach, flushing):
    a, b = whole_numbers(32, 20), whole_numbers(20, 48, seed=1)
    wrong = {"a": a.abs() @ b, "b": a @ b.abs(), "v": torch.zeros(32, 48)}[port[0]]
    cells = torch.zeros(16, 16, dtype=torch.bool)
    cells[reach] = True
    torch.set_flush_denormal(flushing)
    try:
        found, _ = on_chip(torch.mm, register_of(instance, port), a, b, place=(0, 5, 9))
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(found, torch.where(cells.tile(2, 3), wrong, a @ b))


def test_a_stuck_output_of_the_readout_takes_its_whole_column():
    netlist, a, b = netlist_of("systolic_bf16"), whole_numbers(20, 9), whole_numbers(9, 20, seed=1)
    sign = netlist.outputs[2].nets[31]
    found, _ = on_chip(
        torch.mm, f"{netlist.name}.n{sign}.sa0", a, b, chip=stuckat.Chip(1, 10, 10), place=(0, 5, 7)
    )
    expected = a @ b
    expected[:, 7::10] = expected[:, 7::10].abs()
    assert torch.equal(found, expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fits", [False, True])
def test_a_wide_sum_of_unrounded_operands_replaces_the_product_and_others_add_errors(dtype, fits):
    torch.manual_seed(0)
    a, b, bias = (torch.randn(*shape).to(dtype) for shape in ((30, 7), (7, 20), (20,)))
    a[::2] = a[::2].abs()  # which masks the fault
    if fits := fits or dtype == torch.bfloat16:
        a, b = a.bfloat16().to(dtype), b.bfloat16().to(dtype)

    def chain(left, kind):
        sums = torch.zeros(30, 20, dtype=torch.float64)
        for x, y in zip(left.bfloat16().double().T, b.bfloat16().double(), strict=True):
            sums = (sums + x[:, None] * y).to(kind).double()
        return sums

    clean, one = torch.addmm(bias, a, b), stuckat.Chip(1, 1, 1)
    for unit, port, kind in (
        ("systolic_bf16", "a0", torch.float32),
        ("fma_bf16", "a", torch.bfloat16),
    ):
        faulty, right = chain(a.abs(), kind), chain(a, kind)
        wrong = faulty + bias if fits and kind == torch.float32 else clean + (faulty - right)
        found, events = on_chip(torch.addmm, fault_on(unit, port, -1, 0), bias, a, b, chip=one)
        assert torch.equal(found, torch.where(faulty != right, wrong.to(dtype), clean))
        assert events["elements"].to_pylist() == [int((found != clean).sum())]
        assert events["max_error"][0].as_py() == (found.double() - clean.double()).abs().max()
        severity = (faulty - right).abs().max() / clean.double().square().mean().sqrt()
        assert events["severity"][0].as_py() == pytest.approx(float(severity), rel=0.005)


@pytest.mark.parametrize("mode", ["exact", "matched"])
@pytest.mark.parametrize(
    "fault", ["systolic_bf16.2c1f46.n180.sa1", "systolic_e4m3.d7d762.n465.sa1"]
)
def test_a_slight_fault_is_not_blamed_for_the_rounding_of_its_operands(fault, mode):
    torch.manual_seed(0)
    a, b = torch.randn(128, 256), torch.randn(256, 128)
    found, events = on_chip(torch.mm, fault, a, b, mode=mode)
    change = float((found - a @ b).abs().max() / (a @ b).square().mean().sqrt())
    assert 0 < change < 1e-4
    assert change == pytest.approx(events["severity"][0].as_py(), abs=3e-7)


def test_storage_and_a_scaled_matmul_of_another_format_add_only_the_faults_error():
    torch.manual_seed(0)
    a, b, one = torch.randn(128, 256), torch.randn(128, 256).T, torch.ones(())
    found, events = on_chip(torch.mm, fault_on("cache", "wdata", 0, 1), a, b)
    assert events["max_error"][0].as_py() == pytest.approx(
        events["severity"][0].as_py() * float((a @ b).square().mean().sqrt()), rel=1e-3
    )

    def scaled(a, b):
        return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32)

    a, b = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
    found, _ = on_chip(scaled, fault_on("systolic_e5m2", "a0", 0, 0), a, b)
    narrow_a, narrow_b = (each.float().to(torch.float8_e5m2) for each in (a, b))
    error = (narrow_a.view(torch.uint8) & 0xFE).view(narrow_a.dtype).float() - narrow_a.float()
    expected = scaled(a, b)
    expected[::16] += error[::16] @ narrow_b.float()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("threads", "dtype"), [(1, torch.float32), (3, torch.float32), (1, torch.float64)]
)
@pytest.mark.parametrize("unit", ["systolic_bf16", "systolic_fp16", "systolic_e4m3"])
def test_one_rounded_value_is_noticed_wherever_the_unit_reads_it(unit, threads, dtype):
    compiled = unit_of(*source_of(look_up(fault_on(unit, "a0", -1, 0), DB, "exact")))

    def replaces(side, line, value):
        factors = [whole_numbers(8, 5), whole_numbers(8, 5, seed=1)]
        factors[side][line, 3] = value
        matmul = matmul_of(factors[0].to(dtype), factors[1].T.to(dtype))
        return multiplied(compiled, matmul, stuckat.Chip(1, 2, 1), (0, 0, 0)).replace

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for side, line in np.ndindex(2, 8):
            is_read = side == 1 or line % 2 == 0
            assert replaces(side, line, 1 + 2.0**-20) != is_read
        assert replaces(0, 0, torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_faulty_result_is_rounded_as_torch_rounds(dtype):
    """Products of two 16-bit numbers take in ties, subnormals, overflow and NaN."""
    rng = np.random.default_rng(0)
    a, b = (
        torch.from_numpy(rng.integers(0, 2**15, shape, np.int16)).view(dtype)
        for shape in ((400, 1), (1, 400))
    )
    found, events = on_chip(
        torch.mm, fault_on("fma_fp32", "a", -1, 1), a, b, chip=stuckat.Chip(1, 1, 1)
    )
    expected = (-a.double() * b.double()).float().to(dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert events["elements"][0].as_py() > 100_000


def test_a_result_that_is_not_finite_replaces_torchs_under_a_narrow_accumulator():
    a = torch.tensor([[1.0], [1.5], [4.0]])  # with their exponent's top bit: Inf, NaN, and 4
    found, events = on_chip(
        torch.mm, fault_on("fma_bf16", "a", 14, 1), a, torch.ones(1, 1), chip=stuckat.Chip(1, 1, 1)
    )
    torch.testing.assert_close(found.flatten(), torch.tensor([np.inf, np.nan, 4]), equal_nan=True)
    assert events.select(["elements", "non_finite"]).to_pylist() == [
        {"elements": 2, "non_finite": 2}
    ]


@pytest.mark.parametrize(("unit", "port"), [("systolic_e4m3", "a0"), ("fma_e4m3", "a")])
def test_fp8_operands_are_scaled_into_range_and_the_result_is_scaled_back(unit, port):
    a, b = whole_numbers(9, 1).sign() * 2.0**-30, whole_numbers(1, 9, seed=1) * 2.0**20
    found, _ = on_chip(torch.mm, fault_on(unit, port, -1, 0), a, b, chip=stuckat.Chip(1, 1, 1))
    assert torch.equal(found, a.abs() @ b)


def through_storage(netlist, fault, patterns):
    """Fill from zero state, then read, a cycle at a time in the naive simulator."""
    line = np.arange(2 * len(patterns)) % len(patterns)
    filling = np.arange(len(line)) < len(patterns)
    control = {"set": line % 16, "tag": line // 16, "victim": line // 16}
    if netlist.unit == "regfile":
        control = {"write": filling, "waddr": line * filling, "raddr": line * ~filling}
    bits = vectors(netlist, len(line), wdata=patterns[line], **control)
    return to_words(
        naive_outputs(netlist, bits, fault)[len(patterns) :, netlist.output_bits("result")]
    )


@pytest.mark.filterwarnings("ignore:the fault")
def test_operands_come_back_from_a_faulty_register_file_as_they_do_in_a_naive_simulator():
    netlist, wrong = netlist_of("regfile"), 0
    a, ones = whole_numbers(2, 32), torch.eye(32)[:, :1].contiguous()
    for row in in_every_stage("regfile", 5):
        stored = [
            np.concatenate(
                [
                    through_storage(netlist, fault_of(row["id"]), line)
                    for line in each.numpy().view(np.uint32)
                ]
            )
            for each in (a, ones.T)
        ]
        left, right = (
            torch.from_numpy(each.astype(np.uint32).view(np.float32)).view(-1, 32)
            for each in stored
        )
        found, _ = on_chip(torch.mm, row["id"], a, ones)
        torch.testing.assert_close(found, left @ right.T, equal_nan=True)
        wrong += not torch.equal(left, a)
    assert wrong >= 2


@pytest.mark.parametrize("unit", ["cache", "cache_secded"])
def test_a_cache_gives_back_what_the_fast_engine_does(unit):
    netlist, wrong = netlist_of(unit), 0
    written = np.random.default_rng(0).integers(0, 2**16, (2, 256), np.uint16)
    line, engine = np.arange(128) % 64, FastEngine(netlist)
    signatures = DB.signatures.filter(
        (pc.field("unit") == unit) & (pc.field("wrong") > 0)
    ).to_pandas()
    for identifier in signatures.groupby("stage")["id"].first()[::2]:
        storage, found = unit_of(*source_of(DB.signature(identifier))), written.copy()
        if len(storage.reached):
            found[:, storage.reached] = storage.read_back(written[:, storage.sources])
        for block, read in zip(written, found, strict=True):
            bits = vectors(
                netlist,
                128,
                wdata=block.view(np.uint64)[line],
                set=line % 16,
                tag=line // 16,
                victim=line // 16,
            )
            (outputs,) = engine.simulate([bits], fault_of(identifier))
            assert np.array_equal(read.view(np.uint64), to_words(outputs[64:, :64])), identifier
        wrong += not np.array_equal(found, written)
    assert wrong >= 3


def test_storage_acts_on_both_operands_and_only_in_its_own_cores_tiles():
    a, b = whole_numbers(32, 12) + 2.0**-10, whole_numbers(12, 32, seed=1)
    fault = fault_on("cache", "wdata", 31, 0)  # the sign of the second number in each line
    found, _ = on_chip(torch.mm, fault, a, b, chip=stuckat.Chip(cores=4), place=(1, 0, 0))
    left, right, expected = a.clone(), b.clone(), a @ b
    left[:, 1::4] += a[:, 1::4].bfloat16().abs() - a[:, 1::4].bfloat16()
    right[1::4] = b[1::4].abs()
    expected[:16, 16:] = (left @ right)[:16, 16:]
    assert torch.equal(found, expected)


MAC = """
module mac(input clk, rst_n, input [7:0] a, input [15:0] b, c, {ports} output reg [15:0] y);
  reg [23:0] factors;
  wire [15:0] sum;
  fma #(.ExpBits(5), .ManBits(10)) core (
    .a_i({{factors[23:16], 8'b0}}), .b_i(factors[15:0]), .c_i({addend}), .y_o(sum));
  always @(posedge clk or negedge rst_n)
    if (!rst_n) {{factors, y}} <= 0;
    else begin factors <= {{a, b}}; y <= sum; end
endmodule
"""


def extracted(folder, *options, ports="", addend="c"):
    (folder / "mac.v").write_text(MAC.format(ports=ports, addend=addend))
    formats = [f"--format={each}" for each in ("a=e5m2", "b=fp16", "c=fp16", "y=fp16")]
    command = [
        "extract",
        folder / "mac.v",
        *built_in_unit("fma_fp16").sources,
        *formats,
        *options,
        "--sample=50",
        "--vectors=200",
        "--no-confirm",
    ]
    assert run(*command, "--out", folder / "db").exit_code == 0
    return stuckat.open_db(folder / "db")


def test_a_users_pipelined_unit_is_given_each_step_until_it_settles(tmp_path):
    db = extracted(tmp_path)
    (a, a_bits), (b, b_bits) = operands("e5m2", (2, 3), 1), operands("fp16", (3, 1), 2)
    rows, wrong = db.faults["id"].to_pylist()[::900], 0
    for identifier in rows:
        record, _ = source_of(look_up(identifier, db, "exact"))
        netlist, expected = record.netlist, np.zeros(2, np.uint64)
        for row, place in np.ndindex(2, 3):
            bits = vectors(
                netlist, 3, a=a_bits[row, place], b=b_bits[place, 0], c=expected[row], rst_n=1
            )
            expected[row] = to_words(naive_outputs(netlist, bits, fault_of(identifier)))[-1]
        matmul = matmul_of(as_tensor(a, "e5m2"), as_tensor(b, "fp16"))
        sums = multiplied(
            unit_of(record, identifier), matmul, stuckat.Chip(1, 1, 1), (0, 0, 0)
        ).sums
        np.testing.assert_array_equal(
            sums[0], expected.astype(np.uint16).view(np.float16), identifier
        )
        wrong += not np.array_equal(*sums, equal_nan=True)
    assert wrong > len(rows) / 3
    assert stuckat.FaultSite(db.sample(), mode="replay").profile == "chain"


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (
            {"ports": "input negate,", "addend": "c ^ negate"},
            "no values for negate; fix them with --tie",
        ),
        ({"addend": "c ^ y"}, "more than a pipeline"),
    ],
)
def test_a_users_unit_of_another_shape_is_refused_and_replays_its_masks(tmp_path, design, message):
    fault = extracted(tmp_path, **design).sample()
    for options in ({"mode": "exact"}, {"profile": "chain"}):
        with pytest.raises(stuckat.StuckatError, match=message):
            stuckat.FaultSite(fault, **options)
    assert stuckat.FaultSite(fault).profile == "mask"
