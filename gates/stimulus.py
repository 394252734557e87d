"""Input vectors, kept in a temporary file so that memory does not grow with their number."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError
from stuckat.gates.bits import BLOCK, WORDS, Bits, Words, from_planes, to_bytes, to_planes

MAX_VECTORS = 1 << 30


@dataclass(frozen=True, slots=True, kw_only=True)
class Block:
    start: int  # the index of its first vector
    vectors: int
    planes: Words  # (input bits, WORDS)

    def bits(self) -> Bits:
        return from_planes(self.planes, self.vectors)


def _in_blocks(chunks: Iterable[Bits], width: int) -> Iterator[Bits]:
    rest = np.zeros((0, width), np.uint8)
    for chunk in chunks:
        rest = np.concatenate([rest, chunk])
        whole = len(rest) - len(rest) % BLOCK
        yield from (rest[start : start + BLOCK] for start in range(0, whole, BLOCK))
        rest = rest[whole:]
    if len(rest):
        yield rest


class Stimulus:
    """A fixed sequence of vectors that any number of threads and forked processes may read.

    `digest` is the SHA-256 of the vectors, each packed into little-endian bytes.
    """

    def __init__(self, chunks: Iterable[Bits], *, width: int, origin: str) -> None:
        self.width = width
        self.origin = origin  # says where the vectors came from, for people
        self.vectors = 0
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, self._file.close)
        content = hashlib.sha256()
        for bits in _in_blocks(chunks, width):
            self.vectors += len(bits)
            if self.vectors > MAX_VECTORS:
                raise OptionError(f"{origin}: the limit is {MAX_VECTORS:,} vectors")
            content.update(to_bytes(bits).tobytes())
            self._file.write(to_planes(bits).tobytes())
        if self.vectors == 0:
            raise OptionError(f"{origin} gives no vectors")
        self._file.flush()
        self.digest = content.hexdigest()

    def _block(self, index: int) -> Block:
        size = self.width * WORDS * 8
        data = os.pread(self._file.fileno(), size, index * size)
        return Block(
            start=index * BLOCK,
            vectors=min(BLOCK, self.vectors - index * BLOCK),
            planes=np.frombuffer(data, np.uint64).reshape(self.width, WORDS),
        )

    def blocks(self) -> Iterator[Block]:
        return map(self._block, range(-(-self.vectors // BLOCK)))

    def chunks(self) -> Iterator[Bits]:
        return (block.bits() for block in self.blocks())

    def rows(self, indices: NDArray[np.int64]) -> Bits:
        """Fetch the vectors at these indices."""
        bits = np.empty((len(indices), self.width), np.uint8)
        blocks, lanes = np.divmod(indices, BLOCK)
        for index in np.unique(blocks):
            here = blocks == index
            bits[here] = self._block(int(index)).bits()[lanes[here]]
        return bits
