"""A single run of a clocked netlist, whose segments of 64 cycles start from guessed states."""

import numpy as np
import pytest

from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.machine import Machine
from support import make_netlist, numbers, random_bits


def counter(width):
    """Build a counter of the cycles in which its one input is 1. It never forgets its state."""
    gates, carry = [], 0
    for bit in range(width):
        state = 1 + 3 * bit
        gates += [("dff", state + 1), ("xor", state, carry), ("and", state, carry)]
        carry = state + 2
    return make_netlist(1, gates, range(1, 3 * width, 3))


def shift_register(length):
    return make_netlist(1, [("dff", net) for net in range(length)], [length])


@pytest.fixture
def rounds(monkeypatch):
    """Give a list that gains an entry whenever the segments are run."""
    calls, run = [], Machine.run
    monkeypatch.setattr(Machine, "run", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("cuts", [[], [1, 64, 128, 191], [2047, 2049]])
def test_a_counter_counts_across_segments_and_chunks(cuts):
    bits = random_bits(0, 5000, 1)
    outputs = np.vstack(list(FastEngine(counter(13)).simulate(np.split(bits, cuts))))
    assert numbers(outputs.tolist()) == [0, *np.cumsum(bits[:-1]).tolist()]


def test_a_design_that_never_forgets_takes_one_round_for_each_segment(rounds):
    list(FastEngine(counter(13)).simulate([np.ones((640, 1), np.uint8)]))
    assert len(rounds) == 10


@pytest.mark.parametrize(("length", "expected_rounds"), [(10, 2), (100, 3)])
def test_a_shift_register_takes_rounds_only_for_as_long_as_it_remembers(
    rounds, length, expected_rounds
):
    bits = random_bits(0, 2048, 1)
    (outputs,) = FastEngine(shift_register(length)).simulate([bits])
    assert np.array_equal(outputs, np.vstack([np.zeros((length, 1)), bits[:-length]]))
    assert len(rounds) == expected_rounds
