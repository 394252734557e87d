"""Dot products by the CPU's own FP32 fused multiply-add, in order: a healthy systolic element."""

import functools

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.gates.compiler import Kernel
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.tiling import SIDE, Indices
from stuckat.gates.jit import Array, Flow, Value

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
