"""The layouts that signal values take in a simulation, and conversions between them.

A *vector* is one value for each of `width` signals, such as all of a netlist's inputs. A sequence
of vectors has four layouts, each given here with its array's shape:

    bits      (vectors, width) of 0 and 1, least significant bit first
    bytes     (vectors, size): each vector's bits, packed into little-endian bytes
    numbers   (vectors,): each vector as a 64-bit word, or as a Python integer of any width
    planes    (width, WORDS) words: each signal's values over a block of BLOCK vectors

A *plane* is thus BLOCK bits of one signal, and each bit position in it is called a *lane*. Lane `v`
is bit `v % 64` of word `v // 64`, and holds the signal's value for vector `v`. The simulators take
and return the layout "bits", and the one in `fast.py` computes on planes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.netlist.graph import Port

Bits = NDArray[np.uint8]
Words = NDArray[np.uint64]

# The 64-bit words in a plane. They fill four 512-bit registers, which is enough work for each gate
# to hide the time that the interpreter in `machine.py` takes to decode it.
WORDS = 32
BLOCK = 64 * WORDS  # the lanes in a plane, and so the vectors that are simulated together
ALL_LANES = ~np.uint64(0)  # a word with every bit set


def to_planes(bits: Bits) -> Words:
    """Convert the bits of up to BLOCK vectors to planes. Lanes past the last vector are 0."""
    lanes = np.zeros((bits.shape[1], BLOCK), np.uint8)
    lanes[:, : len(bits)] = bits.T
    return np.packbits(lanes, axis=1, bitorder="little").view(np.uint64)


def from_planes(planes: Words, vectors: int = BLOCK) -> Bits:
    """Convert the first `vectors` lanes of (width, words) planes to (vectors, width) bits."""
    return np.unpackbits(planes.view(np.uint8), axis=1, count=vectors, bitorder="little").T


def to_bytes(bits: Bits, size: int | None = None) -> NDArray[np.uint8]:
    """Pack each vector's bits into `size` little-endian bytes, by default as few as hold them."""
    if bits.shape[1] % 8:
        packed = np.packbits(bits, axis=1, bitorder="little")
    else:  # NumPy packs one long row far quicker than many short ones.
        packed = np.packbits(bits, bitorder="little").reshape(len(bits), bits.shape[1] // 8)
    padded = np.zeros((len(bits), size or packed.shape[1]), np.uint8)
    padded[:, : packed.shape[1]] = packed
    return padded


def from_bytes(packed: NDArray[np.uint8], width: int) -> Bits:
    """Unpack the first `width` bits of each row of little-endian bytes."""
    return np.unpackbits(packed, axis=1, count=width, bitorder="little")


def to_words(bits: Bits) -> Words:
    """Convert each vector's bits, of which there are at most 64, to one word."""
    return to_bytes(bits, 8).view(np.uint64)[:, 0]


def from_words(numbers: Words, width: int) -> Bits:
    """Unpack the low `width` bits of each number, giving (numbers, width) bits."""
    return from_bytes(np.ascontiguousarray(numbers).view(np.uint8).reshape(-1, 8), width)


def to_ints(bits: Bits) -> list[int]:
    """Convert each vector's bits, however many there are, to a Python integer."""
    return [int.from_bytes(row.tobytes(), "little") for row in to_bytes(bits)]


def from_ints(numbers: Sequence[int], width: int) -> Bits:
    """Unpack non-negative Python integers of at most `width` bits, giving (numbers, width) bits."""
    size = -(-width // 8)
    packed = b"".join(number.to_bytes(size, "little") for number in numbers)
    return from_bytes(np.frombuffer(packed, np.uint8).reshape(-1, size), width)


def hex_digits(width: int) -> int:
    """Count the hex digits that a number of `width` bits takes."""
    return -(-width // 4)


def split_ports(ports: Sequence[Port], bits: Bits) -> Iterator[tuple[Port, Bits]]:
    """Yield each port with its columns of `bits`, in which the ports lie side by side, in order."""
    start = 0
    for port in ports:
        yield port, bits[:, start : start + port.width]
        start += port.width
