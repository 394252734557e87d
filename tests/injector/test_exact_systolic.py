"""Exact mode, which sends a matmul's operands through faulty gates, on systolic arrays.

Exact mode simulates the gates of only one element of the array. On a 4 x 4 chip, the size of the
RTL's array, it is compared with the whole netlist, both in Verilator and in stuckat's own simulator
(the fast engine). On other chips it is compared with torch's own matmul, for faults whose effect
is easy to predict.

An element's *total* is the sum in its accumulator. A *place* is a (core, row, column) on the chip.
"""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stuckat
from exact_rigs import (
    UNITS,
    K,
    M,
    N,
    as_tensor,
    assert_matches_reference,
    exact_mode_sums,
    packed,
    random_operands,
)
from rigs import DB, fault_on, on_chip, whole_numbers
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.systolic import array_parts, systolic_unit
from stuckat.gates.exact.tiling import tiling_of
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import current_units
from support import netlist_of
from systolic_oracle import places_in_rtl, sum_tile_by_tile

SYSTOLIC_UNITS = [unit for unit in UNITS if "systolic" in unit]


@pytest.mark.slow
@pytest.mark.parametrize("unit", SYSTOLIC_UNITS)
def test_a_matmul_of_awkward_sizes_equals_verilators_bit_for_bit(unit):
    def simulate(engine, faults, a, b):
        return [sum_tile_by_tile(engine, fault, a, b) for fault in faults]

    assert_matches_reference(
        unit, 64, simulate, lambda netlist, row: places_in_rtl(netlist, fault_of(row["id"]))
    )


