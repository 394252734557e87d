"""Sum dot products with the CPU's own fused multiply-add alone.

A healthy element of a systolic array gives exactly the same bits. So `systolic.py` uses these
kernels in place of the gates for the faults that lie outside an element's arithmetic. It
first checks `keeps_subnormals`.

The terms are those of `tiling.py`. A *block* is the 64 dot products of 8 rows of A with 8 columns
of B, and a *lane* is one of those dot products. A *cell* is a position in the array, which computes
one output in each tile of the matmul.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.arithmetic import Fused, each_task, sum_block
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.step import operand_row
from stuckat.gates.exact.tiling import SIDE, Tiling
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.vectors import Vector, VectorVariable

Singles = NDArray[np.uint32]  # FP32 bit patterns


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


def _sum_across_tiles(
    flow: Flow, job: _Job, lanes: Array, tiles: Value, cells: Value, before: Array, *, fused: Fused
) -> None:
    """Sum each cell's products through all of its tiles, recording the total after each tile."""
    with each_task(flow, job.counter, cells, needs_subnormals=True) as cell:
        total = VectorVariable(flow, Vector.load(before + cell, 1), singles=True)
        with flow.each(tiles) as tile:
            rows = job.rows(lanes[tile * cells + cell])
            with flow.each(job.length) as k:
                a, b = (fused.decode(Vector.load(rows[side] + k, 1), side) for side in (0, 1))
                total.value = fused.add(flow, [(a, b)], total.value)
            fused.finished(total.value).store(job.sums + (tile * cells + cell))


@functools.cache
def _kernels(fused: Fused) -> list[Kernel]:
    return [
        Kernel(functools.partial(body, fused=fused)) for body in (_sum_blocks, _sum_across_tiles)
    ]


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
    _kernels(fused)[0].on_threads(
        min(threads, blocks), _job(tiling, operands, length, sums), blocks
    )
    return sums


def running_sums(
    fused: Fused,
    tiling: Tiling,
    operands: tuple[Patterns, Patterns],
    length: int,
    threads: int,
    before: Singles,
) -> Singles:
    """Sum like `fused_sums`, but let each cell add on to its sum from the tile before.

    `before` holds the (rows, columns) totals before the first tile.

    Returns:
        The FP32 patterns, in the tiling's shape of (tiles, rows, columns).
    """
    sums, lanes = np.empty(tiling.lanes.shape, np.uint32), np.ascontiguousarray(tiling.lanes)
    job, cells = _job(tiling, operands, length, sums), before.size
    _kernels(fused)[1].on_threads(min(threads, cells), job, lanes, len(sums), cells, before)
    return sums
