"""Fault simulation with a clock, in which a batch of faults runs only the logic it can disturb.

Each cycle depends on the one before, so here a *lane* (one bit position of a row of memory) holds a
fault, and not a vector. `grouping.py` chooses faults that disturb the same steps, which are the
batch's *cone*. Everything outside the cone has its fault-free value in all lanes. For each block of
cycles, a batch does three things:

1. It computes the fault-free values that the cone reads, and the fault-free outputs. The states
   come from a run that all batches share (`segments.py`), so the block's cycles are independent,
   and one pass with a lane for each cycle computes them all.
2. It runs the cone cycle by cycle (`batch.py`).
3. It transposes the outputs within the cone, so that a lane is a cycle, as `Responses` needs.

A batch of strikes runs only the cycles in which something is wrong (`strikes.py`).
"""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.netlist.faults import EVERY_CYCLE, Fault, fault_fields
from stuckat.gates.simulate.batch import SLICE, BatchProgram, Cone, run_cycle
from stuckat.gates.simulate.bits import BLOCK, WORDS
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.grouping import LANE_STEP, group_by_cone
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.segments import FaultFreeRun
from stuckat.gates.simulate.steps import Indices, StepTable
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strikes import strike_responses
from stuckat.gates.simulate.transpose import transpose_square
from stuckat.gates.simulate.unrolling import Unrolled

# The responses to one block take a plane for each pair of a fault and an output bit in the cone.
# Batches are sized to need about this many planes at most, which is 256 MiB.
_MAX_RESPONSE_PLANES = 1 << 20
# The outputs of this many cycles are transposed together, so that whole cache lines are written.
_STRETCH = 512
# Each slice of each output has a history of that many cycles. The histories are one line longer, or
# else the lines of one cycle would all compete for the same place in the cache.
_HISTORY = _STRETCH + 1


@Kernel
def _run_cycles(
    flow: Flow,
    cone: Cone[Array, Value],
    history: Array,
    given: Array,
    width: Value,
    cycles: Value,
    *,
    words: int,
    has_memory: bool,
) -> None:
    """Run up to `_STRETCH` cycles, and leave the outputs in (outputs, slices, _HISTORY) slices.

    `given` has the shape (groups of 64 cycles, `width` fault-free values), with a bit for a cycle.
    """
    slices, memory = words // SLICE, cone.memory.vectors(SLICE)
    with flow.each(cycles) as cycle:
        fault_free = given + (cycle >> 6) * width, cycle & 63
        run_cycle(flow, cone, fault_free, (0, cone.patch_count), words=words, has_memory=has_memory)
        with flow.each(cone.output_count) as output:
            row = memory + cone.output_rows[output] * slices
            for part in range(slices):
                history.vectors(SLICE)[(output * slices + part) * _HISTORY + cycle] = row[part]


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
        lines = history + (output * slices + part) * (_HISTORY * SLICE)
        with flow.each(_STRETCH // 64) as square:
            transpose_square(flow, lines.vectors(SLICE) + square * 64, 1)
        healthy = [golden[output * WORDS + word] for word in range(_STRETCH // 64)]
        with flow.each((faults - part * LANE_STEP).at_most(LANE_STEP)) as lane:
            source = lines + (lane & 63) * SLICE + (lane >> 6)
            target = flips + ((part * LANE_STEP + lane) * outputs + output) * WORDS
            for word, expected in enumerate(healthy):
                target[word] = source[word * 64 * SLICE] ^ expected


class ClockedSimulator:
    """Simulates batches of faults in a netlist that has a clock, as `Engine` describes.

    Args:
        table: The netlist's steps.
        is_reported: For each flip-flop, whether `Responses.in_state` covers it. By default all are.

    Attributes:
        table: The netlist's steps.
    """

    def __init__(self, table: StepTable, is_reported: NDArray[np.bool_] | None = None) -> None:
        self.table = table
        self._is_reported = np.full(len(table.states), True) if is_reported is None else is_reported
        self._fault_free: FaultFreeRun | None = None
        self._last_struck: tuple[Indices, BatchProgram] | None = None

    @classmethod
    def of_unrolled(cls, unrolled: Unrolled) -> Self:
        """Make a simulator that takes the faults of the netlist that was unrolled."""
        is_reported = np.isin(unrolled.netlist.flip_flops, list(unrolled.registers.values()))
        return cls(StepTable(unrolled.netlist, unrolled.twins), is_reported)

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

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        """Yield the responses of a batch that has only strikes, or has none."""
        fields, run = fault_fields(batch), self.fault_free_run(stimulus)
        sites, cycles = fields[:3], fields[3]
        if (cycles == EVERY_CYCLE).all():
            return _responses(BatchProgram(self.table, batch, with_states=False), len(batch), run)
        assert (cycles != EVERY_CYCLE).all()
        # The same sites are struck again and again, at other times, so their program is kept.
        last = self._last_struck
        if last is None or not np.array_equal(last[0], sites):
            last = self._last_struck = sites, BatchProgram(self.table, batch, with_states=True)
        return strike_responses(last[1], cycles, run, self._is_reported)


def _responses(program: BatchProgram, faults: int, run: FaultFreeRun) -> Iterator[Responses]:
    """Yield the responses of faults that act in every cycle."""
    (cone, _), bits = program.cone(), program.bits
    history = new_rows(len(bits), program.slices, _HISTORY, words=SLICE)
    flips = new_rows(faults, len(bits))
    for block in run.stimulus.blocks():
        values, golden = program.fault_free(run, block)
        golden_in_cone = golden[bits].ravel()
        for start in range(0, block.vectors, _STRETCH):
            word, cycles = start // 64, min(block.vectors - start, _STRETCH)
            _run_cycles(
                cone,
                history,
                values[word:],
                values.shape[1],
                cycles,
                words=cone.memory.shape[1],
                has_memory=program.has_memory,
            )
            _write_flips(history, len(bits), faults, golden_in_cone[word:], flips.ravel()[word:])
        yield Responses.ungrouped(block, golden, flips, bits)
