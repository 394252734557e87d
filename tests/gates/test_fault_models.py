"""Transition faults, strikes and faults that act in some cycles only, in both engines.

The oracle is the naive simulator in `support.py`. `test_clocks_against_verilator.py` has the
designs with clock gates and latches.
"""

import itertools
import random

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from engine_rigs import campaign_runs, marked, strikes_on
from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.gates.netlist.fault_models import FAULT_MODELS, FLIP, STUCK_AT, TRANSIENT, TRANSITION
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import BLOCK
from stuckat.gates.simulate.fast import FastEngine
from support import (
    every_fault,
    make_netlist,
    naive_outputs,
    naive_run,
    numbers,
    random_bits,
    random_netlist,
    stimulus_of,
)

SEEDS = st.integers(0, 10**6)


def faults_of_all_models(netlist, cycles, seed):
    """List every fault of every model, and a strike on every net."""
    listed = [fault for model in FAULT_MODELS.values() for fault in every_fault(netlist, model)]
    return listed + strikes_on(netlist, range(cycles), seed)


def check_campaign(engine, faults, bits, checked=None):
    """Compare the outputs, and for clocked strikes the state, of `checked` or of all `faults`."""
    netlist, runs = engine.netlist, campaign_runs(engine, faults, bits)
    _, healthy_states = naive_run(netlist, bits)
    for fault in checked or faults:
        outputs, states = naive_run(netlist, bits, fault)
        assert np.array_equal(runs[fault].outputs, outputs), fault
        if fault.cycle >= 0 and netlist.flip_flops:
            wrong = [ours != theirs for ours, theirs in zip(states, healthy_states, strict=True)]
            assert runs[fault].in_state.tolist() == wrong, fault


def check_single_runs(engine, faults, bits, seed):
    """Run each fault in uneven chunks, both in its own cycles and in a random half of all."""
    rng = np.random.default_rng(seed)
    for fault in faults:
        chunks = np.split(bits, np.unique([1, *rng.integers(1, len(bits), 2)]))
        for acts in (None, rng.random(len(bits)) < 0.5):
            outputs = np.vstack(list(engine.simulate(chunks, fault, marked(acts))))
            assert np.array_equal(outputs, naive_outputs(engine.netlist, bits, fault, acts)), fault


@settings(max_examples=6)
@given(SEEDS, st.sampled_from([1, 64, 65, 2049, 4100]))
@example(0, 4100)
def test_a_campaign_without_a_clock_matches_a_naive_simulator(seed, vectors):
    netlist = random_netlist(seed, clocked=False, size=15)
    faults = faults_of_all_models(netlist, vectors, seed)
    check_campaign(FastEngine(netlist), faults, random_bits(seed, vectors, netlist.input_bits))


@settings(max_examples=4)
@given(SEEDS, st.sampled_from([1, 20, 70]))
def test_a_campaign_with_a_clock_matches_a_naive_simulator(seed, cycles):
    netlist = random_netlist(seed, clocked=True, size=14)
    faults = faults_of_all_models(netlist, cycles, seed)
    checked = [fault for fault in faults if fault.model is not STUCK_AT or fault.gate % 4 == 0]
    check_campaign(FastEngine(netlist), faults, random_bits(seed, cycles, 6), checked)


@settings(max_examples=10)
@given(SEEDS, st.sampled_from([3, 65, 130]))
@example(8, 2200)
def test_a_few_clocked_faults_read_the_rest_from_the_fault_free_run(seed, cycles):
    netlist, rng = random_netlist(seed, clocked=True, size=25), random.Random(seed)
    faults = rng.sample(every_fault(netlist, TRANSITION), 2)
    faults += rng.sample(strikes_on(netlist, range(cycles), seed), 3)
    check_campaign(FastEngine(netlist), faults, random_bits(seed, cycles, 6))


