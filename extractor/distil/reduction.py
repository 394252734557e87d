"""The kernel that reduces a block of responses while it is still bit-sliced.

All faults of a group flip the same bits, in lanes of their own. So each thing to count becomes a
plane, once for the group, and each fault then counts that plane within its lanes. Most planes are
0, and are left out.
"""

from typing import Generic, NamedTuple, TypeVar

from stuckat.extractor.distil.subsample import Sample, add_to_sample
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import BLOCK, WORDS

WITNESSES = 3
LEVELS = 48
# A fault's counters: 3 outcomes, 3 classes, rises, falls and multiplicity by bit, then the grid.
CORRECTED, DETECTED, SILENT, ZEROED, NANS, INFS, RISES = range(7)
_LOW = 2**32 - 1

A = TypeVar("A")
V = TypeVar("V")


class Layout(NamedTuple, Generic[A, V]):
    """What a netlist's outputs mean."""

    outputs: V
    is_data: A  # for each output bit, 1 if a change makes the vector wrong
    column_of: A  # for each output bit, its result, or `columns` if it is in none
    place_of: A  # and its place in that result
    alarm_count: V
    alarms: A  # (alarm_count, 2): the output bit, and its value while all is well
    columns: V
    rows: V
    width: V  # of a result
    bits: A  # (columns, width): each result's output bits
    man_bits: V  # an integer is all mantissa; plain bits have none
    exp_bits: V
    has_inf: V


class Given(NamedTuple, Generic[A, V]):
    """One block. Those without a comment are as in `Responses`."""

    start: V  # its first vector's index
    real: A  # the plane of lanes that hold a vector
    in_row: A  # for each row of the grid, the plane of vectors that show it
    keys: A  # a random plane for each output bit
    reaches: A  # (columns, LEVELS) planes: see `subsample.py`
    right: A  # (columns, BLOCK): the right results, as numbers
    golden: A
    groups: V
    first_flip: A
    flips: A
    bit_of: A
    first_fault: A
    active: A


class Totals(NamedTuple, Generic[A, V]):
    """Each array has a row for each fault."""

    counters: V
    counts: A
    hashes: A
    witness_vectors: A  # (outcomes, WITNESSES)
    witness_outputs: A  # (outcomes, WITNESSES, output bits)
    sample: Sample[A, V]


class Scratch(NamedTuple, Generic[A]):
    shown: A  # the outputs under the group's flips; it arrives equal to `golden`
    live: A  # the group's rows of `flips` that are not 0, those of results first
    places: A  # of the live rows, within their result
    planes: A  # waiting to be counted
    counter_of: A  # for each of those
    digits: A  # planes that count the flipped bits, in binary
    classes: A  # (columns, 3) planes: where the right result is zero, NaN or infinite


