"""Parallel-fault simulation: programs that run the whole netlist, each fault in its own lanes.

The netlist has no clock, and the programs run on the interpreter in `machine.py`. Each row of the
interpreter's memory holds one signal as a *plane*: a string of bits, each of which (a *lane*)
belongs to a separate simulation. Each fault has a *mask*, a plane that marks its lanes. After the
step that computes the faulty net, one extra step gives those lanes the faulty value. A transition
fault takes two more, which arm it (see `effects.py`) and remember its site for the next pass.

`fast.py` uses these programs for single faults and dot products, and `detect/screening/` for dot
products. From first to last, the rows of memory hold the nets, the outputs, copies of the faulty
pins, the masks, one row for armed lanes, and what the transition faults remember.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import EVERY_CYCLE, GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate import machine
from stuckat.gates.simulate.bits import Bits, Words, from_planes, to_planes
from stuckat.gates.simulate.effects import ARMED_BY, HAS_MEMORY, SHOWN
from stuckat.gates.simulate.machine import Machine, Program, Step, as_program, gate_steps, new_rows


class _Force(NamedTuple):
    """A fault's type, and its rows of memory. Only a fault with memory uses the last two."""

    type: int
    mask: int
    before: int  # what drove the site in the previous pass
    armed: int  # the lanes of the mask in which that value arms the fault


_Forces = Mapping[tuple[int, int], Sequence[_Force]]  # the faults on each faulty (gate, pin)
# For each type, the truth table that gives a site's value from its driver and the armed lanes.
_FORCING: list[int] = (machine.AND_NOT + SHOWN @ [0b0010, 0b1000]).tolist()


def _force(row: int, forces: Sequence[_Force]) -> list[Step]:
    """Write the steps that give `row` the value that each fault shows, in that fault's lanes."""
    steps: list[Step] = []
    for fault_type, lanes, before, armed in forces:
        if HAS_MEMORY[fault_type]:
            arming = machine.AND if ARMED_BY[fault_type] else machine.AND_NOT
            steps += [(armed, lanes, before, arming), (before, row, row, machine.COPY)]
        steps.append((row, row, armed if HAS_MEMORY[fault_type] else lanes, _FORCING[fault_type]))
    return steps


def _copy(target: int, source: int, forces: Sequence[_Force] = ()) -> list[Step]:
    """Write the steps that copy one row to another, and then apply faults to the copy."""
    return [(target, source, source, machine.COPY), *_force(target, forces)]


