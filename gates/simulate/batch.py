"""The program that runs one clock cycle for a batch of faults, each in a lane of its own.

The program has only the steps that the batch can disturb, its *cone*. Everything outside the cone
has its fault-free value in all lanes. A step that reads such a value is pointed at a row of zeros
or a row of ones, as each cycle needs. After a faulty step, a *patch* corrects the lanes of its
faults. The patch of a transition fault also remembers whether it is armed (see `effects.py`).

`clocked.py` runs the program for permanent faults, and `strikes.py` for strikes.
"""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from stuckat.gates.jit.language import Array, Flow, Operand, Value
from stuckat.gates.netlist.faults import Fault, fault_fields
from stuckat.gates.simulate.bits import ALL_LANES, WORDS, Words
from stuckat.gates.simulate.effects import HAS_MEMORY
from stuckat.gates.simulate.grouping import LANE_STEP
from stuckat.gates.simulate.machine import TERMS, Machine, new_rows, polynomial, run_step
from stuckat.gates.simulate.segments import FaultFreeRun
from stuckat.gates.simulate.steps import Indices, StepTable
from stuckat.gates.simulate.stimulus import Block

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel

# A *slice* is the 8 words of a row that hold `LANE_STEP` lanes, and fills one cache line.
SLICE = LANE_STEP // 64
_WORD_MASKS = np.eye(SLICE, dtype=np.uint64) * ALL_LANES  # slices that each select one word


class Cone(NamedTuple, Generic[A, V]):
    """A batch's program and its memory."""

    step_count: V
    program: A  # (step_count, 4), as in `machine.py`
    memory: A  # (rows, words)
    zeros: V  # a row of zeros, which a row of ones follows
    read_count: V
    reads: A  # (read_count, 2): an operand's index in `program`, and the fault-free value it reads
    patch_count: V
    # (patch_count, 6), by rising cycle and then step: the step, a word of its target, and the four
    # terms of the polynomial that is added to that word.
    patches: A
    # (patch_count, 5): the terms of the polynomial that arms a patch's lanes for the next cycle,
    # and the lanes that are armed now.
    arming: A
    output_count: V
    output_rows: A
    terms: A  # the table `TERMS`
    word_masks: A  # the table `_WORD_MASKS`


def run_cycle(
    flow: Flow,
    cone: Cone[Array, Value],
    fault_free: tuple[Array, Value],
    patches: tuple[Operand, Operand],
    *,
    words: int,
    has_memory: bool = False,
) -> None:
    """Emit kernel code that runs one cycle.

    Args:
        flow: The kernel that is being written.
        cone: The batch.
        fault_free: A word for each fault-free value, and the bit of it that is this cycle's.
        patches: The first patch that acts in this cycle, and the one after the last.
        words: The words in a row of the cone's memory.
        has_memory: Whether any fault can be disarmed.
    """
    (values, bit), done = fault_free, flow.variable(0)

    def run_until(stop: Value) -> None:
        with flow.each(stop, start=done[0]) as number:
            run_step(cone.program + number * 4, cone.memory, cone.terms, words)
        done[0] = stop

    with flow.each(cone.read_count) as index:
        read = cone.reads + index * 2
        cone.program[read[0]] = cone.zeros + (values[read[1]] >> bit & 1)
    with flow.each(patches[1], start=patches[0]) as index:
        patch = cone.patches + index * 6
        step, word = cone.program + patch[0] * 4, patch[1]
        run_until(patch[0] + 1)
        # Whole slices are written, because a wide load soon after a narrow store would stall.
        target, left, right = (
            (cone.memory + step[n] * words).vectors(SLICE) + word // SLICE for n in range(3)
        )
        terms = [patch[2 + n].broadcast(SLICE) for n in range(4)]
        lanes = cone.word_masks.vectors(SLICE)[word % SLICE]
        if has_memory:
            arming = cone.arming + index * 5
            lanes &= arming[4].broadcast(SLICE)
            operands = (cone.memory[step[n] * words + word] for n in (1, 2))
            arming[4] = polynomial([arming[n] for n in range(4)], *operands)
        target[0] ^= polynomial(terms, left[0], right[0]) & lanes
    run_until(cone.step_count)


