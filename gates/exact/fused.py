"""Dot products by the CPU's own FP32 fused multiply-add, in order: a healthy systolic element."""

import functools

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import decoded, encoded

Singles = NDArray[np.uint32]  # FP32 patterns

_NAN = 0x7FC00000  # the netlists' only one


@Kernel
def _widen(
    flow: Flow,
    lines: Array,
    groups: Value,
    stride: Value,
    length: Value,
    table: Array,
    wide: Array,
    counter: Array,
) -> None:
    with flow.each_shared(counter, groups) as group, flow.each(length) as place:
        for line in range(SIDE):
            pattern = lines[(group * SIDE + line) * stride + place]
            wide[(group * length + place) * SIDE + line] = table[pattern]


@Kernel
def _multiply(
    flow: Flow,
    a: Array,
    b: Array,
    length: Value,
    blocks: Array,
    count: Value,
    sums: Array,
    counter: Array,
) -> None:
    with flow.each_shared(counter, count) as block:
        left, right = (
            operand.vectors(SIDE // 2) + blocks[block * 2 + side] * length
            for side, operand in enumerate((a, b))
        )
        total = flow.variable(0, SIDE * SIDE // 2)
        with flow.each(length) as place:
            total[0] = total[0].plus_products(left[place], right[place])
        sums.vectors(SIDE * SIDE // 2)[block] = total[0]


@Kernel
def _run_on(
    flow: Flow,
    a: Array,
    b: Array,
    length: Value,
    blocks: Array,
    lanes: Array,
    tiles: Value,
    cells: Value,
    sums: Array,
    counter: Array,
) -> None:
    """FP64 holds each product exactly, and is wide enough that rounding twice changes no sum."""
    with flow.each_shared(counter, cells) as cell:
        total = flow.variable(0)
        with flow.each(tiles) as tile:
            lane = lanes[tile * cells + cell]
            block = blocks + lane // (SIDE * SIDE) * 2
            left = a + (block[0] * length * SIDE + lane // SIDE % SIDE)
            right = b + (block[1] * length * SIDE + lane % SIDE)
            with flow.each(length) as place:
                product = decoded(left[place * SIDE], "fp32") * decoded(right[place * SIDE], "fp32")
                total[0] = encoded(decoded(total[0], "fp32") + product, "fp32")
            sums[tile * cells + cell] = total[0]


@functools.lru_cache(maxsize=16)
def _table(fmt: Format, stuck: tuple[int, int] | None) -> Singles:
    patterns = np.arange(1 << fmt.width, dtype=np.uint64)
    if stuck:
        bit, value = stuck
        patterns = patterns & ~np.uint64(1 << bit) | np.uint64(value << bit)
    return fmt.decode(patterns).astype(np.float32).view(np.uint32)


def keeps_subnormals() -> bool:
    """`torch.set_flush_denormal` makes the CPU round unlike the netlist."""
    smallest = 5e-324
    return smallest + smallest > 0


def widened(
    lines: Patterns, length: int, fmt: Format, threads: int, stuck: tuple[int, int] | None = None
) -> Singles:
    """Give (groups, length, SIDE) values. `stuck` is a bit of every pattern, and its value."""
    assert 8 * lines.itemsize == fmt.width
    wide = np.empty((len(lines) // SIDE, length, SIDE), np.uint32)
    sizes = len(wide), lines.shape[1], length
    _widen.on_threads(threads, lines, *sizes, _table(fmt, stuck), wide, np.zeros(1, np.uint64))
    return wide


def fused_sums(a: Singles, b: Singles, blocks: Indices, threads: int) -> Singles:
    """Give (blocks * SIDE * SIDE) sums from +0, of a tiling's widened lines."""
    sums = np.empty(len(blocks) * SIDE * SIDE, np.uint32)
    _multiply.on_threads(
        threads, a, b, a.shape[1], blocks, len(blocks), sums, np.zeros(1, np.uint64)
    )
    sums[np.isnan(sums.view(np.float32))] = _NAN
    return sums


def running_sums(a: Singles, b: Singles, tiling: Tiling, threads: int) -> Singles:
    """Give (tiles, rows, columns) sums, where each cell adds on to its sum of the tile before."""
    sums, lanes = np.empty(tiling.cells.shape, np.uint32), np.ascontiguousarray(tiling.cells)
    sizes, counter = (len(sums), sums[0].size), np.zeros(1, np.uint64)
    _run_on.on_threads(threads, a, b, a.shape[1], tiling.blocks, lanes, *sizes, sums, counter)
    sums[np.isnan(sums.view(np.float32))] = _NAN
    return sums
