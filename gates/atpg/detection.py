"""A fault simulator that only asks whether a vector detects a fault, and stops as soon as it knows.

The search simulates the same few hard faults on millions of vectors. Such a fault is seldom
excited, and its effect soon dies, so this simulator is driven by events: it skips a stem that no
fault inverts, and evaluates only the nodes that read a changed one. The engine in `gates/simulate/`
computes every output of every cone instead, as signatures need, and checks the final vectors.

Vectors are simulated `LANES` at a time, as *planes*: a row of bits for each signal, in which each
position (a *lane*) belongs to one vector. `circuit.py` explains nodes, literals and stems.
"""

from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.atpg.circuit import A, Circuit, Indices, Nodes, Sites
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import Bits, Words, to_bytes
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.transpose import packed_to_planes

WORDS = 8  # in a plane
LANES = 64 * WORDS


class _Memory(NamedTuple, Generic[A]):
    """The kernel's working memory. All but `good` is zero between stems."""

    good: A  # a plane for each node: its fault-free values
    changed: A  # a plane for each node: the lanes in which the stem's inversion changes it
    pending: A  # a bit set of the nodes that are still to be evaluated
    touched: A  # the nodes that have changed, in rising order


class Outcome(NamedTuple, Generic[A]):
    """What became of some faults on one block of vectors.

    Attributes:
        reach: For each fault, the last node that it changed in any lane. That is 0 if it never
            inverted its stem, and the number of nodes if it was detected.
        lanes: (faults, WORDS) planes, which mark the vectors on which each fault got that far.
    """

    reach: A
    lanes: A


@Kernel
def _simulate(
    flow: Flow,
    nodes: Nodes[Array],
    count: Value,
    inputs: Value,
    memory: _Memory[Array],
    sites: Sites[Array],
    faults: Array,
    fault_count: Value,
    outcome: Outcome[Array],
) -> None:
    """Simulate the vectors in the input rows of `memory.good`. Faults of one stem share work."""
    good, changed, lanes = (
        array.vectors(WORDS) for array in (memory.good, memory.changed, outcome.lanes)
    )
    pending, touched = memory.pending, memory.touched

    def everywhere(bit: Value) -> Value:
        return (flow.word(0) - bit).broadcast(WORDS)

    def value(literal: Value) -> Value:
        return good[literal >> 1] ^ everywhere(literal & 1)

    def combine(node: Value, left: Value, right: Value) -> Value:
        return left & right ^ (left | right) & everywhere(nodes.is_xor[node])

    with flow.each(count, start=inputs + 1) as node:
        good[node] = combine(node, value(nodes.left[node]), value(nodes.right[node]))

    first, end, size, last_word = (flow.variable(0) for _ in range(4))
    inverted, detected = flow.variable(0, WORDS), flow.variable(0, WORDS)

    def stem_at(position: Value) -> Value:
        return nodes.stem[sites.node[faults[position.at_most(fault_count - 1)]]]

    def record(node: Value, difference: Value) -> None:
        changed[node], touched[size[0]] = difference, node
        size[0] += 1
        detected[0] |= difference & everywhere(nodes.observed[node])
        with flow.each_in_group(nodes.first_reader, node) as index:
            reader = nodes.readers[index]
            pending[reader >> 6] |= flow.word(1) << (reader & 63)
            last_word[0] = (reader >> 6 > last_word[0]).choose(reader >> 6, last_word[0])

    def excite(stem: Value) -> None:
        """Find the lanes in which each of the next faults inverts this stem, and all of them."""
        inverted[0] = 0
        with flow.repeat_while(lambda: (fault_count > end[0]) & stem_at(end[0]).equals(stem)):
            fault = faults[end[0]]
            excited = value(sites.excited[fault]) & value(sites.launched[fault])
            active = flow.variable(excited & value(sites.passed[fault]), WORDS)
            node = flow.variable(sites.node[fault])
            with flow.repeat_while(lambda: stem > node[0]):
                active[0] &= value(nodes.side[node[0]])
                node[0] = nodes.readers[nodes.first_reader[node[0]]]
            lanes[end[0]], outcome.reach[end[0]] = active[0], 0
            inverted[0] |= active[0]
            end[0] += 1

    def propagate(stem: Value) -> None:
        detected[0], size[0], last_word[0] = 0, 0, 0
        record(stem, inverted[0])
        word = flow.variable(stem >> 6)
        with flow.repeat_while(lambda: last_word[0] >= word[0]):
            with flow.repeat_while(lambda: pending[word[0]] > 0):
                bits = pending[word[0]]
                pending[word[0]] = bits & (bits - 1)
                node = word[0] * 64 + bits.trailing_zeros()
                left, right = (
                    value(literal) ^ changed[literal >> 1]
                    for literal in (nodes.left[node], nodes.right[node])
                )
                # A lane that has reached an output need not be followed further.
                difference = (combine(node, left, right) ^ good[node]) & ~detected[0]
                with flow.when(difference.any()):
                    record(node, difference)
            word[0] += 1

    def report(position: Value) -> None:
        active = lanes[position]
        is_detected = (active & detected[0]).any()
        with flow.when(is_detected):
            lanes[position], outcome.reach[position] = active & detected[0], count
        with flow.when(~is_detected & active.any()):
            index = flow.variable(size[0] - 1)
            with flow.repeat_while(lambda: ~(changed[touched[index[0]]] & active).any()):
                index[0] -= 1
            node = touched[index[0]]
            lanes[position], outcome.reach[position] = changed[node] & active, node

    with flow.repeat_while(lambda: fault_count > end[0]):
        first[0] = end[0]
        stem = stem_at(first[0])
        excite(stem)
        with flow.when(inverted[0].any()):
            propagate(stem)
            with flow.each(end[0], start=first[0]) as position:
                report(position)
            with flow.each(size[0]) as index:
                changed[touched[index]] = 0


