"""Turns the operands that faulty storage has changed into the errors of a matmul's outputs.

A changed value of A spoils one row of its tile, and one of B spoils a column. An output's error is
the sum, over its changed products only, of the faulty product minus the healthy one. So the work
grows with the number of changed values, and not with k. `storage_loads.py` defines the terms.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from stuckat.gates.exact.storage import Storage
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import REAL_FORMATS, Real, decoded, encoded
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.storage_loads import (
    GATHERED,
    Acts,
    Geometry,
    Loads,
    Operands,
    Segment,
    Slots,
    Tile,
    each_segment,
    each_tile,
    slots_of,
)

_LINES_AT_ONCE = 4  # Sums for this many partner lines run side by side, to hide their latency.


class _Job(NamedTuple):
    """The arguments that both kernels take."""

    geometry: Geometry
    loads: Loads
    slots: Slots
    written: Any  # (loads, sources): the bit patterns that go into the array
    read: Any  # (loads, reached): those that come back
    spoiled: Any  # (tiles, rows + cols): 1 for each line that has a changed value
    bounds: Any  # (tiles + 1,): 0, and then where each tile's outputs end in the results

    def patterns(self, load: Value, entry: Value) -> tuple[Value, Value]:
        """Return a reached value's bits as they were written, and as they were read back."""
        read = self.read[load * self.slots.reached.length + entry]
        return self.written[load * self.slots.sources.length + self.slots.source_of[entry]], read

    def is_changed(self, load: Value, entry: Value) -> Value:
        """Tell whether a reached value came back with other bits."""
        written, read = self.patterns(load, entry)
        return ~written.equals(read)

    def spoiled_lines(self, tile: Tile) -> tuple[Array, Array]:
        """Return a tile's marks for its rows, and for its columns."""
        marks = self.spoiled + tile.number * (self.geometry.rows + self.geometry.cols)
        return marks, marks + self.geometry.rows


@Kernel
def _count_outputs(flow: Flow, job: _Job, counter: Array) -> None:
    """Mark each tile's spoiled lines, and put the number of outputs on them in `job.bounds`."""
    with each_tile(flow, job.geometry, job.loads, counter) as tile:
        marks, intact = job.spoiled_lines(tile), [flow.variable(size) for size in tile.extent]
        for segment in each_segment(flow, job.geometry, job.loads, tile, job.slots.reached):
            mark, flipped = marks[segment.side] + segment.line, flow.variable(0)
            with flow.each(segment.end_entry, start=segment.first_entry) as entry:
                written, read = job.patterns(segment.load, entry)
                flipped[0] |= written ^ read
            is_new = (flipped[0] > 0).choose(mark[0] ^ 1, 0)
            intact[segment.side][0] -= is_new
            mark[0] |= is_new
        job.bounds[tile.number + 1] = tile.extent[0] * tile.extent[1] - intact[0][0] * intact[1][0]


def _add_to(total: Array, term: Real) -> None:
    total[0] = encoded(decoded(total[0], "fp64") + term, "fp64")


