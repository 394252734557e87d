"""Test generation for transition and transient faults, against trying every pair of vectors."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.cli.atpg import _scheme_for
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.gates.atpg import generation, search
from stuckat.gates.atpg.generation import generate_tests
from stuckat.gates.atpg.scan import scan_faults, scan_view
from stuckat.gates.netlist.fault_models import SLOW_TO_FALL, SLOW_TO_RISE, TRANSIENT, TRANSITION
from stuckat.gates.netlist.faults import GATE_OUTPUT, Fault
from stuckat.gates.netlist.graph import Port
from stuckat.gates.simulate.bits import BLOCK, from_ints
from stuckat.gates.simulate.fast import FastEngine
from support import every_fault, make_netlist, naive_outputs, random_bits, random_netlist

SEEDS = st.integers(0, 10**6)
OBSERVED = st.lists(st.integers(0, 17), unique=True, min_size=1, max_size=6)
# Nearly no random vector sets just every third one of 60 inputs, as the last gate's output needs.
NEEDLE = make_netlist(
    60,
    [("and", *range(0, 60, 3)), ("nor", *(bit for bit in range(60) if bit % 3)), ("and", 60, 61)],
    [62],
)


def _random_netlist(seed, observed, flag=None, **options):
    """Keep only some outputs of a random netlist. With a role `flag`, the last one is a flag."""
    netlist = random_netlist(seed, **{"clocked": False, **options})
    ports = [Port(name="y", nets=tuple(netlist.output_nets[bit] for bit in observed), role="data")]
    if flag:
        ports.append(Port(name="ok", nets=netlist.output_nets[-1:], role=f"{flag}:y"))
    return dataclasses.replace(netlist, outputs=tuple(ports))


def _detections(netlist, sequence, faults):
    """Mark, for each fault, the rows of a sequence in which it changes an output that is read."""
    golden = naive_outputs(netlist, sequence)
    wrong = np.array([naive_outputs(netlist, sequence, fault) != golden for fault in faults])
    if (role := netlist.outputs[-1].role or "").startswith("valid"):
        wrong[:, golden[:, -1] == role.startswith("valid_n"), :-1] = False
    return wrong.any(axis=2)


def _all_vectors(width):
    return from_ints(range(2**width), width)


def _interleaved(launches, captures):
    return np.stack([launches, captures], axis=1).reshape(-1, launches.shape[1])


def _check(netlist, faults, tests, testable):
    """Check the verdicts, and that each fault's own vector detects it where it stands."""
    assert list(tests.verdicts) == np.where(testable, "detected", "untestable").tolist()
    assert np.array_equal(tests.vector_of >= 0, testable)
    if testable.any():
        assert _detections(netlist, tests.vectors, faults)[
            testable, tests.vector_of[testable]
        ].all()


@pytest.mark.slow
@settings(max_examples=10)
@given(
    seed=SEEDS,
    observed=OBSERVED,
    model=st.sampled_from([TRANSITION, TRANSITION, TRANSIENT]),
    flag=st.sampled_from([None, "valid", "valid_n"]),
    compact=st.booleans(),
    solver_alone=st.booleans(),
)
def test_verdicts_agree_with_simulating_every_pair(
    seed, observed, model, flag, compact, solver_alone
):
    netlist = _random_netlist(seed, observed, flag)
    faults, vectors = every_fault(netlist, model), _all_vectors(6)
    with pytest.MonkeyPatch.context() as patch:
        if solver_alone:
            patch.setattr(search, "_TURNS", 0)
        tests = generate_tests(netlist, faults, seed=seed, jobs=1, compact=compact)
    pairs = _interleaved(vectors.repeat(64, axis=0), np.tile(vectors, (64, 1)))
    _check(netlist, faults, tests, _detections(netlist, pairs, faults).any(axis=1))


@pytest.mark.slow
@settings(max_examples=6)
@given(seed=SEEDS, observed=OBSERVED, compact=st.booleans(), solver_alone=st.booleans())
def test_launch_on_capture_agrees_with_simulating_every_pair_that_a_clock_edge_joins(
    seed, observed, compact, solver_alone
):
    view = scan_view(_random_netlist(seed, observed, clocked=True, size=10))
    faults, state = every_fault(view, TRANSITION), view.inputs[-1].width
    with pytest.MonkeyPatch.context() as patch:
        if solver_alone:
            patch.setattr(search, "_TURNS", 0)
        tests = generate_tests(
            view, faults, seed=seed, jobs=1, compact=compact, launch_on_capture=True
        )
    launches = _all_vectors(6 + state).repeat(64, axis=0)
    inputs = np.tile(_all_vectors(6), (2 ** (6 + state), 1))
    pairs = _interleaved(launches, np.hstack([inputs, naive_outputs(view, launches)[:, -state:]]))
    testable = [_detections(view, pairs, [fault])[0, 1::2].any() for fault in faults]
    _check(view, faults, tests, np.array(testable))
    assert (tests.vector_of[tests.vector_of >= 0] % 2 == 1).all()
    next_states = naive_outputs(view, tests.vectors[::2])[:, -state:]
    assert np.array_equal(tests.vectors[1::2, -state:], next_states)


