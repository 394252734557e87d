"""Fault simulation without a clock, in which faults that lead to the same net share the work.

A net that feeds just one gate pin passes a fault's effect on to that gate alone. Every other net is
called a *stem* here: it feeds several pins, drives an output, or is not read at all. So a fault has
a single path to the next stem, and on any input vector it either inverts that stem or does nothing.

The simulation runs on the interpreter in `machine.py`. Each row of its memory holds one signal for
a block of vectors, with one bit (a *lane*) for each vector. One program simulates a batch of
faults:

1. It computes the fault-free netlist.
2. It inverts each stem in turn, recomputes only the gates downstream (the stem's *cone*), and
   records which outputs flip. `tracing.py` writes these steps.
3. For each fault, it finds the lanes in which the fault inverts its stem: the fault's *active*
   lanes. `activation.py` writes these steps.

The program runs once for each block. From first to last, the rows of memory hold:

- the fault-free value of each net;
- the nets of the current cone;
- the active lanes of each fault;
- the *flips*: for each stem and each output in its cone, the lanes in which that output flips;
- one row of all ones;
- for gate pins on the way to a stem, the lanes in which a change on the pin reaches the stem.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.activation import Numbers, PathsToStems
from stuckat.gates.simulate.bits import ALL_LANES
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.machine import Machine, Program, as_program, gate_steps
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.tracing import WITH_INVERSIONS, Graph, Scratch, trace_cones

# Every batch computes the fault-free netlist again, so fewer and larger batches are faster. These
# three limits keep a batch's memory in bounds.
_STEPS_PER_BATCH = 1 << 22
_ROWS_PER_BATCH = 1 << 14
_RESPONSE_BITS_PER_BATCH = 1 << 21  # faults x output bits; the extractor has counters for each
# This many consecutive stems go to the same batch, because their cones read the same nets.
_NEIGHBOURS = 8


def _offsets(sizes: Iterable[int]) -> Numbers:
    """Return the start of each group, and then the total, for consecutive groups of these sizes."""
    return np.array([0, *itertools.accumulate(sizes)], np.int64)


class ConeSimulator:
    """Simulates batches of faults in a netlist that has no clock.

    Args:
        netlist: The circuit.
        cone_rows: How many rows of memory to reserve for the nets of one cone.
    """

    def __init__(self, netlist: Netlist, cone_rows: int) -> None:
        self._netlist = netlist
        self._first_active = len(netlist) + cone_rows
        gates = enumerate(zip(netlist.kinds, netlist.fanin, strict=True))
        steps = [gate_steps(kind, net, pins) for net, (kind, pins) in gates]
        self._graph: Graph[NDArray[np.integer]] = Graph(
            first_step=_offsets(map(len, steps)).astype(np.int32),
            steps=as_program(list(itertools.chain.from_iterable(steps))),
            first_reader=_offsets(map(len, netlist.readers)).astype(np.int32),
            readers=np.array([gate for pins in netlist.readers for gate, _ in pins], np.int32),
            fanout=np.array(netlist.fanout, np.int32),
            outputs=np.array(netlist.output_nets, np.int32),
            with_inversions=WITH_INVERSIONS,
        )
        self._paths = PathsToStems(netlist)
        # For each stem: how many steps its cone takes and how many outputs it reaches, or -1 until
        # the cone is traced. A fault on the wire to output bit `i` changes that output and no net,
        # so it has no real stem. It gets the stand-in number `len(netlist) + i`, whose cone takes
        # no steps and reaches one output.
        self._sizes = np.full((len(netlist) + len(netlist.output_nets), 2), -1, np.int64)
        self._sizes[len(netlist) :] = 0, 1

    def _by_stem(self, faults: Sequence[Fault]) -> dict[int, list[Fault]]:
        """Group faults by the stem that they lead to, with the stems in ascending order."""
        groups, stem_of = defaultdict(list), self._paths.stem_of
        for fault in faults:
            on_output = fault.pin == OUTPUT_PORT
            # For a fault on the wire to an output, `fault.gate` holds the output bit's number.
            stem = len(self._netlist) + fault.gate if on_output else stem_of[fault.gate]
            groups[stem].append(fault)
        return dict(sorted(groups.items()))

    def _trace(self, stems: Numbers, first_flip: int | None = None) -> tuple[Program, Numbers]:
        """Trace the cones of some stems, and record their sizes.

        Args:
            stems: The stems, which must be real nets and not the stand-ins for outputs.
            first_flip: The first row of memory for the output flips, or None only to record the
                sizes. If a row is given, the sizes must have been recorded by an earlier call.

        Returns:
            The program for the cones, and the output bit of each row of flips. Neither means
            anything if `first_flip` is None.
        """
        nets, writing = len(self._netlist), first_flip is not None
        steps, flips = self._sizes[stems].sum(axis=0) if writing else (1, 1)
        program, bit_of = np.empty((steps, 4), np.int32), np.empty(flips, np.int64)
        scratch = Scratch(
            location=2 * np.arange(nets, dtype=np.int32),
            pending=np.zeros(nets // 64 + 1, np.uint64),
            reads_left=np.zeros(self._first_active, np.int32),
            free_rows=np.zeros(self._first_active, np.int32),
            cone=np.zeros(nets, np.int32),
        )
        sizes = np.empty((len(stems), 2), np.int64)
        trace_cones(
            self._graph,
            scratch,
            nets,
            len(self._graph.outputs),
            stems,
            len(stems),
            sizes,
            writing,
            program,
            first_flip or 0,
            bit_of,
        )
        self._sizes[stems] = sizes
        return program, bit_of

    def _measure(self, stems: Numbers) -> Numbers:
        """Return the (stems, 2) counts of steps and of flips, tracing the stems that are new."""
        self._trace(stems[self._sizes[stems, 0] < 0])
        return self._sizes[stems]

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        """Split faults into batches of about equal cost, aiming for a multiple of `jobs` batches.

        All faults that lead to one stem stay together, in the order that `responses` needs.
        """
        groups = self._by_stem(faults)
        steps, flips = self._measure(np.array(list(groups), np.int64)).sum(axis=0)
        needed = max(
            steps / _STEPS_PER_BATCH,
            (flips + len(faults)) / _ROWS_PER_BATCH,
            len(faults) * len(self._graph.outputs) / _RESPONSE_BITS_PER_BATCH,
        )
        batches: list[list[Fault]] = [[] for _ in range(jobs * int(np.ceil(needed / jobs)))]
        stems_per_turn = _NEIGHBOURS if len(groups) > _NEIGHBOURS**2 * len(batches) else 1
        for index, group in enumerate(groups.values()):
            # Cones shrink towards the outputs, so deal stems in snake order (0, 1, 2, 2, 1, 0)
            # to make the batches cost the same.
            turn = index // stems_per_turn % (2 * len(batches))
            batches[min(turn, 2 * len(batches) - 1 - turn)] += group
        return [batch for batch in batches if batch]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        """Yield the responses to each block of `stimulus`, for one batch that `batches` made."""
        groups, nets = self._by_stem(batch), len(self._netlist)
        assert list(itertools.chain.from_iterable(groups.values())) == list(batch)
        stems = np.array(list(groups), np.int64)
        first_fault = _offsets(map(len, groups.values()))
        first_flip = _offsets(self._measure(stems)[:, 1].tolist())
        active = slice(self._first_active, self._first_active + len(batch))
        flips = slice(active.stop, active.stop + int(first_flip[-1]))
        cones, bit_of = self._trace(stems[stems < nets], flips.start)
        activation = self._paths.activation_steps(batch, active.start, flips.stop)
        program = np.concatenate([self._graph.steps, cones, activation], dtype=np.int32)
        rows = max(flips.stop, int(activation[:, 0].max())) + 1
        simulator = Machine(program, rows, self._netlist.output_nets)
        # An output's stand-in stem flips that output in every lane, and no step writes its row of
        # flips. So fill all rows of flips with ones here, and the row of ones that follows them.
        simulator.memory[flips.start : flips.stop + 1] = ALL_LANES
        bit_of = np.concatenate([bit_of, stems[stems >= nets] - nets])
        timing = self._paths.timing(batch)
        for block in stimulus.blocks():
            (golden,) = simulator.run(block.planes[np.newaxis])
            timing.restrict(simulator.memory[active], simulator.memory, block.start)
            yield Responses(
                block=block,
                golden=golden,
                first_flip=first_flip,
                flips=simulator.memory[flips],
                bit_of=bit_of,
                first_fault=first_fault,
                active=simulator.memory[active],
            )
