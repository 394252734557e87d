"""Evaluate a small circuit on many cases at once, without compiling it.

Some questions about a fault are answered by running its gates on symbols (see `logic.py`), which
leaves a circuit that is particular to that fault. Such a circuit runs too seldom to be worth its
own machine code. So one kernel interprets it, with each case in its own bit (*lane*) of a word.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.logic import FALSE, TRUE, Logic
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.simulate.transpose import transpose_square

_WIDE_WORDS = 4  # With enough cases to fill them, a signal takes this many words, and not one.


def shown_literal(logic: Logic, fault_type: int, before: int, now: int, acts: int = TRUE) -> int:
    """Return what a faulty site shows, from what drives it `now` and what drove it `before`.

    All are literals of `logic`. Where `acts` is 0, the site is healthy.
    """
    shows = FAULT_TYPES[fault_type].shows

    def is_inverted(value: int) -> int:
        """Return the literal for: the site is driven to `value`, and shows the other."""
        after_0, after_1 = (row[value] != value for row in shows)
        past = ((FALSE, before), (before ^ 1, TRUE))[after_0][after_1]
        return logic.gate("and", (now ^ 1 ^ value, past, acts))

    return logic.gate("or", (logic.gate("and", (now, is_inverted(1) ^ 1)), is_inverted(0)))


class _Table(NamedTuple):
    """A circuit, as a kernel's argument.

    The kernel keeps its signals in an array. The input bits come first, padded to a multiple of 64.
    Then come the constant 0, the gates, and the output bits. A literal is twice a signal's address,
    plus 1 if the signal is inverted.
    """

    sources: Any  # the number of values that go in
    results: Any  # the number of values that come out
    gates: Any  # (gate_count, 3): whether the gate is an XOR or an AND, and its two literals
    gate_count: Any
    outputs: Any  # (results * width,): the literal of each output bit
    signal_count: Any


@Kernel
def _evaluate(
    flow: Flow,
    circuit: _Table,
    inputs: Array,
    results: Array,
    cases: Value,
    scratch: Array,
    counters: Array,
    *,
    width: int,
    words: int,
) -> None:
    """Run the circuit on each case. `counters` number the threads and the groups of cases."""
    signals = scratch.vectors(words) + counters.atomic_fetch_increment() * circuit.signal_count
    per_word, lanes = 64 // width, 64 * words
    input_squares = (circuit.sources + per_word - 1) // per_word
    gates = signals + input_squares * 64 + 1
    outputs = gates + circuit.gate_count
    signals[input_squares * 64] = flow.word(0).broadcast(words)

    def signal(literal: Value) -> Value:
        value: Value = signals[literal >> 1] ^ (flow.word(0) - (literal & 1)).broadcast(words)
        return value

    def word_of(square: Array, lane: Value) -> Array:
        """Locate a lane's values in a square that is not transposed into signals."""
        return (square + (lane & 63)).words() + (lane >> 6)

    with flow.each_shared(counters + 1, (cases + lanes - 1) // lanes) as group:
        first = group * lanes
        used_lanes = (cases - first).at_most(lanes)
        with flow.each(input_squares) as number:
            square = signals + number * 64
            indices = [
                (number * per_word + part).at_most(circuit.sources - 1) for part in range(per_word)
            ]
            with flow.each(used_lanes) as lane:
                values, packed = inputs + (first + lane) * circuit.sources, flow.word(0)
                for part, index in enumerate(indices):
                    packed |= values[index] << part * width
                word_of(square, lane)[0] = packed
            transpose_square(flow, square, 1)
        with flow.each(circuit.gate_count) as index:
            gate = circuit.gates + index * 3
            left, right = signal(gate[1]), signal(gate[2])
            gates[index] = (gate[0] > 0).choose(left ^ right, left & right)
        with flow.each(circuit.results * width) as bit:
            outputs[bit] = signal(circuit.outputs[bit])
        with flow.each((circuit.results + per_word - 1) // per_word) as number:
            square = outputs + number * 64
            transpose_square(flow, square, 1)
            for part in range(per_word):
                index = number * per_word + part
                with flow.when(circuit.results > index), flow.each(used_lanes) as lane:
                    pattern = word_of(square, lane)[0] >> part * width
                    results[(first + lane) * circuit.results + index] = pattern


class Circuit:
    """The part of a `Logic` that computes some values from others, all of one width.

    Args:
        logic: The graph.
        inputs: The node of each input bit, value after value, with the lowest bit first. They must
            include every input node that the outputs depend on.
        outputs: The literal of each output bit, in the same order.
        width: The bits in a value: 8, 16, 32 or 64.
    """

    def __init__(
        self, logic: Logic, inputs: Sequence[int], outputs: Sequence[int], width: int
    ) -> None:
        computed = [node for node in logic.needed(outputs) if node >= logic.first]
        zero = len(inputs) + -len(inputs) % 64
        address_of = {node: address for address, node in enumerate(inputs)}
        address_of |= {node: address for address, node in enumerate([0, *computed], start=zero)}

        def moved(literal: int) -> int:
            return 2 * address_of[literal >> 1] + (literal & 1)

        nodes = (logic.nodes[node] for node in computed)
        gates = [(is_xor, moved(left), moved(right)) for is_xor, left, right in nodes]
        self._width = width
        self._table = _Table(
            sources=len(inputs) // width,
            results=len(outputs) // width,
            gates=Memory.of(np.array(gates, np.uint32)),
            gate_count=len(gates),
            outputs=Memory.of(np.array(list(map(moved, outputs)), np.uint32)),
            signal_count=zero + 1 + len(gates) + len(outputs) + -len(outputs) % 64,
        )

    def evaluate(self, inputs: Patterns, threads: int = 1) -> Patterns:
        """Compute the (cases, output values) from the (cases, input values)."""
        assert inputs.shape[1] == self._table.sources
        assert 8 * inputs.itemsize == self._width
        results = np.empty((len(inputs), self._table.results), inputs.dtype)
        words = _WIDE_WORDS if len(inputs) > 32 * _WIDE_WORDS else 1
        _evaluate.on_threads(
            threads,
            self._table,
            np.ascontiguousarray(inputs),
            results,
            len(inputs),
            np.empty((threads, self._table.signal_count, words), np.uint64),
            np.zeros(2, np.uint64),
            width=self._width,
            words=words,
        )
        return results
