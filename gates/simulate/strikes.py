"""Simulate a batch of strikes in a netlist that has a clock, for only as long as an error lives.

A *strike* inverts one net in one cycle, and each has a lane of its own (see `batch.py`). Until the
first strike, and from whenever no lane's state is wrong until the next, the batch equals the
fault-free run. Those cycles are skipped, and the state is then loaded from that run.

Most strikes change few outputs or none. So the responses have a plane only for those pairs of a
strike and an output bit that are wrong somewhere in the block.
"""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.batch import SLICE, BatchProgram, Cone, run_cycle
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.grouping import LANE_STEP
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.segments import FaultFreeRun
from stuckat.gates.simulate.steps import Indices
from stuckat.gates.simulate.transpose import transpose_square

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel

# Errors are transposed 64 cycles at a time. One more line keeps those of a cycle from competing for
# the same place in the cache.
_HISTORY = 64 + 1


class _Errors(NamedTuple, Generic[A, V]):
    """What is wrong in each lane. A *signal* is one of the cone's outputs, or, last, its state."""

    state_count: V
    state_rows: A
    reported: A  # for each flip-flop, all ones if it counts as state of the design, and otherwise 0
    alive: A  # one word, which is 1 while some lane has a wrong flip-flop
    history: A  # (signals, slices, _HISTORY) slices, which are 0 between calls of the kernel
    plane_of: A  # (lanes, signals): the plane of the cycles in which it is wrong, or 0 for none
    planes: A  # They are taken in turn from 1 on, and need not be cleared first.


def _compare(
    flow: Flow,
    cone: Cone[Array, Value],
    errors: _Errors[Array, Value],
    healthy: tuple[Array, Value],
    words: int,
) -> None:
    """Emit code that notes a cycle's errors, given the healthy outputs and next states."""
    (values, bit), rows = healthy, cone.memory.vectors(words)

    def wrong(row: Value, value: Value) -> Value:
        return rows[row] ^ (flow.word(0) - (values[value] >> bit & 1)).broadcast(words)

    def record(signal: Value, lanes: Array) -> None:
        for part in range(words // SLICE):
            line = (signal * (words // SLICE) + part) * _HISTORY + bit
            errors.history.vectors(SLICE)[line] = lanes.vectors(SLICE)[part]

    with flow.each(cone.output_count) as output:
        record(output, flow.variable(wrong(cone.output_rows[output], output), words))
    anywhere, reported = flow.variable(0, words), flow.variable(0, words)
    with flow.each(errors.state_count) as index:
        lanes = wrong(errors.state_rows[index], cone.output_count + index)
        anywhere[0] |= lanes
        reported[0] |= lanes & errors.reported[index].broadcast(words)
    record(cone.output_count, reported)
    errors.alive[0] = anywhere[0].any().choose(1, 0)


def _write_planes(
    flow: Flow, errors: _Errors[Array, Value], signals: Value, word: Value, used: Array, slices: int
) -> None:
    """Emit code that moves the history into one word of the planes, of which `used` are taken."""
    with flow.each(signals) as signal, flow.each(slices) as part:
        lines = errors.history.vectors(SLICE) + (signal * slices + part) * _HISTORY
        seen = flow.variable(0, SLICE)
        with flow.each(64) as line:
            seen[0] |= lines[line]
        with flow.when(seen[0].any()):
            transpose_square(flow, lines, 1)
            with flow.each(64) as line:
                with flow.each_set_bit(lines[line].nonzero_words()) as square:
                    lane = part * LANE_STEP + square * 64 + line
                    plane = errors.plane_of + (lane * signals + signal)
                    with flow.when(plane[0].equals(0)):
                        used[0] += 1
                        plane[0] = used[0]
                        errors.planes.vectors(WORDS)[used[0]] = 0
                    errors.planes[plane[0] * WORDS + word] = (lines + line).words()[square]
                lines[line] = 0


@Kernel
def _run_block(
    flow: Flow,
    cone: Cone[Array, Value],
    errors: _Errors[Array, Value],
    given: Array,
    width: Value,
    first_patch: Array,
    cycles: Value,
    *,
    words: int,
) -> None:
    """Run those of a block's cycles that have a strike or begin with a wrong state.

    `given` has the `width` values of `BatchProgram.fault_free`, and `first_patch` has the offset of
    each cycle's patches, and then their end.
    """
    used = flow.variable(0)
    with flow.each((cycles + 63) >> 6) as word:
        values, has_run = given + word * width, flow.variable(0)
        states = values + (width - errors.state_count)
        outputs = values + (width - errors.state_count * 2 - cone.output_count)
        with flow.each((cycles - word * 64).at_most(64)) as bit:
            first, stop = first_patch[word * 64 + bit], first_patch[word * 64 + bit + 1]
            with flow.when((stop > first) | (errors.alive[0] > 0)):
                with flow.when(errors.alive[0].equals(0)), flow.each(errors.state_count) as index:
                    state = flow.word(0) - (states[index] >> bit & 1)
                    cone.memory.vectors(words)[errors.state_rows[index]] = state.broadcast(words)
                run_cycle(flow, cone, (values, bit), (first, stop), words=words)
                _compare(flow, cone, errors, (outputs, bit), words)
                has_run[0] = 1
        with flow.when(has_run[0] > 0):
            _write_planes(flow, errors, cone.output_count + 1, word, used, words // SLICE)


def strike_responses(
    program: BatchProgram, cycles: Indices, run: FaultFreeRun, is_reported: NDArray[np.bool_]
) -> Iterator[Responses]:
    """Yield the responses to the blocks that have a strike, or begin with a wrong state.

    Args:
        program: The program for the strikes' sites, with its states.
        cycles: The cycle of each strike.
        run: The fault-free run, and its stimulus.
        is_reported: For each flip-flop of the table, whether `Responses.in_state` covers it.
    """
    (cone, patch_cycles), strikes, signals = (
        program.cone(cycles),
        len(cycles),
        len(program.bits) + 1,
    )
    errors: _Errors[Any, int] = _Errors(
        state_count=len(program.state_rows),
        state_rows=program.state_rows,
        reported=ALL_LANES * is_reported[program.flip_flops],
        alive=np.zeros(1, np.uint64),
        history=new_rows(signals, program.slices, _HISTORY, words=SLICE),
        plane_of=np.empty((strikes, signals), np.int32),
        planes=np.empty((strikes * signals + 1, WORDS), np.uint64),
    )
    errors.planes[0], start = 0, 0
    while True:
        if not errors.alive[0]:
            later = patch_cycles[patch_cycles >= start]
            start = int(later[0]) // BLOCK * BLOCK if len(later) else run.stimulus.vectors
        if start >= run.stimulus.vectors:
            return
        block = run.stimulus.block(start)
        values, golden = program.fault_free(run, block)
        first_patch = patch_cycles.searchsorted(start + np.arange(block.vectors + 1))
        errors.plane_of[:] = 0
        _run_block(
            cone,
            errors,
            values,
            values.shape[1],
            first_patch,
            block.vectors,
            words=cone.memory.shape[1],
        )
        lanes, outputs = np.nonzero(errors.plane_of[:, :-1])
        yield Responses(
            block=block,
            golden=golden,
            first_flip=lanes.searchsorted(np.arange(strikes + 1)),
            flips=errors.planes[errors.plane_of[lanes, outputs]],
            bit_of=program.bits[outputs],
            first_fault=np.arange(strikes + 1),
            active=np.full((strikes, WORDS), ALL_LANES),
            in_state=errors.planes[errors.plane_of[:, -1]],
        )
        start += BLOCK
