"""Exact mode on storage, with transition faults, transient faults and marginal defects.

A *load* fills the faulty array and reads it back, with one *access* in each cycle. The loads are
compared with the whole netlist, and the matmuls with `storage_oracle.py`.
"""

import functools
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stuckat
from engine_rigs import marked
from exact_rigs import input_vectors, matmul_of
from storage_oracle import faulty_product
from stuckat.gates.exact.acting import Duty, Once, marks
from stuckat.gates.exact.storage import Storage, why_inexact
from stuckat.gates.netlist.fault_models import FLIP, SA0, SA1, SLOW_TO_FALL, SLOW_TO_RISE
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, FaultList
from stuckat.gates.simulate.bits import to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.injector.exact import storage
from stuckat.injector.exact.storage import (
    capacity_of,
    first_address,
    simulate_storage,
    storage_operations,
)
from support import netlist_of

pytestmark = pytest.mark.slow


@functools.cache
def engine_of(unit):
    return FastEngine(netlist_of(unit))


def load_vectors(netlist, values):
    """Build the cycles of a load. A cache's load begins with one more, which flushes it."""
    if netlist.unit == "regfile":
        line, filling = np.arange(64) % 32, np.arange(64) < 32
        control = {"write": filling, "waddr": line * filling, "raddr": line * ~filling}
        return input_vectors(netlist, 64, wdata=values[line], **control)
    line = np.arange(128) % 64
    control = {"set": line % 16, "tag": line // 16, "victim": line // 16}
    load = input_vectors(netlist, 128, wdata=values.view(np.uint64)[line], **control)
    return np.vstack([input_vectors(netlist, 1, flush=1), load])


def read_from_gates(netlist, fault, loads, acts):
    """Run some loads in a row from the zero state, and return what the last one reads back.

    `acts` marks the last cycles in which the fault acts. It acts in all those before.
    """
    bits = np.vstack([load_vectors(netlist, values) for values in loads])
    bits, lines = bits[netlist.unit != "regfile" :], len(acts) // 2
    acts = np.append(np.ones(len(bits) - len(acts), bool), acts)
    (outputs,) = engine_of(netlist.unit).simulate([bits], fault, marked(acts))
    words = to_words(outputs[-lines:, netlist.output_bits("result")])
    return words.astype(np.uint32) if netlist.unit == "regfile" else words.view(np.uint16)


def read_in_exact_mode(unit, values, acts):
    read, acts = values.copy(), acts[np.newaxis] if unit.is_intermittent else None
    if len(unit.reached):
        read[unit.reached] = unit.read_back(values[np.newaxis, unit.sources], acts=acts)[0]
    return read


@functools.cache
def sites_by_kind(netlist):
    faults, sites = FaultList(netlist), defaultdict(list)
    numbers = 2 * np.random.default_rng(0).permutation(len(faults.gates))
    for fault, stage in zip(faults.faults(numbers), faults.stages(numbers), strict=True):
        sites[netlist.stages[stage].kind].append(fault)
    return sites


def random_loads(unit, count, rng):
    dtype = np.dtype(f"u{unit.format.width // 8}")
    return rng.integers(0, 2**unit.format.width, (count, unit.capacity)).astype(dtype)


def count_exposed(netlist, fault, *, is_marginal, seed):
    """Compare one load with the netlist's, and return 1 if the fault changes it."""
    if why_inexact(netlist, fault, is_marginal=is_marginal):
        return 0
    unit, rng = Storage(netlist, fault, is_intermittent=is_marginal), np.random.default_rng(seed)
    # An accepted transition fault must not care what came before, even more than one load ago.
    loads = random_loads(unit, 3 if fault.model.has_memory else 1, rng)
    acts = rng.random(unit.accesses) < (0.3 if unit.is_intermittent else 1)
    expected = read_from_gates(netlist, fault, loads, acts)
    assert np.array_equal(read_in_exact_mode(unit, loads[-1], acts), expected), fault
    return int(not np.array_equal(expected, loads[-1]))


@pytest.mark.parametrize(
    ("fault_type", "is_marginal", "least"),
    [
        (FLIP, True, 4),
        (SA0, True, 2),
        (SA1, True, 2),
        (SLOW_TO_RISE, False, 2),
        (SLOW_TO_FALL, False, 1),
        (SLOW_TO_RISE, True, 1),
    ],
)
def test_a_register_file_reads_back_what_its_gates_do(fault_type, is_marginal, least):
    netlist = netlist_of("regfile")
    sites = [
        site for group in sites_by_kind(netlist).values() for site in group[fault_type::50][:1]
    ]
    faults = [site._replace(type=fault_type) for site in sites]
    exposed = [count_exposed(netlist, f, is_marginal=is_marginal, seed=f.gate) for f in faults]
    assert sum(exposed) >= least


def test_a_cache_reads_back_what_its_gates_do():
    netlist, exposed = netlist_of("cache"), 0
    kinds = "data_cells", "data_bit_lines", "tag_cells"
    for index, kind in enumerate(kinds):
        for site, fault_type in zip(
            sites_by_kind(netlist)[kind], (FLIP, SLOW_TO_RISE + index % 2), strict=False
        ):
            exposed += count_exposed(
                netlist, site._replace(type=fault_type), is_marginal=False, seed=index
            )
    assert exposed >= 2


def cell_of(netlist, fault_type):
    kind = "cells" if netlist.unit == "regfile" else "data_cells"
    nets = [net for net in netlist.flip_flops if netlist.stages[netlist.stage_of[net]].kind == kind]
    return Fault(nets[len(nets) // 2 + 3], GATE_OUTPUT, fault_type)


@pytest.mark.parametrize(
    ("name", "strikes"), [("regfile", 32), ("cache_parity", 64), ("cache_secded", 0)]
)
def test_a_flipped_cell_spoils_its_value_between_write_and_read_unless_it_is_corrected(
    name, strikes
):
    unit = Storage(netlist_of(name), cell_of(netlist_of(name), FLIP))
    written = random_loads(unit, 1, np.random.default_rng(0)).repeat(unit.accesses, 0)
    read = unit.read_back(written[:, unit.sources], acts=np.eye(unit.accesses, dtype=bool))
    wrong_bits = np.unpackbits((read ^ written[:, unit.reached]).view(np.uint8), axis=1).sum(axis=1)
    assert wrong_bits.sum() == np.count_nonzero(wrong_bits) == strikes
    assert (np.diff(np.flatnonzero(wrong_bits)) == 1).all()


def test_a_cell_that_may_keep_an_earlier_value_is_refused():
    netlist = netlist_of("regfile")
    rising, falling = cell_of(netlist, SLOW_TO_RISE), cell_of(netlist, SLOW_TO_FALL)
    assert why_inexact(netlist, rising) is None
    assert "held before" in why_inexact(netlist, rising, is_marginal=True)
    assert "held before" in why_inexact(netlist, falling)
    zeros, always = np.zeros(32, np.uint32), np.ones(64, bool)
    assert read_from_gates(netlist, falling, [~zeros, zeros], always).any()
    assert not read_from_gates(netlist, falling, [zeros, zeros], always).any()


@functools.cache
def with_faulty_sign(fault_type):
    netlist = netlist_of("regfile")
    (port,) = (port for port in netlist.inputs if port.name == "wdata")
    return Storage(netlist, Fault(port.nets[31], GATE_OUTPUT, fault_type))


def errors_in(shape, results):
    errors = np.zeros(shape)
    if results is not None:
        errors[*results.elements] = results.errors()
    return errors


@settings(max_examples=30)
@given(st.data())
def test_a_matmul_has_the_errors_of_the_accesses_in_which_the_fault_acts(data):
    def number(least, most):
        return data.draw(st.integers(least, most))

    size = data.draw(st.sampled_from([128, 132, 256, 1128]))
    chip = stuckat.Chip(number(1, 3), number(1, 5), number(1, 5), register_file_bytes=size)
    shape = batch, m, n, k = number(1, 2), number(1, 11), number(1, 11), number(1, 70)
    generator, place = torch.Generator().manual_seed(0), (number(0, chip.cores - 1), 0, 0)
    a, b = (
        torch.randn(batch, m, k, generator=generator),
        torch.randn(batch, k, n, generator=generator),
    )
    unit = with_faulty_sign(data.draw(st.sampled_from([FLIP, SA1])))
    address, count = (
        first_address("", n, k, capacity_of(unit, chip)),
        storage_operations(unit, shape, chip, place),
    )
    once = Once(number(-1, count))
    acting = data.draw(st.sampled_from([once, Duty(0.5, 1), Duty(0.01, 2)]))
    # The first pass is over if the matmul starts behind the faulty array.
    passes = (address >= 32) + np.arange(count // 64)
    acts = marks(acting, passes, 64) if acting is not once else np.arange(count) == once.operation
    arrays, used = {}, set()

    def array(number, fills, load):
        used.add(number)
        signs = fills.astype(np.uint32) << 31
        return load | signs if unit is with_faulty_sign(SA1) else load ^ signs

    for index, accesses in zip(passes.tolist(), acts.reshape(-1, 64), strict=True):
        arrays[index] = functools.partial(array, index, accesses[:32])
    expected = faulty_product(a, b, "regfile", arrays, chip, place[0], address)
    assert used == set(arrays)
    with pytest.MonkeyPatch.context() as patch:
        if data.draw(st.booleans()):
            patch.setattr(storage, "_VALUES_AT_ONCE", 500)
        if data.draw(st.booleans()):
            patch.setattr(storage, "is_readable", lambda matmul: False)
        results = simulate_storage(unit, matmul_of(a, b), chip, place, acting=acting)
    healthy = (a.double() @ b.double()).numpy()
    np.testing.assert_allclose(healthy + errors_in(healthy.shape, results), expected, atol=1e-11)


def test_parts_of_a_matmul_that_share_a_duty_have_the_errors_of_the_whole():
    unit, chip, duty = (
        with_faulty_sign(SA1),
        stuckat.Chip(2, 4, 4, register_file_bytes=200),
        Duty(0.1, 5),
    )
    a, b = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))

    def errors(batches, first_tile):
        matmul = matmul_of(a[batches], b[batches])
        results = simulate_storage(unit, matmul, chip, (1, 0, 0), first_tile, acting=duty)
        return errors_in(a[batches].shape, results)

    whole = errors(np.s_[:], 0)
    assert whole[1:].any()
    assert np.array_equal(np.vstack([errors(np.s_[:1], 0), errors(np.s_[1:], 9)]), whole)
