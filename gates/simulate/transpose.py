"""Turning packed vectors into planes, and back, 64 x 64 bits at a time."""

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Operand, Value
from stuckat.gates.simulate.bits import BLOCK, Words

Packed = NDArray[np.uint8]  # (vectors, bytes), little-endian

_AT_ONCE = 8  # words


def transpose_square(flow: Flow, matrix: Array, stride: Operand) -> None:
    """Within a kernel, transpose each word of 64 vectors that lie `stride` apart."""
    for shift in (32, 16, 8, 4, 2, 1):
        # Swap the off-diagonal quarters of every square of side 2 * shift.
        with flow.each(32) as pair:
            upper = matrix + (pair + (pair & -shift)) * stride
            lower = upper + flow.word(shift) * stride
            one, two = upper[0], lower[0]
            swapped = ((one >> shift) ^ two) & (2**64 - 1) // (2**shift + 1)
            upper[0], lower[0] = one ^ (swapped << shift), two ^ swapped


@Kernel
def _transpose(flow: Flow, words: Array, groups: Value, size: Value) -> None:
    with flow.each(groups) as group, flow.each(size) as column:
        transpose_square(flow, words.vectors(_AT_ONCE) + (group * size * 64 + column), size)


def transpose_words(words: Words) -> Words:
    """In place, for (groups, 64, 8n): bit `j` of `[g, i, k]` becomes bit `i` of `[g, j, k]`."""
    groups, side, size = words.shape
    assert (side, size % _AT_ONCE) == (64, 0)
    _transpose(words, groups, size // _AT_ONCE)
    return words


def planes_of(packed: Packed, width: int) -> Words:
    """Give (width, words) planes that cover whole blocks; the lanes after the vectors are 0."""
    vectors, size = packed.shape
    padded = np.zeros((vectors + -vectors % BLOCK, size + -size % 8), np.uint8)
    padded[:vectors, :size] = packed
    words = padded.view(np.uint64).reshape(len(padded) // 64, 64, -1).T.copy()
    return transpose_words(words).reshape(-1, len(padded) // 64)[:width]


def packed_of(planes: Words, size: int) -> Packed:
    """Give each lane of (width, words) planes as `size` bytes."""
    width, words = planes.shape
    padded = np.zeros((-(-size // 8) * 64, words), np.uint64)
    padded[:width] = planes
    turned = transpose_words(padded.reshape(-1, 64, words)).T.copy()
    return np.ascontiguousarray(turned.reshape(64 * words, -1).view(np.uint8)[:, :size])
