"""Random numbers that depend only on a seed, a purpose and a position.

stuckat makes its random choices with these functions. A seed and a purpose, which is a short string
such as "steps", select one endless stream. A position says where in that stream a number lies, so a
result does not depend on how the work is split. NumPy's generators are not used, because their
output may change between releases and our stored results must not.
"""

import hashlib
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError


def check_seed(seed: object) -> None:
    """Refuse a seed that is not an integer. A user might expect None to give fresh randomness."""
    if not isinstance(seed, numbers.Integral):
        raise OptionError(f"seed must be a whole number, not {seed!r}")


def stream_key(seed: int, purpose: str) -> int:
    """Give the 64 random bits that select the stream of a seed and a purpose."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little")


def split_mix(positions: Any, key: int, wrap: Callable[[Any], Any] = lambda words: words) -> Any:
    """Compute SplitMix64's word at each position, for a uint64 array or for one Python integer.

    An array wraps around at 64 bits by itself. For a Python integer, pass a `wrap` that reduces it
    modulo 2**64.
    """
    words = wrap(positions * 0x9E3779B97F4A7C15 + key)
    words = wrap((words ^ words >> 30) * 0xBF58476D1CE4E5B9)
    words = wrap((words ^ words >> 27) * 0x94D049BB133111EB)
    return words ^ words >> 31


def random_words(seed: int, purpose: str, count: int, start: int = 0) -> NDArray[np.uint64]:
    """Give `count` random 64-bit words.

    Args:
        seed: The user's seed.
        purpose: What the numbers are for. Each purpose has its own independent stream.
        count: How many words to give.
        start: The position of the first of them in the stream.
    """
    positions = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    words: NDArray[np.uint64] = split_mix(positions, stream_key(seed, purpose))
    return words


def uniform_list(seed: int, purpose: str, count: int, start: int = 0) -> list[float]:
    """Give the numbers of `uniform` as a list. For a few numbers, this is quicker than NumPy."""
    key, positions = stream_key(seed, purpose), range(start + 1, start + count + 1)
    return [
        ((split_mix(position, key, lambda word: word % 2**64) >> 12) + 0.5) / 2.0**52
        for position in positions
    ]


def uniform(seed: int, purpose: str, count: int, start: int = 0) -> NDArray[np.float64]:
    """Give uniform numbers in the open interval (0, 1). See `random_words` for the arguments."""
    return ((random_words(seed, purpose, count, start) >> np.uint64(12)) + 0.5) / 2.0**52


def normal(seed: int, purpose: str, count: int, start: int = 0) -> NDArray[np.float64]:
    """Give standard normal numbers (Box-Muller). See `random_words` for the arguments."""
    radius, turn = uniform(seed, purpose, 2 * count, 2 * start).reshape(count, 2).T
    values: NDArray[np.float64] = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)
    return values


def choose(seed: int, purpose: str, population: int, count: int) -> NDArray[np.int64]:
    """Pick `count` indices below `population`, without replacement, and give them sorted.

    With the same seed and purpose, a larger count includes every pick of a smaller one.
    """
    order = np.argsort(random_words(seed, purpose, population), kind="stable")
    return np.sort(order[:count]).astype(np.int64)