class LaneSimulator:
    """Builds machines that run one netlist under chosen faults.

    Args:
        netlist: The circuit.
        reused_rows: The row of memory for each net, from `reuse_rows`.

    Attributes:
        output_rows: The rows that hold the output bits after a pass.
    """

    def __init__(self, netlist: Netlist, reused_rows: NDArray[np.int32]) -> None:
        assert not netlist.flip_flops
        self._netlist = netlist
        self._row_of: list[int] = reused_rows.tolist()
        first_output = max(self._row_of) + 1
        self.output_rows = range(first_output, first_output + len(netlist.output_nets))
        self._first_copy = self.output_rows.stop
        self._first_mask = self._first_copy + max(map(len, netlist.fanin))
        gates = [self._gate(gate, {}) for gate in range(len(netlist))]
        self._first_step = np.cumsum([0, *map(len, gates)]).tolist()
        self._fault_free = as_program([step for steps in gates for step in steps])

    def _gate(self, gate: int, forces: _Forces) -> list[Step]:
        """Write the steps for one gate, with the faults on its pins and on its output.

        A faulty pin reads a copy of its net, so that the net's other readers are not affected.
        """
        row, on_stem = self._row_of[gate], forces.get((gate, GATE_OUTPUT), ())
        steps: list[Step] = []
        pins = [self._row_of[net] for net in self._netlist.fanin[gate]]
        for pin, source in enumerate(pins):
            if (gate, pin) in forces:
                pins[pin] = self._first_copy + pin
                steps += _copy(pins[pin], source, forces[gate, pin])
        return steps + gate_steps(self._netlist.kinds[gate], row, pins) + _force(row, on_stem)

    def _program(self, forces: _Forces) -> Program:
        """Splice the faulty gates into the fault-free program, and copy the outputs out."""
        netlist = self._netlist
        parts, done = [], 0
        for gate in sorted({gate for gate, pin in forces if pin != OUTPUT_PORT}):
            parts.append(self._fault_free[done : self._first_step[gate]])
            parts.append(as_program(self._gate(gate, forces)))
            done = self._first_step[gate + 1]
        copies: list[Step] = []
        for bit, net in enumerate(netlist.output_nets):
            copies += _copy(
                self.output_rows[bit], self._row_of[net], forces.get((bit, OUTPUT_PORT), ())
            )
        return np.concatenate([*parts, self._fault_free[done:], as_program(copies)])

    def machine(
        self, faults: Sequence[Fault | None], masks: Words, feedback: Sequence[int] = ()
    ) -> Machine:
        """Build a machine that computes the netlist, with fault `k` in the lanes `masks[k]`.

        The faults act in every pass. For a transition fault, the cycle before is the previous pass,
        and before the first pass every input was 0.

        Args:
            faults: The faults. None leaves its lanes fault-free.
            masks: (faults, words) planes, which do not overlap. Their width, a multiple of 8 words,
                becomes the machine's.
            feedback: The input nets that take the previous pass's result, in place of their inputs.
        """
        forces, armed = defaultdict(list), self._first_mask + len(faults)
        free = armed + 1
        for mask, fault in enumerate(faults, start=self._first_mask):
            if fault is not None:
                forces[fault.gate, fault.pin].append(_Force(fault.type, mask, free, armed))
                free += FAULT_TYPES[fault.type].has_memory
        feed_back: list[Step] = []
        for net, bit in zip(feedback, self._netlist.output_bits("result"), strict=False):
            feed_back += _copy(net, self.output_rows[bit])
        program = np.concatenate([as_program(feed_back), self._program(forces)])
        built = Machine(program, free, self.output_rows, masks.shape[1])
        if free > armed + 1:  # An idle pass, with the masks still clear, is remembered.
            built.run(new_rows(1, self._netlist.input_bits, words=masks.shape[1]))
            built.memory[self.output_rows] = 0
        built.memory[self._first_mask : armed] = masks
        return built

    def run_chains(
        self, faults: Sequence[Fault | None], masks: Words, feedback: Sequence[int], inputs: Words
    ) -> Words:
        """Run `machine` on (passes, input bits, words) planes, and return the last outputs.

        Here a strike acts only in the pass that its cycle gives.
        """
        built = self.machine(faults, masks, feedback)
        own_masks = built.memory[self._first_mask : self._first_mask + len(faults)]
        cycles = np.array([EVERY_CYCLE if fault is None else fault.cycle for fault in faults])
        cuts = np.unique(np.clip([0, *cycles, *(cycles + 1), len(inputs)], 0, len(inputs)))
        for start, stop in itertools.pairwise(cuts.tolist()):
            own_masks[:] = masks * ((cycles == EVERY_CYCLE) | (cycles == start))[:, np.newaxis]
            built.run(inputs[start:stop])
        return built.memory[self.output_rows]

    def vector_run(self, fault: Fault | None) -> Callable[[Words, Words, int], Words]:
        """Start a run with one fault or none, in which consecutive lanes are consecutive vectors.

        Returns:
            A function that runs the next block and returns its output planes. It takes the planes
            of the inputs, the plane of the vectors in which the fault acts, and their count.
        """
        built = self.machine([fault], new_rows(1))
        mask, before = built.memory[self._first_mask], built.memory[-1]
        last: Bits | None = None  # what drove the site in the vector before the block

        def advance(planes: Words, acting: Words, vectors: int) -> Words:
            nonlocal last
            mask[:] = acting
            if fault is not None and HAS_MEMORY[fault.type]:
                # A first pass leaves the site's driver in `before`, which is then moved by a lane.
                built.run(planes[np.newaxis])
                driven = from_planes(before[np.newaxis], vectors)
                (before[:],) = to_planes(
                    np.vstack([driven[:1] if last is None else last, driven[:-1]])
                )
                last = driven[-1:]
            outputs: Words = built.run(planes[np.newaxis])[0]
            return outputs

        return advance
