"""Numbers in packed RTL arrays, element 0 lowest, for the models of the units that have them.

Seeded draws for the models' suites.
"""

import math
import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.core.seeds import random_words


def pack(elements: Iterable[int], width: int) -> int:
    return sum(element << index * width for index, element in enumerate(elements))


def unpack_values(fmt: Format, words: list[int], count: int) -> list[list[float]]:
    mask = (1 << fmt.width) - 1
    patterns = [[word >> index * fmt.width & mask for index in range(count)] for word in words]
    values: list[list[float]] = fmt.decode(np.array(patterns, dtype=np.uint64)).tolist()
    return values


def fp32_pattern(value: float) -> int:
    """Give the bits of a value that FP32 holds exactly. Every NaN is the positive quiet one."""
    return 0x7FC00000 if math.isnan(value) else int.from_bytes(struct.pack(">f", value))


Integers = NDArray[np.int64]


def random_values(seed: int, purpose: str, count: int, bits: int) -> list[int]:
    """Give uniform values of any width."""
    words = -(-bits // 64)
    rows = random_words(seed, purpose, count * words).reshape(count, words).tolist()
    return [sum(word << 64 * at for at, word in enumerate(row)) % (1 << bits) for row in rows]


def random_below(seed: int, purpose: str, limit: int, *shape: int) -> Integers:
    words = random_words(seed, purpose, int(np.prod(shape)))
    drawn: Integers = (words % np.uint64(limit)).astype(np.int64)
    return drawn.reshape(shape)
