"""The fast engine: bit-parallel, vectorised, and in need of no C compiler."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from stuckat.gates import machine
from stuckat.gates.bits import BLOCK, WORDS, Bits, from_planes, to_planes, to_words
from stuckat.gates.cones import ConeSimulator
from stuckat.gates.engine import Responses
from stuckat.gates.faults import OUTPUT, STEM, Fault
from stuckat.gates.machine import Machine, Program, Step, as_program, gate_steps, new_rows
from stuckat.gates.netlist import Netlist, Port
from stuckat.gates.stimulus import Stimulus

_ALL_LANES = ~np.uint64(0)

# For each (gate, pin): the row that marks a fault's lanes, and its stuck value.
_Forces = Mapping[tuple[int, int], Sequence[tuple[int, int]]]


class FastEngine:
    """Implements `Engine`. Campaigns go to `ConeSimulator`; the rest runs the whole netlist.

    Rows there: | nets | outputs | a mask for each of WORDS faults | copies of faulty pins |
    """

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        reused = machine.reuse_rows(netlist)
        self._cones = ConeSimulator(netlist, reused)
        self._row_of: list[int] = reused.tolist()
        self._first_output = max(self._row_of) + 1
        self._first_mask = self._first_output + len(netlist.output_nets)
        self._first_copy = self._first_mask + WORDS
        gates = [self._steps(gate, {}) for gate in range(len(netlist))]
        self._first_step = np.cumsum([0, *map(len, gates)]).tolist()
        self._fault_free = as_program([step for steps in gates for step in steps])

    @staticmethod
    def _force(row: int, forces: Sequence[tuple[int, int]]) -> list[Step]:
        return [
            (row, row, mask, machine.OR if stuck else machine.AND_NOT) for mask, stuck in forces
        ]

    def _steps(self, gate: int, forces: _Forces) -> list[Step]:
        """Compute a gate, with the faults on its pins and its stem."""
        steps: list[Step] = []
        pins = [self._row_of[net] for net in self.netlist.fanin[gate]]
        faulty = [pin for pin in range(len(pins)) if (gate, pin) in forces]
        for copy, pin in enumerate(faulty, start=self._first_copy):
            steps += [(copy, pins[pin], pins[pin], machine.COPY)]
            steps += self._force(copy, forces[gate, pin])
            pins[pin] = copy
        row = self._row_of[gate]
        steps += gate_steps(self.netlist.kinds[gate], row, pins)
        return steps + self._force(row, forces.get((gate, STEM), ()))

    def _program(self, faults: Sequence[Fault | None]) -> Program:
        """The whole netlist, where fault `k` acts in the lanes that mask row `k` marks."""
        forces = defaultdict(list)
        for mask, fault in enumerate(faults, start=self._first_mask):
            if fault is not None:
                forces[fault.gate, fault.pin].append((mask, fault.stuck_at))
        parts, done = [], 0
        for gate in sorted({gate for gate, pin in forces if pin != OUTPUT}):
            parts.append(self._fault_free[done : self._first_step[gate]])
            parts.append(as_program(self._steps(gate, forces)))
            done = self._first_step[gate + 1]
        outputs: list[Step] = []
        for bit, net in enumerate(self.netlist.output_nets):
            row = self._first_output + bit
            outputs.append((row, self._row_of[net], self._row_of[net], machine.COPY))
            outputs += self._force(row, forces.get((bit, OUTPUT), ()))
        return np.concatenate([*parts, self._fault_free[done:], as_program(outputs)])

    def evaluate(self, vectors: Bits, fault: Fault | None = None) -> Bits:
        outputs = range(self._first_output, self._first_mask)
        simulator = Machine(self._program([fault]), self._first_copy + WORDS, outputs)
        simulator.memory[self._first_mask] = _ALL_LANES
        results = np.empty((len(vectors), len(outputs)), np.uint8)
        for start in range(0, len(vectors), BLOCK):
            bits = vectors[start : start + BLOCK]
            planes = simulator.run(to_planes(bits)[np.newaxis])[0]
            results[start : start + BLOCK] = from_planes(planes, len(bits))
        return results

    def batches(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        return self._cones.batches(faults)

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        return self._cones.responses(batch, stimulus)

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        # Each word of a plane holds every chain, under a fault of its own.
        steps, chains, width = vectors.shape
        inputs = new_rows(steps, width)
        inputs[:] = to_words(vectors.transpose(0, 2, 1).reshape(-1, chains)).reshape(steps, -1, 1)
        outputs = range(self._first_output, self._first_mask)
        loop = zip(feedback.nets, outputs, strict=True)
        feed_back = as_program([(net, row, row, machine.COPY) for net, row in loop])
        results = []
        for start in range(0, len(faults), WORDS):
            group = faults[start : start + WORDS]
            program = np.concatenate([feed_back, self._program(group)])
            simulator = Machine(program, self._first_copy + WORDS)
            np.fill_diagonal(simulator.memory[self._first_mask : self._first_copy], _ALL_LANES)
            simulator.run(inputs)
            last = from_planes(simulator.memory[self._first_output : self._first_mask])
            results.append(last.reshape(WORDS, 64, -1)[: len(group), :chains])
        return np.concatenate(results)
