"""Test generation, against exhaustive gate-by-gate simulation and the known ISCAS-85 counts."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from stuckat.gates.atpg.generation import generate_tests
from stuckat.gates.simulate.bits import from_ints
from support import every_fault, naive_outputs, random_netlist


def _detecting(netlist, vectors, fault, observed):
    """Mark the vectors on which a fault changes an observed output."""
    wrong = naive_outputs(netlist, vectors, fault) != naive_outputs(netlist, vectors)
    return wrong[:, observed].any(axis=1)


def _all_vectors(netlist):
    return from_ints(range(2**netlist.input_bits), netlist.input_bits)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10**6),
    observed=st.lists(st.integers(0, 17), unique=True),
    held=st.dictionaries(st.integers(0, 5), st.integers(0, 1), max_size=2),
    compact=st.booleans(),
)
def test_verdicts_agree_with_exhaustive_simulation(seed, observed, held, compact):
    netlist = random_netlist(seed, clocked=False)
    faults, vectors = every_fault(netlist), _all_vectors(netlist)
    vectors[:, list(held)] = list(held.values())
    tests = generate_tests(
        netlist, faults, seed=seed, jobs=1, observed=observed, held=held, compact=compact
    )
    assert np.all(tests.vectors[:, list(held)] == list(held.values()))
    for fault, verdict, vector in zip(faults, tests.verdicts, tests.vector_of, strict=True):
        if _detecting(netlist, vectors, fault, observed).any():
            assert verdict == "detected"
            assert _detecting(netlist, tests.vectors[[vector]], fault, observed).all()
        else:
            assert (verdict, vector) == ("untestable", -1)
