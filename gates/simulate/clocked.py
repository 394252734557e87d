"""Fault simulation with a clock, in which a batch of faults runs only the logic it can disturb.

Each cycle depends on the one before, so here a *lane* (one bit position of a row of memory) holds a
fault, and not a vector. `grouping.py` chooses faults that disturb the same steps, which are the
batch's *cone*. Everything outside the cone has its fault-free value in all lanes. For each block of
cycles, a batch does three things:

1. It computes the fault-free values that the cone reads, and the fault-free outputs. The states
   come from a run that all batches share (`segments.py`), so the block's cycles are independent,
   and one pass with a lane for each cycle computes them all.
2. It runs the cone cycle by cycle. A step that reads a fault-free value is pointed at a row of
   zeros or a row of ones, as that cycle needs. After a faulty step, a *patch* corrects the lanes of
   its faults.
3. It transposes the outputs within the cone, so that a lane is a cycle, as `Responses` needs.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.fault_models import STUCK_AT
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.grouping import LANE_STEP, group_by_cone
from stuckat.gates.simulate.machine import TERMS, Machine, new_rows, polynomial, run_step
from stuckat.gates.simulate.segments import FaultFreeRun
from stuckat.gates.simulate.steps import Indices, StepTable
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import transpose_square

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel

# The responses to one block take a plane for each pair of a fault and an output bit in the cone.
# Batches are sized to need about this many planes at most, which is 256 MiB.
_MAX_RESPONSE_PLANES = 1 << 20
# A *slice* is the 8 words of a row that hold `LANE_STEP` lanes, and fills one cache line.
_SLICE = LANE_STEP // 64
# The outputs of this many cycles are transposed together, so that whole cache lines are written.
_STRETCH = 512
# Each slice of each output has a history of that many cycles. The histories are one line longer, or
# else the lines of one cycle would all compete for the same place in the cache.
_HISTORY = _STRETCH + 1
_WORD_MASKS = np.eye(_SLICE, dtype=np.uint64) * ALL_LANES  # slices that each select one word


class _Cone(NamedTuple, Generic[A, V]):
    """A batch's program and its memory."""

    program: A  # (steps, 4), as in `machine.py`
    memory: A  # (rows, words)
    zeros: V  # a row of zeros, which a row of ones follows
    read_count: V
    reads: A  # (read_count, 2): an operand's index in `program`, and the fault-free value it reads
    patch_count: V
    # (patch_count, 6), by rising step: the step, a word of its target, and the four terms of the
    # polynomial that is added to that word. The last patch is on the last step.
    patches: A
    output_count: V
    output_rows: A
    history: A  # (output_count, slices, _HISTORY) slices
    terms: A  # the table `TERMS`
    word_masks: A  # the table `_WORD_MASKS`


