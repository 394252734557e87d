"""The fast engine: a bit-parallel, vectorised fault simulator that needs no C compiler.

It is the extractor's default simulator. It holds each signal as a *plane*: an array of 64-bit words
in which every bit (a *lane*) belongs to a separate simulation. The lanes are used in two ways:

- Without a clock, input vectors are independent. So each lane holds a vector, and only the gates
  downstream of a fault are recomputed (`cones.py`).
- With a clock, each cycle depends on the one before. So each lane holds a fault, and the gates that
  those faults can disturb run cycle by cycle (`clocked.py`).

A netlist with clock gates, latches or both clock edges is first unrolled into one with plain
flip-flops (`unrolling.py`). The faults that can move a clock edge need a longer unrolling than the
others, so they run in batches of their own. Strikes need unrollings that keep all of the state, and
not only what can reach an output.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.clocking import needs_every_step
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import EVERY_CYCLE, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import (
    ALL_LANES,
    BLOCK,
    WORDS,
    Bits,
    Words,
    from_planes,
    to_planes,
    to_words,
)
from stuckat.gates.simulate.clocked import ClockedSimulator
from stuckat.gates.simulate.cones import ConeSimulator
from stuckat.gates.simulate.engine import Acts, Responses, acting_cycles
from stuckat.gates.simulate.lanes import LaneSimulator
from stuckat.gates.simulate.machine import new_rows, reuse_rows
from stuckat.gates.simulate.segments import SegmentedRun
from stuckat.gates.simulate.steps import StepTable
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.unrolling import unroll, unroll_by_steps


class FastEngine:
    """The fast engine for one netlist. `Engine` documents its methods."""

    forkable = True

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self._has_clock = bool(netlist.flip_flops) or netlist.clock is not None
        self._simulators: dict[tuple[bool, bool] | None, ClockedSimulator] = {}

    @functools.cached_property
    def _reused_rows(self) -> NDArray[np.int32]:
        return reuse_rows(self.netlist)

    @functools.cached_property
    def _lanes(self) -> LaneSimulator:
        return LaneSimulator(self.netlist, self._reused_rows)

    @functools.cached_property
    def _cones(self) -> ConeSimulator:
        return ConeSimulator(self.netlist, int(self._reused_rows.max()) + 1)

    def _clocked(self, *, by_steps: bool = False, all_state: bool = False) -> ClockedSimulator:
        """Return the simulator of one unrolling, or of the netlist itself if it needs none."""
        key = None if self.netlist.clock is None else (by_steps, all_state)
        if key is None and key not in self._simulators:
            self._simulators[key] = ClockedSimulator(StepTable(self.netlist))
        elif key not in self._simulators:
            unrolled = (unroll_by_steps if by_steps else unroll)(self.netlist, all_state=all_state)
            self._simulators[key] = ClockedSimulator.of_unrolled(unrolled)
        return self._simulators[key]

    def _clocked_for(self, faults: Sequence[Fault]) -> ClockedSimulator:
        if self.netlist.clock is None:
            return self._clocked()
        return self._clocked(
            by_steps=any(needs_every_step(self.netlist, faults)),
            all_state=not all(fault.model.is_permanent for fault in faults),
        )

    def prepare(self, stimulus: Stimulus, model: FaultModel = STUCK_AT) -> None:
        """Do the work that all batches share, so that processes forked later do not repeat it."""
        for by_steps in (False, True) if self._has_clock else ():
            simulator = self._clocked(by_steps=by_steps, all_state=not model.is_permanent)
            simulator.fault_free_run(stimulus)

    def simulate(
        self, chunks: Iterable[Bits], fault: Fault | None = None, acts: Acts | None = None
    ) -> Iterator[Bits]:
        advance: Callable[[Words, Words, int], Words]
        if self._has_clock:
            table = self._clocked_for([fault] if fault else []).table
            advance = SegmentedRun(table, table.outputs, fault).advance
        else:
            advance = self._lanes.vector_run(fault)
        cycle = 0
        for chunk in chunks:
            outputs = []
            for start in range(0, len(chunk), BLOCK):
                bits = chunk[start : start + BLOCK]
                acting = acting_cycles(fault, cycle, len(bits), acts).view(np.uint8)
                planes = advance(to_planes(bits), to_planes(acting[:, np.newaxis]), len(bits))
                outputs.append(from_planes(planes, len(bits)))
                cycle += len(bits)
            yield np.concatenate(outputs)

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        if not self._has_clock:
            return self._cones.batches(faults, jobs)
        groups = defaultdict(list)
        for fault, by_steps in zip(faults, needs_every_step(self.netlist, faults), strict=True):
            groups[not by_steps, fault.cycle == EVERY_CYCLE].append(fault)
        return [
            batch
            for _, group in sorted(groups.items())
            for batch in self._clocked_for(group).batches(group, jobs)
        ]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        simulator = self._clocked_for(batch) if self._has_clock else self._cones
        return simulator.responses(batch, stimulus)

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        # Each chain (one dot product) takes one bit of a 64-bit word. Every word of a plane gets
        # the same inputs but a different fault, so one run simulates all chains under WORDS faults.
        steps, chains, width = vectors.shape
        inputs = new_rows(steps, width)
        inputs[:] = to_words(vectors.transpose(0, 2, 1).reshape(-1, chains)).reshape(steps, -1, 1)
        masks = np.eye(WORDS, dtype=np.uint64) * ALL_LANES
        result_bits = self.netlist.output_bits("result")
        results = []
        for start in range(0, len(faults), WORDS):
            group = faults[start : start + WORDS]
            outputs = self._lanes.run_chains(group, masks[: len(group)], feedback.nets, inputs)
            by_fault = from_planes(outputs[result_bits]).reshape(WORDS, 64, -1)
            results.append(by_fault[: len(group), :chains])
        return np.concatenate(results)
