"""`rise`, the statistic that alarms when a logged loss goes well above its best level and stays.

The other statistics score what could not be predicted, so they follow a loss that climbs smoothly.
And without clean runs they excuse any value that the run has had lately, so they miss a loss that
doubles while it is still below its start. `rise` uses what is particular to a training loss, which
is that it should not go up. `scan.py` runs it beside `spike`.

It keeps a *bar*, which is the lowest that the loss's level plus a margin has been. The constants
were chosen on the tuning runs of `tools/healthy_logs.py`. The loop is a kernel, as
`statistics/compiled.py` explains.
"""

import math
from dataclasses import dataclass

import numpy as np

from stuckat.detect.statistics.baseline import Floats
from stuckat.detect.statistics.compiled import Field, Number, Numbers, State, clip, most, pick
from stuckat.detect.statistics.envelope import UNCALIBRATED_WARM_UP
from stuckat.detect.statistics.whitening import HUGE
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Array, Flow, Value

_LEVEL_GAIN, _NOISE_GAIN = 0.15, 0.05  # The gains of the two running means.
# The margin is the largest of these multiples of the level, the noise, and the level at the start.
# The last lets a loss near 0 grow many times over, as it does when the learning rate restarts.
_OF_LEVEL, _OF_NOISE, _OF_START = 0.2, 4.0, 0.05
_START_VALUES = 10  # The level at the start is that after this many values.
_FIRST_BAR = 30  # The bar is set after this many values, when the noise is known.
_LOW_VALUES = 8  # It comes down only after this many low values in a row, so a dip leaves it alone.
# It creeps back up with this gain. Otherwise the quietest stretch of a long run would set it.
_CREEP = 0.001


class _Bar(State):
    """The bar, and what sets it.

    Attributes:
        seen: How many finite values there have been.
        last: The latest of them.
        level: Their running mean.
        noise: The running mean of the absolute changes from one value to the next.
        start: The level at the start of the run.
        height: The bar.
        low: For how many values in a row the level and its margin have been below the bar.
        above: The score. A value above the bar adds 1, and any other takes 1 away.
    """

    seen = Field(0)
    last = Field(0.0)
    level = Field(0.0)
    noise = Field(0.0)
    start = Field(0.0)
    height = Field(0.0)
    low = Field(0)
    above = Field(0)

    def update(self, value: Number) -> Number:
        """Take the next finite value, and return its score."""
        self.seen += 1
        with self.flow.when(self.seen.equals(1)):
            self.level, self.last = value, value
        with self.flow.when(self.seen > UNCALIBRATED_WARM_UP):
            self.above = most(self.above + pick(value > self.height, 1, -1), 0)
        score = pick(value > self.height, self.above, 0)

        self.level += _LEVEL_GAIN * (value - self.level)
        self.noise += _NOISE_GAIN * (abs(value - self.last) - self.noise)
        self.last = value
        self.start = pick(self.seen <= _START_VALUES, abs(self.level), self.start)
        margin = most(_OF_LEVEL * abs(self.level), _OF_NOISE * self.noise, _OF_START * self.start)
        target = self.level + margin
        self.low = pick(target < self.height, self.low + 1, 0)
        # The limit keeps one huge value from carrying the bar away.
        crept = self.height + _CREEP * clip(target - self.height, abs(self.height))
        self.height = pick((self.seen <= _FIRST_BAR) | (self.low >= _LOW_VALUES), target, crept)
        return score


@Kernel
def _score(flow: Flow, count: Value, values: Array, scores: Array, state: Array) -> None:
    bar = _Bar(flow, Numbers(state))
    with flow.each(count) as index:
        value = Numbers(values)[index]
        with flow.when(abs(value) < math.inf):
            Numbers(scores)[index] = bar.update(clip(value, HUGE))


@dataclass(frozen=True, slots=True)
class Rise:
    """The statistic, with the attributes of a `Detector` that a scan uses. None is calibrated."""

    name: str = "rise"
    threshold: float = 10.0
    warm_up: int = UNCALIBRATED_WARM_UP
    clean_runs: int = 0

    def scores(self, series: Floats, steps: object = None) -> Floats:
        """Score each value of a loss. NaN and infinity score infinity, and gaps do not matter."""
        values = np.ascontiguousarray(series, np.float64)
        scores = np.full(len(values), np.inf)
        _score(len(values), values, scores, np.zeros(len(_Bar.fields())))
        return scores


RISE = Rise()
