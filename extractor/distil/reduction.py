"""The kernel that adds one block of responses to each fault's running totals.

The *responses* say which output bits each fault flips, on one block of input vectors. They come as
*planes*: strings of bits with one bit (a *lane*) for each vector. The kernel counts on the planes
directly, because unpacking them would cost far more than simulating them did. `tally.py` owns the
arrays, and calls the kernel once for each block.

The faults come in groups (see `Responses`). A group has one pattern of flips, and each of its
faults causes that pattern in some lanes, which are that fault's *active* lanes. For each group, the
kernel works in three steps:

1. It applies the group's flips to a copy of the fault-free outputs.
2. It computes one plane for each event that is counted, such as "silent error" or "bit 3 rose".
   Most of those planes are all zeros, and only the others are queued.
3. For each fault, it counts the set bits of each queued plane within that fault's active lanes.

A *result* is one number among the outputs. An array or a memory has a *grid* of results. The
outputs show one row of it at a time, with one result for each column. In order, each fault's
counters are:

- the vectors with each *outcome*: detected (the fault raises an alarm), or else corrected (the data
  is right), undecided (the data is wrong under an alarm that the fault-free design raises too) or
  silent (the data is wrong and there is no alarm);
- the vectors on which a valid flag is wrong;
- the results that became zero, NaN and infinite;
- for each bit of a result, its flips from 0 to 1 (*rises*);
- for each bit of a result, its flips from 1 to 0 (*falls*);
- the results with 1, 2, ... flipped bits;
- the wrong results at each position of the grid.

The kernel judges each vector by itself. If alarms may come late, `window.py` revises the outcomes.
"""

from typing import Generic, NamedTuple, TypeVar

from stuckat.extractor.distil.subsample import Sample, add_to_sample
from stuckat.extractor.distil.witnesses import WITNESSES
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.simulate.bits import BLOCK, WORDS

LEVELS = 48  # `subsample.py` gives each result a random level below this
# Indices into a fault's counters. The outcomes come first, from the mildest to the worst.
CORRECTED, UNDECIDED, DETECTED, SILENT, WRONG_VALID, ZEROED, NANS, INFS, RISES = range(9)
OUTCOME_NAMES = ("corrected", "undecided", "detected", "silent")
EVENTS = 4  # the planes that each fault has in `Totals.events`
_LOW_HALF = 2**32 - 1

A = TypeVar("A")  # a NumPy array in the caller, and an `Array` within the kernel
V = TypeVar("V")  # an integer in the caller, and a `Value` within the kernel


class Layout(NamedTuple, Generic[A, V]):
    """What a netlist's outputs mean."""

    is_data: A  # for each output bit, 1 if it must be right, and 0 for an alarm or a status flag
    is_valid: A  # for each output bit, 1 if it is part of a valid flag
    column_of: A  # for each output bit, the result that it is in, or `columns` if it is in none
    position_of: A  # for each output bit, its position within that result
    alarm_count: V
    alarms: A  # (alarm_count, 2): the output bit, and its value while all is well
    columns: V  # the grid's columns, and so the results in a vector
    rows: V  # the grid's rows
    width: V  # the bits in a result
    bits: A  # (columns, width): each result's output bits
    # The results' format. For an integer, `man_bits` is the whole width and `exp_bits` is 0. For
    # bits without a format, both are 0.
    man_bits: V
    exp_bits: V
    has_inf: V


class BlockInputs(NamedTuple, Generic[A, V]):
    """The kernel's inputs for one block. The fields without a comment are as in `Responses`."""

    start: V  # the index of the block's first vector
    has_vector: A  # the plane of lanes that hold a vector
    in_row: A  # for each row of the grid, the plane of vectors that show it
    keys: A  # a random plane for each output bit, for the hash
    level_planes: A  # (columns, LEVELS) planes that choose the subsample
    lane_levels: A  # (columns, BLOCK): the last of those planes that marks each lane
    golden_results: A  # (columns, BLOCK): the fault-free results, one to a word
    golden: A
    groups: V  # the number of groups
    first_flip: A
    flips: A
    bit_of: A
    first_fault: A
    active: A


