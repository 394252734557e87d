"""The running totals of what each fault in a batch has done to the outputs.

`campaign.py` makes one `Tally` for each batch, and adds the simulator's responses to it, one block
of input vectors at a time. The totals do not grow with the number of vectors. The counting itself
is done by the kernel in `reduction.py`, for which this module allocates and prepares the arrays.
`columns.py` then turns the totals into rows of the database.

A *result* is one number among the outputs. An array or a memory has a *grid* of results, of which
the outputs show one row at a time. A *plane* has one bit (a *lane*) for each vector of a block.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.core.seeds import random_words
from stuckat.extractor.distil.reduction import (
    DETECTED,
    EVENTS,
    LEVELS,
    OUTCOME_NAMES,
    RISES,
    SILENT,
    UNDECIDED,
    WRONG_VALID,
    ZEROED,
    BlockInputs,
    Layout,
    Scratch,
    Totals,
    reduce_block,
)
from stuckat.extractor.distil.subsample import SUBSAMPLE, Sample
from stuckat.extractor.distil.window import AlarmWindow
from stuckat.extractor.distil.witnesses import WITNESSES, Witnesses
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.valid import valid_bits
from stuckat.gates.simulate.bits import ALL_LANES, BLOCK, WORDS, Words, to_planes
from stuckat.gates.simulate.engine import Responses
from stuckat.gates.simulate.machine import new_rows
from stuckat.gates.simulate.reading import OutputReader
from stuckat.gates.simulate.transpose import planes_to_packed

Counts = NDArray[np.int64]


def _layout(netlist: Netlist) -> Layout[Counts, int]:
    """Describe a netlist's outputs for the kernel."""
    outputs, numbers = len(netlist.output_nets), netlist.result_numbers
    bits, alarms = np.array(netlist.result_words), netlist.alarms
    (rows, columns), width = netlist.grid, bits.shape[1]
    is_data, is_valid, position_of = np.zeros((3, outputs), np.int64)
    is_valid[[flag.bit for flag in valid_bits(netlist)]] = 1
    is_data[netlist.output_bits("result") + netlist.output_bits("data")] = 1
    column_of = np.full(outputs, columns)
    column_of[bits], position_of[bits] = np.indices(bits.shape)
    if isinstance(numbers, Format):
        man_bits, exp_bits, has_inf = numbers.man_bits, numbers.exp_bits, numbers.has_inf
    else:
        man_bits, exp_bits, has_inf = width if numbers else 0, 0, False
    return Layout(
        is_data=is_data | is_valid,
        is_valid=is_valid,
        column_of=column_of,
        position_of=position_of,
        alarm_count=len(alarms),
        alarms=np.array(alarms, np.int64),
        columns=columns,
        rows=rows,
        width=width,
        bits=bits,
        man_bits=man_bits,
        exp_bits=exp_bits,
        has_inf=has_inf,
    )


def _lane_levels(level_planes: Words) -> NDArray[np.uint8]:
    """Return each lane's level, (columns, BLOCK): the last of the level planes that marks it."""
    in_use = np.count_nonzero(level_planes.any(axis=(0, 2)))
    marks = np.unpackbits(level_planes[:, 1:in_use].view(np.uint8), axis=2, bitorder="little")
    levels: NDArray[np.uint8] = marks.sum(axis=1, dtype=np.uint8)
    return levels


