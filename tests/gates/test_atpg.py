"""Test generation, against exhaustive gate-by-gate simulation and the known ISCAS-85 counts."""

import csv
import dataclasses
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.core.errors import CheckFailedError, ToolError
from stuckat.gates.atpg import generation, search, solving
from stuckat.gates.atpg.circuit import Circuit
from stuckat.gates.atpg.detection import Detector, as_planes
from stuckat.gates.atpg.generation import generate_tests
from stuckat.gates.atpg.miter import Encoder
from stuckat.gates.atpg.patterns import product_corners
from stuckat.gates.netlist.bench import read_bench
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault, FaultList
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import from_ints, from_planes
from support import (
    every_fault,
    make_netlist,
    naive_outputs,
    netlist_of,
    outside_data,
    random_netlist,
    stimulus_of,
)

SEEDS = st.integers(0, 10**6)
OBSERVED = st.lists(st.integers(0, 17), unique=True, min_size=1)
# The vectors that Atalanta, with its defaults, needs for all detectable faults.
ATALANTA = {"c432": 63, "c499": 56, "c880": 151, "c1355": 100, "c1908": 128, "c2670": 444}
ATALANTA |= {"c3540": 268, "c5315": 599, "c6288": 34, "c7552": 454}
# Nearly no random vector sets just every third one of 60 inputs, as the last gate's output needs.
NEEDLE = make_netlist(
    60,
    [
        ("and", *range(0, 60, 3)),
        ("nor", *(bit for bit in range(60) if bit % 3)),
        ("and", 60, 61),
    ],
    [62],
)


def _detections(netlist, vectors, faults):
    """Mark, for each fault, the vectors on which it changes an output that is read."""
    golden = naive_outputs(netlist, vectors)
    wrong = np.array([naive_outputs(netlist, vectors, fault) != golden for fault in faults])
    if (role := netlist.outputs[-1].role or "").startswith("valid"):
        wrong[:, golden[:, -1] == role.startswith("valid_n"), :-1] = False
    return wrong.any(axis=2)


def _all_vectors(netlist):
    return from_ints(range(2**netlist.input_bits), netlist.input_bits)


def _random_netlist(seed, observed, flag=None):
    """Keep only some outputs of a random netlist. With a role `flag`, the last one is a flag."""
    netlist = random_netlist(seed, clocked=False)
    nets = tuple(netlist.output_nets[bit] for bit in observed)
    ports = [Port(name="y", nets=nets, role="data")]
    if flag:
        ports.append(Port(name="ok", nets=netlist.output_nets[-1:], role=f"{flag}:y"))
    return dataclasses.replace(netlist, outputs=tuple(ports))


def _collapsed(netlist):
    faults = FaultList(netlist)
    return faults.faults(faults.collapsed)


@pytest.mark.slow
@given(seed=SEEDS, observed=OBSERVED)
def test_the_simulator_finds_exactly_the_vectors_that_detect_a_fault(seed, observed):
    netlist = _random_netlist(seed, observed)
    faults, circuit = every_fault(netlist), Circuit(netlist)
    planes = as_planes(_all_vectors(netlist))
    reach, lanes = Detector(circuit, circuit.sites(faults)).run(planes, np.arange(len(faults)))
    found = from_planes(lanes, 64).T * (reach == len(circuit))[:, np.newaxis]
    assert np.array_equal(found, _detections(netlist, _all_vectors(netlist), faults))


@pytest.mark.slow
@settings(max_examples=30)
@given(
    seed=SEEDS,
    observed=OBSERVED,
    windows=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 12)), max_size=4),
    reach=st.integers(0, 60),
)
def test_the_solver_alone_agrees_with_exhaustive_simulation(seed, observed, windows, reach):
    """In a whole search, simulation leaves the solver no testable fault of so small a netlist."""
    netlist = _random_netlist(seed, observed)
    faults, circuit = every_fault(netlist), Circuit(netlist)
    sites = circuit.sites(faults)
    solver = solving.Solver(
        encoder=Encoder(circuit, sites),
        fields=np.arange(6) // 2,
        corners=[{0: 1, 3: 0}],
        seed=seed,
        conflicts=10_000,
        deadline=math.inf,
    )
    stems, hint = circuit.nodes.stem[sites.node], from_ints([seed % 64], 6)[0]
    untestable, vectors = [], [hint]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(solving, "_LOCAL_WINDOWS", windows)
        patch.setattr(solving, "_PAST_REACH", 1)
        for stem in set(stems.tolist()):
            hints = {fault: [hint] for fault in np.flatnonzero(stems == stem).tolist()}
            answer = solver.answer(solving.Question(stem=stem, reach=reach, hints=hints))
            untestable += answer.untestable
            vectors += answer.vectors
    detections = _detections(netlist, _all_vectors(netlist), faults)
    assert sorted(untestable) == np.flatnonzero(~detections.any(axis=1)).tolist()
    found = np.array(vectors) @ (1 << np.arange(6))
    assert np.array_equal(detections[:, found].any(axis=1), detections.any(axis=1))