@pytest.mark.slow
@settings(max_examples=3)
@given(seed=SEEDS, observed=OBSERVED)
def test_a_fault_that_is_untestable_with_scan_never_shows_in_the_clocked_netlist(seed, observed):
    netlist, cycles = _random_netlist(seed, observed, clocked=True), random_bits(seed, 24, 6)
    view, golden = scan_view(netlist), naive_outputs(netlist, cycles)
    for model in (TRANSITION, TRANSIENT):
        faults = every_fault(netlist, model)
        tests = generate_tests(
            view,
            scan_faults(netlist, faults),
            seed=0,
            jobs=1,
            compact=False,
            launch_on_capture=True,
        )
        for fault, verdict in zip(faults, tests.verdicts, strict=True):
            if verdict == "untestable":  # A flip with no cycle acts in all of them.
                assert np.array_equal(naive_outputs(netlist, cycles, fault), golden)


@pytest.mark.parametrize("model", [TRANSITION, TRANSIENT], ids=str)
def test_no_fault_that_shows_behind_a_clock_gate_or_a_latch_is_called_untestable(model):
    gates = [
        ("clock",),  # 3
        ("not", 3),
        ("and", 0, 1),  # 5, which is redundant in the enable `x0 | x0 & x1`
        ("or", 0, 5),
        ("latch", 6, 4),
        ("and", 3, 7),  # 8, the gated clock
        ("dff_rise", 2, 8),
        ("dff_fall", 9, 3, 1),
        ("latch", 10, 8),
        ("dff_rise", 1, 8),  # 12, which nothing reads
    ]
    netlist, cycles = make_netlist(3, gates, [9, 11]), random_bits(0, 200, 3)
    faults, engine = every_fault(netlist, model), FastEngine(netlist)
    tests = generate_tests(scan_view(netlist), scan_faults(netlist, faults), seed=0, jobs=1)
    untestable = {f for f, v in zip(faults, tests.verdicts, strict=True) if v == "untestable"}
    (golden,) = engine.simulate([cycles])

    def shows(fault):
        timed = [fault] if model.is_permanent else [fault._replace(cycle=t) for t in range(12)]
        return any((next(engine.simulate([cycles], one)) != golden).any() for one in timed)

    shown = set(filter(shows, faults))
    assert shown
    assert untestable
    assert not shown & untestable


def test_launch_on_capture_is_refused_behind_a_clock_gate():
    netlist = make_netlist(1, [("clock",), ("and", 0, 1), ("dff_rise", 0, 2)], [3])
    assert _scheme_for(netlist, TRANSITION, None) == "enhanced-scan"
    with pytest.raises(OptionError, match="only plain flip-flops"):
        _scheme_for(netlist, TRANSITION, "launch-on-capture")


def test_a_fault_that_can_be_captured_but_never_launched_is_untestable():
    # The output is always 1, so it can be seen to be stuck at 0, but it never rises.
    netlist = make_netlist(1, [("not", 0), ("or", 0, 1)], [2])
    faults = [Fault(2, GATE_OUTPUT, SLOW_TO_RISE), Fault(2, 0, SLOW_TO_RISE)]
    tests = generate_tests(netlist, faults, seed=0, jobs=1)
    assert (tests.verdicts, tests.vectors.tolist()) == (("untestable", "detected"), [[0], [1]])


def test_the_solver_finds_the_one_vector_that_launches_a_fault():
    tests = generate_tests(NEEDLE, [Fault(62, GATE_OUTPUT, SLOW_TO_FALL)], seed=0, jobs=1)
    assert tests.vectors[:-1].tolist() == [[1, 0, 0] * 20]


def test_one_vector_captures_one_fault_and_launches_the_next():
    faults = [Fault(62, GATE_OUTPUT, kind) for kind in TRANSITION.types]
    assert len(generate_tests(NEEDLE, faults, seed=0, jobs=1).vectors) == 3


def test_a_launch_whose_search_is_cut_short_is_aborted_and_not_untestable():
    # The output compares the parities of twelve bits, taken in two orders, so it is always 0.
    gates = [("xor", *range(12)), ("xor", *(5 * bit % 12 for bit in range(12))), ("xor", 12, 13)]
    netlist, faults = make_netlist(12, gates, [14]), [Fault(14, GATE_OUTPUT, SLOW_TO_FALL)]
    assert generate_tests(netlist, faults, seed=0, jobs=1).verdicts == ("untestable",)
    for limit in ({"conflicts": 1}, {"time_limit": 0}):
        tests = generate_tests(netlist, faults, seed=0, jobs=1, **limit)
        assert (tests.verdicts, tests.vectors.shape) == (("aborted",), (0, 12))


def test_a_time_limit_in_the_compaction_leaves_every_fault_its_test(monkeypatch):
    chained = generation.chained
    monkeypatch.setattr(
        generation, "chained", lambda *found, **rest: chained(*found, **rest | {"deadline": 0})
    )
    netlist = _random_netlist(1, range(18))
    faults = every_fault(netlist, TRANSITION)
    tests = generate_tests(netlist, faults, seed=0, jobs=1)
    _check(
        netlist, faults, tests, _detections(netlist, random_bits(0, 9999, 6), faults).any(axis=1)
    )


@pytest.mark.parametrize("capture", [1, BLOCK - 1, BLOCK, BLOCK + 1])
def test_the_final_check_needs_the_launch_just_before_the_capture(monkeypatch, capture):
    netlist, faults = make_netlist(1, [("buf", 0)], [1]), [Fault(1, GATE_OUTPUT, SLOW_TO_RISE)]
    vectors = np.ones((capture + 1, 1), np.uint8)
    monkeypatch.setattr(generation, "chained", lambda *_, **__: (vectors, np.array([capture])))
    with pytest.raises(CheckFailedError, match=r"n1\.str does not detect it"):
        generate_tests(netlist, faults, seed=0, jobs=1)
    vectors[capture - 1] = 0
    assert generate_tests(netlist, faults, seed=0, jobs=1).verdicts == ("detected",)
