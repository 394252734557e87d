"""Programs that simulate many faults for little more than the cost of their stems.

Between a fault and the next fan-out stem there is only one path, so the fault either inverts that
stem or does nothing. A program therefore inverts each stem once, and recomputes only the gates
after it (its cone). Each fault then costs just its short path, which says when the stem inverts.

Rows: | fault-free nets | a cone's nets | 2 of scratch | flips: stems x outputs | active: faults |
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates import machine
from stuckat.gates.engine import Responses
from stuckat.gates.faults import OUTPUT, STEM, Fault
from stuckat.gates.machine import Machine, Program, Step, as_program, gate_steps
from stuckat.gates.netlist import Netlist
from stuckat.gates.stimulus import Stimulus

_STEMS_PER_BATCH = 64  # a stem is one bit of a word in `_cones`


class ConeSimulator:
    def __init__(self, netlist: Netlist, reused_rows: NDArray[np.int32]) -> None:
        self._netlist = netlist
        self._outputs = np.array(netlist.output_nets, dtype=np.int32)
        self._cone_rows = reused_rows + len(netlist)
        self._scratch = int(self._cone_rows.max()) + 1
        gates = enumerate(zip(netlist.kinds, netlist.fanin, strict=True))
        self._golden = as_program(
            [s for n, (kind, pins) in gates for s in gate_steps(kind, n, pins)]
        )
        self._stem_of = list(range(len(netlist)))
        for net in reversed(range(len(netlist))):
            if netlist.fanout[net] == 1 and netlist.readers[net]:
                self._stem_of[net] = self._stem_of[netlist.readers[net][0][0]]

    def _stem(self, fault: Fault) -> int:
        """A branch into output bit `b` is a stem of its own, numbered past the nets."""
        if fault.pin == OUTPUT:
            return len(self._netlist) + fault.gate
        return self._stem_of[fault.gate]

    def batches(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        groups = [
            list(group)
            for _, group in itertools.groupby(sorted(faults, key=self._stem), self._stem)
        ]
        return [
            list(itertools.chain(*groups[start : start + _STEMS_PER_BATCH]))
            for start in range(0, len(groups), _STEMS_PER_BATCH)
        ]

    def _cones(self, stems: Sequence[int]) -> NDArray[np.uint64]:
        """For each net, set bit `k` if it is `stems[k]` or comes after it."""
        netlist = self._netlist
        reach = [0] * (len(netlist) + len(self._outputs))
        for bit, stem in enumerate(stems):
            reach[stem] = 1 << bit
        for gate in range(min(stems), len(netlist)):
            for net in netlist.fanin[gate]:
                reach[gate] |= reach[net]
        return np.array(reach[: len(netlist)], dtype=np.uint64)

    def _flip_stem(self, stem: int, in_cone: NDArray[np.bool_], first_flip: int) -> Program:
        """Steps that leave, from row `first_flip` on, the outputs that inverting a stem changes."""
        if stem >= len(self._netlist):
            row = first_flip + stem - len(self._netlist)
            return as_program([(row, row, row, machine.ONE)])
        rows = np.where(in_cone, self._cone_rows, np.arange(len(in_cone), dtype=np.int32))
        targets = self._golden[:, 0]
        cone = self._golden[in_cone[targets] & (targets != stem)]
        cone[:, :3] = rows[cone[:, :3]]
        bits = np.flatnonzero(in_cone[self._outputs])  # the other outputs' rows stay 0
        nets = self._outputs[bits]
        compare = np.stack(
            [first_flip + bits, rows[nets], nets, np.full_like(bits, machine.XOR)], 1
        )
        invert = as_program([(int(rows[stem]), stem, stem, machine.NOT)])
        return np.concatenate([invert, cone, compare], dtype=np.int32)

    def _activate(self, fault: Fault, target: int) -> list[Step]:
        """Steps that leave, in row `target`, the vectors for which a fault inverts its stem."""
        netlist = self._netlist
        here, spare = self._scratch, self._scratch + 1
        steps = [(here, here, here, machine.ONE if fault.stuck_at else machine.ZERO)]
        if fault.pin == OUTPUT:
            return [*steps, (target, here, netlist.output_nets[fault.gate], machine.XOR)]
        gate, pin = fault.gate, fault.pin
        while True:
            if pin != STEM:
                pins = list(netlist.fanin[gate])
                pins[pin] = here
                steps += gate_steps(netlist.kinds[gate], spare, pins)
                here, spare = spare, here
            if self._stem_of[gate] == gate:
                return [*steps, (target, here, gate, machine.XOR)]
            gate, pin = netlist.readers[gate][0]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        stems, group_of = np.unique([self._stem(fault) for fault in batch], return_inverse=True)
        assert len(stems) <= _STEMS_PER_BATCH
        width = len(self._outputs)
        first_flip = self._scratch + 2
        first_active = first_flip + len(stems) * width
        cones = self._cones(stems.tolist())
        parts = [self._golden]
        for index, stem in enumerate(stems.tolist()):
            in_cone = (cones >> np.uint64(index) & np.uint64(1)).astype(np.bool_)
            parts.append(self._flip_stem(stem, in_cone, first_flip + index * width))
        rows = enumerate(batch, start=first_active)
        parts.append(as_program([s for row, fault in rows for s in self._activate(fault, row)]))
        simulator = Machine(
            np.concatenate(parts), first_active + len(batch), self._outputs.tolist()
        )
        for block in stimulus.blocks():
            yield Responses(
                block=block,
                golden=simulator.run(block.planes[np.newaxis])[0],
                flips=simulator.memory[first_flip:first_active].reshape(len(stems), width, -1),
                active=simulator.memory[first_active:],
                group_of=group_of.astype(np.int64),
            )
