"""A stimulus: the sequence of input vectors that a netlist is simulated on.

A *vector* is one value for all of the inputs. The extractor makes a stimulus from a CSV file, from
a model's recorded operands or from random numbers, and the simulators read it a block at a time.
The vectors are kept in a temporary file, so memory does not grow with their number.
"""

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
from stuckat.gates.simulate.transpose import Packed, packed_to_planes

MAX_VECTORS = 1 << 30


@dataclass(frozen=True, kw_only=True)
class Block:
    """Consecutive vectors of a stimulus.

    Attributes:
        start: The index of the first one in the stimulus.
        width: The bits in a vector.
        packed: The vectors, as (vectors, bytes) little-endian bytes.
    """

    start: int
    width: int
    packed: Packed

    @property
    def vectors(self) -> int:
        """The number of vectors."""
        return len(self.packed)

    @functools.cached_property
    def planes(self) -> Words:
        """The vectors transposed: a row for each input bit, whose bit `v` comes from vector `v`.

        Each row is padded with zeros.
        """
        return packed_to_planes(self.packed, self.width)

    def bits(self) -> Bits:
        """Unpack the vectors to (vectors, width) bits."""
        return from_bytes(self.packed, self.width)


def _discard(file: IO[bytes]) -> None:
    # Closing retries any buffered write that failed, and would report that error a second time.
    with contextlib.suppress(OSError):
        file.close()


class Stimulus:
    """A fixed sequence of vectors that any number of threads and forked processes may read.

    Args:
        chunks: The vectors, in (vectors, width) arrays of bits. The constructor reads them all.
        width: The bits in a vector.
        origin: Says where the vectors came from, for messages and for the database.
        packed: Whether the chunks are little-endian bytes instead, with their spare bits 0.

    Attributes:
        vectors: The number of vectors.
        digest: The SHA-256 of the packed vectors, in hex.

    Raises:
        OptionError: There are no vectors, or more than `MAX_VECTORS`.
    """

    def __init__(
        self, chunks: Iterable[Bits], *, width: int, origin: str, packed: bool = False
    ) -> None:
        self.width = width
        self.origin = origin
        self.vectors = 0
        self._vector_bytes = -(-width // 8)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
        weakref.finalize(self, _discard, self._file)
        content = hashlib.sha256()
        for chunk in chunks:
            assert chunk.shape[1] == (self._vector_bytes if packed else width)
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
        """Pickle the vectors themselves, because a cluster's worker cannot read our file."""
        restore = functools.partial(Stimulus, width=self.width, origin=self.origin, packed=True)
        return restore, ([self._read(0, self.vectors)],)

    def _read(self, start: int, vectors: int) -> Packed:
        data = os.pread(
            self._file.fileno(), vectors * self._vector_bytes, start * self._vector_bytes
        )
        return np.frombuffer(data, np.uint8).reshape(-1, self._vector_bytes)

    def block(self, start: int, size: int = BLOCK) -> Block:
        """Return the `size` vectors from `start` on, or as many of them as there are."""
        return Block(start=start, width=self.width, packed=self._read(start, size))

    def blocks(self, size: int = BLOCK) -> Iterator[Block]:
        """Yield the vectors in blocks of `size`. The last block may be shorter."""
        for start in range(0, self.vectors, size):
            yield self.block(start, size)

    def chunks(self) -> Iterator[Bits]:
        """Yield each block's vectors as (vectors, width) bits."""
        return (block.bits() for block in self.blocks())

    def rows(self, indices: NDArray[np.int64]) -> Bits:
        """Fetch the vectors at these indices, as (indices, width) bits."""
        packed = np.empty((len(indices), self._vector_bytes), np.uint8)
        blocks, lanes = np.divmod(indices, BLOCK)
        for index in np.unique(blocks).tolist():
            in_block = blocks == index
            packed[in_block] = self._read(index * BLOCK, BLOCK)[lanes[in_block]]
        return from_bytes(packed, self.width)