class BatchProgram:
    """The program for some faults, with fault `k` in lane `k`. Several threads may share it.

    Args:
        table: The netlist's steps.
        faults: The faults. Their cycles do not matter here.
        with_states: Whether `fault_free` must give the cone's flip-flops too.

    Attributes:
        has_memory: Whether any fault depends on the cycle before.
        slices: How many slices a row of memory has.
        bits: The output bits in the cone.
        flip_flops: The flip-flops in the cone, as indices into `StepTable.states`.
        state_rows: The rows that carry those from one cycle to the next.
    """

    def __init__(self, table: StepTable, faults: Sequence[Fault], *, with_states: bool) -> None:
        self._changes = changes = table.faulty_steps(faults)
        self._remembers = HAS_MEMORY[fault_fields(faults)[2]]
        self.has_memory, self.slices = bool(self._remembers.any()), -(-len(faults) // LANE_STEP)
        steps = table.cone(changes.steps)
        self._positions = steps.searchsorted(changes.steps)
        ends = steps[steps >= table.outputs[0]]  # the output steps, and then the next-state steps
        outputs, next_states = np.split(ends, [ends.searchsorted(table.outputs[-1] + 1)])
        self.bits, self.flip_flops = outputs - table.outputs[0], next_states - table.outputs[-1] - 1
        self._part = part = table.part(steps, ends)
        self._output_rows, self.state_rows = np.split(part.kept_rows, [len(outputs)])
        step, side = np.nonzero(part.program[:, 1:3] < len(part.given))
        operands = 4 * step + 1 + side
        self._reads = np.column_stack([operands, part.program.ravel()[operands]]).astype(np.int32)

        states = [next_states, table.states[self.flip_flops]] if with_states else []
        wanted = np.concatenate([part.given, outputs, *states, table.outputs])
        self._value_count = len(wanted) - len(table.outputs)
        self._healthy = table.part(table.needed_for(wanted), wanted)
        self._sources = table.sources.searchsorted(self._healthy.given)

    def cone(self, cycles: Indices | None = None) -> tuple[Cone[Any, int], Indices]:
        """Make the memory and the patches for one run, and list the cycle of each patch.

        `cycles` has the one cycle in which each fault acts, if they are strikes. Faults that share
        a cycle, a step and a word share a patch.
        """
        part, (lanes, _, inverting, arming) = self._part, self._changes
        times = np.zeros_like(lanes) if cycles is None else cycles[lanes]
        keys = (times * len(part.program) + self._positions) * WORDS + lanes // 64
        keys, patch_of = np.unique(keys, return_inverse=True)
        armed = ALL_LANES * ~self._remembers[lanes, np.newaxis]
        lane_bits = 1 << (lanes[:, np.newaxis] % 64).astype(np.uint64)
        fields = np.zeros((len(keys), 9), np.uint64)
        np.bitwise_or.at(
            fields, patch_of, np.hstack([TERMS[inverting], TERMS[arming], armed]) & lane_bits
        )
        patch_cycles, places = np.divmod(keys, len(part.program) * WORDS)
        memory = new_rows(part.rows + 2, words=self.slices * SLICE)
        memory[-1] = ALL_LANES
        cone = Cone(
            step_count=len(part.program),
            program=part.program.copy(),
            memory=memory,
            zeros=part.rows,
            read_count=len(self._reads),
            reads=self._reads,
            patch_count=len(keys),
            patches=np.column_stack([*np.divmod(places.astype(np.uint64), WORDS), fields[:, :4]]),
            arming=fields[:, 4:].copy(),
            output_count=len(self.bits),
            output_rows=self._output_rows,
            terms=TERMS,
            word_masks=_WORD_MASKS,
        )
        return cone, patch_cycles

    def fault_free(self, run: FaultFreeRun, block: Block) -> tuple[Words, Words]:
        """Compute the fault-free values of a block, in one pass with a lane for each cycle.

        Returns:
            The (WORDS, values) words of the values that the cone reads, then of its outputs, and,
            if they were asked for, of its next states and its states. Then all outputs' planes.
        """
        healthy = Machine(self._healthy.program, self._healthy.rows, self._healthy.kept_rows)
        (planes,) = healthy.run(run.sources(block, self._sources)[np.newaxis])
        return planes[: self._value_count].T.copy(), planes[self._value_count :]
