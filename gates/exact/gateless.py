"""Sum dot products with the CPU's own fused multiply-add alone.

A healthy element of a systolic array gives exactly the same bits. So `systolic/` uses these
kernels in place of the gates for the faults that lie outside an element's arithmetic. It
first checks `keeps_subnormals`.

The terms are those of `tiling.py`. A *block* is the 64 dot products of 8 rows of A with 8 columns
of B, and a *lane* is one of those dot products. A *cell* is a position in the array, which computes
one output in each tile of the matmul.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.acting import Acting, hit, marks
from stuckat.gates.exact.arithmetic import Fused, each_task, sum_block
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.step import operand_row
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.vectors import Vector, VectorVariable

Singles = NDArray[np.uint32]  # FP32 bit patterns

IDLE_CYCLES = 3  # A tile has one before its products, and two after them.
_MARKS_AT_ONCE = 1 << 22  # This bounds the memory.


class Wire(NamedTuple):
    """A fault on one of the bits that an element is given.

    Attributes:
        signal: "a", "b", "valid" or "first".
        bit: Which bit of that signal it is.
        shows: The fault's truth table, as in `FaultType`.
    """

    signal: str
    bit: int
    shows: tuple[tuple[int, int], tuple[int, int]]


class _Job(NamedTuple):
    """The arguments that both kernels take."""

    blocks: Any  # (blocks, 2), as in `Tiling`
    a: Any
    b: Any
    stride: Any  # the numbers from one operand row to the next
    length: Any
    sums: Any
    counter: Any  # a zero, from which the threads draw their tasks

    def rows(self, lane: Value) -> tuple[Array, Array]:
        a, b = (operand_row(self.blocks, (self.a, self.b), self.stride, lane, i) for i in (0, 1))
        return a, b


def _sum_blocks(flow: Flow, job: _Job, count: Value, *, fused: Fused) -> None:
    with each_task(flow, job.counter, count, needs_subnormals=True) as block:
        lane = block * (SIDE * SIDE)
        sum_block(flow, fused, job.rows(lane), job.stride, job.length, job.sums + lane)


class _Drive(NamedTuple):
    """The tiles in which a `Wire` is faulty, as a kernel's argument."""

    lanes: Any  # (all tiles, cells), as in `Tiling`
    cells: Any
    tiles: Any  # in rising order
    tile_count: Any
    acts: Any  # (tile_count, cycles): 1 for each cycle in which the fault acts
    acts_stride: Any  # 0 if all tiles share one row of `acts`
    bit: Any
    inverts: Any  # its bit `2 * before + now` is 1 if the fault then inverts the wire


def _joined(words: Sequence[Value]) -> Vector:
    """Make a vector of some words, whose number is a power of two."""
    if len(words) == 1:
        return Vector.of(words[0])
    half = len(words) // 2
    return _joined(words[:half]).picked(range(len(words)), _joined(words[half:]))


def _sum_across_tiles(
    flow: Flow, job: _Job, drive: _Drive, *, fused: Fused, signal: str, together: int
) -> None:
    """Run `together` cells at a time through their tiles. `job.sums` is `running_sums`' totals."""
    groups = (drive.cells + together - 1) // together
    with (
        each_task(flow, job.counter, groups, needs_subnormals=True) as group,
        flow.each(drive.tile_count) as index,
    ):
        cells = [(group * together + offset).at_most(drive.cells - 1) for offset in range(together)]
        places = [drive.tiles[index] * drive.cells + cell for cell in cells]
        rows = list(zip(*(job.rows(drive.lanes[place]) for place in places), strict=True))
        total = VectorVariable(flow, _joined([job.sums[place] for place in places]), singles=True)
        acts, before, zero = drive.acts + index * drive.acts_stride, flow.variable(0), flow.word(0)

        def run_cycle(cycle: Value, k: Value | None, **controls: Value) -> None:
            """Emit one cycle, whose operands are the rows' numbers `k`, or else zeros."""

            def shown(name: str, word: Value) -> Value:
                if name != signal:
                    return word
                now = word >> drive.bit & 1
                is_inverted, before[0] = drive.inverts >> before[0] * 2 + now & acts[cycle], now
                faulty: Value = word ^ is_inverted << drive.bit
                return faulty

            def operand(side: int) -> Vector:
                words = [zero if k is None else row[k] for row in rows[side]]
                if signal == "ab"[side]:  # All the cells that it feeds have the same row.
                    return Vector.of(shown(signal, words[0])).repeated(together)
                return _joined(words)

            a, b = (fused.decode(operand(side), side) for side in (0, 1))
            valid, first = (shown(name, controls.get(name, zero)) for name in ("valid", "first"))
            with flow.when(valid > 0):
                with flow.when(first > 0):
                    total.value = Vector.of(zero).repeated(together)
                total.value = fused.add(flow, [(a, b)], total.value)

        run_cycle(zero, None)
        run_cycle(zero + 1, zero, valid=zero + 1, first=zero + 1)
        with flow.each(job.length, start=1) as k:
            run_cycle(k + 1, k, valid=zero + 1)
        run_cycle(job.length + 1, job.length - 1)
        run_cycle(job.length + 2, None)
        for offset, place in enumerate(places):
            job.sums[place + drive.cells] = fused.finished(total.value).picked([offset]).word()


