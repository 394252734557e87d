"""The fast engine: bit-parallel, vectorised, and in need of no C compiler.

Without a clock, a lane is a vector, and campaigns simulate only cones. With one, each cycle
depends on the last, so a lane is a fault and the whole netlist runs.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import (
    ALL_LANES,
    BLOCK,
    WORDS,
    Bits,
    broadcast,
    from_planes,
    to_planes,
    to_words,
)
from stuckat.gates.simulate.cones import ConeSimulator
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.lanes import LaneSimulator
from stuckat.gates.simulate.machine import new_rows, reuse_rows
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.transpose import transpose_words

# A clocked batch is one of these wide, and its last lane stays fault-free.
_CLOCKED_WORDS = (8, 16, 32)
_CLOCKED_FLIPS = 1 << 20  # planes, in which a batch keeps a block's responses


def _words_for(faults: float) -> int:
    return next((words for words in _CLOCKED_WORDS if faults < 64 * words), _CLOCKED_WORDS[-1])


class FastEngine:
    """Implements `Engine`."""

    forkable = True

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self._reused_rows = reuse_rows(netlist)
        self._lanes = LaneSimulator(netlist, self._reused_rows)

    @functools.cached_property
    def _cones(self) -> ConeSimulator:
        return ConeSimulator(self.netlist, int(self._reused_rows.max()) + 1)

    def simulate(self, chunks: Iterable[Bits], fault: Fault | None = None) -> Iterator[Bits]:
        words = _CLOCKED_WORDS[0] if self.netlist.flip_flops else WORDS
        machine = self._lanes.machine([fault], np.full((1, words), ALL_LANES))

        def cycles(bits: Bits) -> Bits:
            return (machine.run(broadcast(bits, words))[..., 0] & np.uint64(1)).astype(np.uint8)

        def vectors(bits: Bits) -> Bits:
            return from_planes(machine.run(to_planes(bits)[np.newaxis])[0], len(bits))

        run, size = (cycles, 64) if self.netlist.flip_flops else (vectors, BLOCK)
        for chunk in chunks:
            yield np.concatenate([run(chunk[at : at + size]) for at in range(0, len(chunk), size)])

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        if not self.netlist.flip_flops:
            return self._cones.batches(faults, jobs)
        # A wider batch costs less for each fault, but a narrower one may be needed to fill a core.
        room = min(len(faults) / jobs, _CLOCKED_FLIPS / len(self.netlist.output_nets) / 2)
        size = 64 * _words_for(room) - 1
        return [list(faults[start : start + size]) for start in range(0, len(faults), size)]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        if self.netlist.flip_flops:
            return self._clocked_responses(batch, stimulus)
        return self._cones.responses(batch, stimulus)

    def _clocked_responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        words, width = _words_for(len(batch)), len(self.netlist.output_nets)
        masks = to_planes(np.eye(len(batch), dtype=np.uint8))[:, :words]
        machine = self._lanes.machine(batch, masks)
        outputs = new_rows(64, width, words=words)  # (cycles, output bits, lanes)
        by_lane = new_rows(words, 64, width)  # (lanes, output bits, cycles)
        for block in stimulus.blocks():
            bits = from_planes(block.planes)
            for word in range(-(-block.vectors // 64)):
                machine.run(broadcast(bits[64 * word : 64 * (word + 1)], words), outputs)
                transpose_words(outputs.reshape(1, 64, -1))
                by_lane[..., word] = outputs.transpose(2, 0, 1)
            golden = by_lane[-1, -1].copy()
            by_lane ^= golden
            yield Responses.of_each(block, golden, by_lane.reshape(-1, width, WORDS)[: len(batch)])

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        # Each word of a plane holds every chain, under a fault of its own.
        steps, chains, width = vectors.shape
        inputs = new_rows(steps, width)
        inputs[:] = to_words(vectors.transpose(0, 2, 1).reshape(-1, chains)).reshape(steps, -1, 1)
        masks = np.eye(WORDS, dtype=np.uint64) * ALL_LANES
        outputs, result = (
            new_rows(steps, len(self.netlist.output_nets)),
            self.netlist.output_bits("result"),
        )
        results = []
        for start in range(0, len(faults), WORDS):
            group = faults[start : start + WORDS]
            self._lanes.machine(group, masks[: len(group)], feedback.nets).run(inputs, outputs)
            results.append(
                from_planes(outputs[-1, result]).reshape(WORDS, 64, -1)[: len(group), :chains]
            )
        return np.concatenate(results)
