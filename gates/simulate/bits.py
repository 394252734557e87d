"""The three shapes that signal values take, and conversion between them.

Bits     (vectors, width) of 0 and 1, least significant bit first; any width
numbers  (vectors,) unsigned integers
planes   (width, WORDS) words; a plane holds one signal for a block of BLOCK vectors, and
         vector v is bit v % 64 of word v // 64
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.graph import Port

Bits = NDArray[np.uint8]
Words = NDArray[np.uint64]

WORDS = 32  # four 512-bit registers: enough to hide the cost of decoding a step
BLOCK = 64 * WORDS
ALL_LANES = ~np.uint64(0)


def to_planes(bits: Bits) -> Words:
    """Transpose up to BLOCK vectors; the lanes after them are 0."""
    lanes = np.zeros((bits.shape[1], BLOCK), np.uint8)
    lanes[:, : len(bits)] = bits.T
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint64)


def from_planes(planes: Words, vectors: int = BLOCK) -> Bits:
    return np.unpackbits(planes.view(np.uint8), axis=1, count=vectors, bitorder="little").T


def broadcast(bits: Bits, words: int) -> Words:
    """Give (vectors, width, words) planes, each of which holds one bit in all of its lanes."""
    return np.repeat((-bits.astype(np.int64)).view(np.uint64)[..., np.newaxis], words, axis=-1)


def to_bytes(bits: Bits, size: int | None = None) -> NDArray[np.uint8]:
    """Pack each vector into `size` little-endian bytes; by default, as few as hold it."""
    packed = np.packbits(bits, axis=1, bitorder="little")
    padded = np.zeros((len(bits), size or packed.shape[1]), np.uint8)
    padded[:, : packed.shape[1]] = packed
    return padded


def from_bytes(packed: NDArray[np.uint8], width: int) -> Bits:
    return np.unpackbits(packed, axis=1, count=width, bitorder="little")


def to_words(bits: Bits) -> Words:
    """Give each vector, of at most 64 bits, as a number."""
    return to_bytes(bits, 8).view(np.uint64)[:, 0]


def from_words(numbers: Words, width: int) -> Bits:
    return from_bytes(np.ascontiguousarray(numbers).view(np.uint8).reshape(-1, 8), width)


def to_ints(bits: Bits) -> list[int]:
    return [int.from_bytes(row.tobytes(), "little") for row in to_bytes(bits)]


def from_ints(numbers: Sequence[int], width: int) -> Bits:
    size = -(-width // 8)
    packed = b"".join(number.to_bytes(size, "little") for number in numbers)
    return from_bytes(np.frombuffer(packed, np.uint8).reshape(-1, size), width)


def hex_digits(width: int) -> int:
    return -(-width // 4)


def split_ports(ports: Sequence[Port], bits: Bits) -> Iterator[tuple[Port, Bits]]:
    """Give each port with its own columns of `bits`."""
    start = 0
    for port in ports:
        yield port, bits[:, start : start + port.width]
        start += port.width
