"""Running totals for a batch of faults. Their size does not depend on the number of vectors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.core.seeds import random_words
from stuckat.extractor.distil.reduction import (
    LEVELS,
    RISES,
    WITNESSES,
    Given,
    Layout,
    Scratch,
    Totals,
    reduce_block,
)
from stuckat.extractor.distil.subsample import SUBSAMPLE, Sample
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words, to_planes
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.transpose import packed_of
from stuckat.signatures_db.storage.schema import OUTCOMES

Counts = NDArray[np.int64]


def _layout(netlist: Netlist) -> Layout[Counts, int]:
    outputs, numbers = len(netlist.output_nets), netlist.result_numbers
    bits, alarms = np.array(netlist.result_words), netlist.alarms
    (rows, columns), width = netlist.grid, bits.shape[1]
    is_data, place_of = np.zeros((2, outputs), np.int64)
    is_data[netlist.output_bits("result") + netlist.output_bits("data")] = 1
    column_of = np.full(outputs, columns)
    column_of[bits], place_of[bits] = np.indices(bits.shape)
    return Layout(
        *(outputs, is_data, column_of, place_of, len(alarms), np.array(alarms, np.int64)),
        *(columns, rows, width, bits),
        *(
            (numbers.man_bits, numbers.exp_bits, numbers.has_inf)
            if isinstance(numbers, Format)
            else (width if numbers else 0, 0, False)
        ),
    )


class Tally:
    """Each public array has a row for each fault; the counts are views that `add` updates."""

    def __init__(self, netlist: Netlist, faults: int, seed: int) -> None:
        self._netlist, self._seed = netlist, seed
        self._layout = layout = _layout(netlist)
        self._row_nets = [net for port in netlist.ports_with("row") for net in port.nets]
        grid, width = layout.rows * layout.columns, layout.width
        counts = np.zeros((faults, RISES + 3 * width + grid), np.int64)
        self.outcomes, self.classes, self.rises, self.falls, self.multiplicity, self.footprint = (
            np.split(counts, [len(OUTCOMES), *(RISES + part * width for part in range(4))], axis=1)
        )
        self.vectors_by_row = np.zeros(layout.rows, np.int64)
        self.hashes = np.zeros(faults, np.uint64)
        witnesses = (faults, len(OUTCOMES), WITNESSES)  # each outcome's first
        self.witness_vectors = np.full(witnesses, -1, np.int64)
        self.witness_outputs = np.zeros((*witnesses, layout.outputs), np.uint8)
        fields = 2 + -(-width // 64)
        levels, self.sample_sizes = np.zeros((2, faults), np.int64)
        entries = np.zeros((faults, 2 * SUBSAMPLE, fields), np.uint64)
        sample = Sample(fields, levels, self.sample_sizes, entries)
        self._totals: Totals[Any, int] = Totals(
            counts.shape[1], counts, self.hashes, self.witness_vectors, self.witness_outputs, sample
        )
        waiting = RISES + 3 * width + layout.rows
        self._scratch = Scratch(
            shown=new_rows(layout.outputs),
            live=np.zeros(layout.outputs + 1, np.uint64),
            places=np.zeros(layout.outputs, np.uint64),
            planes=new_rows(waiting),
            counter_of=np.zeros(waiting, np.uint64),
            digits=new_rows(width.bit_length() + 1),
            classes=new_rows(layout.columns, 3),
        )

    def subsample(self, faults: Counts) -> tuple[Words, Words]:
        """Give right results, (faults, SUBSAMPLE), and masks, (faults, SUBSAMPLE, words).

        Unused masks are 0, and so are the right results if they are not numbers.
        """
        sample = self._totals.sample
        entries = sample.entries[faults, :SUBSAMPLE]
        entries[np.arange(SUBSAMPLE) >= sample.sizes[faults, np.newaxis]] = 0
        return entries[..., 1], entries[..., 2:]

    def _reaches(self, block: int) -> Words:
        size = LEVELS * WORDS
        columns = range(self._layout.columns)
        draws = [random_words(self._seed, f"subsample {n}", size, block * size) for n in columns]
        halves = np.reshape(draws, (-1, LEVELS, WORDS))
        halves[:, 0], halves[:, -2:] = ALL_LANES, 0
        return np.bitwise_and.accumulate(halves, axis=1)

    def _right_results(self, golden: Words) -> Words:
        if self._netlist.result_numbers is None:
            return np.zeros(BLOCK, np.uint64)
        return np.stack([packed_of(golden[bits], 8) for bits in self._layout.bits]).view(np.uint64)

    def add(self, responses: Responses) -> None:
        block, index = responses.block, responses.block.start // BLOCK
        in_row = real = to_planes(np.ones((block.vectors, 1), np.uint8))
        for net in self._row_nets:
            in_row = np.vstack([in_row & ~block.planes[net], in_row & block.planes[net]])
        self.vectors_by_row += np.bitwise_count(in_row).sum(axis=1, dtype=np.int64)
        self._scratch.shown[:] = responses.golden
        size = responses.golden.size
        given: Given[NDArray[np.integer], int] = Given(
            start=block.start,
            real=real,
            in_row=in_row,
            keys=random_words(0, "behaviour", size, index * size),
            reaches=self._reaches(index),
            right=self._right_results(responses.golden),
            golden=responses.golden,
            groups=len(responses.first_fault) - 1,
            first_flip=responses.first_flip,
            flips=responses.flips,
            bit_of=responses.bit_of,
            first_fault=responses.first_fault,
            active=responses.active,
        )
        reduce_block(self._layout, given, self._totals, self._scratch)