class Detector:
    """Simulates faults of one circuit, for use by one thread.

    Args:
        circuit: The circuit.
        sites: All faults that will be simulated. It is fastest if they are sorted by their stems.
    """

    def __init__(self, circuit: Circuit, sites: Sites[Indices]) -> None:
        self.circuit = circuit
        self._nodes = Nodes(*(array.astype(np.int32) for array in circuit.nodes))
        self._sites = Sites(*(array.astype(np.int32) for array in sites))
        self._memory: _Memory[NDArray[np.integer]] = _Memory(
            good=new_rows(len(circuit), words=WORDS),
            changed=new_rows(len(circuit), words=WORDS),
            pending=np.zeros(len(circuit) // 64 + 1, np.uint64),
            touched=np.zeros(len(circuit), np.int32),
        )

    def run(self, planes: Words, faults: Indices) -> tuple[Indices, Words]:
        """Simulate (input bits, WORDS) planes under the faults that have these indices.

        Returns:
            The fields of an `Outcome`.
        """
        inputs = self.circuit.inputs
        self._memory.good[1 : 1 + inputs] = planes
        reach, lanes = np.empty(len(faults), np.int64), np.empty((len(faults), WORDS), np.uint64)
        _simulate(
            self._nodes,
            len(self.circuit),
            inputs,
            self._memory,
            self._sites,
            np.ascontiguousarray(faults),
            len(faults),
            Outcome(reach, lanes),
        )
        return reach, lanes


def as_planes(vectors: Bits) -> Words:
    """Convert up to LANES vectors to planes. If there are fewer, they repeat to fill the lanes."""
    packed = to_bytes(vectors)[np.arange(LANES) % len(vectors)]
    return packed_to_planes(packed, vectors.shape[1])[:, :WORDS]


def vectors_in(planes: Words, lanes: Indices) -> Bits:
    """Return the (lanes, width) bits that some lanes of (width, WORDS) planes hold."""
    shifted = planes.view(np.uint8)[:, lanes >> 3] >> (lanes & 7).astype(np.uint8)
    return (shifted & 1).T.astype(np.uint8)


def first_lanes(planes: Words) -> Indices:
    """Return the first lane that is set in each plane. No plane may be empty."""
    word = (planes != 0).argmax(axis=1)
    bits = planes[np.arange(len(planes)), word]
    lanes: Indices = 64 * word + np.bitwise_count(~bits & (bits - np.uint64(1)))
    return lanes
