"""Programs that simulate many faults for little more than the cost of their stems.

Between a fault and the next fan-out stem there is only one path, so the fault either inverts that
stem or does nothing. A program therefore inverts each stem once, and recomputes only the gates
after it (its cone). Each fault then costs a step or two, which say when it inverts its stem.

Rows: | fault-free nets | a cone's nets | active: faults | flips | paths to a stem |
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import OUTPUT, STEM, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate import machine
from stuckat.gates.simulate.bits import ALL_LANES
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.machine import Machine, Program, Step, as_program, gate_steps
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.tracing import WITH_INVERSIONS, Graph, Scratch, trace_cones

# A batch reruns the fault-free netlist for each block, so it is as large as memory allows.
_STEPS_PER_BATCH = 1 << 22
_ROWS_PER_BATCH = 1 << 14
_RESPONSE_BITS_PER_BATCH = 1 << 21  # faults x outputs, which sizes what is tallied
_NEIGHBOURS = 8  # stems that stay together, since their cones read the same nets

# A change on one pin passes where this holds of each other pin.
_PASSES = {"and": machine.AND, "nand": machine.AND, "or": machine.AND_NOT, "nor": machine.AND_NOT}

Numbers = NDArray[np.int64]


def _firsts(sizes: Iterable[int]) -> Numbers:
    return np.array([0, *itertools.accumulate(sizes)], np.int64)


class ConeSimulator:
    def __init__(self, netlist: Netlist, cone_rows: int) -> None:
        self._netlist = netlist
        self._first_active = len(netlist) + cone_rows
        gates = enumerate(zip(netlist.kinds, netlist.fanin, strict=True))
        steps = [gate_steps(kind, net, pins) for net, (kind, pins) in gates]
        self._graph: Graph[NDArray[np.integer]] = Graph(
            first_step=_firsts(map(len, steps)).astype(np.int32),
            steps=as_program(list(itertools.chain.from_iterable(steps))),
            first_reader=_firsts(map(len, netlist.readers)).astype(np.int32),
            readers=np.array([gate for each in netlist.readers for gate, _ in each], np.int32),
            fanout=np.array(netlist.fanout, np.int32),
            outputs=np.array(netlist.output_nets, np.int32),
            with_inversions=WITH_INVERSIONS,
        )
        self._stem_of = list(range(len(netlist)))
        for net in reversed(range(len(netlist))):
            if netlist.fanout[net] == 1 and netlist.readers[net]:
                self._stem_of[net] = self._stem_of[netlist.readers[net][0][0]]
        # Each stem's steps and flips, once traced. A branch into an output is a stem of its own,
        # numbered past the nets.
        self._sizes = np.full((len(netlist) + len(netlist.output_nets), 2), -1, np.int64)
        self._sizes[len(netlist) :] = 0, 1

    def _by_stem(self, faults: Sequence[Fault]) -> dict[int, list[Fault]]:
        groups = defaultdict(list)
        for fault in faults:
            on_output = fault.pin == OUTPUT
            stem = len(self._netlist) + fault.gate if on_output else self._stem_of[fault.gate]
            groups[stem].append(fault)
        return dict(sorted(groups.items()))

    def _trace(self, stems: Numbers, first_flip: int | None = None) -> tuple[Program, Numbers]:
        """Measure the stems' cones. With `first_flip`, give their program and each flip's bit."""
        nets, writing = len(self._netlist), first_flip is not None
        steps, flips = self._sizes[stems].sum(axis=0) if writing else (1, 1)
        program, bit_of = np.empty((steps, 4), np.int32), np.empty(flips, np.int64)
        scratch = Scratch(
            place=2 * np.arange(nets, dtype=np.int32),
            pending=np.zeros(nets // 64 + 1, np.uint64),
            holds=np.zeros(self._first_active, np.int32),
            free=np.zeros(self._first_active, np.int32),
            cone=np.zeros(nets, np.int32),
        )
        sizes = np.empty((len(stems), 2), np.int64)
        trace_cones(
            *(self._graph, scratch, nets, len(self._graph.outputs), stems, len(stems), sizes),
            *(writing, program, first_flip or 0, bit_of),
        )
        self._sizes[stems] = sizes
        return program, bit_of

    def _measure(self, stems: Numbers) -> Numbers:
        self._trace(stems[self._sizes[stems, 0] < 0])
        return self._sizes[stems]

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        """Deal stems out in turn, to a multiple of `jobs` batches, which then cost the same."""
        groups = self._by_stem(faults)
        steps, flips = self._measure(np.array(list(groups), np.int64)).sum(axis=0)
        needed = max(
            steps / _STEPS_PER_BATCH,
            (flips + len(faults)) / _ROWS_PER_BATCH,
            len(faults) * len(self._graph.outputs) / _RESPONSE_BITS_PER_BATCH,
        )
        batches: list[list[Fault]] = [[] for _ in range(jobs * int(np.ceil(needed / jobs)))]
        together = _NEIGHBOURS if len(groups) > _NEIGHBOURS**2 * len(batches) else 1
        for index, group in enumerate(groups.values()):
            # There and back, since cones shrink towards the outputs.
            turn = index // together % (2 * len(batches))
            batches[min(turn, 2 * len(batches) - 1 - turn)] += group
        return [batch for batch in batches if batch]

    def _activate(self, faults: Sequence[Fault], first_target: int, ones: int) -> list[Step]:
        """Steps that leave, in a row for each of one stem's faults, where it inverts that stem.

        Row `ones` is all 1, and the rows after it are free.
        """
        netlist, spare = self._netlist, itertools.count(ones + 1)
        steps: list[Step] = []
        seen: dict[tuple[int, int], int] = {}  # rows that mark where a site's change gets through

        def path_from(gate: int, pin: int) -> int:
            path = []
            while (gate, pin) not in seen and (pin != STEM or self._stem_of[gate] != gate):
                path.append((gate, pin))
                gate, pin = netlist.readers[gate][0] if pin == STEM else (gate, STEM)
            row = seen.get((gate, pin), ones)
            for gate, pin in reversed(path):
                if pin != STEM and (truth := _PASSES.get(netlist.kinds[gate])):
                    target = next(spare)
                    for other, net in enumerate(netlist.fanin[gate]):
                        if other != pin:
                            steps.append((target, row, net, truth))
                            row = target
                seen[gate, pin] = row
            return row

        for target, (gate, pin, stuck_at) in enumerate(faults, start=first_target):
            if pin == OUTPUT:
                net, row = netlist.output_nets[gate], ones
            else:
                net, row = gate if pin == STEM else netlist.fanin[gate][pin], path_from(gate, pin)
            steps.append((target, row, net, machine.AND_NOT if stuck_at else machine.AND))
        return steps

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        groups, nets = self._by_stem(batch), len(self._netlist)
        assert list(itertools.chain.from_iterable(groups.values())) == list(batch)
        stems = np.array(list(groups), np.int64)
        first_fault = _firsts(map(len, groups.values()))
        first_flip = _firsts(self._measure(stems)[:, 1].tolist())
        active = slice(self._first_active, self._first_active + len(batch))
        flips = slice(active.stop, active.stop + int(first_flip[-1]))
        cones, bit_of = self._trace(stems[stems < nets], flips.start)
        activation = [
            step
            for group, first in zip(groups.values(), first_fault.tolist(), strict=False)
            for step in self._activate(group, active.start + first, flips.stop)
        ]
        program = np.concatenate([self._graph.steps, cones, as_program(activation)], dtype=np.int32)
        rows = max(flips.stop, int(program[:, 0].max())) + 1
        simulator = Machine(program, rows, self._netlist.output_nets)
        simulator.memory[flips.start : flips.stop + 1] = ALL_LANES  # so outputs' own stems flip
        bit_of = np.concatenate([bit_of, stems[stems >= nets] - nets])
        for block in stimulus.blocks():
            yield Responses(
                block=block,
                golden=simulator.run(block.planes[np.newaxis])[0],
                first_flip=first_flip,
                flips=simulator.memory[flips],
                bit_of=bit_of,
                first_fault=first_fault,
                active=simulator.memory[active],
            )