@pytest.mark.slow
@given(
    seed=SEEDS,
    observed=OBSERVED,
    compact=st.booleans(),
    flag=st.sampled_from([None, "valid", "valid_n"]),
)
def test_verdicts_agree_with_exhaustive_simulation(seed, observed, compact, flag):
    netlist = _random_netlist(seed, observed, flag)
    faults = every_fault(netlist)
    tests = generate_tests(netlist, faults, seed=seed, jobs=1, compact=compact)
    detections = _detections(netlist, _all_vectors(netlist), faults)
    testable = detections.any(axis=1)
    assert list(tests.verdicts) == np.where(testable, "detected", "untestable").tolist()
    assert np.array_equal(tests.vector_of >= 0, testable)
    numbers = tests.vectors @ (1 << np.arange(6))
    assert detections[testable, numbers[tests.vector_of[testable]]].all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ATALANTA)
def test_iscas_85_has_its_known_redundant_faults_and_needs_no_more_vectors_than_atalanta(name):
    folder = outside_data("iscas")
    with (folder / "faults.csv").open() as file:
        known = next(row for row in csv.DictReader(file) if row["circuit"] == name)
    netlist = read_bench(folder / f"{name}.bench")
    tests = generate_tests(netlist, _collapsed(netlist), seed=0, jobs=1)
    assert tests.verdicts.count("detected") == int(known["detectable"])
    assert tests.verdicts.count("untestable") == int(known["collapsed"]) - int(known["detectable"])
    assert len(tests.vectors) <= ATALANTA[name]


@pytest.mark.slow
def test_an_fma_is_decided_alike_on_one_core_and_on_two(monkeypatch):
    monkeypatch.setattr(search, "_SECONDS_WORTH_FORKING", -1)
    netlist = netlist_of("fma_e5m2")
    one, two = (generate_tests(netlist, _collapsed(netlist), seed=3, jobs=jobs) for jobs in (1, 2))
    assert "aborted" not in one.verdicts
    assert one.verdicts == two.verdicts
    assert np.array_equal(one.vectors, two.vectors)


def test_the_solver_finds_the_one_vector_that_detects_a_fault():
    tests = generate_tests(NEEDLE, [Fault(62, GATE_OUTPUT, 0)], seed=0, jobs=1)
    assert tests.vectors.tolist() == [[1, 0, 0] * 20]


def test_a_known_vector_spares_the_solver_and_a_missing_solver_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    faults, known = [Fault(62, GATE_OUTPUT, 0)], stimulus_of(np.array([[1, 0, 0] * 20], np.uint8))
    assert generate_tests(NEEDLE, faults, seed=0, jobs=1, known=known).verdicts == ("detected",)
    with pytest.raises(ToolError, match=r"needs the package pysat; run .*\[rtl\]"):
        generate_tests(NEEDLE, faults, seed=0, jobs=1)


def test_importing_the_generator_does_not_load_the_solver():
    code = "import sys, stuckat.gates.atpg.generation; sys.exit('pysat' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_proof_that_is_cut_short_is_aborted_and_not_untestable():
    # The output compares the parities of twelve bits, taken in two orders, so it is always 0.
    gates = [("xor", *range(12)), ("xor", *(5 * bit % 12 for bit in range(12))), ("xor", 12, 13)]
    netlist, faults = make_netlist(12, gates, [14]), [Fault(14, GATE_OUTPUT, 0)]
    assert generate_tests(netlist, faults, seed=0, jobs=1).verdicts == ("untestable",)
    assert generate_tests(netlist, faults, seed=0, jobs=1, conflicts=1).verdicts == ("aborted",)
    late = generate_tests(netlist, faults, seed=0, jobs=1, time_limit=0)
    assert (late.verdicts, late.timed_out, late.vectors.shape) == (("aborted",), True, (0, 12))


def test_no_faults_need_no_vectors():
    tests = generate_tests(NEEDLE, [], seed=0, jobs=1)
    assert (tests.verdicts, tests.vectors.shape) == ((), (0, 60))


def test_a_vector_that_does_not_detect_its_fault_fails_the_final_check(monkeypatch):
    monkeypatch.setattr(
        generation, "compacted", lambda _, __, vectors, vector_of, **___: (1 - vectors, vector_of)
    )
    with pytest.raises(CheckFailedError, match=r"n62\.sa0 does not detect it"):
        generate_tests(NEEDLE, [Fault(62, GATE_OUTPUT, 0)], seed=0, jobs=1)


def test_the_product_corners_of_fp32_lie_next_to_powers_of_two():
    netlist = netlist_of("fma_fp32")
    products = set()
    for corner in product_corners(netlist):
        product = math.prod(
            2**23 + sum(corner[net] << bit for bit, net in enumerate(port.nets[:23]))
            for port in netlist.ports_with("a") + netlist.ports_with("b")
        )
        products.add(product // (product & -product))
    assert 2**47 - 1 in products
    assert all(1 in ((odd - 1).bit_count(), (odd + 1).bit_count()) for odd in products)
    assert product_corners(netlist_of("fma_bf16")) == []