class Totals(NamedTuple, Generic[A, V]):
    """The running totals, which the kernel updates."""

    counters: V  # the number of counters that each fault has
    counts: A  # (faults, counters)
    hashes: A  # (faults,): a hash of all of each fault's flips
    witness_vectors: A  # (faults, outcomes, WITNESSES): the first vectors with each outcome
    has_events: V  # whether to fill in `events`
    # (faults, EVENTS) planes for this block, which the caller clears: the lanes in which the fault
    # changes any output, its errors, the alarms that only it raises, and the lanes in which it
    # changes whether any alarm is raised.
    events: A
    sample: Sample[A, V]  # the subsample of wrong results


class Scratch(NamedTuple, Generic[A]):
    """The kernel's working memory."""

    faulty: A  # the outputs with the group's flips applied; the caller sets it to `golden`
    # The group's *live rows*: the indices of its planes in `flips` that are not all zeros. Those
    # for the bits of results come first.
    live: A
    positions: A  # for each live row, its bit's position within its result
    planes: A  # the queue of planes to count
    counter_of: A  # for each queued plane, the counter that it adds to
    digits: A  # planes that hold, in binary, how many bits of a result flipped in each lane
    classes: A  # (columns, 3) planes: where the fault-free result is zero, NaN and infinite


class _KernelWriter:
    """Writes the kernel's code, with a method for each part of it."""

    def __init__(
        self,
        flow: Flow,
        layout: Layout[Array, Value],
        block: BlockInputs[Array, Value],
        totals: Totals[Array, Value],
        scratch: Scratch[Array],
    ) -> None:
        self.flow, self.layout, self.block = flow, layout, block
        self.totals, self.scratch = totals, scratch
        # These views of the arrays have a whole plane as each element.
        self.golden = block.golden.vectors(WORDS)
        self.flips = block.flips.vectors(WORDS)
        self.active = block.active.vectors(WORDS)
        self.faulty = scratch.faulty.vectors(WORDS)
        self.planes = scratch.planes.vectors(WORDS)
        # These variables of the kernel describe the group that is being reduced.
        self.group = flow.variable(0)
        self.live_count = flow.variable(0)  # its live rows
        self.live_in_results = flow.variable(0)  # how many of those belong to results
        self.queued = flow.variable(0)  # the planes in the queue

    def write(self) -> None:
        """Write the whole kernel: classify the fault-free results, and then reduce each group."""
        flow, layout, scratch = self.flow, self.layout, self.scratch
        with flow.each(layout.columns) as column:
            for index, plane in enumerate(self._classify(column)):
                scratch.classes.vectors(WORDS)[column * 3 + index] = plane
        with flow.each(self.block.groups) as group:
            self.group[0] = group
            exposed, wrong, wrong_valid = self._find_live_rows()
            with flow.when(self.live_count[0] > 0):
                self._toggle_flips()
                self._count_outcomes(exposed, wrong, wrong_valid)
                self._hash()
                self._count_results()
                self._toggle_flips()

    def _count_results(self) -> None:
        """Count each result that has flips. The live rows of one result are consecutive."""
        flow = self.flow
        first, stop = flow.variable(0), flow.variable(0)
        with flow.repeat_while(lambda: self.live_in_results[0] > first[0]):
            column = self._column_at(first[0])
            with flow.repeat_while(
                lambda: (
                    (self.live_in_results[0] > stop[0]) & self._column_at(stop[0]).equals(column)
                )
            ):
                stop[0] += 1
            self._count_result(column, first[0], stop[0])
            first[0] = stop[0]

    def _bit_at(self, index: Value) -> Value:
        """Return the output bit of the live row at `index`."""
        return self.block.bit_of[self.scratch.live[index]]

    def _column_at(self, index: Value) -> Value:
        return self.layout.column_of[self._bit_at(index)]

    def _flip_at(self, index: Value) -> Value:
        return self.flips[self.scratch.live[index]]

    def _find_live_rows(self) -> tuple[Value, Value, Value]:
        """List the group's live rows, and return three planes of lanes.

        They mark where any output flips, where one that must be right does, and where a valid flag
        does.
        """
        flow, has_vector = self.flow, self.block.has_vector.vectors(WORDS)
        exposed, wrong, wrong_valid = (flow.variable(0, WORDS) for _ in range(3))
        live, others = self.scratch.live, flow.variable(0)
        self.live_count[0] = 0
        with flow.each_in_group(self.block.first_flip, self.group[0]) as row:
            bit = self.block.bit_of[row]
            with flow.when(self.flips[row].any()):
                exposed[0] |= self.flips[row]
                with flow.when(self.layout.is_data[bit] > 0):
                    wrong[0] |= self.flips[row]
                with flow.when(self.layout.is_valid[bit] > 0):
                    wrong_valid[0] |= self.flips[row]
                # Rows for bits that are in no result are collected in `positions`, and appended
                # afterwards. To avoid a branch, each row is written to both lists and only one
                # list grows.
                live[self.live_count[0]] = self.scratch.positions[others[0]] = row
                in_result = self.layout.columns > self.layout.column_of[bit]
                self.live_count[0] += in_result.choose(1, 0)
                others[0] += in_result.choose(0, 1)
        self.live_in_results[0] = self.live_count[0]
        with flow.each(others[0]) as index:
            live[self.live_count[0]] = self.scratch.positions[index]
            self.live_count[0] += 1
        return exposed[0] & has_vector[0], wrong[0] & has_vector[0], wrong_valid[0] & has_vector[0]

    def _toggle_flips(self) -> None:
        """Apply the group's flips to the outputs in `faulty`. A second call undoes them."""
        with self.flow.each(self.live_count[0]) as index:
            self.faulty[self._bit_at(index)] ^= self._flip_at(index)

    def _queue(self, plane: Value, counter: Value | int) -> None:
        """Queue a plane to be counted into `counter`, unless it is all zeros."""
        self.planes[self.queued[0]] = plane
        self.scratch.counter_of[self.queued[0]] = counter
        self.queued[0] += plane.any().choose(1, 0)

    def _count(self, fault: Value, lanes: Value) -> None:
        """Add each queued plane's set bits within `lanes` to that plane's counter for `fault`."""
        counts = self.totals.counts + fault * self.totals.counters
        with self.flow.each(self.queued[0]) as index:
            counts[self.scratch.counter_of[index]] += (self.planes[index] & lanes).ones()

    def _alarms(self) -> tuple[Value, Value, Value]:
        """Return the lanes with any alarm, with a fault-free alarm, and with the group's own alarm.

        An alarm bit is the group's own if the fault-free design leaves that bit quiet.
        """
        flow = self.flow
        raised, expected, own = (flow.variable(0, WORDS) for _ in range(3))
        with flow.each(self.layout.alarm_count) as index:
            bit, level = (self.layout.alarms[index * 2 + field] for field in range(2))
            quiet = (flow.word(0) - level).broadcast(WORDS)
            with_fault, without_fault = self.faulty[bit] ^ quiet, self.golden[bit] ^ quiet
            raised[0] |= with_fault
            expected[0] |= without_fault
            own[0] |= with_fault & ~without_fault
        return raised[0], expected[0], own[0]

    def _count_outcomes(self, exposed: Value, wrong: Value, wrong_valid: Value) -> None:
        """Count each fault's vectors by outcome, and keep the first ones as witnesses."""
        flow, totals = self.flow, self.totals
        raised, expected, own = self._alarms()
        self.queued[0] = 0
        self._queue(exposed & ~wrong & ~own, CORRECTED)
        self._queue(wrong & raised & ~own, UNDECIDED)
        self._queue(exposed & own, DETECTED)
        self._queue(wrong & ~raised, SILENT)
        outcomes = self.queued[0]
        self._queue(wrong_valid, WRONG_VALID)
        with flow.each_in_group(self.block.first_fault, self.group[0]) as fault:
            with flow.each(outcomes) as index:
                outcome = self.scratch.counter_of[index]
                witness_count = flow.variable(totals.counts[fault * totals.counters + outcome])
                with flow.when(~(witness_count[0] >= WITNESSES)):
                    self._add_witnesses(fault, index, outcome, witness_count)
            self._count(fault, self.active[fault])
            with flow.when(totals.has_events > 0):
                for kind, plane in enumerate((exposed, wrong, own, raised ^ expected)):
                    events = plane & exposed & self.active[fault]
                    totals.events.vectors(WORDS)[fault * EVENTS + kind] = events

    def _add_witnesses(
        self, fault: Value, index: Value, outcome: Value, witness_count: Array
    ) -> None:
        """Record a fault's vectors in queued plane `index`, until `outcome` has enough."""
        flow = self.flow
        with flow.each_set_bit((self.planes[index] & self.active[fault]).nonzero_words()) as word:
            lanes = (
                self.scratch.planes[index * WORDS + word] & self.block.active[fault * WORDS + word]
            )
            with flow.each_set_bit(lanes) as lane, flow.when(~(witness_count[0] >= WITNESSES)):
                slot = (fault * len(OUTCOME_NAMES) + outcome) * WITNESSES + witness_count[0]
                self.totals.witness_vectors[slot] = self.block.start + word * 64 + lane
                witness_count[0] += 1

    def _hash(self) -> None:
        """Add this block's flips to each fault's hash, which is equal for faults with equal flips.

        The hash is a sum over all 32-bit parts of the flips, each times its own random key. Zeros
        add nothing, so the hash does not depend on how the engine grouped the faults.
        """
        flow, block = self.flow, self.block
        with flow.each_in_group(block.first_fault, self.group[0]) as fault:
            total = flow.variable(0, 8)
            with flow.each(WORDS // 8) as part:
                lanes = block.active.vectors(8)[fault * (WORDS // 8) + part]
                lanes &= block.has_vector.vectors(8)[part]
                low, high = lanes & _LOW_HALF, lanes >> 32
                with flow.each(self.live_count[0]) as index:
                    flips = block.flips.vectors(8)[self.scratch.live[index] * (WORDS // 8) + part]
                    key = block.keys.vectors(8)[self._bit_at(index) * (WORDS // 8) + part]
                    low_product = (flips & low & _LOW_HALF) * (key & _LOW_HALF)
                    high_product = (flips >> 32 & high) * (key >> 32)
                    total[0] += low_product + high_product
            self.totals.hashes[fault] += total[0].total()

    def _classify(self, column: Value) -> tuple[Value, Value, Value]:
        """Return the lanes in which one result of `faulty` is zero, NaN and infinite."""
        flow, layout = self.flow, self.layout
        bits = layout.bits + column * layout.width

        def any_and_all(start: Value | int, stop: Value) -> tuple[Value, Value]:
            some, every = flow.variable(0, WORDS), flow.variable(-1, WORDS)
            with flow.each(stop, start=start) as position:
                some[0] |= self.faulty[bits[position]]
                every[0] &= self.faulty[bits[position]]
            return some[0], every[0]

        any_mantissa, full_mantissa = any_and_all(0, layout.man_bits)
        any_exponent, top_exponent = any_and_all(layout.man_bits, layout.man_bits + layout.exp_bits)
        top_exponent &= any_exponent  # An integer's empty exponent must not count as all ones.
        infinite = top_exponent & ~any_mantissa & (flow.word(0) - layout.has_inf).broadcast(WORDS)
        # In a format without Inf, only a mantissa of all ones is NaN.
        nan = top_exponent & (layout.has_inf > 0).choose(any_mantissa, full_mantissa)
        return ~(any_mantissa | any_exponent), nan, infinite

    def _queue_multiplicity(self, first: Value, stop: Value, wrong: Value) -> None:
        """Queue a plane for each possible number of flipped bits in one result.

        The live rows `first:stop` are added up in every lane, with a bit-sliced binary counter.
        Each number's plane is then the lanes of `wrong` in which the counter equals that number.
        """
        flow, digits = self.flow, self.scratch.digits.vectors(WORDS)
        used = flow.variable(0)
        with flow.each(stop, start=first) as index:
            carry = flow.variable(self._flip_at(index), WORDS)
            with flow.each(used[0]) as digit:
                before_carry = digits[digit]
                digits[digit], carry[0] = before_carry ^ carry[0], before_carry & carry[0]
            digits[used[0]] = carry[0]
            used[0] += carry[0].any().choose(1, 0)
        most = (flow.word(1) << used[0]) - 1
        with flow.each((most > stop - first).choose(stop - first, most)) as count_less_one:
            lanes = flow.variable(wrong, WORDS)
            with flow.each(used[0]) as digit:
                # Keep the lanes in which this digit is set if the count has it, or clear if not.
                lanes[0] &= digits[digit] ^ (((count_less_one + 1) >> digit & 1) - 1).broadcast(
                    WORDS
                )
            self._queue(lanes[0], self.layout.width * 2 + RISES + count_less_one)

    def _count_result(self, column: Value, first: Value, stop: Value) -> None:
        """Count and sample the errors in one result, whose live rows are `first:stop`."""
        flow, layout, block = self.flow, self.layout, self.block
        wrong = flow.variable(0, WORDS)
        self.queued[0] = 0
        with flow.each(stop, start=first) as index:
            bit, flip = self._bit_at(index), self._flip_at(index)
            self.scratch.positions[index] = position = layout.position_of[bit]
            wrong[0] |= flip
            self._queue(flip & ~self.golden[bit], position + RISES)
            self._queue(flip & self.golden[bit], position + layout.width + RISES)
        self._queue_multiplicity(first, stop, wrong[0])
        before = self.scratch.classes.vectors(WORDS) + column * 3
        for kind, plane in enumerate(self._classify(column)):
            self._queue(plane & ~before[kind], ZEROED + kind)
        with flow.each(layout.rows) as row:
            counter = layout.width * 3 + RISES + row * layout.columns + column
            self._queue(wrong[0] & block.in_row.vectors(WORDS)[row], counter)

        with flow.each_in_group(block.first_fault, self.group[0]) as fault:
            lanes = self.active[fault] & wrong[0] & block.has_vector.vectors(WORDS)[0]
            with flow.when(lanes.any()):
                self._count(fault, lanes)

                def describe(entry: Array, word: Value, lane: Value) -> None:
                    """Fill in a sample's entry: one lane's level, fault-free result and mask."""
                    entry[0] = block.lane_levels[column * BLOCK + word * 64 + lane]
                    entry[1] = block.golden_results[column * BLOCK + word * 64 + lane]
                    # Positions ascend, so each word of the mask is built up in a register.
                    mask, field = flow.variable(0), flow.variable(0)
                    with flow.each(stop, start=first) as index:
                        flipped = block.flips[self.scratch.live[index] * WORDS + word] >> lane & 1
                        position = self.scratch.positions[index]
                        so_far = field[0].equals(position >> 6).choose(mask[0], 0)
                        mask[0], field[0] = so_far | flipped << (position & 63), position >> 6
                        entry[field[0] + 2] = mask[0]

                level_planes = block.level_planes + column * (LEVELS * WORDS)
                add_to_sample(flow, self.totals.sample, fault, lanes, level_planes, describe)


@Kernel
def reduce_block(
    flow: Flow,
    layout: Layout[Array, Value],
    block: BlockInputs[Array, Value],
    totals: Totals[Array, Value],
    scratch: Scratch[Array],
) -> None:
    """Add one block of responses to `totals`. Each argument's class describes its fields."""
    _KernelWriter(flow, layout, block, totals, scratch).write()
