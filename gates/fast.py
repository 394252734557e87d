"""The fast engine: bit-parallel, vectorised, and in need of no C compiler.

Without a clock, a lane is a vector, and campaigns simulate only cones. With one, each cycle
depends on the last, so a lane is a fault and the whole netlist runs.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stuckat.gates.bits import (
    ALL_LANES,
    BLOCK,
    WORDS,
    Bits,
    broadcast,
    from_planes,
    to_planes,
    to_words,
    transpose_words,
)
from stuckat.gates.cones import ConeSimulator
from stuckat.gates.engine import Responses
from stuckat.gates.faults import Fault
from stuckat.gates.lanes import LaneSimulator
from stuckat.gates.machine import new_rows, reuse_rows
from stuckat.gates.netlist import Netlist, Port
from stuckat.gates.stimulus import Stimulus

_FAULTS_PER_CLOCKED_BATCH = BLOCK - 1  # the last lane stays fault-free


class FastEngine:
    """Implements `Engine`."""

    forkable = True

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self._reused_rows = reuse_rows(netlist)
        self._lanes = LaneSimulator(netlist, self._reused_rows)

    @functools.cached_property
    def _cones(self) -> ConeSimulator:
        return ConeSimulator(self.netlist, self._reused_rows)

    def simulate(self, chunks: Iterable[Bits], fault: Fault | None = None) -> Iterator[Bits]:
        machine = self._lanes.machine([fault], np.full((1, WORDS), ALL_LANES))

        def cycles(bits: Bits) -> Bits:
            return (machine.run(broadcast(bits))[..., 0] & np.uint64(1)).astype(np.uint8)

        def vectors(bits: Bits) -> Bits:
            return from_planes(machine.run(to_planes(bits)[np.newaxis])[0], len(bits))

        run, size = (cycles, 64) if self.netlist.flip_flops else (vectors, BLOCK)
        for chunk in chunks:
            yield np.concatenate([run(chunk[at : at + size]) for at in range(0, len(chunk), size)])

    def batches(self, faults: Sequence[Fault]) -> list[list[Fault]]:
        if not self.netlist.flip_flops:
            return self._cones.batches(faults)
        size = _FAULTS_PER_CLOCKED_BATCH
        return [list(faults[start : start + size]) for start in range(0, len(faults), size)]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        if self.netlist.flip_flops:
            return self._clocked_responses(batch, stimulus)
        return self._cones.responses(batch, stimulus)

    def _clocked_responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        machine = self._lanes.machine(batch, to_planes(np.eye(len(batch), dtype=np.uint8)))
        width = len(self.netlist.output_nets)
        outputs = new_rows(64, width)  # (cycles, output bits, lanes)
        by_lane = new_rows(BLOCK, width)  # (lanes, output bits, cycles)
        for block in stimulus.blocks():
            bits = from_planes(block.planes)
            for word in range(-(-block.vectors // 64)):
                machine.run(broadcast(bits[64 * word : 64 * (word + 1)]), outputs)
                turned = transpose_words(outputs).transpose(2, 0, 1)
                by_lane[..., word] = turned.reshape(BLOCK, width)
            golden = by_lane[-1].copy()
            by_lane ^= golden
            yield Responses(
                block=block,
                golden=golden,
                flips=by_lane[: len(batch)],
                active=np.full((len(batch), WORDS), ALL_LANES),
                group_of=np.arange(len(batch), dtype=np.int64),
            )

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        # Each word of a plane holds every chain, under a fault of its own.
        steps, chains, width = vectors.shape
        inputs = new_rows(steps, width)
        inputs[:] = to_words(vectors.transpose(0, 2, 1).reshape(-1, chains)).reshape(steps, -1, 1)
        masks = np.eye(WORDS, dtype=np.uint64) * ALL_LANES
        outputs = new_rows(steps, feedback.width)
        results = []
        for start in range(0, len(faults), WORDS):
            group = faults[start : start + WORDS]
            self._lanes.machine(group, masks[: len(group)], feedback.nets).run(inputs, outputs)
            results.append(from_planes(outputs[-1]).reshape(WORDS, 64, -1)[: len(group), :chains])
        return np.concatenate(results)