class Tally:
    """What a batch of faults has done so far.

    `add` updates the attributes in place, and `finish` completes them after the last block. Data
    that the unit's valid flags mark as not read is in none of the totals.

    Args:
        netlist: The unit.
        faults: The number of faults in the batch.
        seed: Chooses each fault's *subsample*: the wrong results that are kept in full.
        alarm_window: How many cycles after an error an alarm still counts as its detection.
        timed: Whether to fill in `changed`.

    Attributes:
        changed: (faults, WORDS) planes of the latest block's vectors on which an output changed.
        outcomes: (faults, 4) counts of the vectors on which an output changed, in the order of
            `OUTCOME_NAMES`.
        can_be_undecided: Whether there is a window, or an alarm that the fault-free design raised.
        wrong_valid: (faults,) counts of the vectors on which a valid flag was wrong.
        classes: (faults, 3) counts of results that became zero, NaN and infinite.
        rises: (faults, result bits) counts of results in which each bit flipped from 0 to 1.
        falls: The same for flips from 1 to 0.
        multiplicity: (faults, result bits) counts of results with 1, 2, ... flipped bits.
        footprint: (faults, cells) counts of wrong results at each position of the grid, row by row.
        vectors: The number of vectors.
        reads: (rows, columns) counts of the vectors on which each result of the grid was read.
        hashes: (faults,) hashes, which are equal for faults that give the same outputs.
        witnesses: For each fault and outcome, the first vectors with that outcome. For "detected",
            they are the first on which the fault raises an alarm.
        sample: The subsamples.
    """

    def __init__(
        self,
        netlist: Netlist,
        faults: int,
        seed: int,
        alarm_window: int = 0,
        *,
        timed: bool = False,
    ) -> None:
        self._netlist, self._seed = netlist, seed
        self._layout = layout = _layout(netlist)
        self._row_nets = [net for port in netlist.ports_with("row") for net in port.nets]
        self._reader, outputs = OutputReader(netlist), len(netlist.output_nets)
        self._window = AlarmWindow(faults, outputs, alarm_window) if alarm_window else None
        has_events = timed or alarm_window > 0
        self._events = new_rows(faults if has_events else 0, EVENTS)
        self.changed = self._events[:, 0]
        grid, width = layout.rows * layout.columns, layout.width
        counts = np.zeros((faults, RISES + 3 * width + grid), np.int64)
        self.outcomes, self.wrong_valid = counts[:, : len(OUTCOME_NAMES)], counts[:, WRONG_VALID]
        self.classes = counts[:, ZEROED:RISES]
        self.rises, self.falls, self.multiplicity, self.footprint = np.split(
            counts[:, RISES:], [width, 2 * width, 3 * width], axis=1
        )
        self.can_be_undecided = alarm_window > 0
        self.vectors, self.reads = 0, np.zeros(netlist.grid, np.int64)
        self.hashes = np.zeros(faults, np.uint64)
        self.witnesses = Witnesses((faults, len(OUTCOME_NAMES)), outputs)
        fields = 2 + -(-width // 64)
        levels, sizes = np.zeros((2, faults), np.int64)
        entries = np.zeros((faults, SUBSAMPLE, fields), np.uint64)
        sample: Sample[Any, int] = Sample(fields, levels, sizes, entries)
        self.sample = sample
        self._totals: Totals[Any, int] = Totals(
            counters=counts.shape[1],
            counts=counts,
            hashes=self.hashes,
            witness_vectors=self.witnesses.vectors,
            has_events=int(has_events),
            events=self._events,
            sample=sample,
        )
        queue_size = RISES + 3 * width + layout.rows
        self._scratch = Scratch(
            faulty=new_rows(outputs),
            live=np.zeros(outputs + 1, np.uint64),
            positions=np.zeros(outputs, np.uint64),
            planes=new_rows(queue_size),
            counter_of=np.zeros(queue_size, np.uint64),
            digits=new_rows(width.bit_length() + 1),
            classes=new_rows(layout.columns, 3),
        )

    def subsample(self, faults: Counts) -> tuple[Words, Words]:
        """Return the sampled wrong results of the faults at these indices, which must be numbers.

        Returns:
            The fault-free results and the XOR masks, each (faults, SUBSAMPLE), padded with zeros.
        """
        entries = self.sample.entries[faults]
        entries[np.arange(SUBSAMPLE) >= self.sample.sizes[faults, np.newaxis]] = 0
        return entries[..., 1], entries[..., 2]

    def _level_planes(self, block: int) -> Words:
        """Draw the (columns, LEVELS) planes from which `subsample.py` picks a block's results.

        Plane 0 marks every lane, and each further plane marks a random half of the lanes in the one
        before. The last two planes mark no lanes, so that the kernel's loops over them end.
        """
        size = LEVELS * WORDS
        columns = range(self._layout.columns)
        draws = [random_words(self._seed, f"subsample {n}", size, block * size) for n in columns]
        halves = np.reshape(draws, (-1, LEVELS, WORDS))
        halves[:, 0], halves[:, -2:] = ALL_LANES, 0
        return np.bitwise_and.accumulate(halves, axis=1)

    def _golden_results(self, golden: Words) -> Words:
        """Pack each lane's fault-free results into words, or give zeros if they have no format."""
        if self._netlist.result_numbers is None:
            return np.zeros(BLOCK, np.uint64)
        return np.stack([planes_to_packed(golden[bits], 8) for bits in self._layout.bits]).view(
            np.uint64
        )

    def add(self, simulated: Responses, ends: Counts | None = None) -> Responses:
        """Add one block of responses to the totals. Blocks must arrive in order.

        Args:
            simulated: The engine's responses.
            ends: For each fault, the vector before which its run ends, if the stimulus goes on.
                An error whose alarm window passes that end is not found silent.

        Returns:
            The responses without the flips of data that is not read.
        """
        responses = self._reader.as_read(simulated)
        block, index = responses.block, responses.block.start // BLOCK
        in_row = has_vector = to_planes(np.ones((block.vectors, 1), np.uint8))
        for net in self._row_nets:  # each bit of the row's number splits every plane in two
            in_row = np.vstack([in_row & ~block.planes[net], in_row & block.planes[net]])
        read = np.bitwise_or.reduce(self._reader.lanes_read(responses.golden)[self._layout.bits], 1)
        self.reads += np.bitwise_count(in_row[:, np.newaxis] & read).sum(axis=2, dtype=np.int64)
        self.vectors += block.vectors
        self._events[:] = 0
        self._scratch.faulty[:] = responses.golden
        size, level_planes = responses.golden.size, self._level_planes(index)
        inputs: BlockInputs[NDArray[np.integer], int] = BlockInputs(
            start=block.start,
            has_vector=has_vector,
            in_row=in_row,
            keys=random_words(0, "behaviour", size, index * size),
            level_planes=level_planes,
            lane_levels=_lane_levels(level_planes),
            golden_results=self._golden_results(responses.golden),
            golden=responses.golden,
            groups=len(responses.first_fault) - 1,
            first_flip=responses.first_flip,
            flips=responses.flips,
            bit_of=responses.bit_of,
            first_fault=responses.first_fault,
            active=responses.active,
        )
        reduce_block(self._layout, inputs, self._totals, self._scratch)
        self.witnesses.store_outputs(simulated)

        false_alarms = np.zeros(WORDS, np.uint64)
        for bit, quiet in self._netlist.alarms:
            false_alarms |= (
                ~responses.golden[bit] if quiet else responses.golden[bit]
            ) & has_vector[0]
        self.can_be_undecided |= bool(false_alarms.any())
        if self._window:
            _, errors, own_alarms, changed_alarms = self._events.swapaxes(0, 1)
            self._window.add(simulated, errors, own_alarms, changed_alarms ^ false_alarms, ends)
        return responses

    def silent(self) -> Counts:
        """Count each fault's silent errors so far, without those whose alarm may still come."""
        return self._window.silent() if self._window else self.outcomes[:, SILENT].copy()

    def finish(self) -> None:
        """Revise the outcomes and their witnesses by the alarms that came late, if any may."""
        if not self._window:
            return
        silent, undecided = self._window.finish()
        outcomes, vectors, outputs = self.outcomes, self.witnesses.vectors, self.witnesses.outputs
        outcomes[:, DETECTED] += outcomes[:, SILENT] + outcomes[:, UNDECIDED] - silent - undecided
        outcomes[:, SILENT], outcomes[:, UNDECIDED] = silent, undecided
        # Undecided witnesses are stored only if all of a fault's errors are undecided. So they are
        # the first of the errors that the kernel found, whichever way it judged them.
        found = np.hstack([vectors[:, UNDECIDED], vectors[:, SILENT]])
        found_outputs = np.hstack([outputs[:, UNDECIDED], outputs[:, SILENT]])
        first = found.view(np.uint64).argsort(axis=1)[:, :WITNESSES]  # As unsigned, -1 sorts last.
        faults = np.arange(len(found))[:, np.newaxis]
        vectors[:, UNDECIDED], outputs[:, UNDECIDED] = (
            found[faults, first],
            found_outputs[faults, first],
        )
        vectors[:, SILENT], outputs[:, SILENT] = (
            self._window.witnesses.vectors,
            self._window.witnesses.outputs,
        )
