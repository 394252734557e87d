"""Helpers that the models share: packing numbers into RTL ports, and drawing seeded random values.

A port that holds several numbers has element 0 in its lowest bits. Each random draw is given a
name, its `purpose`. Every name has a separate random stream, so adding a draw does not change the
others.
"""

import math
import struct
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import Format
from stuckat.core.seeds import random_words

Integers = NDArray[np.int64]


def pack(elements: Iterable[int], width: int) -> int:
    """Join `elements` of `width` bits each into one port value, with the first one lowest."""
    return sum(element << index * width for index, element in enumerate(elements))


def unpack_values(fmt: Format, words: list[int], count: int) -> list[list[float]]:
    """Decode each port value in `words` as `count` numbers of the format `fmt`."""
    mask = (1 << fmt.width) - 1
    patterns = [[word >> index * fmt.width & mask for index in range(count)] for word in words]
    values: list[list[float]] = fmt.decode(np.array(patterns, dtype=np.uint64)).tolist()
    return values


def fp32_pattern(value: float) -> int:
    """Return the bits of a value that FP32 holds exactly. Any NaN gives the positive quiet one."""
    return 0x7FC00000 if math.isnan(value) else int.from_bytes(struct.pack(">f", value))


def random_values(seed: int, purpose: str, count: int, bits: int) -> list[int]:
    """Draw `count` uniform integers of `bits` bits (perhaps over 64) for a seed and a purpose."""
    words = -(-bits // 64)
    rows = random_words(seed, purpose, count * words).reshape(count, words).tolist()
    return [sum(word << 64 * index for index, word in enumerate(row)) % (1 << bits) for row in rows]


def random_below(seed: int, purpose: str, limit: int, *shape: int) -> Integers:
    """Draw an array of `shape`, uniform from 0 to `limit - 1`, for a seed and a purpose."""
    words = random_words(seed, purpose, int(np.prod(shape)))
    drawn: Integers = (words % np.uint64(limit)).astype(np.int64)
    return drawn.reshape(shape)
