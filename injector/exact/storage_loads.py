"""Finds the operands of a matmul that pass through a core's faulty storage array, and reads them.

`storage.py` describes the model. These are the terms that the code uses:

- A tile's *lines* are its rows of A, followed by its columns of B. Each line has k values.
- A *position* counts a tile's values, line after line.
- A *slot* is one value's place in the faulty array, and a *load* is what the array takes from one
  tile in one pass. A load's slots hold consecutive positions.
- A *segment* is the part of a load that belongs to one line.
- A value's *partners* are the values of the other operand that the tile multiplies it by.

The kernels read a tensor on the CPU in place. `storage_gather.py` picks the same values out of any
other.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.dtypes import FORMAT_OF
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import REAL_FORMATS, decoded, encoded
from stuckat.injector.exact import transfer
from stuckat.injector.exact.memory import Selection, memory_of
from stuckat.intercept.matmuls import Layout, Matmul, Operand, axes_of, sizes_of

Acts = NDArray[np.bool_] | None  # the (loads, accesses) in which a fault acts, or None for all

GATHERED = len(REAL_FORMATS)  # stands for a format if torch has picked out the values
_TILES_IN_A_TASK = 32


class Geometry(NamedTuple):
    """The sizes of a matmul and of a core's storage, as a kernel's argument. All count values."""

    m: Any
    n: Any
    k: Any
    rows: Any  # of a tile
    cols: Any
    capacity: Any  # of the core's whole register file or cache
    array_size: Any  # of the one faulty array within it

    @property
    def tile_length(self) -> Any:
        """The number of values that a core loads for one tile."""
        return (self.rows + self.cols) * self.k


class Loads(NamedTuple):
    """The loads of the faulty array, grouped by tile, as a kernel's argument.

    Attributes:
        tile_count: The number of tiles that have a load.
        tiles: (tile_count + 1, 4): each tile's matrix in the batch, its first row, its first column
            and its first load. The last entry of the extra row is the number of loads.
        ends: (loads,): the position after the one that lands in the last slot. A tile may begin or
            end in the middle of the array, so a load's positions may reach beyond the tile's.
    """

    tile_count: Any
    tiles: Any
    ends: Any


class SlotList(NamedTuple):
    """Some of the array's slots, as a kernel's argument. An index into them is an *entry*."""

    slots: Any  # in rising order
    length: Any
    below: Any  # (array_size + 1,): for each slot of the array, how many of `slots` are lower


class Slots(NamedTuple):
    """The slots that matter to one fault, as a kernel's argument. See `Storage` for the names."""

    sources: SlotList
    reached: SlotList
    source_of: Any  # each reached slot's entry in `sources`


class Operands(NamedTuple):
    """The values that a fault may change or be multiplied by.

    Attributes:
        values: (loads, reached), in FP64: the values that land in the reached slots. An entry is
            undefined if its slot gets no element of a matrix.
        written: (loads, sources): the bit patterns that are written to the source slots, in the
            storage's format. A slot that gets no element of a matrix holds 0.
        partners: The `Matrices` of A and of B. If the formats are `GATHERED`, it is instead an FP64
            array (loads, reached, longer side of a tile) of each reached value's partners.
        formats: The kernels' constants `a_format` and `b_format`, which index `REAL_FORMATS`.
    """

    values: NDArray[np.float64]
    written: Patterns
    partners: Any
    formats: dict[str, int]


class Matrices(NamedTuple):
    """An operand on the CPU, as a kernel's argument. Offsets count elements."""

    memory: Any
    batch_stride: Any
    row_offsets: Any  # within a matrix
    column_offsets: Any  # within a row

    def row(self, batch: Value, row: Value) -> Array:
        """Within a kernel, locate a row. `column_offsets` index the result."""
        start: Array = self.memory + (batch * self.batch_stride + self.row_offsets[row])
        return start


class Pair(NamedTuple):
    """The `Matrices` of both operands, as a kernel's argument."""

    a: Matrices
    b: Matrices


class Tile(NamedTuple):
    """One tile of `Loads`, within a kernel. Each pair has an entry for A, and then one for B."""

    number: Value
    batch: Value
    corner: tuple[Value, Value]  # its first row, and its first column
    extent: tuple[Value, Value]  # how many of its rows and columns lie within the matrix
    first_load: Value
    end_load: Value


class Segment(NamedTuple):
    """The values of one line that a load puts into the slots of a `SlotList`, within a kernel."""

    load: Value
    side: int  # 0 for A, or 1 for B
    line: Value  # the row or the column within the tile
    first_entry: Value
    end_entry: Value
    shift: Value  # Adding this to a value's slot gives its index along k.


