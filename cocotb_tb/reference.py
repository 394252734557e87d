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
from typing import NamedTuple

import numpy as np

from stuckat.cocotb_tb.lanes import LANES, NO_FAULT, OUTPUTS, STEP, Step, build_lanes
from stuckat.cocotb_tb.verilator.remote import Remote
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import Bits, from_ints, to_ints
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.stimulus import Stimulus

_FAULTS_PER_BATCH = 32

# A fault (None for the healthy unit), and an input vector. `_apply` takes the packed vector itself,
# and `observe` takes the vector's index in the stimulus.
Trial = tuple[Fault | None, int]


class Reading(NamedTuple):
    """The packed outputs on one vector, with a fault and without it."""

    faulty: int
    healthy: int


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
        self._slots: dict[Fault | None, int] = {None: NO_FAULT}
        self._slots |= {fault: slot for slot, fault in enumerate(faults, start=1)}

    def _apply(self, trials: Iterable[Trial]) -> list[Reading]:
        """Return an unclocked netlist's outputs, for each fault and packed vector."""
        steps = [Step(0, self._slots[fault], run_i=1, vector_i=vector) for fault, vector in trials]
        with self._remote.connect() as apply:
            return [Reading(*outputs) for outputs in apply(steps)]

    def _run_cycles(
        self, faults: Sequence[Fault | None], chunks: Iterable[Iterable[tuple[int, Sequence[int]]]]
    ) -> Iterator[list[Reading]]:
        """Run clock cycles with a fault in each lane, starting with every flip-flop at 0.

        Args:
            faults: The faults for the first lanes.
            chunks: Runs of cycles. A cycle is a packed vector and the lanes to read in that cycle.

        Yields:
            For each chunk, the outputs of the lanes that were read, in order.
        """
        assert len(faults) <= LANES
        slots, clear = [self._slots[fault] for fault in faults], 1
        with self._remote.connect() as apply:
            apply([Step(lane, slot) for lane, slot in enumerate(slots)])
            for chunk in chunks:
                steps: list[Step] = []
                wanted: list[int] = []
                for vector, lanes in chunk:
                    wanted += range(len(steps), len(steps) + len(lanes))
                    first, *others = lanes or [0]
                    steps.append(Step(first, slots[first], clear, 1, vector))
                    steps += [Step(lane, slots[lane], 0, 0, vector) for lane in others]
                    clear = 0
                outputs = apply(steps)
                yield [Reading(*outputs[index]) for index in wanted]

    def simulate(self, chunks: Iterable[Bits], fault: Fault | None = None) -> Iterator[Bits]:
        cycles = ([(vector, [0]) for vector in to_ints(chunk)] for chunk in chunks)
        for readings in self._run_cycles([fault], cycles):
            yield from_ints([faulty for faulty, _ in readings], len(self.netlist.output_nets))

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
            vectors = to_ints(stimulus.rows(np.array(indices)))
            readings = self._apply(zip(faults, vectors, strict=True))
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

        return list(itertools.chain(*self._run_cycles(list(lane_of), chunks())))

    def batches(self, faults: Sequence[Fault], jobs: int = 1) -> list[list[Fault]]:
        starts = range(0, len(faults), _FAULTS_PER_BATCH)
        return [list(faults[start : start + _FAULTS_PER_BATCH]) for start in starts]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        # A simulator holds the state of only one fault. So each fault runs through the whole
        # stimulus in turn, and a `Stimulus` keeps its outputs in a file.
        width = len(self.netlist.output_nets)
        golden, *faulty = (
            Stimulus(
                self.simulate(stimulus.chunks(), fault), width=width, origin="outputs"
            ).blocks()
            for fault in [None, *batch]
        )
        for block, healthy_block, *faulty_blocks in zip(
            stimulus.blocks(), golden, *faulty, strict=True
        ):
            flips = np.stack([outputs.planes ^ healthy_block.planes for outputs in faulty_blocks])
            yield Responses.ungrouped(block, healthy_block.planes, flips)

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        shift, result = feedback.nets[0], self.netlist.output_bits("result")
        other_inputs = ~(((1 << feedback.width) - 1) << shift)
        sums = [0] * (len(faults) * vectors.shape[1])
        for step in vectors:
            trials = zip(itertools.product(faults, to_ints(step)), sums, strict=True)
            readings = self._apply(
                (fault, (vector & other_inputs) | (total << shift))
                for (fault, vector), total in trials
            )
            outputs = [faulty for faulty, _ in readings]
            sums = to_ints(from_ints(outputs, len(self.netlist.output_nets))[:, result])
        return from_ints(sums, feedback.width).reshape(len(faults), vectors.shape[1], -1)


@contextmanager
def verilator_engine(
    netlist: Netlist, faults: Sequence[Fault], jobs: int = 1
) -> Iterator[VerilatorEngine]:
    """Start the reference engine, building its simulator unless the cache has one.

    Args:
        netlist: The netlist to simulate.
        faults: Every fault that will be selected.
        jobs: How many cores to build on.
    """
    with Remote(build_lanes(netlist, faults, jobs), Step._fields, OUTPUTS, STEP) as remote:
        yield VerilatorEngine(netlist, remote, faults)