@pytest.mark.parametrize("size", [513, 2048])
def test_every_lane_of_a_wide_batch_holds_its_own_strike_or_transition_fault(size):
    netlist = random_netlist(5, clocked=True, size=400)
    strikes = {fault for seed in range(7) for fault in strikes_on(netlist, range(20), seed)}
    for listed in (every_fault(netlist, TRANSITION), sorted(strikes)):
        faults, engine = random.Random(size).sample(listed, size), FastEngine(netlist)
        engine.batches = lambda faults, jobs: [faults]
        check_campaign(engine, faults, random_bits(0, 20, 6), faults[:: -size // 8])


def test_strikes_run_only_the_blocks_in_which_an_error_lives():
    # Net 2 follows the input by a cycle. Net 3 keeps its value for as long as the input is 1.
    netlist = make_netlist(1, [("dff", 0), ("dff", 1), ("dff", 4), ("and", 0, 3)], [2, 3])
    bits = np.ones((6 * BLOCK + 5, 1), np.uint8)
    bits[4 * BLOCK + 70] = 0
    engine, stimulus = FastEngine(netlist), stimulus_of(bits)
    strikes = [
        Fault(0, -1, FLIP, BLOCK - 1),
        Fault(3, -1, FLIP, 3 * BLOCK),
        Fault(1, -1, FLIP, 10**6),
    ]
    blocks = [responses.block.start // BLOCK for responses in engine.responses(strikes, stimulus)]
    assert blocks == [0, 1, 3, 4]
    check_campaign(engine, strikes, bits)
    # The same sites, struck at other times, use the program again.
    check_campaign(engine, [strike._replace(cycle=6 * BLOCK + 3) for strike in strikes], bits)


@settings(max_examples=6)
@given(SEEDS, st.booleans(), st.sampled_from([2, 70, 140]))
@example(1, False, 4300)
@example(2, True, 2300)
def test_a_single_run_matches_a_naive_simulator_whenever_its_fault_acts(seed, clocked, cycles):
    netlist = random_netlist(seed, clocked=clocked, size=14)
    count = 4 if clocked and cycles > 1000 else 20
    faults = random.Random(seed).sample(faults_of_all_models(netlist, cycles, seed), count)
    bits = random_bits(seed, cycles, netlist.input_bits)
    check_single_runs(FastEngine(netlist), faults, bits, seed)


def accumulator(seed):
    """Build random logic whose result of four bits goes back into its last four inputs."""
    logic = random_netlist(seed, clocked=False, size=20)
    gates = [(kind, *pins) for kind, pins in zip(logic.kinds, logic.fanin, strict=True)][6:]
    gates += [("xor", 2 + bit, len(logic) - 1 - 3 * bit) for bit in range(4)]
    result = Port(name="y", nets=tuple(range(len(logic), len(logic) + 4)), role="result")
    return make_netlist(6, gates, [], input_ports=logic.inputs, output_ports=(result,))


def check_chains(engine, faults, seed):
    """Compare `accumulate` with runs of an idle vector and then a chain's steps, grown by hand."""
    netlist, vectors = engine.netlist, random_bits(seed, 4 * 3, 6).reshape(4, 3, 6)
    sums = engine.accumulate(faults, vectors, netlist.inputs[1])
    for (index, fault), chain in itertools.product(enumerate(faults), range(3)):
        rows, total = [np.zeros(6, np.uint8)], np.zeros(4, np.uint8)
        delayed = fault._replace(cycle=fault.cycle + 1) if fault.cycle >= 0 else fault
        for step in vectors[:, chain]:
            rows.append(np.append(step[:2], total))
            total = naive_outputs(netlist, np.array(rows), delayed)[-1]
        assert np.array_equal(sums[index, chain], total), fault


@settings(max_examples=3)
@given(SEEDS)
def test_a_chain_follows_an_idle_step_and_a_strike_hits_one_step(seed):
    netlist = accumulator(seed)
    faults = random.Random(seed).sample(faults_of_all_models(netlist, 5, seed), 70)
    check_chains(FastEngine(netlist), faults, seed)


@pytest.mark.slow
@pytest.mark.parametrize("clocked", [False, True])
def test_verilator_matches_a_naive_simulator_for_every_model(clocked):
    netlist = random_netlist(3, clocked=True, size=16) if clocked else accumulator(3)
    faults, bits = faults_of_all_models(netlist, 12, 0), random_bits(3, 12, netlist.input_bits)
    strikes = strikes_on(netlist, range(12), 1)  # The build was not told of these cycles.
    new = [*every_fault(netlist, TRANSITION), *every_fault(netlist, TRANSIENT), *strikes]
    with verilator_engine(netlist, faults) as engine:
        check_single_runs(engine, faults[::3], bits, 0)
        check_campaign(engine, strikes, bits)
        healthy = numbers(naive_outputs(netlist, bits))
        for group in engine.share_replays(new):
            faulty = {fault: numbers(naive_outputs(netlist, bits, fault)) for fault in group}
            trials = [
                (fault, cycle)
                for fault in group
                for cycle in (0, 11, fault.cycle if fault in strikes else fault.gate % 12)
            ]
            expected = [(faulty[fault][cycle], healthy[cycle]) for fault, cycle in trials]
            assert engine.observe(trials, stimulus_of(bits)) == expected
        if not clocked:
            check_chains(engine, new[::3] + strikes_on(netlist, range(4), 2), 0)
