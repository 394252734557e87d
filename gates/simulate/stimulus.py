"""Input vectors, kept in a temporary file so that memory does not grow with their number."""

import contextlib
import functools
import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError
from stuckat.gates.simulate.bits import BLOCK, Bits, Words, from_bytes, to_bytes
from stuckat.gates.simulate.transpose import Packed, planes_of

MAX_VECTORS = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Block:
    start: int  # the index of its first vector
    width: int
    packed: Packed

    @property
    def vectors(self) -> int:
        return len(self.packed)

    @functools.cached_property
    def planes(self) -> Words:
        return planes_of(self.packed, self.width)

    def bits(self) -> Bits:
        return from_bytes(self.packed, self.width)


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # a write that failed is tried once more
        file.close()


class Stimulus:
    """A fixed sequence of vectors that any number of threads and forked processes may read.

    The chunks are `Bits`, or with `packed`, little-endian bytes whose spare bits are 0. `digest` is
    the SHA-256 of those bytes.
    """

    def __init__(
        self, chunks: Iterable[Bits], *, width: int, origin: str, packed: bool = False
    ) -> None:
        self.width = width
        self.origin = origin  # says where the vectors came from, for people
        self.vectors = 0
        self._size = -(-width // 8)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, _discard, self._file)
        content = hashlib.sha256()
        for chunk in chunks:
            assert chunk.shape[1] == (self._size if packed else width)
            self.vectors += len(chunk)
            if self.vectors > MAX_VECTORS:
                raise OptionError(f"{origin}: the limit is {MAX_VECTORS:,} vectors")
            data = (chunk if packed else to_bytes(chunk)).tobytes()
            content.update(data)
            self._file.write(data)
        if self.vectors == 0:
            raise OptionError(f"{origin} gives no vectors")
        self._file.flush()
        self.digest = content.hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        """A cluster's worker is sent the vectors themselves."""
        restore = functools.partial(Stimulus, width=self.width, origin=self.origin, packed=True)
        return restore, ([self._read(0, self.vectors)],)

    def _read(self, start: int, vectors: int) -> Packed:
        data = os.pread(self._file.fileno(), vectors * self._size, start * self._size)
        return np.frombuffer(data, np.uint8).reshape(-1, self._size)

    def blocks(self, size: int = BLOCK) -> Iterator[Block]:
        for start in range(0, self.vectors, size):
            yield Block(start=start, width=self.width, packed=self._read(start, size))

    def chunks(self) -> Iterator[Bits]:
        return (block.bits() for block in self.blocks())

    def rows(self, indices: NDArray[np.int64]) -> Bits:
        """Fetch the vectors at these indices."""
        packed = np.empty((len(indices), self._size), np.uint8)
        blocks, lanes = np.divmod(indices, BLOCK)
        for index in np.unique(blocks).tolist():
            here = blocks == index
            packed[here] = self._read(index * BLOCK, BLOCK)[lanes[here]]
        return from_bytes(packed, self.width)
