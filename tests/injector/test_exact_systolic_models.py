"""Exact mode on systolic arrays, with transition faults, transient faults and marginal defects.

Each case is compared with the gates of the whole array, which `systolic_oracle.py` drives cycle by
cycle. An element's *total* is the sum in its accumulator.
"""

import contextlib
import functools
import itertools
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stuckat
from exact_rigs import packed, random_operands
from stuckat.core.formats import FORMATS
from stuckat.gates.exact.acting import Duty, Once, marks
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.systolic import array_parts, opening, systolic_unit
from stuckat.gates.exact.tiling import tiling_of
from stuckat.gates.netlist.fault_models import FLIP, SA0, SA1, SLOW_TO_FALL, SLOW_TO_RISE
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, FaultList
from stuckat.gates.simulate.fast import FastEngine
from support import netlist_of
from systolic_oracle import part_of, places_in_rtl, sum_tile_by_tile

CHIP, ELEMENT = stuckat.Chip(1, 4, 4), "g_row[1].g_col[2].pe"
KINDS = [  # each type of fault, with each way in which it can act
    (SLOW_TO_RISE, None),
    (SLOW_TO_FALL, None),
    (FLIP, Duty(0.15, 1)),
    (SA0, Duty(0.4, 2)),
    (SA1, Duty(0.4, 3)),
    (SLOW_TO_RISE, Duty(0.6, 4)),
    (SLOW_TO_FALL, Duty(0.6, 5)),
]

pytestmark = pytest.mark.slow
unit_with = functools.cache(systolic_unit)


@contextlib.contextmanager
def flushing_subnormals(is_on):
    torch.set_flush_denormal(is_on)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


