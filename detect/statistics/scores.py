"""The sound statistics. Each turns whitened residuals into a score, in nats of evidence.

A rule keeps its memory in a list of numbers, which it changes in place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

_DEGREES = 4  # of the Student's t whose tails we allow for
_CLIP = 2.0
_WIDER, _NARROWER = 2.0, 0.125  # the changes of spread that are looked for
_MEMORIES = (8, 32)  # of the probabilistic CUSUM's sums, in steps


class Rule(NamedTuple):
    update: Callable[[list[float], float, float], float]  # memory, residual, size -> score
    sums: int
    tests: float  # a clean step's score passes s with a chance of about tests * exp(-s), or less


def _surprise(size: float) -> float:
    """Give minus the logarithm of Student's density, over that at 0. It grows so slowly that a
    heavy tail's outliers count for little, and a corrupted exponent still for much."""
    return (_DEGREES + 1) * math.log(math.hypot(1, size / math.sqrt(_DEGREES - 1)))


def _evidence(residual: float, size: float, shift: float) -> tuple[float, float, float, float]:
    """Give the log-likelihood ratios of a shift up, one down, a wider spread and a narrower one."""
    clipped, surprise = max(-_CLIP, min(residual, _CLIP)), _surprise(size)
    wider = surprise - _surprise(size / _WIDER) - math.log(_WIDER)
    narrower = surprise - _surprise(size / _NARROWER) - math.log(_NARROWER)
    allowance = shift * shift / 2
    return (
        shift * clipped - allowance,
        -shift * clipped - allowance,
        wider,
        max(narrower, -_CLIP) / 2,
    )


def _outlier(size: float) -> float:
    """Give minus the logarithm of the chance of such a size, with tails that fall as its cube."""
    return 3 * math.log(math.hypot(1, size / 1.15))


def cusum(sums: list[float], residual: float, size: float) -> float:
    """Page's: a sum of evidence that starts again whenever it falls below 0."""
    for at, evidence in enumerate(_evidence(residual, size, 1.0)):
        sums[at] = max(sums[at] + evidence, 0.0)
    return max(*sums, _outlier(size) - 3)


def bandit(sums: list[float], residual: float, size: float) -> float:
    """The two-armed bandit: a step is added to a sum of 0 or more, and taken from a negative one.
    The allowance in each step takes the place of the division by the root of the run's length,
    which would dull the statistic as the run goes on."""
    for at, evidence in enumerate(_evidence(residual, size, 0.75)):
        sums[at] += evidence if sums[at] >= 0 else -evidence
    return max(*map(abs, sums), _outlier(size) - 3)


def probabilistic_cusum(sums: list[float], residual: float, size: float) -> float:
    """Give -log p of the most extreme of several standardised sums, which forget."""
    clipped = max(-_CLIP, min(residual, _CLIP))
    spread = (max(0.02, min(size, 3.0)) ** 0.5 - 0.8) / 0.4  # the root of a size is nearly normal
    for at, memory in enumerate(_MEMORIES):
        kept = 1 - 1 / memory
        added = math.sqrt(1 - kept * kept)
        sums[2 * at] = kept * sums[2 * at] + added * clipped
        sums[2 * at + 1] = kept * sums[2 * at + 1] + added * spread
    return max(-math.log(math.erfc(max(map(abs, sums)) / math.sqrt(2))), _outlier(size) - 3)


def bound(sums: list[float], residual: float, size: float) -> float:
    return _outlier(size)


def spike(sums: list[float], residual: float, size: float) -> float:
    """A loss that falls is no spike."""
    return _outlier(max(residual, 0.0))


SOUND = {
    "cusum": Rule(cusum, 4, 2.0),
    "bandit": Rule(bandit, 4, 3.0),
    "bound": Rule(bound, 0, 1.0),
    "probabilistic_cusum": Rule(probabilistic_cusum, 2 * len(_MEMORIES), 4.0),
    "spike": Rule(spike, 0, 0.5),
}