def faults_that_may_carry(netlist):
    """List faults that may carry an element's total into the next tile.

    They lie on the control ports and registers, and on some gates of one accumulator. Those are the
    gates for its sign bit (31) and one exponent bit (27), and the inverters of `valid` and `first`.
    """
    rows = current_units(DB)[netlist.unit].faults.select(["id", "instance"]).to_pylist()
    in_accumulator = [row for row in rows if row["instance"] == "g_row[1].g_col[2].pe.accumulator"]
    registers, total = array_parts(netlist).state((1, 2))
    controls, bits = {registers["valid", 0], registers["first", 0]}, {total[31], total[27]}
    # One gate drives each of the two bits. It merges the gates that pass the old value or the new.
    merging_gates = {netlist.fanin[net][0] for net in bits}
    passing_gates = {pin for gate in merging_gates for pin in netlist.fanin[gate]}

    def is_chosen(row):
        gate = fault_of(row["id"]).gate
        pins = set(netlist.fanin[gate])
        if gate in passing_gates:
            return True
        return netlist.kinds[gate] == "not" if pins <= controls else bool(pins & bits)

    def is_on_a_stem(row):
        # A site such as "n12" is a whole net (a stem), and "n12p0" is one pin of a gate.
        return "p" not in row["id"].split(".")[2]

    on_ports = [
        fault_on(netlist.unit, name, 0, value) for name in ("valid", "first") for value in (0, 1)
    ]
    control_registers = ("g_left[2].skew_control", "g_row[1].g_col[2].pe.control")
    return [
        *filter(is_chosen, in_accumulator),
        *({"id": identifier, "instance": "ports"} for identifier in on_ports),
        *(row for row in rows if row["instance"] in control_registers and is_on_a_stem(row)),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("unit", SYSTOLIC_UNITS)
def test_a_total_that_a_fault_carries_into_the_next_tile_matches_the_whole_netlist(unit):
    netlist = netlist_of(unit)
    fmt, engine, exposed = netlist.operand_format, FastEngine(netlist), 0
    (a, a_bits), (b, b_bits) = random_operands(fmt, (M, K), 3), random_operands(fmt, (K, N), 4)
    tensors = as_tensor(a, fmt), as_tensor(b, fmt)
    healthy = sum_tile_by_tile(engine, None, a_bits, b_bits)
    usual_threads = torch.get_num_threads()
    for row in faults_that_may_carry(netlist):
        faulty = sum_tile_by_tile(engine, fault_of(row["id"]), a_bits, b_bits)
        (place,) = places_in_rtl(netlist, fault_of(row["id"]))
        for threads, flushing in ((1, False), (3, False), (1, True)):
            torch.set_num_threads(threads)
            torch.set_flush_denormal(flushing)
            try:
                actual = exact_mode_sums(row["id"], *tensors, stuckat.Chip(1, 4, 4), place, healthy)
            finally:
                torch.set_num_threads(usual_threads)
                torch.set_flush_denormal(False)
            assert np.array_equal(actual, [faulty, healthy]), (row, threads, flushing)
        exposed += not np.array_equal(faulty, healthy)
    assert exposed > 15


@pytest.mark.slow
@pytest.mark.parametrize("flushing", [False, True])
def test_runs_of_tiles_that_share_a_carry_give_the_bits_of_one_call(flushing):
    netlist, chip, carried = netlist_of("systolic_bf16"), stuckat.Chip(1, 4, 4), 0
    a, b = (random_operands("bf16", (5, rows, 7), rows)[1] for rows in (6, 5))

    def sums(unit, cells, batches, carry):
        tiling = tiling_of(chip, 0, cells, (len(a[batches]), 6, 5))
        return unit.sums(tiling, packed(unit, tiling, a[batches], b[batches]), 7, 1, carry)

    for row in faults_that_may_carry(netlist):
        unit = systolic_unit(netlist, fault_of(row["id"]))
        cells, runs = unit.cells(chip, (0, 1, 0)), (np.s_[:1], np.s_[1:3], np.s_[3:])
        torch.set_flush_denormal(flushing)
        try:
            whole, carry = sums(unit, cells, np.s_[:], None), Carry()
            joined = np.hstack([sums(unit, cells, run, carry) for run in runs])
            apart = np.hstack([sums(unit, cells, run, None) for run in runs])
        finally:
            torch.set_flush_denormal(False)
        assert np.array_equal(joined, whole), row
        carried += not np.array_equal(apart, whole)
    assert carried > 3


@pytest.mark.slow
@given(
    shape=st.tuples(st.integers(1, 3), *[st.integers(1, 40)] * 3),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)),
)
@pytest.mark.filterwarnings("ignore:the fault")
def test_an_array_that_never_restarts_adds_up_its_own_cores_tiles(shape, sizes):
    # With `first` stuck at 0, no total is ever cleared. `sizes` holds the chip's three sizes.
    (count, m, n, k), (cores, rows, cols) = shape, sizes
    a, b = whole_numbers(count, m, k), whole_numbers(count, k, n, seed=1)
    expected, total = torch.nn.functional.pad(a @ b, (0, cols, 0, rows)), 0
    for batch, top, left in list(np.ndindex(count, -(-m // rows), -(-n // cols)))[::cores]:
        tile = expected[batch, top * rows :, left * cols :][:rows, :cols]
        total = tile.add_(total)
    fault = fault_on("systolic_bf16", "first", 0, 0)
    actual, _ = on_chip(torch.bmm, fault, a, b, chip=stuckat.Chip(*sizes))
    assert torch.equal(actual, expected[:, :m, :n])


def test_an_array_whose_valid_is_stuck_high_adds_its_last_product_again():
    a, b = whole_numbers(20, 7), whole_numbers(7, 20, seed=1)
    actual, _ = on_chip(torch.mm, "systolic_bf16.2c1f46.n49532p0.sa1", a, b)
    assert torch.equal(actual, a @ b + a[:, -1:] @ b[-1:])


def top_bit_stuck_low(instance, port_name):
    """Return the ID of a stuck-at-0 on the flip-flop of `instance` that holds a port's top bit."""
    netlist = netlist_of("systolic_bf16")
    port = next(port for port in netlist.inputs if port.name == port_name)
    for net in netlist.flip_flops:
        source = net
        while re.match("operand|control|skew", netlist.stages[netlist.stage_of[source]].kind):
            (source,) = netlist.fanin[source]
        if source == port.nets[-1] and netlist.stages[netlist.stage_of[net]].name == instance:
            return f"{netlist.name}.n{net}.sa0"
    raise AssertionError(instance)


@pytest.mark.slow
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
    """The fault is put at row 5, column 9 of a 16 x 16 array, and `reach` is what it must corrupt.

    `flushing` makes the CPU flush subnormal numbers to zero.
    """
    a, b = whole_numbers(32, 20), whole_numbers(20, 48, seed=1)
    # A sign that is stuck at 0 gives the absolute value, and with `valid` at 0 nothing is added.
    faulty = {"a": a.abs() @ b, "b": a @ b.abs(), "v": torch.zeros(32, 48)}[port[0]]
    cells = torch.zeros(16, 16, dtype=torch.bool)
    cells[reach] = True
    torch.set_flush_denormal(flushing)
    try:
        actual, _ = on_chip(torch.mm, top_bit_stuck_low(instance, port), a, b, place=(0, 5, 9))
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(actual, torch.where(cells.tile(2, 3), faulty, a @ b))


def test_a_stuck_output_of_the_readout_corrupts_its_whole_column():
    netlist, a, b = netlist_of("systolic_bf16"), whole_numbers(20, 9), whole_numbers(9, 20, seed=1)
    sign = netlist.outputs[2].nets[31]
    actual, _ = on_chip(
        torch.mm, f"{netlist.name}.n{sign}.sa0", a, b, chip=stuckat.Chip(1, 10, 10), place=(0, 5, 7)
    )
    expected = a @ b
    expected[:, 7::10] = expected[:, 7::10].abs()
    assert torch.equal(actual, expected)
