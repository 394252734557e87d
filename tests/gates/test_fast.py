"""Our fast fault simulator, against the naive gate-by-gate simulator in `support.py`.

Most circuits are random, with a clock or without, and every one of their faults is tried. The
fast simulator packs 64 vectors in a word and 2,048 in a block, so the tests use counts near those.
With a clock it packs faults instead, up to 2,048 in a batch.
"""

import os
import platform
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine_rigs import campaign_runs
from stuckat.gates.simulate.bits import from_planes
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.storage.folder import read_records
from support import (
    every_fault,
    make_netlist,
    naive_outputs,
    netlist_of,
    random_bits,
    random_netlist,
    stimulus_of,
)


def campaign_outputs(engine, faults, bits, jobs=1):
    return {fault: run.outputs for fault, run in campaign_runs(engine, faults, bits, jobs).items()}


@given(st.integers(0, 10**6), st.sampled_from([1, 63, 65, 2049]), st.sampled_from([10, 25]))
@example(1, 100, 200)  # cones that span several words of the tracer's bit set
def test_every_fault_of_a_random_circuit_matches_a_naive_simulator(seed, vectors, size):
    """`size` counts the gates. `tracing.py` needs several 64-bit words to mark 200 of them."""
    netlist = random_netlist(seed, clocked=False, size=size)
    bits = random_bits(seed, vectors, netlist.input_bits)
    by_fault = campaign_outputs(FastEngine(netlist), every_fault(netlist), bits, jobs=1 + seed % 3)
    for fault, outputs in by_fault.items():
        assert np.array_equal(outputs, naive_outputs(netlist, bits, fault)), fault


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([1, 20, 70]))
def test_every_fault_of_a_random_clocked_circuit_matches_a_naive_simulator(seed, cycles):
    netlist = random_netlist(seed, clocked=True, size=16)
    bits = random_bits(seed, cycles, netlist.input_bits)
    for fault, outputs in campaign_outputs(FastEngine(netlist), every_fault(netlist), bits).items():
        assert np.array_equal(outputs, naive_outputs(netlist, bits, fault)), fault


@settings(max_examples=40)
@given(st.integers(0, 10**6), st.sampled_from([1, 2, 5]), st.sampled_from([3, 65, 130]))
@example(8, 2, 4200)  # several blocks, and two spans of the fault-free run
def test_a_few_clocked_faults_match_a_naive_simulator(seed, count, cycles):
    """A few faults disturb only a part of the circuit, and read the rest from a fault-free run."""
    netlist = random_netlist(seed, clocked=True, size=40)
    bits = random_bits(seed, cycles, netlist.input_bits)
    faults = random.Random(seed).sample(every_fault(netlist), count)
    for fault, outputs in campaign_outputs(FastEngine(netlist), faults, bits).items():
        assert np.array_equal(outputs, naive_outputs(netlist, bits, fault)), fault


def test_each_fault_of_a_shift_register_matches_a_naive_simulator_in_a_batch_of_its_own():
    # The flip-flops read an input, each other in both directions, themselves and a constant.
    gates = [("dff", 2), ("dff", 0), ("dff", 1), ("dff", 4), ("one",), ("dff", 5), ("not", 3)]
    netlist = make_netlist(1, gates, [0, 3, 3, 4, 6])
    engine, bits = FastEngine(netlist), random_bits(0, 70, 1)
    for fault in every_fault(netlist):
        outputs = campaign_outputs(engine, [fault], bits)[fault]
        assert np.array_equal(outputs, naive_outputs(netlist, bits, fault)), fault


def test_an_engine_that_is_given_another_stimulus_makes_another_fault_free_run():
    netlist = random_netlist(3, clocked=True)
    engine, fault = FastEngine(netlist), every_fault(netlist)[-1]
    for seed in range(2):
        bits = random_bits(seed, 40, netlist.input_bits)
        outputs = campaign_outputs(engine, [fault], bits)[fault]
        assert np.array_equal(outputs, naive_outputs(netlist, bits, fault))


@pytest.mark.parametrize("size", [512, 513, 1100, 2048])  # Each needs a different width.
def test_every_lane_of_a_clocked_batch_holds_its_own_fault(size):
    netlist = random_netlist(5, clocked=True, size=20)
    bits, faults = random_bits(0, 30, netlist.input_bits), every_fault(netlist)
    expected = {fault: naive_outputs(netlist, bits, fault) for fault in faults}
    batch = random.Random(size).choices(faults, k=size)
    (responses,) = FastEngine(netlist).responses(batch, stimulus_of(bits))
    assert len(responses.flips) == size * len(responses.golden)
    for fault, flips in zip(batch, np.split(responses.flips, size), strict=True):
        assert np.array_equal(from_planes(flips ^ responses.golden, 30), expected[fault]), fault


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 8])  # These give batches of different widths.
def test_a_clocked_campaign_may_span_several_blocks_and_several_batches(jobs):
    netlist = random_netlist(4, clocked=True, size=400)
    faults, bits = every_fault(netlist), random_bits(0, 2100, netlist.input_bits)
    assert len(faults) > 2048
    outputs = campaign_outputs(FastEngine(netlist), faults, bits, jobs)
    for fault in (faults[0], faults[2044], faults[2046], faults[2047]):
        assert np.array_equal(outputs[fault], naive_outputs(netlist, bits, fault)), fault


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.booleans())
def test_one_fault_at_a_time_matches_a_naive_simulator_across_chunks(seed, clocked):
    netlist = random_netlist(seed, clocked=clocked, size=14)
    engine, bits = FastEngine(netlist), random_bits(seed, 70, netlist.input_bits)
    for fault in [None, *every_fault(netlist)]:
        outputs = np.vstack(list(engine.simulate([bits[:3], bits[3:]], fault)))
        assert np.array_equal(outputs, naive_outputs(netlist, bits, fault)), fault


def test_accumulating_equals_feeding_each_result_back_by_hand():
    netlist = netlist_of("fma_e5m2")
    all_faults = every_fault(netlist)
    # Faults 32 to 35 are on the addend's input nets.
    faults = [None, *all_faults[32:36], *all_faults[::70]]
    # There are 4 steps of 7 dot products. A vector has 8 bits each of a, b and the addend.
    vectors = random_bits(1, 4 * 7, 24).reshape(4, 7, 24)
    vectors[..., [6, 14]] = 0  # Clear each factor's top exponent bit, so that sums stay finite.
    sums = FastEngine(netlist).accumulate(faults, vectors, netlist.inputs[2])
    for fault, actual in zip(faults, sums, strict=True):
        total = np.zeros((7, 8), np.uint8)
        for step in vectors:
            total = naive_outputs(netlist, np.hstack([step[:, :16], total]), fault)
        assert np.array_equal(actual, total), fault


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for an x86 processor")
def test_a_processor_without_wide_vectors_and_no_compiler_gives_the_same_rows(small_db, tmp_path):
    command = [sys.executable, "-m", "stuckat", "extract", "fma_e4m3", "--out", tmp_path / "db"]
    command += ["--sample", "300", "--vectors", "500", "--no-confirm", "--seed", "5"]
    subprocess.run(command, env=os.environ | {"STUCKAT_CPU": "x86-64", "PATH": ""}, check=True)
    assert read_records(tmp_path / "db")[0].signatures.equals(read_records(small_db)[0].signatures)
