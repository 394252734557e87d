"""The reference engine, which simulates a netlist's faults in Verilator under cocotb.

The extractor uses it to confirm the results of stuckat's own fault simulator, the fast engine. So
the two engines share no evaluation code.

`verilator_engine` compiles the netlist once, and faults are then chosen at run time. The simulator,
which `lanes.py` describes, runs several copies of the circuit side by side, the *lanes*. Each fault
has a number, its *slot*, by which it is put into a lane.

A *packed* vector or output holds the bits of all the input or output ports in one integer.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stuckat.cocotb_tb.lanes import (
    IN_STATE,
    LANES,
    NO_FAULT,
    OUTPUTS,
    STEP,
    Step,
    build_lanes,
    compares_state,
    slotted,
)
from stuckat.cocotb_tb.verilator.remote import Remote
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import EVERY_CYCLE, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits, from_ints, to_ints
from stuckat.gates.simulate.engine import Acts, Responses, acting_cycles
from stuckat.gates.simulate.stimulus import Block, Stimulus

_FAULTS_PER_BATCH = 32

# A fault (None for the healthy unit), and the index of an input vector in the stimulus.
Trial = tuple[Fault | None, int]


class Reading(NamedTuple):
    """The packed outputs on one vector, with a fault and without it."""

    faulty: int
    healthy: int


class _Vector(NamedTuple):
    """A packed vector for a netlist without a clock, with the vector before it and its index."""

    fault: Fault | None
    cycle: int
    vector: int
    before: int


def _has_memory(fault: Fault | None) -> bool:
    return fault is not None and FAULT_TYPES[fault.type].has_memory


class VerilatorEngine:
    """Implements `Engine` by sending one vector at a time to a simulator.

    Create one with `verilator_engine`.

    Args:
        netlist: The netlist that the simulator was built from.
        remote: The running simulators.
        faults: The faults that the simulator was built for, in the same order.
    """

    forkable = False

    def __init__(self, netlist: Netlist, remote: Remote, faults: Sequence[Fault]) -> None:
        self.netlist = netlist
        self._remote = remote
        self._slots = {fault[:3]: slot for slot, fault in enumerate(slotted(faults), start=1)}

    def _slot(self, fault: Fault | None) -> int:
        return NO_FAULT if fault is None else self._slots[fault[:3]]

    def _apply(self, trials: Iterable[_Vector]) -> list[Reading]:
        """Return an unclocked netlist's outputs, for each of some vectors."""
        steps, wanted = [], []
        for fault, cycle, vector, before in trials:
            slot, acts = (
                self._slot(fault),
                fault is not None and fault.cycle in (EVERY_CYCLE, cycle),
            )
            if _has_memory(fault):
                steps.append(Step(0, slot, run_i=1, vector_i=before))
            wanted.append(len(steps))
            steps.append(Step(0, slot, int(acts), run_i=1, vector_i=vector))
        with self._remote.connect() as apply:
            outputs = apply(steps)
        return [Reading(*outputs[index][:2]) for index in wanted]

    def _run_cycles(
        self,
        faults: Sequence[Fault | None],
        chunks: Iterable[Sequence[tuple[int, Sequence[int]]]],
        acts: Acts | None = None,
    ) -> Iterator[list[list[int]]]:
        """Run clock cycles with a fault in each lane, starting with every flip-flop at 0.

        Args:
            faults: The faults for the first lanes.
            chunks: Runs of cycles. A cycle is a packed vector and the lanes to read in that cycle.
            acts: The cycles in which the faults act, as in `simulate`.

        Yields:
            For each chunk, the simulator's output ports for each lane that was read, in order.
        """
        assert len(faults) <= LANES
        slots, on, start = [self._slot(fault) for fault in faults], [0] * len(faults), 0
        with self._remote.connect() as apply:
            apply([Step(lane, slot) for lane, slot in enumerate(slots)])
            for chunk in chunks:
                switched = defaultdict(list)  # by cycle, the lanes whose fault starts or stops
                for lane, fault in enumerate(faults):
                    acting = acting_cycles(fault, start, len(chunk), acts)
                    if start == 0 and _has_memory(fault):
                        acting[:1] = False  # The first cycle has no transition.
                    for offset in np.flatnonzero(np.diff(acting, prepend=bool(on[lane]))).tolist():
                        switched[start + offset].append(lane)
                steps: list[Step] = []
                wanted: list[int] = []
                for cycle, (vector, lanes) in enumerate(chunk, start):
                    first, *others = lanes or [0]
                    for lane in switched.get(cycle, ()):
                        on[lane] ^= 1
                        if lane != first:
                            steps.append(Step(lane, slots[lane], on[lane], 0, 0, vector))
                    wanted += range(len(steps), len(steps) + len(lanes))
                    steps.append(Step(first, slots[first], on[first], int(cycle == 0), 1, vector))
                    steps += [Step(lane, slots[lane], on[lane], 0, 0, vector) for lane in others]
                outputs, start = apply(steps), start + len(chunk)
                yield [outputs[index] for index in wanted]

    def _run_alone(
        self, chunks: Iterable[Bits], fault: Fault | None, acts: Acts | None = None
    ) -> Iterator[list[list[int]]]:
        cycles = ([(vector, [0]) for vector in to_ints(chunk)] for chunk in chunks)
        return self._run_cycles([fault], cycles, acts)

    def simulate(
        self, chunks: Iterable[Bits], fault: Fault | None = None, acts: Acts | None = None
    ) -> Iterator[Bits]:
        for ports in self._run_alone(chunks, fault, acts):
            yield from_ints([faulty for faulty, *_ in ports], len(self.netlist.output_nets))

    def share_replays(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        """Split `faults`, in their order, into lists that can each be passed to `observe`.

        In a clocked netlist, checking one cycle means running all the cycles before it. The faults
        of a list share one such run (a replay), each in a separate lane.
        """
        return [list(faults[start : start + LANES]) for start in range(0, len(faults), LANES)]

    def observe(self, trials: Sequence[Trial], stimulus: Stimulus) -> list[Reading]:
        """Return the outputs for each trial.

        Args:
            trials: Pairs of a fault and the index of a vector. The faults must all come from one of
                the lists that `share_replays` returns.
            stimulus: The vectors that the indices refer to.
        """
        # In the order of their vectors, trials fit into one run, and the inputs change least often.
        order = sorted(range(len(trials)), key=lambda trial: trials[trial][1])
        faults, indices = zip(*(trials[trial] for trial in order), strict=True)
        if self.netlist.flip_flops:
            readings = self._replay(faults, indices, stimulus)
        else:
            # The first vector stands before itself, and so has no transition.
            rows = to_ints(stimulus.rows(np.subtract.outer(indices, [0, 1]).clip(min=0).ravel()))
            readings = self._apply(map(_Vector, faults, indices, rows[::2], rows[1::2]))
        return [reading for _, reading in sorted(zip(order, readings, strict=True))]

    def _replay(
        self, faults: Sequence[Fault | None], cycles: Sequence[int], stimulus: Stimulus
    ) -> list[Reading]:
        """Run a clocked netlist once, and read each fault in its cycle. The cycles must ascend."""
        lane_of = {fault: lane for lane, fault in enumerate(dict.fromkeys(faults))}
        lanes_at = defaultdict(list)
        for fault, cycle in zip(faults, cycles, strict=True):
            lanes_at[cycle].append(lane_of[fault])
        end = cycles[-1] + 1

        def chunks() -> Iterator[list[tuple[int, Sequence[int]]]]:
            for block in stimulus.blocks():
                if block.start >= end:
                    return
                vectors = enumerate(to_ints(block.bits()[: end - block.start]), block.start)
                yield [(vector, lanes_at.get(cycle, ())) for cycle, vector in vectors]

        ports = itertools.chain(*self._run_cycles(list(lane_of), chunks()))
        return [Reading(faulty, healthy) for faulty, healthy, *_ in ports]

    def batches(self, faults: Sequence[Fault], jobs: int = 1) -> list[list[Fault]]:
        strikes = [fault for fault in faults if fault.cycle != EVERY_CYCLE]
        others = [fault for fault in faults if fault.cycle == EVERY_CYCLE]
        return [
            group[start : start + _FAULTS_PER_BATCH]
            for group in (strikes, others)
            for start in range(0, len(group), _FAULTS_PER_BATCH)
        ]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        width = len(self.netlist.output_nets)
        is_strike = bool(self.netlist.flip_flops) and any(f.cycle != EVERY_CYCLE for f in batch)

        # A simulator holds the state of only one fault. So each fault runs through the whole
        # stimulus in turn, and a `Stimulus` keeps its outputs in a file. One more bit after them
        # says whether the state is wrong.
        def outputs_under(fault: Fault | None) -> Iterator[Block]:
            chunks = (
                from_ints([faulty | any(wrong) << width for faulty, _, *wrong in ports], width + 1)
                for ports in self._run_alone(stimulus.chunks(), fault)
            )
            return Stimulus(chunks, width=width + 1, origin="outputs").blocks()

        golden, *faulty = map(outputs_under, [None, *batch])
        for block, healthy_block, *faulty_blocks in zip(
            stimulus.blocks(), golden, *faulty, strict=True
        ):
            flips = np.stack([outputs.planes ^ healthy_block.planes for outputs in faulty_blocks])
            responses = Responses.ungrouped(
                block, healthy_block.planes[:width], flips[:, :width].copy()
            )
            yield replace(responses, in_state=flips[:, width].copy()) if is_strike else responses

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        shift, result = feedback.nets[0], self.netlist.output_bits("result")
        other_inputs = ~(((1 << feedback.width) - 1) << shift)
        sums = before = [0] * (len(faults) * vectors.shape[1])
        for cycle, step in enumerate(vectors):
            chains = zip(itertools.product(faults, to_ints(step)), sums, before, strict=True)
            trials = [
                _Vector(fault, cycle, (vector & other_inputs) | (total << shift), earlier)
                for (fault, vector), total, earlier in chains
            ]
            outputs = [faulty for faulty, _ in self._apply(trials)]
            sums = to_ints(from_ints(outputs, len(self.netlist.output_nets))[:, result])
            before = [trial.vector for trial in trials]
        return from_ints(sums, feedback.width).reshape(len(faults), vectors.shape[1], -1)


@contextmanager
def verilator_engine(
    netlist: Netlist, faults: Sequence[Fault], jobs: int = 1
) -> Iterator[VerilatorEngine]:
    """Start the reference engine, building its simulator unless the cache has one.

    Args:
        netlist: The netlist to simulate.
        faults: Every fault that will be selected. One strike, or its fault without a cycle, stands
            for all the strikes of its site.
        jobs: How many cores to build on.
    """
    outputs = [*OUTPUTS, IN_STATE] if compares_state(netlist, faults) else OUTPUTS
    with Remote(build_lanes(netlist, faults, jobs), Step._fields, outputs, STEP) as remote:
        yield VerilatorEngine(netlist, remote, faults)