@functools.lru_cache(maxsize=32)
def slots_of(unit: Storage) -> Slots:
    """Describe a fault's slots to the kernels."""

    def listed(slots: Indices) -> SlotList:
        below = np.searchsorted(slots, np.arange(unit.capacity + 1))
        return SlotList(Memory.of(slots), len(slots), Memory.of(below))

    source_of = Memory.of(np.searchsorted(unit.sources, unit.reached))
    return Slots(listed(unit.sources), listed(unit.reached), source_of)


def _tile_at(geometry: Geometry, loads: Loads, number: Value) -> Tile:
    entry = loads.tiles + number * 4
    top, left = entry[1], entry[2]
    height = (geometry.m - top).at_most(geometry.rows)
    width = (geometry.n - left).at_most(geometry.cols)
    return Tile(number, entry[0], (top, left), (height, width), entry[3], entry[7])


@contextmanager
def each_tile(flow: Flow, geometry: Geometry, loads: Loads, counter: Array) -> Iterator[Tile]:
    """Within a kernel, loop over this thread's share of the tiles. `counter` starts at 0."""
    tasks = (loads.tile_count + _TILES_IN_A_TASK - 1) // _TILES_IN_A_TASK
    with flow.each_shared(counter, tasks) as task:
        first = task * _TILES_IN_A_TASK
        with flow.each((first + _TILES_IN_A_TASK).at_most(loads.tile_count), start=first) as number:
            yield _tile_at(geometry, loads, number)


