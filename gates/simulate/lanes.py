"""Programs that run a whole netlist, with each fault acting in lanes of its own.

Rows: | nets | outputs | flip-flops' next values | copies of faulty pins | a mask for each fault |
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import OUTPUT, STEM, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate import machine
from stuckat.gates.simulate.bits import Words
from stuckat.gates.simulate.machine import Machine, Program, Step, as_program, gate_steps

# For each (gate, pin): the rows that mark its faults' lanes, and their stuck values.
_Forces = Mapping[tuple[int, int], Sequence[tuple[int, int]]]


def _force(row: int, forces: Sequence[tuple[int, int]]) -> list[Step]:
    return [(row, row, mask, machine.OR if stuck else machine.AND_NOT) for mask, stuck in forces]


def _copy(target: int, source: int, forces: Sequence[tuple[int, int]] = ()) -> list[Step]:
    return [(target, source, source, machine.COPY), *_force(target, forces)]


class LaneSimulator:
    def __init__(self, netlist: Netlist, reused_rows: NDArray[np.int32]) -> None:
        self._netlist = netlist
        self._row_of: list[int] = reused_rows.tolist()
        first_output = max(self._row_of) + 1
        self.output_rows = range(first_output, first_output + len(netlist.output_nets))
        self._next_row = {
            net: row for row, net in enumerate(netlist.flip_flops, self.output_rows.stop)
        }
        self._first_copy = self.output_rows.stop + len(self._next_row)
        self._first_mask = self._first_copy + max(map(len, netlist.fanin))
        gates = [self._gate(gate, {}) for gate in range(len(netlist))]
        self._first_step = np.cumsum([0, *map(len, gates)]).tolist()
        self._fault_free = as_program([step for steps in gates for step in steps])

    def _gate(self, gate: int, forces: _Forces) -> list[Step]:
        """Compute a gate, with the faults on its pins and its stem."""
        row, on_stem = self._row_of[gate], forces.get((gate, STEM), ())
        if gate in self._next_row:
            return _copy(row, self._next_row[gate], on_stem)
        steps: list[Step] = []
        pins = [self._row_of[net] for net in self._netlist.fanin[gate]]
        for pin, source in enumerate(pins):
            if (gate, pin) in forces:
                pins[pin] = self._first_copy + pin
                steps += _copy(pins[pin], source, forces[gate, pin])
        return steps + gate_steps(self._netlist.kinds[gate], row, pins) + _force(row, on_stem)

    def _program(self, forces: _Forces) -> Program:
        netlist = self._netlist
        parts, done = [], 0
        for gate in sorted({gate for gate, pin in forces if pin != OUTPUT}):
            parts.append(self._fault_free[done : self._first_step[gate]])
            parts.append(as_program(self._gate(gate, forces)))
            done = self._first_step[gate + 1]
        ends: list[Step] = []
        for bit, net in enumerate(netlist.output_nets):
            ends += _copy(self.output_rows[bit], self._row_of[net], forces.get((bit, OUTPUT), ()))
        for gate, row in self._next_row.items():
            ends += _copy(row, self._row_of[netlist.fanin[gate][0]], forces.get((gate, 0), ()))
        return np.concatenate([*parts, self._fault_free[done:], as_program(ends)])

    def machine(
        self, faults: Sequence[Fault | None], masks: Words, feedback: Sequence[int] = ()
    ) -> Machine:
        """Build a machine whose pass is one clock cycle, with fault `k` in the lanes `masks[k]`.

        The input bits in `feedback` take the previous pass's result.
        """
        forces = defaultdict(list)
        for mask, fault in enumerate(faults, start=self._first_mask):
            if fault is not None:
                forces[fault.gate, fault.pin].append((mask, fault.stuck_at))
        result = (self.output_rows[bit] for bit in self._netlist.output_bits("result"))
        loop = [s for net, row in zip(feedback, result, strict=False) for s in _copy(net, row)]
        program = np.concatenate([as_program(loop), self._program(forces)])
        built = Machine(program, self._first_mask + len(faults), self.output_rows, masks.shape[1])
        built.memory[self._first_mask :] = masks
        return built
