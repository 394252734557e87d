"""Make and measure planes that mark some of a block's lanes.

A *plane* is WORDS words with one bit (a *lane*) for each vector or cycle of a block.
"""

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.simulate.bits import WORDS, Words

Counts = NDArray[np.int64]

NEVER = 1 << 60  # later than any cycle
_ONE = np.uint64(1)


def count_lanes(planes: Words) -> Counts:
    """Count the marked lanes of each plane."""
    counts: Counts = np.bitwise_count(planes).sum(axis=-1, dtype=np.int64)
    return counts


def lanes_below(limits: Counts | int) -> Words:
    """Return a plane for each limit, which marks the lanes below it."""
    bits = (np.asarray(limits)[..., np.newaxis] - 64 * np.arange(WORDS)).clip(0, 64)
    planes: Words = (_ONE << bits.astype(np.uint64)) - _ONE  # NumPy's shift by 64 gives 0.
    return planes


def first_lanes(planes: Words) -> Counts:
    """Return the lowest marked lane of each of (faults, WORDS) planes, or `NEVER`."""
    index = (planes != 0).argmax(axis=1)
    word = planes[np.arange(len(planes)), index]
    return np.where(word != 0, 64 * index + np.bitwise_count(~word & (word - _ONE)), NEVER)


def last_lanes(planes: Words) -> Counts:
    """Return the highest marked lane of each of (faults, WORDS) planes, or `-NEVER`."""
    index = WORDS - 1 - (planes[:, ::-1] != 0).argmax(axis=1)
    word = planes[np.arange(len(planes)), index]
    for shift in (1, 2, 4, 8, 16, 32):  # Set every bit below the highest.
        word |= word >> np.uint64(shift)
    return np.where(word != 0, 64 * index + np.bitwise_count(word) - 1, -NEVER)