@functools.cache
def _kernel(fused: Fused, signal: str | None = None) -> Kernel:
    if signal is None:
        return Kernel(functools.partial(_sum_blocks, fused=fused))
    return Kernel(functools.partial(_sum_across_tiles, fused=fused, signal=signal))


def _job(tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, sums: Singles) -> _Job:
    a, b = operands
    assert a.shape[1] == b.shape[1] >= length + -length % SIDE
    return _Job(tiling.blocks, a, b, a.shape[1], length, sums, np.zeros(1, np.uint64))


def fused_sums(
    fused: Fused, tiling: Tiling, operands: tuple[Patterns, Patterns], length: int, threads: int
) -> Singles:
    """Sum the dot product in each lane of a tiling's blocks, starting at +0.

    The arguments after `fused` are those of `FaultyGates.sums`.

    Returns:
        The FP32 pattern in each lane, (blocks * SIDE * SIDE,).
    """
    blocks = len(tiling.blocks)
    sums = np.empty(blocks * SIDE * SIDE, np.uint32)
    _kernel(fused).on_threads(min(threads, blocks), _job(tiling, operands, length, sums), blocks)
    return sums


def running_sums(
    fused: Fused,
    wire: Wire,
    tiling: Tiling,
    operands: tuple[Patterns, Patterns],
    length: int,
    threads: int,
    totals: Singles,
    acting: Acting = None,
    numbers: Indices | None = None,
) -> None:
    """Sum a core's tiles one after another, on healthy cells that are given one faulty bit.

    Args:
        fused: The cells' arithmetic.
        wire: The faulty bit.
        tiling: As for `fused_sums`.
        operands: As for `fused_sums`.
        length: As for `fused_sums`.
        threads: As for `fused_sums`.
        totals: (tiles + 1, rows, columns): what the cells hold before the first tile, and their
            healthy totals after each. The faulty totals take the place of those.
        acting: The cycles in which the fault acts.
        numbers: Each tile's number for `acting`. By default they count from 0.
    """
    numbers = np.arange(len(tiling.lanes)) if numbers is None else numbers
    cycles, cells = length + IDLE_CYCLES, totals[0].size
    inverts = sum((wire.shows[was][now] ^ now) << 2 * was + now for was in (0, 1) for now in (0, 1))
    acted_in, run = hit(acting, numbers, cycles, threads), 1 + _MARKS_AT_ONCE // cycles
    kernel, together = _kernel(fused, wire.signal), SIDE if cells > 1 else 1
    for start in range(0, len(acted_in) if length else 0, run):
        tiles = acted_in[start : start + run]
        acts = marks(acting, numbers[tiles if acting else tiles[:1]], cycles).view(np.uint8)
        lanes, stride = np.ascontiguousarray(tiling.lanes), cycles if acting else 0
        drive = _Drive(lanes, cells, tiles, len(tiles), acts, stride, wire.bit, inverts)
        job = _job(tiling, operands, length, totals)
        kernel.on_threads(min(threads, -(-cells // together)), job, drive, together=together)