@dataclass(frozen=True, slots=True)
class _Products:
    """Writes the kernel's code for the products of one segment's values with their partners.

    Attributes:
        values: `Operands.values`.
        partners: `Operands.partners`.
        partner_format: The other operand's index into `REAL_FORMATS`, or `GATHERED`.
        stored_format: The storage's number format.
    """

    flow: Flow
    job: _Job
    tile: Tile
    segment: Segment
    values: Array
    partners: Any
    partner_format: int
    stored_format: str

    def _healthy_and_faulty(self, load: Value, entry: Value) -> tuple[Real, Real]:
        """Return a value as it was and, if the fault changed it, as it has become.

        The array held a copy that was rounded to its format. What that rounding dropped is added
        back, so that it does not count as the fault's error.
        """
        healthy = decoded(self.values[load * self.job.slots.reached.length + entry], "fp64")
        written, read = (
            decoded(bits, self.stored_format) for bits in self.job.patterns(load, entry)
        )
        restored = read + (healthy - written)
        faulty = restored.is_finite().choose(encoded(restored, "fp64"), encoded(read, "fp64"))
        return healthy, decoded(faulty, "fp64")

    def _partner_line(self, line: Value) -> Any:
        """Locate one line of the other operand."""
        if self.partner_format == GATHERED:
            return self.partners + line
        other = 1 - self.segment.side
        return self.partners[other].row(self.tile.batch, self.tile.corner[other] + line)

    def _partner_offset(self, entry: Value) -> Any:
        """Locate a value's partner within a `_partner_line`."""
        geometry, reached, segment = self.job.geometry, self.job.slots.reached, self.segment
        if self.partner_format == GATHERED:
            longer_side = (geometry.rows > geometry.cols).choose(geometry.rows, geometry.cols)
            return (segment.load * reached.length + entry) * longer_side
        return self.partners[1 - segment.side].column_offsets[reached.slots[entry] + segment.shift]

    def _partner(self, pattern: Value) -> Real:
        return decoded(pattern, (*REAL_FORMATS, "fp64")[self.partner_format])

    def add_errors(self, errors: Array, changes: Array) -> None:
        """Add the segment's errors to the tile's (rows, cols) `errors`.

        `changes` is room for two words for each value: its partners' offset, and its own error.
        """
        flow, job, segment = self.flow, self.job, self.segment
        count = flow.variable(0)
        with flow.each(segment.end_entry, start=segment.first_entry) as entry:
            # A stuck bit changes about half of the values, so a branch here would be mispredicted.
            changes[count[0] * 2] = entry
            count[0] += job.is_changed(segment.load, entry).choose(1, 0)
        with flow.each(count[0]) as index:
            entry = changes[index * 2]
            healthy, faulty = self._healthy_and_faulty(segment.load, entry)
            changes[index * 2] = self._partner_offset(entry)
            changes[index * 2 + 1] = encoded(faulty - healthy, "fp64")

        lines = self.tile.extent[1 - segment.side]
        groups = (lines + _LINES_AT_ONCE - 1) // _LINES_AT_ONCE
        with flow.when(count[0] > 0), flow.each(groups) as group:
            first, sums = group * _LINES_AT_ONCE, [flow.variable(0) for _ in range(_LINES_AT_ONCE)]
            partners = [
                self._partner_line((first + i).at_most(lines - 1)) for i in range(len(sums))
            ]
            with flow.each(count[0]) as index:
                offset, change = changes[index * 2], decoded(changes[index * 2 + 1], "fp64")
                for total, line_start in zip(sums, partners, strict=True):
                    _add_to(total, change * self._partner(line_start[offset]))
            with flow.each((first + _LINES_AT_ONCE).at_most(lines), start=first) as line:
                error = sums[0][0]
                for i in range(1, _LINES_AT_ONCE):
                    error = line.equals(first + i).choose(sums[i][0], error)
                self._add_error(errors, line, error)

    def _add_error(self, errors: Array, line: Value, plain_error: Value) -> None:
        """Add one output's error. `plain_error` assumes partners that are finite and unchanged."""
        flow, segment, error = self.flow, self.segment, self.flow.variable(plain_error)
        is_plain = flow.variable(decoded(plain_error, "fp64").is_finite().choose(1, 0))
        with flow.when(self.job.spoiled_lines(self.tile)[1 - segment.side][line] > 0):
            is_plain[0] = self._may_meet_changed_partners(line).choose(0, is_plain[0])
        with flow.when(is_plain[0].equals(0)):
            error[0] = self._careful_error(line)
        down, across = (line, segment.line) if segment.side else (segment.line, line)
        _add_to(errors + down * self.job.geometry.cols + across, decoded(error[0], "fp64"))

    def _partner_position(self, line: Value, entry: Value) -> Value:
        """Give the position of a value's partner on one line of the other operand."""
        geometry, segment = self.job.geometry, self.segment
        inner = self.job.slots.reached.slots[entry] + segment.shift
        position: Value = (line + geometry.rows * (1 - segment.side)) * geometry.k + inner
        return position

    def _may_meet_changed_partners(self, line: Value) -> Value:
        """Tell whether some of the segment's partners on a line may lie in the faulty array too."""
        geometry, size = self.job.geometry, self.job.geometry.array_size
        # The segment's partners lie within `size` positions of the first of them.
        distance = self._distance(self._partner_position(line, self.segment.first_entry))
        overlaps: Value = size * 2 > (distance + size) % geometry.capacity
        return overlaps

    def _distance(self, position: Value) -> Value:
        """Count the positions from the array's first slot, in a pass before the tile began."""
        geometry = self.job.geometry
        whole_turns = (geometry.tile_length // geometry.capacity + 2) * geometry.capacity
        start = self.job.loads.ends[self.segment.load] - geometry.array_size
        distance: Value = position + whole_turns - start
        return distance

    def _careful_error(self, line: Value) -> Value:
        """Return one output's error where both factors may have changed, or may not be finite."""
        flow, job, segment, reached = self.flow, self.job, self.segment, self.job.slots.reached
        geometry, partners, error = job.geometry, self._partner_line(line), flow.variable(0)
        with (
            flow.each(segment.end_entry, start=segment.first_entry) as entry,
            flow.when(job.is_changed(segment.load, entry)),
        ):
            healthy, faulty = self._healthy_and_faulty(segment.load, entry)
            partner = self._partner(partners[self._partner_offset(entry)])
            product = flow.variable(encoded(faulty * partner, "fp64"))
            position = self._partner_position(line, entry)
            slot = (self._distance(position) % geometry.capacity).at_most(geometry.array_size)
            its_entry = reached.below[slot]
            with flow.when(reached.below[(slot + 1).at_most(geometry.array_size)] > its_entry):
                its_load = self._load_ending_at(position - slot + geometry.array_size)
                with flow.when(job.is_changed(its_load, its_entry)):
                    # The value of A accounts for a product of two changed values.
                    both = faulty * self._healthy_and_faulty(its_load, its_entry)[1]
                    product[0] = encoded(healthy * partner if segment.side else both, "fp64")
            # If the healthy product is not finite, neither is torch's output, and no error can be
            # measured from it.
            with flow.when((healthy * partner).is_finite()):
                _add_to(error, decoded(product[0], "fp64") - healthy * partner)
        return error[0]

    def _load_ending_at(self, end: Value) -> Value:
        """Find one of the tile's loads. It takes a search, since `Loads` leaves some out."""
        flow = self.flow
        low, high = flow.variable(self.tile.first_load), flow.variable(self.tile.end_load - 1)
        with flow.repeat_while(lambda: high[0] > low[0]):
            middle = (low[0] + high[0]) >> 1
            is_before = end > self.job.loads.ends[middle]
            low[0], high[0] = (
                is_before.choose(middle + 1, low[0]),
                is_before.choose(high[0], middle),
            )
        return low[0]


@Kernel
def _sum_errors(
    flow: Flow,
    job: _Job,
    values: Array,
    partners: Any,
    elements: Array,
    sums: Array,
    scratch: Array,
    scratch_words: Value,
    counters: Array,
    *,
    a_format: int,
    b_format: int,
    stored_format: int,
) -> None:
    """Fill `elements`, and the first row of `sums`, with the outputs on the spoiled lines.

    `scratch` holds `scratch_words` zeros for each thread. `counters` number the threads and their
    tasks.
    """
    geometry, loads, fmt = job.geometry, job.loads, REAL_FORMATS[stored_format]
    errors = scratch + counters.atomic_fetch_increment() * scratch_words
    changes, count = errors + geometry.rows * geometry.cols, job.bounds[loads.tile_count]
    with (
        each_tile(flow, geometry, loads, counters + 1) as tile,
        flow.when(job.bounds[tile.number + 1] > job.bounds[tile.number]),
    ):
        for segment in each_segment(flow, geometry, loads, tile, job.slots.reached):
            partner_format = (b_format, a_format)[segment.side]
            products = _Products(flow, job, tile, segment, values, partners, partner_format, fmt)
            products.add_errors(errors, changes)

        output = flow.variable(job.bounds[tile.number])

        def move_out(down: Value, across: Value) -> None:
            for axis, index in enumerate(
                (tile.batch, tile.corner[0] + down, tile.corner[1] + across)
            ):
                elements[count * axis + output[0]] = index
            total = errors + down * geometry.cols + across
            sums[output[0]], total[0] = total[0], 0
            output[0] += 1

        (height, width), (rows, columns) = tile.extent, job.spoiled_lines(tile)
        with flow.each(height) as down, flow.when(rows[down] > 0), flow.each(width) as across:
            move_out(down, across)
        with (
            flow.each(width) as across,
            flow.when(columns[across] > 0),
            flow.each(height) as down,
            flow.when(rows[down].equals(0)),
        ):
            move_out(down, across)


NO_ERRORS = Results(elements=np.zeros((3, 0), np.int64), sums=np.zeros((2, 0)), replace=False)


def errors_of(
    unit: Storage, geometry: Geometry, loads: Loads, operands: Operands, threads: int, acts: Acts
) -> Results:
    """Pass the loads through the faulty array, and return the outputs whose operands changed.

    Each output is listed once, tile after tile. Its faulty sum is its error, in FP64, and its
    fault-free sum is 0.
    """
    job = _Job(
        geometry,
        loads,
        slots_of(unit),
        operands.written,
        read=unit.read_back(operands.written, threads, acts),
        spoiled=np.zeros((loads.tile_count, geometry.rows + geometry.cols), np.uint8),
        bounds=np.zeros(loads.tile_count + 1, np.int64),
    )
    _count_outputs.on_threads(threads, job, np.zeros(1, np.uint64))
    count = np.add.accumulate(job.bounds, out=job.bounds)[-1]
    if not count:
        return NO_ERRORS
    elements, sums = np.empty((3, count), np.int64), np.zeros((2, count))
    # The spare cache line keeps the threads from writing to the same one.
    scratch_words = geometry.rows * geometry.cols + 2 * len(unit.reached) + 8
    _sum_errors.on_threads(
        threads,
        job,
        operands.values,
        operands.partners,
        elements,
        sums,
        np.zeros((threads, scratch_words)),
        scratch_words,
        np.zeros(2, np.uint64),
        stored_format=REAL_FORMATS.index(unit.format.name),
        **operands.formats,
    )
    return Results(elements=elements, sums=sums, replace=False)
