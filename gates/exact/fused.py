"""Sum dot products in order with the CPU's own FP32 fused multiply-add.

A healthy element of a systolic array gives exactly the same bits, so `systolic.py` uses these
kernels in place of the gates wherever the arithmetic itself has no fault.

The terms are those of `tiling.py`. An operand's rows come in *groups* of 8. A *block* is the 64 dot
products of a group from A with a group from B, and a *lane* is one of those dot products. A *cell*
is a position in the array, which computes one output in each tile of the matmul.

The operands are first *widened* to FP32 and interleaved, so that one load gives number `k` of all 8
rows in a group.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import decoded, encoded

Singles = NDArray[np.uint32]  # FP32 bit patterns

_NAN = 0x7FC00000  # the only NaN that the netlists produce


@Kernel
def _widen(
    flow: Flow,
    patterns: Array,
    groups: Value,
    stride: Value,
    length: Value,
    table: Array,
    wide: Array,
    counter: Array,
) -> None:
    """Look each pattern up in `table`, and write the results as (groups, length, SIDE)."""
    with flow.each_shared(counter, groups) as group, flow.each(length) as k:
        for row in range(SIDE):
            pattern = patterns[(group * SIDE + row) * stride + k]
            wide[(group * length + k) * SIDE + row] = table[pattern]


@Kernel
def _sum_blocks(
    flow: Flow,
    a: Array,
    b: Array,
    length: Value,
    blocks: Array,
    count: Value,
    sums: Array,
    counter: Array,
) -> None:
    """Sum each block's 64 dot products, with one outer product for each `k`."""
    with flow.each_shared(counter, count) as block:
        left, right = (
            operand.vectors(SIDE // 2) + blocks[block * 2 + side] * length
            for side, operand in enumerate((a, b))
        )
        total = flow.variable(0, SIDE * SIDE // 2)
        with flow.each(length) as k:
            total[0] = total[0].plus_products(left[k], right[k])
        sums.vectors(SIDE * SIDE // 2)[block] = total[0]


@Kernel
def _sum_across_tiles(
    flow: Flow,
    a: Array,
    b: Array,
    length: Value,
    blocks: Array,
    lanes: Array,
    tiles: Value,
    cells: Value,
    before: Array,
    sums: Array,
    counter: Array,
) -> None:
    """Sum each cell's products through all of its tiles, recording the total after each tile.

    This computes in FP64 and rounds each sum to FP32. That equals an FP32 fused multiply-add,
    because FP64 holds each product exactly and is so wide that rounding twice changes no sum.
    """
    with flow.each_shared(counter, cells) as cell:
        total = flow.variable(before[cell])
        with flow.each(tiles) as tile:
            lane = lanes[tile * cells + cell]
            block = blocks + lane // (SIDE * SIDE) * 2
            left = a + (block[0] * length * SIDE + lane // SIDE % SIDE)
            right = b + (block[1] * length * SIDE + lane % SIDE)
            with flow.each(length) as k:
                product = decoded(left[k * SIDE], "fp32") * decoded(right[k * SIDE], "fp32")
                total[0] = encoded(decoded(total[0], "fp32") + product, "fp32")
            sums[tile * cells + cell] = total[0]


@functools.lru_cache(maxsize=16)
def _fp32_table(fmt: Format, stuck: tuple[int, int] | None) -> Singles:
    """Tabulate the FP32 bit pattern for every bit pattern of `fmt`.

    If `stuck` is a (bit, value) pair, that bit of each pattern is first set to the value.
    """
    patterns = np.arange(1 << fmt.width, dtype=np.uint64)
    if stuck:
        bit, value = stuck
        patterns = patterns & ~np.uint64(1 << bit) | np.uint64(value << bit)
    return fmt.decode(patterns).astype(np.float32).view(np.uint32)


def keeps_subnormals() -> bool:
    """Tell whether the CPU keeps subnormal numbers, as the netlists do.

    After `torch.set_flush_denormal(True)` it does not, and the gates must be run instead.
    """
    smallest = 5e-324
    return smallest + smallest > 0


def widened(
    patterns: Patterns, length: int, fmt: Format, threads: int, stuck: tuple[int, int] | None = None
) -> Singles:
    """Convert one operand's rows to FP32, interleaved as (groups, length, SIDE).

    Args:
        patterns: The operand's rows, as `Chains.sums` takes them.
        length: How many numbers of each row to convert.
        fmt: Their format, of 8 or 16 bits.
        threads: The most threads to use.
        stuck: A (bit, value) pair to force in every pattern first, or None.
    """
    assert 8 * patterns.itemsize == fmt.width
    wide = np.empty((len(patterns) // SIDE, length, SIDE), np.uint32)
    sizes = len(wide), patterns.shape[1], length
    _widen.on_threads(
        threads, patterns, *sizes, _fp32_table(fmt, stuck), wide, np.zeros(1, np.uint64)
    )
    return wide


def fused_sums(a: Singles, b: Singles, blocks: Indices, threads: int) -> Singles:
    """Sum the dot products of `blocks`, starting at +0, given the widened operands `a` and `b`.

    Returns:
        The FP32 pattern in each lane, (blocks * SIDE * SIDE,).
    """
    sums = np.empty(len(blocks) * SIDE * SIDE, np.uint32)
    _sum_blocks.on_threads(
        threads, a, b, a.shape[1], blocks, len(blocks), sums, np.zeros(1, np.uint64)
    )
    sums[np.isnan(sums.view(np.float32))] = _NAN
    return sums


def running_sums(a: Singles, b: Singles, before: Singles, tiling: Tiling, threads: int) -> Singles:
    """Sum like `fused_sums`, but let each cell add on to its sum from the tile before.

    `before` holds the (rows, columns) totals before the first tile.

    Returns:
        The FP32 patterns, in the tiling's shape of (tiles, rows, columns).
    """
    sums, lanes = np.empty(tiling.lanes.shape, np.uint32), np.ascontiguousarray(tiling.lanes)
    sizes, counter = (len(sums), before.size), np.zeros(1, np.uint64)
    _sum_across_tiles.on_threads(
        threads, a, b, a.shape[1], tiling.blocks, lanes, *sizes, before, sums, counter
    )
    sums[np.isnan(sums.view(np.float32))] = _NAN
    return sums
