"""The fast engine: a bit-parallel, vectorised fault simulator that needs no C compiler.

It is the extractor's default simulator. It holds each signal as a *plane*: an array of 64-bit words
in which every bit (a *lane*) belongs to a separate simulation. The lanes are used in two ways:

- Without a clock, input vectors are independent. So each lane holds a vector, and only the gates
  downstream of a fault are recomputed (`cones.py`).
- With a clock, each cycle depends on the one before. So each lane holds a fault, and the whole
  netlist runs cycle by cycle (`lanes.py`).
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

# With a clock, a batch's planes have one of these widths, in words. Each fault of the batch takes a
# lane, and the last lane is kept for the fault-free circuit.
_CLOCKED_WORDS = (8, 16, 32)
# With a clock, the responses to one block of vectors take a plane for each pair of a fault and an
# output bit. Batches are sized to need about this many planes at most, which is 256 MiB.
_MAX_RESPONSE_PLANES = 1 << 20


def _words_for(faults: float) -> int:
    """Return the narrowest width with a lane for each fault and one more, or else the widest."""
    return next((words for words in _CLOCKED_WORDS if faults < 64 * words), _CLOCKED_WORDS[-1])


class FastEngine:
    """The fast engine for one netlist. `Engine` documents its methods."""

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

        def run_cycles(bits: Bits) -> Bits:
            return (machine.run(broadcast(bits, words))[..., 0] & np.uint64(1)).astype(np.uint8)

        def run_vectors(bits: Bits) -> Bits:
            return from_planes(machine.run(to_planes(bits)[np.newaxis])[0], len(bits))

        run, size = (run_cycles, 64) if self.netlist.flip_flops else (run_vectors, BLOCK)
        for chunk in chunks:
            starts = range(0, len(chunk), size)
            yield np.concatenate([run(chunk[start : start + size]) for start in starts])

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        if not self.netlist.flip_flops:
            return self._cones.batches(faults, jobs)
        # A wider batch costs less per fault, but narrower ones may be needed to give every core a
        # batch, or to save memory. Rounding up to an allowed width can double the size, so the
        # limit on memory is halved.
        target_size = min(
            len(faults) / jobs, _MAX_RESPONSE_PLANES / len(self.netlist.output_nets) / 2
        )
        size = 64 * _words_for(target_size) - 1
        return [list(faults[start : start + size]) for start in range(0, len(faults), size)]

    def responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        if self.netlist.flip_flops:
            return self._clocked_responses(batch, stimulus)
        return self._cones.responses(batch, stimulus)

    def _clocked_responses(self, batch: Sequence[Fault], stimulus: Stimulus) -> Iterator[Responses]:
        """Run fault `k` in lane `k`, 64 cycles at a time.

        The outputs are then transposed so that a lane is a cycle, which is what `Responses` holds.
        """
        words, width = _words_for(len(batch)), len(self.netlist.output_nets)
        masks = to_planes(np.eye(len(batch), dtype=np.uint8))[:, :words]
        machine = self._lanes.machine(batch, masks)
        # The shape is (64 cycles, output bits, words), and each bit of a word is one fault.
        outputs = new_rows(64, width, words=words)
        # The shape is (words, 64, output bits, WORDS). The first two axes together select a fault,
        # and each bit of a word is one cycle.
        by_lane = new_rows(words, 64, width)
        for block in stimulus.blocks():
            bits = from_planes(block.planes)
            for word in range(-(-block.vectors // 64)):
                machine.run(broadcast(bits[64 * word : 64 * (word + 1)], words), outputs)
                transpose_words(outputs.reshape(1, 64, -1))
                by_lane[..., word] = outputs.transpose(2, 0, 1)
            golden = by_lane[-1, -1].copy()  # the last lane has no fault
            by_lane ^= golden
            yield Responses.ungrouped(
                block, golden, by_lane.reshape(-1, width, WORDS)[: len(batch)]
            )

    def accumulate(self, faults: Sequence[Fault | None], vectors: Bits, feedback: Port) -> Bits:
        # Each chain (one dot product) takes one bit of a 64-bit word. Every word of a plane gets
        # the same inputs but a different fault, so one run simulates all chains under WORDS faults.
        steps, chains, width = vectors.shape
        inputs = new_rows(steps, width)
        inputs[:] = to_words(vectors.transpose(0, 2, 1).reshape(-1, chains)).reshape(steps, -1, 1)
        masks = np.eye(WORDS, dtype=np.uint64) * ALL_LANES
        outputs = new_rows(steps, len(self.netlist.output_nets))
        result_bits = self.netlist.output_bits("result")
        results = []
        for start in range(0, len(faults), WORDS):
            group = faults[start : start + WORDS]
            self._lanes.machine(group, masks[: len(group)], feedback.nets).run(inputs, outputs)
            by_fault = from_planes(outputs[-1, result_bits]).reshape(WORDS, 64, -1)
            results.append(by_fault[: len(group), :chains])
        return np.concatenate(results)