class _Writer:
    """Writes the kernel. Its variables describe the group that is being reduced."""

    def __init__(
        self,
        flow: Flow,
        layout: Layout[Array, Value],
        given: Given[Array, Value],
        totals: Totals[Array, Value],
        scratch: Scratch[Array],
    ) -> None:
        self.flow, self.layout, self.given = flow, layout, given
        self.totals, self.scratch = totals, scratch
        self.golden, self.flips, self.active, self.shown, self.planes = (
            each.vectors(WORDS)
            for each in (given.golden, given.flips, given.active, scratch.shown, scratch.planes)
        )
        self.group, self.live, self.in_results, self.waiting = (flow.variable(0) for _ in range(4))

    def write(self) -> None:
        flow, layout, scratch = self.flow, self.layout, self.scratch
        with flow.each(layout.columns) as column:
            for index, plane in enumerate(self._classify(column)):
                scratch.classes.vectors(WORDS)[column * 3 + index] = plane
        with flow.each(self.given.groups) as group:
            self.group[0] = group
            exposed, wrong = self._find_live_rows()
            with flow.when(self.live[0] > 0):
                self._toggle_shown()
                self._count_outcomes(exposed, wrong)
                self._hash()
                self._count_results()
                self._toggle_shown()

    def _count_results(self) -> None:
        flow = self.flow
        first, stop = flow.variable(0), flow.variable(0)
        with flow.repeat_while(lambda: self.in_results[0] > first[0]):
            column = self._column_at(first[0])
            with flow.repeat_while(
                lambda: (self.in_results[0] > stop[0]) & self._column_at(stop[0]).equals(column)
            ):
                stop[0] += 1
            self._count_result(column, first[0], stop[0])
            first[0] = stop[0]

    def _bit_at(self, index: Value) -> Value:
        return self.given.bit_of[self.scratch.live[index]]

    def _column_at(self, index: Value) -> Value:
        return self.layout.column_of[self._bit_at(index)]

    def _flip_at(self, index: Value) -> Value:
        return self.flips[self.scratch.live[index]]

    def _find_live_rows(self) -> tuple[Value, Value]:
        """Give the lanes in which any output changes, and those in which data does."""
        flow, real = self.flow, self.given.real.vectors(WORDS)
        exposed, wrong = flow.variable(0, WORDS), flow.variable(0, WORDS)
        live, others = self.scratch.live, flow.variable(0)
        self.live[0] = 0
        with flow.each_of(self.given.first_flip, self.group[0]) as row:
            bit = self.given.bit_of[row]
            with flow.when(self.flips[row].any()):
                exposed[0] |= self.flips[row]
                with flow.when(self.layout.is_data[bit] > 0):
                    wrong[0] |= self.flips[row]
                live[self.live[0]] = self.scratch.places[others[0]] = row
                in_result = self.layout.columns > self.layout.column_of[bit]
                self.live[0] += in_result.choose(1, 0)
                others[0] += in_result.choose(0, 1)
        self.in_results[0] = self.live[0]
        with flow.each(others[0]) as index:
            live[self.live[0]] = self.scratch.places[index]
            self.live[0] += 1
        return exposed[0] & real[0], wrong[0] & real[0]

    def _toggle_shown(self) -> None:
        with self.flow.each(self.live[0]) as index:
            self.shown[self._bit_at(index)] ^= self._flip_at(index)

    def _queue(self, plane: Value, counter: Value | int) -> None:
        """Hold a plane for `_count`, unless it is 0."""
        self.planes[self.waiting[0]] = plane
        self.scratch.counter_of[self.waiting[0]] = counter
        self.waiting[0] += plane.any().choose(1, 0)

    def _count(self, fault: Value, lanes: Value) -> None:
        counts = self.totals.counts + fault * self.totals.counters
        with self.flow.each(self.waiting[0]) as index:
            counts[self.scratch.counter_of[index]] += (self.planes[index] & lanes).ones()

    def _count_outcomes(self, exposed: Value, wrong: Value) -> None:
        flow, totals = self.flow, self.totals
        alarm = flow.variable(0, WORDS)
        with flow.each(self.layout.alarm_count) as index:
            bit, quiet = (self.layout.alarms[index * 2 + at] for at in range(2))
            alarm[0] |= self.shown[bit] ^ (flow.word(0) - quiet).broadcast(WORDS)
        self.waiting[0] = 0
        self._queue(exposed & ~wrong & ~alarm[0], CORRECTED)
        self._queue(exposed & alarm[0], DETECTED)
        self._queue(wrong & ~alarm[0], SILENT)
        with flow.each_of(self.given.first_fault, self.group[0]) as fault:
            with flow.each(self.waiting[0]) as index:
                outcome = self.scratch.counter_of[index]
                found = flow.variable(totals.counts[fault * totals.counters + outcome])
                with flow.when(~(found[0] >= WITNESSES)):
                    self._add_witnesses(fault, index, outcome, found)
            self._count(fault, self.active[fault])

    def _add_witnesses(self, fault: Value, index: Value, outcome: Value, found: Array) -> None:
        flow, outputs = self.flow, self.layout.outputs
        with flow.each_set_bit((self.planes[index] & self.active[fault]).nonzero_words()) as word:
            lanes = (
                self.scratch.planes[index * WORDS + word] & self.given.active[fault * WORDS + word]
            )
            with flow.each_set_bit(lanes) as lane, flow.when(~(found[0] >= WITNESSES)):
                slot = (fault * 3 + outcome) * WITNESSES + found[0]
                self.totals.witness_vectors[slot] = self.given.start + word * 64 + lane
                with flow.each(outputs) as bit:
                    shown = self.scratch.shown[bit * WORDS + word] >> lane & 1
                    self.totals.witness_outputs[slot * outputs + bit] = shown
                found[0] += 1

    def _hash(self) -> None:
        """Add up each 32 bits of a fault's flips, times a key of their own."""
        flow, given = self.flow, self.given
        with flow.each_of(given.first_fault, self.group[0]) as fault:
            total = flow.variable(0, 8)
            with flow.each(WORDS // 8) as part:
                lanes = given.active.vectors(8)[fault * (WORDS // 8) + part]
                lanes &= given.real.vectors(8)[part]
                low, high = lanes & _LOW, lanes >> 32
                with flow.each(self.live[0]) as index:
                    flips = given.flips.vectors(8)[self.scratch.live[index] * (WORDS // 8) + part]
                    key = given.keys.vectors(8)[self._bit_at(index) * (WORDS // 8) + part]
                    total[0] += (flips & low & _LOW) * (key & _LOW) + (flips >> 32 & high) * (
                        key >> 32
                    )
            self.totals.hashes[fault] += total[0].total()

    def _classify(self, column: Value) -> tuple[Value, Value, Value]:
        """Give the planes in which a shown result is zero, NaN and infinite."""
        flow, layout = self.flow, self.layout
        bits = layout.bits + column * layout.width

        def fold(start: Value | int, stop: Value) -> tuple[Value, Value]:
            some, every = flow.variable(0, WORDS), flow.variable(-1, WORDS)
            with flow.each(stop, start=start) as place:
                some[0] |= self.shown[bits[place]]
                every[0] &= self.shown[bits[place]]
            return some[0], every[0]

        mantissa, full = fold(0, layout.man_bits)
        exponent, top = fold(layout.man_bits, layout.man_bits + layout.exp_bits)
        top &= exponent  # an integer has no exponent
        infinite = top & ~mantissa & (flow.word(0) - layout.has_inf).broadcast(WORDS)
        nan = top & (layout.has_inf > 0).choose(mantissa, full)
        return ~(mantissa | exponent), nan, infinite

    def _queue_multiplicity(self, first: Value, stop: Value, wrong: Value) -> None:
        """Add the flips up in binary, then mark each count that some lane has."""
        flow, digits = self.flow, self.scratch.digits.vectors(WORDS)
        used = flow.variable(0)
        with flow.each(stop, start=first) as index:
            carry = flow.variable(self._flip_at(index), WORDS)
            with flow.each(used[0]) as digit:
                held = digits[digit]
                digits[digit], carry[0] = held ^ carry[0], held & carry[0]
            digits[used[0]] = carry[0]
            used[0] += carry[0].any().choose(1, 0)
        most = (flow.word(1) << used[0]) - 1
        with flow.each((most > stop - first).choose(stop - first, most)) as less:
            lanes = flow.variable(wrong, WORDS)
            with flow.each(used[0]) as digit:
                lanes[0] &= digits[digit] ^ (((less + 1) >> digit & 1) - 1).broadcast(WORDS)
            self._queue(lanes[0], self.layout.width * 2 + RISES + less)

    def _count_result(self, column: Value, first: Value, stop: Value) -> None:
        """Count one result, whose live rows are those from `first` up to `stop`."""
        flow, layout, given = self.flow, self.layout, self.given
        wrong = flow.variable(0, WORDS)
        self.waiting[0] = 0
        with flow.each(stop, start=first) as index:
            bit, flip = self._bit_at(index), self._flip_at(index)
            self.scratch.places[index] = place = layout.place_of[bit]
            wrong[0] |= flip
            self._queue(flip & ~self.golden[bit], place + RISES)
            self._queue(flip & self.golden[bit], place + layout.width + RISES)
        self._queue_multiplicity(first, stop, wrong[0])
        before = self.scratch.classes.vectors(WORDS) + column * 3
        for kind, plane in enumerate(self._classify(column)):
            self._queue(plane & ~before[kind], ZEROED + kind)
        with flow.each(layout.rows) as row:
            counter = layout.width * 3 + RISES + row * layout.columns + column
            self._queue(wrong[0] & given.in_row.vectors(WORDS)[row], counter)

        with flow.each_of(given.first_fault, self.group[0]) as fault:
            lanes = self.active[fault] & wrong[0] & given.real.vectors(WORDS)[0]
            with flow.when(lanes.any()):
                self._count(fault, lanes)

                def describe(entry: Array, word: Value, lane: Value) -> None:
                    entry[0] = given.right[column * BLOCK + word * 64 + lane]
                    with flow.each(stop, start=first) as index:
                        flipped = given.flips[self.scratch.live[index] * WORDS + word] >> lane & 1
                        place = self.scratch.places[index]
                        entry[(place >> 6) + 1] |= flipped << (place & 63)

                reaches = given.reaches + column * (LEVELS * WORDS)
                add_to_sample(flow, self.totals.sample, fault, lanes, reaches, describe)


@Kernel
def reduce_block(
    flow: Flow,
    layout: Layout[Array, Value],
    given: Given[Array, Value],
    totals: Totals[Array, Value],
    scratch: Scratch[Array],
) -> None:
    _Writer(flow, layout, given, totals, scratch).write()
