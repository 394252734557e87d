"""Exact mode on caches and register files.

Exact mode writes a matmul's operands to the faulty storage and reads them back, using a small
circuit that it has derived from the netlist. These tests compare that with simulating the whole
netlist cycle by cycle, both in the tests' naive simulator and in stuckat's own (the fast engine).
For a stuck sign bit, they compare it with torch's own matmul.
"""

import numpy as np
import pyarrow.compute as pc
import pytest
import torch

import stuckat
from exact_rigs import faults_from_every_stage, input_vectors
from rigs import DB, fault_on, on_chip, whole_numbers
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.injector.hardware import unit_of
from stuckat.injector.site import source_of
from support import naive_outputs, netlist_of


def through_storage(netlist, fault, patterns):
    """Fill storage from zero state and read it back, cycle by cycle in the naive simulator."""
    line = np.arange(2 * len(patterns)) % len(patterns)
    filling = np.arange(len(line)) < len(patterns)
    control = {"set": line % 16, "tag": line // 16, "victim": line // 16}
    if netlist.unit == "regfile":
        control = {"write": filling, "waddr": line * filling, "raddr": line * ~filling}
    bits = input_vectors(netlist, len(line), wdata=patterns[line], **control)
    outputs = naive_outputs(netlist, bits, fault)
    return to_words(outputs[len(patterns) :, netlist.output_bits("result")])


def through_register_file(netlist, fault, matrix):
    """Pass each row of 32 FP32 values through the register file, which it just fills."""
    rows = [through_storage(netlist, fault, row) for row in matrix.numpy().view(np.uint32)]
    return torch.from_numpy(np.stack(rows).astype(np.uint32).view(np.float32))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the fault")
def test_operands_come_back_from_a_faulty_register_file_as_they_do_in_a_naive_simulator():
    netlist, exposed = netlist_of("regfile"), 0
    a, one_hot = whole_numbers(2, 32), torch.eye(32)[:, :1].contiguous()
    for row in faults_from_every_stage("regfile", 5):
        left = through_register_file(netlist, fault_of(row["id"]), a)
        right = through_register_file(netlist, fault_of(row["id"]), one_hot.T)
        actual, _ = on_chip(torch.mm, row["id"], a, one_hot)
        torch.testing.assert_close(actual, left @ right.T, equal_nan=True)
        exposed += not torch.equal(left, a)
    assert exposed >= 2


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["cache", "cache_secded"])
def test_a_cache_gives_back_what_the_fast_engine_does(unit):
    netlist, exposed = netlist_of(unit), 0
    written = np.random.default_rng(0).integers(0, 2**16, (2, 256), np.uint16)
    # The cache has 64 lines of four values. 64 cycles fill them, and 64 more read them back.
    line, engine = np.arange(128) % 64, FastEngine(netlist)
    signatures = DB.signatures.filter(
        (pc.field("unit") == unit) & (pc.field("wrong") > 0)
    ).to_pandas()
    for identifier in signatures.groupby("stage")["id"].first()[::2]:
        storage, actual = unit_of(*source_of(DB.signature(identifier))), written.copy()
        if len(storage.reached):
            actual[:, storage.reached] = storage.read_back(written[:, storage.sources])
        for block, read in zip(written, actual, strict=True):
            bits = input_vectors(
                netlist,
                128,
                wdata=block.view(np.uint64)[line],
                set=line % 16,
                tag=line // 16,
                victim=line // 16,
            )
            (outputs,) = engine.simulate([bits], fault_of(identifier))
            assert np.array_equal(read.view(np.uint64), to_words(outputs[64:, :64])), identifier
        exposed += not np.array_equal(actual, written)
    assert exposed >= 3


def test_storage_acts_on_both_operands_and_only_in_its_own_cores_tiles():
    a, b = whole_numbers(32, 12) + 2.0**-10, whole_numbers(12, 32, seed=1)
    fault = fault_on("cache", "wdata", 31, 0)  # the sign of the second number in each line
    actual, _ = on_chip(torch.mm, fault, a, b, chip=stuckat.Chip(cores=4), place=(1, 0, 0))
    left, right, expected = a.clone(), b.clone(), a @ b
    left[:, 1::4] += a[:, 1::4].bfloat16().abs() - a[:, 1::4].bfloat16()
    right[1::4] = b[1::4].abs()
    expected[:16, 16:] = (left @ right)[:16, 16:]
    assert torch.equal(actual, expected)
