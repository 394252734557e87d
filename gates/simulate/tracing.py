"""The kernel that writes a program to find which outputs flip when one net is inverted.

`cones.py` chooses the nets, which it calls *stems*. A stem's *cone* is the gates downstream of it.
The program is a table of steps for the interpreter in `machine.py`, whose memory has one signal in
each *row*.

The kernel starts by marking a stem as inverted. It then visits the cone's gates in the netlist's
order, using a bit set of pending gates, and writes steps for each. A step reads a changed net from
the cone's own rows, and any other net from the fault-free rows. The last steps XOR each output in
the cone with its fault-free value, which gives that output's *flips*.

Two things keep the programs short and their memory small. First, a net's *location* gives its row
and also says whether that row holds the net's inverse. So no step is needed to invert the stem, or
for a buffer or an inverter. Second, a row is reused as soon as its last reader has run.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.machine import COPY, NOT, XOR

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel

# Entry `4 * truth + 2 * left_inverted + right_inverted` is the truth table that computes `truth`
# from rows that may hold their values inverted.
WITH_INVERSIONS = np.array(
    [
        sum((truth >> (case ^ inverted) & 1) << case for case in range(4))
        for truth in range(16)
        for inverted in range(4)
    ],
    np.uint8,
)


class Graph(NamedTuple, Generic[A]):
    """A netlist as flat arrays."""

    first_step: A  # (nets + 1,): where each gate's steps start in `steps`
    steps: A  # the fault-free program, in which net `n` has row `n`
    first_reader: A  # (nets + 1,): where each net's readers start in `readers`
    readers: A  # the gates that read each net, with one entry for each pin
    fanout: A  # for each net, how many pins and outputs read it
    outputs: A  # the net of each output bit
    with_inversions: A  # the table `WITH_INVERSIONS`


class Scratch(NamedTuple, Generic[A]):
    """The kernel's working memory. `location` and `pending` are restored after each cone."""

    location: A  # for each net, 2 * the row that holds it, plus 1 if the row holds it inverted
    pending: A  # a bit set of the gates whose steps are still to be written
    reads_left: A  # for each row, how many pins and outputs have yet to read it
    free_rows: A  # a stack of the rows that can be reused
    cone: A  # the nets whose location has changed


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
    """Write the steps that invert each stem and compute the flips of the outputs that it reaches.

    Args:
        flow: The kernel that is being written.
        graph: The netlist.
        scratch: Working memory.
        nets: The number of nets. It is also the first row that is free for a cone's nets.
        outputs: The number of output bits.
        stems: The nets to invert, one after another.
        stem_count: The length of `stems`.
        sizes: Receives (stems, 2) counts: each stem's steps, and its rows of flips.
        writing: If this is 0, `sizes` is the only result, and `program` and `bit_of` need room for
            only one entry.
        program: Receives the (steps, 4) program.
        first_flip: The row in which the program leaves the first flips. The others follow it.
        bit_of: Receives the output bit of each row of flips.
    """
    location, pending, reads_left, free_rows, cone = scratch
    # If `writing` is 0, this mask sends every write to entry 0, which avoids a branch.
    index_mask = (writing > 0).choose(-1, 0)
    written, flips = flow.variable(0), flow.variable(0)
    cone_size, free_count, next_row, last_word = (flow.variable(0) for _ in range(4))

    def write_step(target: Value, left: Value, right: Value, truth: Value) -> None:
        """Append a step. `left` and `right` are locations, and `target` is a row."""
        inverted = (left & 1) * 2 + (right & 1)
        step = (target, left >> 1, right >> 1, graph.with_inversions[truth * 4 + inverted])
        for offset, field in enumerate(step):
            program[(written[0] & index_mask) * 4 + offset] = field
        written[0] += 1

    def add_to_cone(net: Value, new_location: Value) -> None:
        """Record where a net's changed value is, and mark the gates that read it as pending."""
        location[net] = new_location
        reads_left[new_location >> 1] += graph.fanout[net]
        cone[cone_size[0]] = net
        cone_size[0] += 1
        with flow.each_in_group(graph.first_reader, net) as index:
            reader = graph.readers[index]
            pending[reader >> 6] |= flow.word(1) << (reader & 63)
            last_word[0] = (reader >> 6 > last_word[0]).choose(reader >> 6, last_word[0])

    def release(net: Value) -> None:
        """Count one read of a net. After the last read, free its row if the cone owns that row."""
        row = location[net] >> 1
        reads_left[row] -= 1
        with flow.when((row >= nets) & reads_left[row].equals(0)):
            free_rows[free_count[0]] = row
            free_count[0] += 1

    def write_gate(gate: Value) -> None:
        first = graph.steps + graph.first_step[gate] * 4
        unary = first[3].equals(COPY) | first[3].equals(NOT)
        # A buffer or an inverter shares its input's row. The low bit of its truth table is set
        # for NOT and clear for COPY.
        with flow.when(unary):
            add_to_cone(gate, location[first[1]] ^ (first[3] & 1))
            release(first[1])
        with flow.when(~unary):
            with flow.when(free_count[0].equals(0)):
                free_rows[0], reads_left[next_row[0]], free_count[0] = next_row[0], 0, 1
                next_row[0] += 1
            free_count[0] -= 1
            row = free_rows[free_count[0]]
            add_to_cone(gate, row * 2)
            with flow.each_in_group(graph.first_step, gate) as index:
                step = graph.steps + index * 4
                write_step(row, location[step[1]], location[step[2]], step[3])
                release(step[2])
            release(first[1])

    with flow.each(stem_count) as stem_index:
        stem, steps_before, flips_before = stems[stem_index], written[0], flips[0]
        cone_size[0], free_count[0], next_row[0], last_word[0] = 0, 0, nets, 0
        add_to_cone(stem, stem * 2 + 1)
        word = flow.variable(stem >> 6)
        with flow.repeat_while(lambda: last_word[0] >= word[0]):
            with flow.repeat_while(lambda: pending[word[0]] > 0):
                bits = pending[word[0]]
                pending[word[0]] = bits & (bits - 1)
                write_gate(word[0] * 64 + bits.trailing_zeros())
            word[0] += 1
        with flow.each(outputs) as bit:
            net = graph.outputs[bit]
            with flow.when(~location[net].equals(net * 2)):
                write_step(first_flip + flips[0], location[net], net * 2, flow.word(XOR))
                bit_of[flips[0] & index_mask] = bit
                flips[0] += 1
        with flow.each(cone_size[0]) as index:
            location[cone[index]] = cone[index] * 2
        sizes[stem_index * 2], sizes[stem_index * 2 + 1] = (
            written[0] - steps_before,
            flips[0] - flips_before,
        )
