"""The kernel that writes, for each stem, a program for the gates that come after it."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.machine import COPY, NOT, XOR

A = TypeVar("A")

# For a truth table, and whether its left and right rows hold inverted values: the table to use.
WITH_INVERSIONS = np.array(
    [
        sum((truth >> (case ^ inverted) & 1) << case for case in range(4))
        for truth in range(16)
        for inverted in range(4)
    ],
    np.uint8,
)


class Graph(NamedTuple, Generic[A]):
    """A netlist. Each `first_` array says where each gate's part of the next array starts."""

    first_step: A
    steps: A  # the fault-free program, in which net `n` has row `n`
    first_reader: A
    readers: A
    fanout: A
    outputs: A  # their nets
    with_inversions: A


class Scratch(NamedTuple, Generic[A]):
    """Tracing leaves the first two as it found them."""

    place: A  # for each net, twice the row with its value, plus 1 if that is inverted
    pending: A  # a bit for each gate that is still to be written
    holds: A  # for each row, how many pins and outputs have yet to read it
    free: A  # a stack of rows
    cone: A  # the nets whose place has changed


@Kernel
def trace_cones(
    flow: Flow,
    graph: Graph[Array],
    scratch: Scratch[Array],
    nets: Value,
    outputs: Value,
    stems: Array,
    stem_count: Value,
    sizes: Array,
    writing: Value,
    program: Array,
    first_flip: Value,
    bit_of: Array,
) -> None:
    """Write the steps that invert each stem, and leave the changes of the outputs that it reaches
    in rows from `first_flip` on. Rows from `nets` on are taken as needed, and soon reused.

    `sizes` gets each stem's count of steps and of flips. Unless `writing`, that is the only result,
    and `program` and `bit_of` need room for one entry.
    """
    place, pending, holds, free, cone = scratch
    keep = (writing > 0).choose(-1, 0)
    written, flips = flow.variable(0), flow.variable(0)
    cone_size, stacked, fresh, last_word = (flow.variable(0) for _ in range(4))

    def write(target: Value, left: Value, right: Value, truth: Value) -> None:
        inverted = (left & 1) * 2 + (right & 1)
        step = (target, left >> 1, right >> 1, graph.with_inversions[truth * 4 + inverted])
        for at, field in enumerate(step):
            program[(written[0] & keep) * 4 + at] = field
        written[0] += 1

    def enter(net: Value, where: Value) -> None:
        place[net] = where
        holds[where >> 1] += graph.fanout[net]
        cone[cone_size[0]] = net
        cone_size[0] += 1
        with flow.each_of(graph.first_reader, net) as index:
            reader = graph.readers[index]
            pending[reader >> 6] |= flow.word(1) << (reader & 63)
            last_word[0] = (reader >> 6 > last_word[0]).choose(reader >> 6, last_word[0])

    def release(net: Value) -> None:
        row = place[net] >> 1
        holds[row] -= 1
        with flow.when((row >= nets) & holds[row].equals(0)):
            free[stacked[0]] = row
            stacked[0] += 1

    def write_gate(gate: Value) -> None:
        first = graph.steps + graph.first_step[gate] * 4
        unary = first[3].equals(COPY) | first[3].equals(NOT)
        with flow.when(unary):  # a buffer or an inverter costs no step
            enter(gate, place[first[1]] ^ (first[3] & 1))
            release(first[1])
        with flow.when(~unary):
            with flow.when(stacked[0].equals(0)):
                free[0], holds[fresh[0]], stacked[0] = fresh[0], 0, 1
                fresh[0] += 1
            stacked[0] -= 1
            row = free[stacked[0]]
            enter(gate, row * 2)
            with flow.each_of(graph.first_step, gate) as index:
                step = graph.steps + index * 4
                write(row, place[step[1]], place[step[2]], step[3])
                release(step[2])
            release(first[1])

    with flow.each(stem_count) as turn:
        stem, steps_before, flips_before = stems[turn], written[0], flips[0]
        cone_size[0], stacked[0], fresh[0], last_word[0] = 0, 0, nets, 0
        enter(stem, stem * 2 + 1)
        word = flow.variable(stem >> 6)
        with flow.repeat_while(lambda: last_word[0] >= word[0]):
            with flow.repeat_while(lambda: pending[word[0]] > 0):
                bits = pending[word[0]]
                pending[word[0]] = bits & (bits - 1)
                write_gate(word[0] * 64 + bits.trailing_zeros())
            word[0] += 1
        with flow.each(outputs) as bit:
            net = graph.outputs[bit]
            with flow.when(~place[net].equals(net * 2)):
                write(first_flip + flips[0], place[net], net * 2, flow.word(XOR))
                bit_of[flips[0] & keep] = bit
                flips[0] += 1
        with flow.each(cone_size[0]) as index:
            place[cone[index]] = cone[index] * 2
        sizes[turn * 2], sizes[turn * 2 + 1] = written[0] - steps_before, flips[0] - flips_before