class Bench:
    """One matmul on an engine of the whole array, and in exact mode."""

    def __init__(self, engine, a, b):
        self.engine, self.netlist, self.a, self.b = engine, engine.netlist, a, b
        self.healthy = sum_tile_by_tile(engine, None, a, b)

    def _tiling(self, unit, place):
        return tiling_of(CHIP, 0, unit.cells(CHIP, place), (1, *self.healthy.shape))

    def exact(self, unit, place, acting, threads=1):
        tiling, sums = self._tiling(unit, place), self.healthy.copy()
        operands = packed(unit, tiling, self.a[np.newaxis], self.b.T[np.newaxis])
        faulty, healthy = unit.sums(tiling, operands, len(self.b), threads, None, acting)
        changed = tiling.elements[1:, faulty != healthy]
        assert np.array_equal(healthy[faulty != healthy], self.healthy[*changed])
        sums[*changed] = faulty[faulty != healthy]
        return sums

    def check(self, fault, acting, flushing=(False,)):
        """Compare exact mode with the engine, and tell whether the fault changes a result."""
        unit, places = unit_with(self.netlist, fault), places_in_rtl(self.netlist, fault)
        tiles = -(-len(self.a) // 4) * -(-self.b.shape[1] // 4)
        cycles = 4 if len(places) > 1 else len(self.b) + 3
        assert unit.operations(self._tiling(unit, places[0]), len(self.b)) == tiles * cycles
        operations = None if acting is None else marks(acting, np.arange(tiles), cycles)
        in_arithmetic = ".mac" in part_of(self.netlist, fault) and not fault.model.has_memory
        if in_arithmetic and isinstance(acting, Duty):
            operations = np.roll(operations, 1, axis=1)  # Its draws begin with the first product.
        expected = sum_tile_by_tile(self.engine, fault, self.a, self.b, operations)
        for is_on in flushing:
            with flushing_subnormals(is_on):
                by_place = (self.exact(unit, place, acting, 1 + fault.gate % 2) for place in places)
                assert any(np.array_equal(sums, expected) for sums in by_place), (fault, acting)
        return not np.array_equal(expected, self.healthy)


@functools.cache
def engine_of(unit):
    return FastEngine(netlist_of(unit))


@functools.cache
def bench_of(fmt, m=13, k=5, n=11):
    """The last tiles are incomplete, so some cells lie beyond the matrix's edges."""
    a, b = (random_operands(fmt, shape, seed)[1] for seed, shape in enumerate([(m, k), (k, n)]))
    return Bench(engine_of(f"systolic_{fmt}"), a, b)


@functools.cache
def sites_by_kind(netlist):
    """Group the sites by the kind of their stage, in a random order. Of the elements, take one."""
    faults, sites = FaultList(netlist), defaultdict(list)
    numbers = 2 * np.random.default_rng(0).permutation(len(faults.gates))
    for fault, stage in zip(faults.faults(numbers), faults.stages(numbers), strict=True):
        name = netlist.stages[stage].name
        if name.startswith(ELEMENT) or not name.startswith("g_row"):
            sites[netlist.stages[stage].kind].append(fault)
    return sites


def register(netlist, signal, bit=0):
    return Fault(array_parts(netlist).state((1, 2))[0][signal, bit], GATE_OUTPUT, SA0)


def accumulator_sites(netlist, bit):
    """List the sites that serve one bit of a total, and the inverters of the control bits."""
    flip_flop = array_parts(netlist).state((1, 2))[1][bit]
    (merging,) = netlist.fanin[flip_flop]
    gates = {flip_flop, merging, *netlist.fanin[merging]}
    return [
        site
        for site in sites_by_kind(netlist)["accumulator"]
        if site.gate in gates
        or flip_flop in netlist.fanin[site.gate]
        or netlist.kinds[site.gate] == "not"
    ]


@pytest.mark.parametrize(("fault_type", "acting"), KINDS)
def test_a_fault_in_any_stage_gives_the_bits_of_the_whole_array(fault_type, acting):
    turn = KINDS.index((fault_type, acting))
    bench = bench_of("bf16")
    groups = list(sites_by_kind(bench.netlist).values())[turn % 2 :: 2]
    sites = [group[turn % len(group)] for group in groups]
    assert sum(bench.check(site._replace(type=fault_type), acting) for site in sites) >= 2


@pytest.mark.parametrize(("fault_type", "acting"), KINDS[1:3])
def test_a_fault_in_an_accumulator_gives_the_bits_of_the_whole_array(fault_type, acting):
    bench = bench_of("bf16")
    faults = [site._replace(type=fault_type) for site in accumulator_sites(bench.netlist, 30)]
    assert sum(bench.check(fault, acting) for fault in faults) > len(faults) / 2


@pytest.mark.parametrize("signal", ["valid", "first", "a", "b"])
def test_a_faulty_register_misleads_its_row_or_column_with_or_without_subnormals(signal):
    bench = bench_of("bf16")
    site = register(bench.netlist, signal, 15 * (signal in "ab"))
    for fault_type, acting in KINDS[:3]:
        assert bench.check(site._replace(type=fault_type), acting, flushing=(False, True))


def test_a_slow_readout_gives_the_bits_of_the_whole_array():
    bench = bench_of("bf16")
    sites = sites_by_kind(bench.netlist)["readout"][10:22]
    sites += [Fault(net, GATE_OUTPUT, SA0) for net in bench.netlist.ports_with("row")[0].nets]
    cases = [(site._replace(type=KINDS[i % 7][0]), KINDS[i % 7][1]) for i, site in enumerate(sites)]
    cases += [(sites[-1]._replace(type=SLOW_TO_RISE), None)]
    assert sum(bench.check(*case) for case in cases) > 8


def test_a_transient_acts_in_the_operation_that_it_is_given():
    bench, exposed = bench_of("bf16"), 0
    netlist = bench.netlist
    total = Fault(array_parts(netlist).state((1, 2))[1][22], GATE_OUTPUT, SA0)
    for site in (total, register(netlist, "valid"), register(netlist, "first")):
        for cycle in (0, 1, 3, 6, 7):  # idle, first, in the middle, held, and idle again
            exposed += bench.check(site._replace(type=FLIP), Once(4 * 8 + cycle))
    assert exposed == 3 + 3 + 2
    (merging,) = netlist.fanin[total.gate]
    (sum_bit,) = (
        net
        for gate in netlist.fanin[merging]
        for net in netlist.fanin[gate]
        if ".mac" in part_of(netlist, Fault(net, GATE_OUTPUT, FLIP))
    )
    strikes = (Once(4 * 8 + cycle) for cycle in (0, 1, 5, 6))
    acted = [bench.check(Fault(sum_bit, GATE_OUTPUT, FLIP), strike) for strike in strikes]
    assert acted == [False, True, True, False]
    assert bench.check(Fault(netlist.output_nets[54], GATE_OUTPUT, FLIP), Once(4 * 4 + 2))


def sites_that_see_the_last_total(netlist, count):
    """Pick sites in the rounding of one element, which follow its total in an idle cycle."""
    return sites_by_kind(netlist)["round"][:count]


def test_a_slow_gate_remembers_the_last_tiles_faulty_total(monkeypatch):
    # With two products in a tile, its first has a large say in what the next tile is left.
    bench, carried = bench_of("bf16", 40, 2, 23), 0
    for index, site in enumerate(sites_that_see_the_last_total(bench.netlist, 12)):
        fault = site._replace(type=KINDS[index % 2][0])
        unit = unit_with(bench.netlist, fault)
        with monkeypatch.context() as patch:
            patch.setattr(unit, "_opening", None)
            from_zero = bench.exact(unit, (0, 1, 2), None)
        if not np.array_equal(from_zero, bench.exact(unit, (0, 1, 2), None)):
            carried += bench.check(fault, None) and bench.check(fault, Duty(0.8, 7))
    assert carried >= 3


@pytest.mark.parametrize("most_rounds", [0, 3, 1000])
def test_summing_tiles_again_equals_summing_them_one_at_a_time(monkeypatch, most_rounds):
    netlist = netlist_of("systolic_bf16")
    monkeypatch.setattr(opening, "_MOST_ROUNDS", most_rounds)
    monkeypatch.setattr(opening, "_MOST_SHARE", most_rounds / 24)
    a, b = (random_operands("bf16", (3, rows, 2), rows)[1] for rows in (33, 22))
    sites = sites_that_see_the_last_total(netlist, 12)[1::2] + accumulator_sites(netlist, 30)
    for site, acting in itertools.product(sites, (None, Duty(0.7, 1))):
        unit = unit_with(netlist, site._replace(type=SLOW_TO_FALL))
        tiling = tiling_of(CHIP, 0, unit.cells(CHIP, (0, 1, 2)), (3, 33, 22))
        job = tiling, packed(unit, tiling, a, b), 2, 1, None, acting
        at_once = unit.sums(*job)
        with monkeypatch.context() as patch:
            patch.setattr(unit, "_opening", unit._opening and unit._opening._replace(key=None))
            assert np.array_equal(at_once, unit.sums(*job)), (site, acting)


@settings(max_examples=15)
@given(st.data())
def test_runs_of_tiles_that_share_a_carry_give_the_bits_of_one_call(data):
    netlist = netlist_of("systolic_bf16")
    sites = [
        register(netlist, "first"),
        register(netlist, "a", 7),
        *sites_by_kind(netlist)["readout"][:2],
    ]
    site = data.draw(st.sampled_from(sites + sites_that_see_the_last_total(netlist, 3)))
    fault_type, acting = data.draw(st.sampled_from(KINDS))
    chip = stuckat.Chip(1, data.draw(st.integers(2, 6)), data.draw(st.integers(1, 5)))
    unit = unit_with(netlist, site._replace(type=fault_type))
    a, b = (random_operands("bf16", (5, rows, 3), rows)[1] for rows in (7, 5))

    def errors(batches, carry):
        tiling = tiling_of(chip, 0, unit.cells(chip, (0, 1, 0)), (len(a[batches]), 7, 5))
        sums = unit.sums(tiling, packed(unit, tiling, a[batches], b[batches]), 3, 1, carry, acting)
        return sums[0] ^ sums[1]

    carry, cut = Carry(), data.draw(st.integers(1, 4))
    joined = np.hstack([errors(np.s_[:cut], carry), errors(np.s_[cut:], carry)])
    assert np.array_equal(joined, errors(np.s_[:], None))


def test_a_flip_of_first_brings_back_the_total_of_an_earlier_run_of_tiles():
    netlist, carry = netlist_of("systolic_bf16"), Carry()
    unit = unit_with(netlist, register(netlist, "first")._replace(type=FLIP))
    tiling = tiling_of(CHIP, 0, unit.cells(CHIP, (0, 0, 3)), (1, 4, 4))
    operands = packed(unit, tiling, *FORMATS["bf16"].encode(np.full((2, 1, 4, 5), 2.0)))
    runs = [unit.sums(tiling, operands, 5, 1, carry, Once(operation)) for operation in (-1, 1)]
    assert np.hstack(runs).view(np.float32).tolist() == [[20, 40], [20, 20]]


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=12))
def test_following_all_keys_at_once_equals_following_them_in_turn(steps):
    states = [False]
    for step in steps:
        states.append(step[states[-1]])
    assert opening._followed(np.array(steps).T).tolist() == states