def each_segment(
    flow: Flow, geometry: Geometry, loads: Loads, tile: Tile, listed: SlotList
) -> Iterator[Segment]:
    """Within a kernel, loop over a tile's segments that lie in a matrix and have a listed slot.

    As with `Flow.cases`, the body of the caller's `for` is compiled once for A and once for B.
    """
    k, size = geometry.k, geometry.array_size
    with flow.each(tile.end_load, start=tile.first_load) as load:
        end = loads.ends[load]
        first_line = (end - end.at_most(size)) // k
        with flow.each((end.at_most(geometry.tile_length) - 1) // k + 1, start=first_line) as line:
            remaining = end - line * k  # the positions from the line's first to the load's end
            first = listed.below[size - remaining.at_most(size)]
            last = listed.below[size - (remaining - remaining.at_most(k))]
            for side in flow.cases((line >= geometry.rows).choose(1, 0), (0, 1)):
                own_line = line - geometry.rows * side
                with flow.when((last > first) & (tile.extent[side] > own_line)):
                    yield Segment(load, side, own_line, first, last, remaining - size)


@Kernel
def _list_loads(
    flow: Flow,
    geometry: Geometry,
    reached: SlotList,
    first_tile: Value,
    cores: Value,
    length: Value,
    first_end: Value,
    passes: Value,
    tiles: Array,
    ends: Array,
    counts: Array,
) -> None:
    """Fill the tables of `Loads`, and count their tiles and loads in `counts`, which starts at 0.

    The core loads `length` values in all. It has first come to the end of the faulty array when it
    has loaded `first_end` of them.
    """
    size, tile_length, loads = geometry.array_size, geometry.tile_length, Loads(None, tiles, ends)
    down = (geometry.m + geometry.rows - 1) // geometry.rows
    across = (geometry.n + geometry.cols - 1) // geometry.cols
    next_unlisted = flow.variable(0)
    with flow.each(passes) as turn:
        end = first_end + turn * geometry.capacity
        first = (end - end.at_most(size)) // tile_length
        with flow.each((end.at_most(length) - 1) // tile_length + 1, start=first) as ordinal:
            # The load goes into the tables' next free rows, which are kept only if it matters.
            number, load, entry = first_tile + ordinal * cores, counts[1], tiles + counts[0] * 4
            entry[0] = number // across // down
            entry[1] = number // across % down * geometry.rows
            entry[2] = number % across * geometry.cols
            entry[3], entry[7], ends[load] = load, load + 1, end - ordinal * tile_length
            tile = _tile_at(geometry, loads, counts[0])
            for _ in each_segment(flow, geometry, loads, tile, reached):
                counts[0] += (ordinal >= next_unlisted[0]).choose(1, 0)
                counts[1], next_unlisted[0] = load + 1, ordinal + 1
    tiles[counts[0] * 4 + 3] = counts[1]


def passes_of(geometry: Geometry, tile_count: int, address: int) -> range:
    """Return the numbers of the passes that some tiles make through the faulty array.

    The first value goes to `address`. Addresses are counted on past the storage's end, and pass `i`
    begins at `i` times the capacity.
    """
    end = address + tile_count * geometry.tile_length
    first = (address - geometry.array_size) // geometry.capacity + 1
    return range(first, -(-end // geometry.capacity))


def find_loads(unit: Storage, geometry: Geometry, tiles: range, address: int) -> Loads | None:
    """List the loads that put an element of a matrix into a slot that a fault can change.

    Args:
        unit: The faulty array, which has the first addresses of the core's storage.
        geometry: The sizes.
        tiles: The numbers of the tiles that the core computes, one after another.
        address: Where the first value of the first tile goes.

    Returns:
        The loads, or None if there is none.
    """
    size, length = geometry.array_size, len(tiles) * geometry.tile_length
    passes = len(numbers := passes_of(geometry, len(tiles), address))
    if not passes:
        return None
    first_end = numbers.start * geometry.capacity + size - address
    # A pass has one load, and another for each tile that begins during it.
    most = passes + min(len(tiles), passes * (size // geometry.tile_length + 1))
    table, ends = np.empty((most + 1, 4), np.int64), np.empty(most, np.int64)
    counts, reached = np.zeros(2, np.int64), slots_of(unit).reached
    _list_loads(
        geometry, reached, tiles.start, tiles.step, length, first_end, passes, table, ends, counts
    )
    tile_count, load_count = counts.tolist()
    return Loads(tile_count, table[: tile_count + 1], ends[:load_count]) if load_count else None


@Kernel
def _read_sources(
    flow: Flow,
    geometry: Geometry,
    loads: Loads,
    slots: Slots,
    pair: Pair,
    values: Array,
    written: Array,
    counter: Array,
    *,
    a_format: int,
    b_format: int,
    stored_format: int,
) -> None:
    """Fill `Operands.values`, and `Operands.written`, which starts as zeros."""
    sources, reached = slots.sources, slots.reached
    with each_tile(flow, geometry, loads, counter) as tile:
        for segment in each_segment(flow, geometry, loads, tile, sources):
            side, matrices = segment.side, pair[segment.side]
            row = matrices.row(tile.batch, tile.corner[side] + segment.line)
            fmt = REAL_FORMATS[(a_format, b_format)[side]]
            with flow.each(segment.end_entry, start=segment.first_entry) as entry:
                value = decoded(
                    row[matrices.column_offsets[sources.slots[entry] + segment.shift]], fmt
                )
                pattern = encoded(value, REAL_FORMATS[stored_format])
                written[segment.load * sources.length + entry] = pattern
            first = reached.below[sources.slots[segment.first_entry]]
            end = reached.below[sources.slots[segment.end_entry - 1] + 1]
            with flow.each(end, start=first) as entry:
                value = decoded(
                    row[matrices.column_offsets[reached.slots[entry] + segment.shift]], fmt
                )
                values[segment.load * reached.length + entry] = encoded(value, "fp64")


@functools.lru_cache(maxsize=256)
def _offsets(layout: Layout) -> tuple[int, Memory, Memory]:
    """Return the fields of `Matrices` that depend only on an operand's layout."""
    numbers, (_, batch_stride) = np.arange(sizes_of(layout)[1]), axes_of(layout)[0]
    rows = Selection(layout, np.stack([np.zeros_like(numbers), numbers]))
    return batch_stride, rows.offsets_memory, Memory.of(rows.column_offsets())


def _matrices_of(operand: Operand) -> Matrices:
    return Matrices(memory_of(operand.stored), *_offsets(operand.layout))


def is_readable(matmul: Matmul) -> bool:
    """Tell whether the kernels can read both operands in place."""
    a, b = matmul.a.stored, matmul.b.stored
    return (
        transfer.is_local(a)
        and FORMAT_OF.get(a.dtype) in REAL_FORMATS
        and FORMAT_OF.get(b.dtype) in REAL_FORMATS
    )


def read_operands(
    unit: Storage, matmul: Matmul, geometry: Geometry, loads: Loads, threads: int
) -> Operands:
    """Read what the loads write to a fault's source slots, from operands that are `is_readable`."""
    a, b, count = matmul.a, matmul.b, len(loads.ends)
    values = np.empty((count, len(unit.reached)))
    written = np.zeros((count, len(unit.sources)), f"u{unit.format.width // 8}")
    pair = Pair(_matrices_of(a), _matrices_of(b))
    formats = {
        "a_format": REAL_FORMATS.index(FORMAT_OF[a.stored.dtype]),
        "b_format": REAL_FORMATS.index(FORMAT_OF[b.stored.dtype]),
    }
    _read_sources.on_threads(
        threads,
        geometry,
        loads,
        slots_of(unit),
        pair,
        values,
        written,
        np.zeros(1, np.uint64),
        stored_format=REAL_FORMATS.index(unit.format.name),
        **formats,
    )
    return Operands(values, written, pair, formats)
