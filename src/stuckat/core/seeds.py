"""Random numbers that depend only on a seed, a purpose and a position.

NumPy may change what its generators give between releases, and stored results must not change
with it. Drawing by position also makes a result independent of how work is split.
"""

import hashlib
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError


def check_seed(seed: object) -> None:
    """Refuse what a user may take for a request for fresh randomness, such as None."""
    if not isinstance(seed, numbers.Integral):
        raise OptionError(f"seed must be a whole number, not {seed!r}")


def _key(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little")


def _mixed(places: Any, key: int, wrap: Callable[[Any], Any] = lambda words: words) -> Any:
    """An array of words wraps around by itself, and a Python integer does not."""
    words = wrap(places * 0x9E3779B97F4A7C15 + key)
    words = wrap((words ^ words >> 30) * 0xBF58476D1CE4E5B9)
    words = wrap((words ^ words >> 27) * 0x94D049BB133111EB)
    return words ^ words >> 31


def random_words(seed: int, purpose: str, count: int, start: int = 0) -> NDArray[np.uint64]:
    """Give words `start` to `start + count` of one endless stream (SplitMix64)."""
    places = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    words: NDArray[np.uint64] = _mixed(places, _key(seed, purpose))
    return words


def few_uniform(seed: int, purpose: str, count: int, start: int = 0) -> list[float]:
    """Give what `uniform` does, without the cost of calling NumPy."""
    key, places = _key(seed, purpose), range(start + 1, start + count + 1)
    return [
        ((_mixed(place, key, lambda word: word % 2**64) >> 12) + 0.5) / 2.0**52 for place in places
    ]


def uniform(seed: int, purpose: str, count: int, start: int = 0) -> NDArray[np.float64]:
    """Give numbers spread evenly over the open interval (0, 1)."""
    return ((random_words(seed, purpose, count, start) >> np.uint64(12)) + 0.5) / 2.0**52


def normal(seed: int, purpose: str, count: int, start: int = 0) -> NDArray[np.float64]:
    """Give standard normal numbers (Box-Muller)."""
    radius, turn = uniform(seed, purpose, 2 * count, 2 * start).reshape(count, 2).T
    values: NDArray[np.float64] = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn)
    return values


def choose(seed: int, purpose: str, population: int, count: int) -> NDArray[np.int64]:
    """Pick sorted indices without replacement. A larger count keeps every earlier pick."""
    order = np.argsort(random_words(seed, purpose, population), kind="stable")
    return np.sort(order[:count]).astype(np.int64)
