"""Settling the faults that screening's vectors leave, with a new vector or with a proof.

A proof is checked against vectors that had no part in it. A new vector is checked on a simulated
chip in exact mode, which runs the faulty gates with other code.
"""

import json

import numpy as np
import pytest

import stuckat
from stuckat.detect.screening.candidates import candidates
from stuckat.detect.screening.circuits import circuit_of
from stuckat.detect.screening.dictionary import completed, dictionary_of
from stuckat.detect.screening.proofs import settle
from stuckat.detect.screening.selection import exposure
from stuckat.detect.screening.step_logic import constrained_step
from stuckat.detect.screening.vectors import Vectors
from stuckat.gates.netlist.faults import fault_of
from stuckat.gates.simulate.bits import from_words, to_words
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import current_units
from support import run

RECORDS = current_units(stuckat.open_db())


def bits_of(patterns, fmt):
    return from_words(patterns.astype(np.uint64).ravel(), fmt.width).reshape(len(patterns), -1)


def fresh_vectors(circuit):
    """Return styled candidates, and as many vectors of uniform random bits."""
    styled, width = candidates(circuit, seed=5, block=0), circuit.arithmetic.operand.width
    a, b = np.random.default_rng(0).integers(1 << width, size=(2, *styled.a.shape), dtype=np.uint32)
    return styled, Vectors.independent(a, b)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["fma_e4m3", "systolic_e4m3", "systolic_fp16", "tensor_h100_e5m2"])
def test_the_proofs_allow_every_sum_that_a_healthy_unit_reaches(unit):
    record = RECORDS[unit]
    circuit = circuit_of(record)
    arithmetic, fmt = circuit.arithmetic, circuit.arithmetic.accumulator
    (step, _), *_ = circuit.steps([fault_of(i) for i in record.signatures["id"].to_pylist()[:99]])
    engine = FastEngine(constrained_step(step, arithmetic, [], "one_nan")[0])
    for vectors in fresh_vectors(circuit):
        sums = np.zeros(len(vectors), np.uint32)
        for start in range(0, arithmetic.length, arithmetic.products):
            a, b = (side[:, start : start + arithmetic.products] for side in (vectors.a, vectors.b))
            operands = bits_of(np.hstack([a, b]), arithmetic.operand)
            controls = np.tile(np.array([1, start == 0], np.uint8), (len(sums), 1))
            bits = [operands, controls, bits_of(sums, fmt)]
            # In a step that is not allowed, the outputs would be 0 instead of the new sum.
            outputs = next(engine.simulate([np.hstack(bits)]))
            sums = circuit.step(a, b, sums)
            np.testing.assert_array_equal(fmt.decode(to_words(outputs[:, :-1])), fmt.decode(sums))


@pytest.mark.slow
@pytest.mark.parametrize("is_ieee", [True, False])
def test_no_fresh_vector_exposes_a_fault_that_was_proved_invisible(is_ieee):
    record = RECORDS["fma_e5m2"]
    circuit = circuit_of(record)
    faults = record.fault_list.faults(record.fault_list.collapsed[::2])
    settlement = settle(circuit, faults, is_ieee=is_ieee)
    visible = np.hstack([exposure(circuit, faults, v) for v in fresh_vectors(circuit)]).any(axis=1)
    assert settlement.proved.sum() > 10
    assert not (settlement.proved & visible).any()
    assert (settlement.shown == exposure(circuit, faults, settlement.vectors).any(axis=1)).all()
    assert (settlement.shown | settlement.proved).mean() > (0.995 if is_ieee else 0.98)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:the fault .* changed nothing")
def test_screen_finds_a_fault_with_prove_that_it_misses_without():
    record = RECORDS["fma_bf16"]
    usual = dictionary_of(record)
    larger, counts = completed(usual, record)
    fault = usual.faults["id"].filter(larger.exposed & ~usual.exposed)[0].as_py()
    command = ["screen", "--fault", fault, "--size=16", "--json"]
    assert run(*command).exit_code == 0
    result = run(*command, "--prove")
    assert result.exit_code == 1
    (verdict,) = json.loads(result.stdout)
    assert verdict["proofs"] == counts
    assert counts["faults"] == record.info["sampled"]
    assert counts["found"] > 0 == counts["undecided"]
