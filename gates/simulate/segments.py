"""One run of a clocked netlist, without a fault or with one, simulated many cycles at a time.

Each cycle depends on the one before, so a single run seems to leave all lanes but one idle. But
most designs soon forget their state: a pipeline drains, and an accumulator is cleared. So the
cycles are cut into *segments* of 64, and each of a word's 64 lanes runs one segment from a guessed
state. Then each runs again from the state in which the segment before it ended, until no segment's
first state changes. The result is then exact, because the first segment's state was never a guess.

Each round settles at least one more segment. So a design that never forgets, such as a counter,
costs as much as running its cycles one by one, and no more.
"""

import os
import tempfile
import weakref

import numpy as np

from stuckat.gates.netlist.faults import Fault
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words
from stuckat.gates.simulate.effects import HAS_MEMORY
from stuckat.gates.simulate.machine import AND, XOR, Machine, Program, Step, as_program
from stuckat.gates.simulate.steps import Changes, Indices, StepTable
from stuckat.gates.simulate.stimulus import Block, Stimulus
from stuckat.gates.simulate.transpose import transpose_words

SPAN = 64 * 64  # the most cycles that are simulated together: 64 segments of 64
_ONE = np.uint64(1)
_ACTING_ROW = 0  # marks the cycles in which the fault acts


def _transposed(words: Words) -> Words:
    """Copy (up to 64, n) words to (64, n), with bit `j` of row `i` as bit `i` of row `j`."""
    count, size = words.shape
    padded = np.zeros((1, 64, size + -size % 8), np.uint64)
    padded[0, :count, :size] = words
    return transpose_words(padded)[0, :, :size]


def _with_changes(
    program: Program, positions: Indices, changes: Changes, spare: int, armed_rows: Indices
) -> Program:
    """After each faulty step, add the steps that apply its change, using the row `spare`."""
    added: list[Step] = []
    for position, inverting, arming, armed in zip(
        positions, changes.inverting, changes.arming, armed_rows, strict=True
    ):
        target, left, right, _ = program[position]
        added += [
            (spare, left, right, inverting),
            (spare, spare, _ACTING_ROW, AND),
            (spare, spare, armed, AND),
            (armed, left, right, arming),
            (target, target, spare, XOR),
        ]
    places = np.repeat(positions + 1, len(added) // len(positions))
    return np.insert(program, places, as_program(added), axis=0)


class SegmentedRun:
    """A run that starts with every flip-flop at 0, and goes on with each call of `advance`.

    Args:
        table: The netlist's steps.
        recorded: The steps whose values `advance` returns.
        fault: The fault in the netlist, if there is one.
    """

    def __init__(self, table: StepTable, recorded: Indices, fault: Fault | None = None) -> None:
        inputs, flip_flops = len(table.ports), len(table.states)
        part = table.part(np.arange(inputs, len(table)), np.append(table.next_states, recorded))
        assert np.array_equal(part.given, table.ports)
        # The part's own rows move up by one, to make room for `_ACTING_ROW`.
        program, kept, rows = (
            part.program + np.array([1, 1, 1, 0]),
            part.kept_rows + 1,
            part.rows + 1,
        )
        armed_rows = np.arange(0)
        self._state: Words = np.zeros(flip_flops, np.uint64)  # each flip-flop's value, 0 or 1
        if fault is not None:
            # Whether each change is armed is state too, and is guessed along with the rest.
            changes = table.faulty_steps([fault])
            armed_rows = rows + 1 + np.arange(len(changes.steps))
            program = _with_changes(program, changes.steps - inputs, changes, rows, armed_rows)
            is_armed = np.full(len(armed_rows), not HAS_MEMORY[fault.type], np.uint64)
            self._state = np.append(is_armed, self._state)
        kept = np.append(armed_rows, kept)
        self._machine = Machine(program, rows + 1 + len(armed_rows), kept, words=1)
        self._state_rows = kept[: len(self._state)]

    def advance(self, planes: Words, acting: Words, cycles: int) -> Words:
        """Run the next cycles, of which there may be from 1 to `SPAN`.

        Args:
            planes: (input bits, words) planes with a lane for each cycle.
            acting: (1, words): the plane of the cycles in which the fault acts.
            cycles: How many of the lanes to run.

        Returns:
            The (recorded steps, 64) planes. Lanes past the last cycle may hold anything.
        """
        planes = np.vstack([acting, planes])
        last_segment, last_cycle = divmod(cycles - 1, 64)
        # From here on, a row is a cycle within the segments, and a word's bit is a segment.
        inputs = np.ascontiguousarray(_transposed(planes.T)[:cycles, :, np.newaxis])
        in_use = ALL_LANES >> np.uint64(63 - last_segment)
        flip_flops, starts = len(self._state), self._state * in_use
        while True:
            self._machine.memory[self._state_rows, 0] = starts
            values = self._machine.run(inputs)[..., 0]
            ends = values[-1, :flip_flops]
            guessed, starts = starts, (ends << _ONE | self._state) & in_use
            if np.array_equal(guessed, starts):
                self._state = values[last_cycle, :flip_flops] >> np.uint64(last_segment) & _ONE
                return np.ascontiguousarray(_transposed(values[:, flip_flops:]).T)


class FaultFreeRun:
    """The state of a healthy netlist in every cycle of a stimulus.

    The states are kept in a temporary file, so memory does not grow with the number of cycles. Any
    number of threads and forked processes may read them.

    Attributes:
        stimulus: The input vectors.
    """

    def __init__(self, table: StepTable, stimulus: Stimulus) -> None:
        self.stimulus = stimulus
        self._block_bytes = len(table.states) * BLOCK // 8
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        run = SegmentedRun(table, table.states)
        # With a writer of its own, a full disk is reported here, and not again by the finalizer.
        with open(self._file.fileno(), "wb", closefd=False) as writer:
            for span in stimulus.blocks(SPAN):
                states = run.advance(span.planes, np.zeros_like(span.planes[:1]), span.vectors)
                for word in range(0, span.planes.shape[1], WORDS):
                    writer.write(states[:, word : word + WORDS].tobytes())

    def sources(self, block: Block, chosen: Indices) -> Words:
        """Return the planes of some inputs and flip-flops, for one block of the stimulus.

        `chosen` holds rising indices into `StepTable.sources`.
        """
        offset = block.start // BLOCK * self._block_bytes
        data = os.pread(self._file.fileno(), self._block_bytes, offset)
        states, is_input = np.frombuffer(data, np.uint64).reshape(-1, WORDS), chosen < block.width
        return np.vstack([block.planes[chosen[is_input]], states[chosen[~is_input] - block.width]])
