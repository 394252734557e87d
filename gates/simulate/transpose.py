"""Fast conversion between packed vectors and planes.

A *vector* is one value for each of several signals. A *packed* array keeps the bits of one vector
together. A *plane* keeps the bits of one signal together, with one bit (a *lane*) for each vector
(see `bits.py`). So each layout is the other's transpose. The kernel here transposes squares of
64 x 64 bits, eight at a time.
"""

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Operand, Value
from stuckat.gates.simulate.bits import BLOCK, Words

Packed = NDArray[np.uint8]  # (vectors, bytes), little-endian

_SQUARES_AT_ONCE = 8  # one for each word of a 512-bit register


def transpose_square(flow: Flow, matrix: Array, stride: Operand) -> None:
    """Emit kernel code that transposes 64 x 64 squares of bits in place.

    Args:
        flow: The kernel that is being written.
        matrix: An array of SIMD registers' contents, 64 of which are the rows of the squares. The
            squares lie side by side: word `i` of each row belongs to square `i`.
        stride: How many elements of `matrix` lie from one row of a square to the next.
    """
    for shift in (32, 16, 8, 4, 2, 1):
        # Swap the off-diagonal quarters of every square of side 2 * shift.
        low_halves = (2**64 - 1) // (2**shift + 1)  # such as 0x0F0F...0F for a shift of 4
        with flow.each(32) as pair:
            upper = matrix + (pair + (pair & -shift)) * stride
            lower = upper + flow.word(shift) * stride
            top, bottom = upper[0], lower[0]
            swapped = ((top >> shift) ^ bottom) & low_halves
            upper[0], lower[0] = top ^ (swapped << shift), bottom ^ swapped


@Kernel
def _transpose(flow: Flow, words: Array, groups: Value, size: Value) -> None:
    with flow.each(groups) as group, flow.each(size) as column:
        transpose_square(flow, words.vectors(_SQUARES_AT_ONCE) + (group * size * 64 + column), size)


def transpose_words(words: Words) -> Words:
    """Transpose the 64 x 64 squares of bits in a (groups, 64, n) array, in place, and return it.

    Bit `j` of `words[g, i, k]` becomes bit `i` of `words[g, j, k]`. `n` must be a multiple of 8.
    """
    groups, side, size = words.shape
    assert (side, size % _SQUARES_AT_ONCE) == (64, 0)
    _transpose(words, groups, size // _SQUARES_AT_ONCE)
    return words


def packed_to_planes(packed: Packed, width: int) -> Words:
    """Convert packed vectors of `width` bits to (width, words) planes.

    Each plane is padded with zeros to a multiple of BLOCK lanes.
    """
    vectors, size = packed.shape
    padded = np.zeros((vectors + -vectors % BLOCK, size + -size % 8), np.uint8)
    padded[:vectors, :size] = packed
    words = padded.view(np.uint64).reshape(len(padded) // 64, 64, -1).T.copy()
    return transpose_words(words).reshape(-1, len(padded) // 64)[:width]


def planes_to_packed(planes: Words, size: int) -> Packed:
    """Convert (width, words) planes to packed vectors of `size` bytes, one for each lane."""
    width, words = planes.shape
    padded = np.zeros((-(-size // 8) * 64, words), np.uint64)
    padded[:width] = planes
    transposed = transpose_words(padded.reshape(-1, 64, words)).T.copy()
    return np.ascontiguousarray(transposed.reshape(64 * words, -1).view(np.uint8)[:, :size])
