"""Running totals for a batch of faults. Their size does not depend on the number of vectors."""

import numpy as np

from stuckat.core.seeds import random_words
from stuckat.extractor import kernels
from stuckat.extractor.features import Features
from stuckat.gates.bits import ALL_LANES, BLOCK, WORDS, Words, to_planes
from stuckat.gates.engine import Responses
from stuckat.gates.machine import new_rows
from stuckat.gates.netlist import Netlist
from stuckat.signatures_db.schema import OUTCOMES

WITNESSES = 3
_GROUPS_AT_ONCE = 32  # so that their feature planes stay in the CPU's cache


def _any(planes: Words) -> Words:
    """OR (groups, bits, WORDS) over the bits."""
    merged: Words = np.bitwise_or.reduce(planes, axis=1)
    return merged


class Tally:
    def __init__(self, netlist: Netlist, features: Features, faults: int, seed: int) -> None:
        self.features = features
        self._netlist, self._seed = netlist, seed
        self._results, self._alarms = netlist.output_bits("result"), netlist.output_bits("alarm")
        self._row_nets = [net for port in netlist.ports_with("row") for net in port.nets]
        self._machine = features.machine()
        self._planes = new_rows(_GROUPS_AT_ONCE, features.count)
        rows, columns = netlist.grid
        shape = (faults, len(OUTCOMES))

        self.outcomes = np.zeros(shape, np.int64)  # vectors
        self.witness_vectors = np.full((*shape, WITNESSES), -1, np.int64)  # each outcome's first
        self.witness_outputs = np.zeros((*shape, WITNESSES, len(netlist.output_nets)), np.uint8)
        self.hashes = np.zeros(faults, np.uint64)
        self.counts = np.zeros((columns, faults, features.count), np.int64)
        self.vectors_by_row = np.zeros(rows, np.int64)
        self._sampling = np.zeros((faults, 2), np.int64)
        self._entries = np.zeros((faults, 2 * kernels.SUBSAMPLE, kernels.ENTRY), np.uint64)

    def subsample(self) -> tuple[Words, Words]:
        """Give each fault's right results and masks, (faults, SUBSAMPLE); unused masks are 0."""
        entries = self._entries[:, : kernels.SUBSAMPLE]
        used = np.arange(kernels.SUBSAMPLE) < self._sampling[:, 1:]
        return entries[..., 1], np.where(used, entries[..., 2], np.uint64(0))

    def add(self, responses: Responses) -> None:
        block = responses.block
        real = to_planes(np.ones((block.vectors, 1), np.uint8))
        active = responses.active & real
        self._add_outcomes(responses, active)

        bits = len(responses.golden)
        size = bits * 2 * WORDS
        keys = random_words(0, "behaviour", size, start=block.start // BLOCK * size)
        kernels.hash_planes(
            len(active), responses.group_of, active, responses.flips, bits, keys, self.hashes
        )

        row_of = block.bits()[:, self._row_nets] @ (1 << np.arange(len(self._row_nets)))
        self.vectors_by_row += np.bincount(row_of, minlength=len(self.vectors_by_row))
        for column in range(len(self.counts)):
            self._add_results(responses, active, column)

    def _add_outcomes(self, responses: Responses, active: Words) -> None:
        flips, golden = responses.flips, responses.golden
        exposed, wrong = _any(flips), _any(flips[:, self._results])
        alarm = _any(flips[:, self._alarms] ^ golden[self._alarms])
        by_group = np.stack([exposed & ~wrong & ~alarm, exposed & alarm, wrong & ~alarm], axis=1)
        marked = by_group[responses.group_of] & active[:, np.newaxis]
        before = self.outcomes.copy()
        self.outcomes += np.bitwise_count(marked).sum(axis=2, dtype=np.int64)

        while (lacking := before < np.minimum(self.outcomes, WITNESSES)).any():
            fault, outcome = np.nonzero(lacking)
            word = (marked[fault, outcome] != 0).argmax(axis=1)
            pending = marked[fault, outcome, word]
            rest = pending & (pending - np.uint64(1))
            lane = np.bitwise_count((pending ^ rest) - np.uint64(1))
            marked[fault, outcome, word] = rest
            faulty = flips[responses.group_of[fault], :, word] ^ golden[:, word].T
            slot = (fault, outcome, before[fault, outcome])
            self.witness_vectors[slot] = responses.block.start + 64 * word + lane
            self.witness_outputs[slot] = faulty >> lane[:, np.newaxis] & np.uint64(1)
            before += lacking

    def _reaches(self, block_start: int, column: int) -> Words:
        size = kernels.LEVELS * WORDS
        halves = random_words(self._seed, f"subsample {column}", size, block_start // BLOCK * size)
        halves = halves.reshape(kernels.LEVELS, WORDS)
        halves[0], halves[-2:] = ALL_LANES, 0
        return np.bitwise_and.accumulate(halves)

    def _add_results(self, responses: Responses, active: Words, column: int) -> None:
        features, bits = self.features, self._netlist.result_words[column]
        golden = responses.golden[bits]
        features.load(self._machine, golden, responses.block.planes[self._row_nets])
        reaches = self._reaches(responses.block.start, column)
        for first in range(0, len(responses.flips), _GROUPS_AT_ONCE):
            flips = responses.flips[first : first + _GROUPS_AT_ONCE].take(bits, axis=1)
            planes = self._machine.run(flips, self._planes[: len(flips)])
            own = slice(*np.searchsorted(responses.group_of, [first, first + len(flips)]))
            faults = (len(active[own]), responses.group_of[own] - first, active[own])
            kernels.count_planes(*faults, planes, features.count, self.counts[column, own])
            kernels.subsample(
                *(*faults, flips, golden, len(bits)),
                *(planes, features.count * WORDS),  # `wrong` is each group's first plane
                *(reaches, self._sampling[own], self._entries[own]),
            )