@Kernel
def _run_cycles(
    flow: Flow, cone: _Cone[Array, Value], given: Array, width: Value, cycles: Value, *, words: int
) -> None:
    """Run up to `_STRETCH` cycles, and leave the outputs in the cone's history.

    `given` has the shape (groups of 64 cycles, `width` fault-free values), with a bit for a cycle.
    """
    slices, memory = words // _SLICE, cone.memory.vectors(_SLICE)
    with flow.each(cycles) as cycle:
        values = given + (cycle >> 6) * width
        with flow.each(cone.read_count) as index:
            read = cone.reads + index * 2
            cone.program[read[0]] = cone.zeros + (values[read[1]] >> (cycle & 63) & 1)
        done = flow.variable(0)
        with flow.each(cone.patch_count) as index:
            patch = cone.patches + index * 6
            step, word = cone.program + patch[0] * 4, patch[1]
            with flow.each(patch[0] + 1, start=done[0]) as number:
                run_step(cone.program + number * 4, cone.memory, cone.terms, words)
            done[0] = patch[0] + 1
            target, left, right = (memory + step[n] * slices + word // _SLICE for n in range(3))
            terms = [patch[2 + n].broadcast(_SLICE) for n in range(4)]
            mask = cone.word_masks.vectors(_SLICE)[word % _SLICE]
            target[0] ^= polynomial(terms, left[0], right[0]) & mask
        with flow.each(cone.output_count) as output:
            row = memory + cone.output_rows[output] * slices
            for part in range(slices):
                cone.history.vectors(_SLICE)[(output * slices + part) * _HISTORY + cycle] = row[
                    part
                ]


@Kernel
def _write_flips(
    flow: Flow, history: Array, outputs: Value, faults: Value, golden: Array, flips: Array
) -> None:
    """Transpose a cone's history, and XOR it with the fault-free outputs.

    `golden` is (outputs, WORDS) and `flips` is (faults, outputs, WORDS). Each is passed from the
    word at which the history's cycles start.
    """
    slices = (faults + (LANE_STEP - 1)) // LANE_STEP
    with flow.each(outputs) as output, flow.each(slices) as part:
        lines = history + (output * slices + part) * (_HISTORY * _SLICE)
        with flow.each(_STRETCH // 64) as square:
            transpose_square(flow, lines.vectors(_SLICE) + square * 64, 1)
        healthy = [golden[output * WORDS + word] for word in range(_STRETCH // 64)]
        with flow.each((faults - part * LANE_STEP).at_most(LANE_STEP)) as lane:
            source = lines + (lane & 63) * _SLICE + (lane >> 6)
            target = flips + ((part * LANE_STEP + lane) * outputs + output) * WORDS
            for word, expected in enumerate(healthy):
                target[word] = source[word * 64 * _SLICE] ^ expected


def _patches(lanes: Indices, positions: Indices, changes: Indices, steps: int) -> Words:
    """Build the patches of a program of `steps` steps, as `_Cone.patches` describes them.

    Lane `lanes[k]` has a fault in step `positions[k]`, whose truth table differs from the healthy
    one by `changes[k]`. Faults that share a step and a word share a patch.
    """
    keys = np.append(positions * WORDS + lanes // 64, (steps - 1) * WORDS)
    keys, patch_of = np.unique(keys, return_inverse=True)
    terms = np.zeros((len(keys), 4), np.uint64)
    lane_bits = 1 << (lanes % 64).astype(np.uint64)
    np.bitwise_or.at(terms, patch_of[:-1], TERMS[changes] & lane_bits[:, np.newaxis])
    return np.column_stack([*np.divmod(keys.astype(np.uint64), WORDS), terms])


class ClockedSimulator:
    """Simulates batches of faults in a netlist that has a clock, as `Engine` describes.

    Attributes:
        table: The netlist's steps.
    """

    def __init__(self, table: StepTable) -> None:
        self.table = table
        self._fault_free: FaultFreeRun | None = None

    def fault_free_run(self, stimulus: Stimulus) -> FaultFreeRun:
        """Return the fault-free run on a stimulus. The one for the latest stimulus is kept."""
        run = self._fault_free
        if run is None or run.stimulus is not stimulus:
            run = self._fault_free = FaultFreeRun(self.table, stimulus)
        return run

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        if not faults:
            return []
        # A wider batch costs less per fault, but narrower ones may be needed to give every core a
        # batch, or to save memory.
        for_cores = math.ceil(len(faults) / jobs / LANE_STEP)
        for_memory = max(_MAX_RESPONSE_PLANES // len(self.table.outputs) // LANE_STEP, 1)
        most = min(for_cores * LANE_STEP, for_memory * LANE_STEP, BLOCK)
        owners, steps, *_ = self.table.faulty_steps(faults)
        batches = group_by_cone(self.table, steps[owners.searchsorted(range(len(faults)))], most)
        return [[faults[index] for index in batch.tolist()] for batch in batches]

    def _cone(self, batch: Sequence[Fault]) -> tuple[_Cone[Any, int], Indices, Indices]:
        """Build a batch's program, with fault `k` in lane `k`.

        Returns:
            The program, the steps whose fault-free values it reads, and the output bits in it.
        """
        table, slices = self.table, -(-len(batch) // LANE_STEP)
        assert all(fault.model is STUCK_AT for fault in batch)
        lanes, faulty, changes, _ = table.faulty_steps(batch)
        steps = table.cone(faulty)
        outputs = steps[(steps >= table.outputs[0]) & (steps <= table.outputs[-1])]
        part = table.part(steps, outputs)
        memory = new_rows(part.rows + 2, words=slices * _SLICE)
        memory[-1] = ALL_LANES
        step, side = np.nonzero(part.program[:, 1:3] < len(part.given))
        operands = 4 * step + 1 + side
        patches = _patches(lanes, steps.searchsorted(faulty), changes, len(steps))
        cone = _Cone(
            program=part.program,
            memory=memory,
            zeros=part.rows,
            read_count=len(operands),
            reads=np.column_stack([operands, part.program.ravel()[operands]]).astype(np.int32),
            patch_count=len(patches),
            patches=patches,
            output_count=len(outputs),
            output_rows=part.kept_rows,
            history=new_rows(len(outputs), slices, _HISTORY, words=_SLICE),
            terms=TERMS,
            word_masks=_WORD_MASKS,
        )
        return cone, part.given, outputs - table.outputs[0]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        table, fault_free = self.table, self.fault_free_run(stimulus)
        cone, given, bits = self._cone(batch)
        wanted = np.append(given, table.outputs)
        part = table.part(table.needed_for(wanted), wanted)
        healthy = Machine(part.program, part.rows, part.kept_rows)
        sources = table.sources.searchsorted(part.given)
        flips = new_rows(len(batch), len(bits))
        for block in stimulus.blocks():
            (planes,) = healthy.run(fault_free.sources(block, sources)[np.newaxis])
            by_word, golden = planes[: len(given)].T.copy(), planes[len(given) :]
            golden_in_cone = golden[bits].ravel()
            for start in range(0, block.vectors, _STRETCH):
                word, cycles = start // 64, min(block.vectors - start, _STRETCH)
                _run_cycles(cone, by_word[word:], len(given), cycles, words=cone.memory.shape[1])
                _write_flips(
                    cone.history, len(bits), len(batch), golden_in_cone[word:], flips.ravel()[word:]
                )
            yield Responses.ungrouped(block, golden, flips, bits)
