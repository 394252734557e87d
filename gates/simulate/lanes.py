"""Parallel-fault simulation: programs that run the whole netlist, each fault in its own lanes.

The netlist has no clock, and the programs run on the interpreter in `machine.py`. Each row of the
interpreter's memory holds one signal as a *plane*: a string of bits, each of which (a *lane*)
belongs to a separate simulation. Each fault has a *mask*, a plane that marks its lanes. After the
step that computes the faulty net, one extra step forces those lanes to the stuck value.

`fast.py` uses these programs for single faults and dot products, and `detect/screening/` for dot
products. From first to last, the rows of memory hold the nets, the outputs, copies of the faulty
pins, and the masks.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate import machine
from stuckat.gates.simulate.bits import Words
from stuckat.gates.simulate.machine import Machine, Program, Step, as_program, gate_steps

# For each faulty (gate, pin): a (row of the mask, stuck value) pair for each of its faults.
_Forces = Mapping[tuple[int, int], Sequence[tuple[int, int]]]


def _force(row: int, forces: Sequence[tuple[int, int]]) -> list[Step]:
    """Write the steps that set `row` to each stuck value, in the lanes of that value's mask."""
    return [(row, row, mask, machine.OR if stuck else machine.AND_NOT) for mask, stuck in forces]


def _copy(target: int, source: int, forces: Sequence[tuple[int, int]] = ()) -> list[Step]:
    """Write the steps that copy one row to another, and then force stuck values on the copy."""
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

        Args:
            faults: The faults. None leaves its lanes fault-free.
            masks: (faults, words) planes. Their width, a multiple of 8 words, becomes the
                machine's.
            feedback: The input nets that take the previous pass's result, in place of their inputs.
        """
        forces = defaultdict(list)
        for mask, fault in enumerate(faults, start=self._first_mask):
            if fault is not None:
                forces[fault.gate, fault.pin].append((mask, fault.stuck_at))
        feed_back: list[Step] = []
        for net, bit in zip(feedback, self._netlist.output_bits("result"), strict=False):
            feed_back += _copy(net, self.output_rows[bit])
        program = np.concatenate([as_program(feed_back), self._program(forces)])
        built = Machine(program, self._first_mask + len(faults), self.output_rows, masks.shape[1])
        built.memory[self._first_mask :] = masks
        return built
