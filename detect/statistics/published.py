"""The three rules of Zhang, Zhang and Yan (2025), with their fixed limits.

They are here to be compared with: the two sums alarm in most clean runs. Each keeps its memory in a
list of numbers, which it changes in place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

REFERENCE = 50  # the first steps, which give the mean and the deviation
_EVERY = 5  # steps between the bandit's tests


class Published(NamedTuple):
    update: Callable[[list[float], float], float]  # memory, value -> score
    sums: int
    limit: float


def _standardised(sums: list[float], value: float) -> tuple[int, float]:
    """Give the number of steps since the reference, and the value in its terms."""
    count, mean, squares = sums[0] + 1, sums[1], sums[2]
    sums[0] = count
    if count <= REFERENCE:  # Welford's update
        sums[1] += (value - mean) / count
        sums[2] += (value - mean) * (value - sums[1])
        return 0, 0.0
    deviation = math.sqrt(squares / (REFERENCE - 1))
    return int(count) - REFERENCE, (value - mean) / max(deviation, 1e-100)


def bound(sums: list[float], value: float) -> float:
    return abs(value)


def cusum(sums: list[float], value: float) -> float:
    """Give |Z|. That p = 2 Phi(-|Z|) is below 5% is the same as that |Z| is above 1.96."""
    steps, x = _standardised(sums, value)
    sums[3] += x
    return abs(sums[3]) / math.sqrt(steps) if steps else 0.0


def bandit(sums: list[float], value: float) -> float:
    """Give the larger |T| of x and -x at a test, and 0 between tests."""
    steps, x = _standardised(sums, value)
    sums[3] += x if sums[3] >= 0 else -x
    sums[4] += -x if sums[4] >= 0 else x
    tested = steps and not steps % _EVERY
    return max(abs(sums[3]), abs(sums[4])) / math.sqrt(steps) if tested else 0.0


PUBLISHED = {
    "published_bound": Published(bound, 0, 20.0),
    "published_cusum": Published(cusum, 4, 1.96),
    "published_bandit": Published(bandit, 5, 1.96),
}
