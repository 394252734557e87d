"""Tell how far a signal has left the range that it has had so far, for a self-calibrating detector.

Healthy training changes all the time. A short last batch multiplies the gradient norm, a loss drops
at each epoch, and a clipped norm leaves its plateau. Measured against the noise, such a change is
as significant as a fault, and a detector without clean runs cannot know that it is usual. But it
stays near magnitudes that the run has already had, while a harmful fault mostly goes far beyond.

So an `Envelope` follows the upper and lower edges of the signal's magnitude, and scores a value by
its ratio to them. A self-calibrating detector takes the smaller of that score and its statistic's.
The magnitude says little about a signal that can be negative, such as the mean of Adam's moment. So
for such a signal the envelope also follows the size of its changes from one step to the next. That
would not suit a gradient norm, whose healthy course turns from smooth to noisy within a few steps.

The constants were chosen on the tuning runs of `tools/healthy_logs.py`.

This is a kernel's code, as `compiled.py` explains. The fields of `Envelope` are the keys of a saved
detector, and must keep their names.
"""

import math
from typing import Any

from stuckat.detect.statistics.compiled import Field, Number, State, clip, least, log, most, pick

# The start of healthy training is erratic, and only clean runs can show how much. So a detector
# that has none does not judge this many values at the start.
UNCALIBRATED_WARM_UP = 50

# All distances below are between natural logarithms of magnitudes, so 1 is a factor of 2.7.
_RISE = 0.5  # A value counts towards a lasting change if it is this far above the upper edge,
_FALL = 3.0  # or this far below the lower one. Healthy signals fall much faster than they rise.
_MAX_STEP = 0.7  # One value adds no more than this to the sum, so that a short burst is no change.
_NATS = 2.0  # The score of a lasting change is this many times the sum.
# A signal that has sunk far, as a classifier's loss does, leaps back up for each hard batch. So for
# a single value, the upper edge is raised by as much as the signal has sunk beyond this distance.
_SUNK = 1.5

# In each step, an edge moves towards the value by a share of the distance. It gives way to a value
# outside faster than it closes in on one inside, so it stays near the signal's extremes.
_UPPER_GAIN, _LOWER_GAIN = 0.02, 0.25
_INWARD = 0.1  # An edge closes in with this share of the upper edge's gain.
# Longer distances count as these, so that an outlier or a fault cannot drag an edge along.
_MAX_OUTWARD, _MAX_INWARD = 1.0, 3.0
_FIRST_VALUES = 3  # The edges start at the last of these, since the very first are often extreme.

_CHANGE_GAIN = 0.4  # The size of the changes is averaged over the last few steps, with this gain.
_MIN_CHANGE = 0.01  # A change counts as at least this share of the magnitude.
_CHANGE_RISE = 0.3  # The margin of those changes, as `_RISE` is of the magnitude.
_TINY = 1e-100


def _movement(distance: Number, outward_gain: Number | float, gain: Number) -> Number:
    """Return how far an edge moves outwards, for a value that is `distance` outside it."""
    outward = outward_gain * least(distance, _MAX_OUTWARD)
    return pick(distance > 0, outward, _INWARD * gain * most(distance, -_MAX_INWARD))


class Envelope(State):
    """The range of magnitudes that a signal has had, and how long it has been outside that range.

    Attributes:
        seen: How many values it has had.
        upper: The logarithm of the upper edge.
        highest: The highest that `upper` has been since the warm-up.
        lower: The logarithm of the lower edge.
        outside: A cumulative sum of how far the recent values were beyond the margins.
        is_signed: 1 if it has had a negative value, and otherwise 0.
        change: The recent size of the signal's changes from one step to the next.
        change_upper: The logarithm of the upper edge of `change`.
        change_outside: The same sum as `outside`, for `change`.
        peak: The statistic's highest score since both sums were last 0.
    """

    seen = Field(0)
    upper = Field(0.0)
    highest = Field(0.0)
    lower = Field(0.0)
    outside = Field(0.0)
    is_signed = Field(0)
    change = Field(0.0)
    change_upper = Field(0.0)
    change_outside = Field(0.0)
    peak = Field(0.0)

    def _follow(self, magnitude: Number, change: Number) -> tuple[Number, Number, Number]:
        """Return how far a value is outside `upper`, `lower` and `change_upper`, and move them."""
        self.seen += 1
        self.change += _CHANGE_GAIN * (change + _MIN_CHANGE * magnitude - self.change)
        level, change_level = log(most(magnitude, _TINY)), log(most(self.change, _TINY))
        with self.flow.when(self.seen <= _FIRST_VALUES):
            self.upper, self.lower, self.change_upper = level, level, change_level
        above, below = level - self.upper, self.lower - level
        change_above = change_level - self.change_upper
        gain = most(least(_FIRST_VALUES / self.seen, 1), _UPPER_GAIN)
        self.upper += _movement(above, gain, gain)
        self.lower -= _movement(below, _LOWER_GAIN, gain)
        self.change_upper += _movement(change_above, gain, gain)
        return above, below, change_above

    def limit(self, score: Number, value: Number, change: Number, tail: float) -> Number:
        """Take the next value, and return a statistic's score, lowered if the value is usual.

        Args:
            score: The statistic's score for the value, in nats.
            value: The signal.
            change: Its absolute difference from the value before.
            tail: A single healthy value is taken to exceed `r` times the upper edge with a chance
                of `r ** -tail`.
        """
        above, below, change_above = self._follow(abs(value), change)
        self.is_signed = pick(value < 0, 1, self.is_signed)
        change_above = pick(self.is_signed > 0, change_above, -math.inf)
        is_judged = self.seen > UNCALIBRATED_WARM_UP
        excess = clip(most(above - _RISE, below - _FALL), _MAX_STEP)
        change_excess = clip(change_above - _CHANGE_RISE, _MAX_STEP)
        self.highest = pick(is_judged, most(self.highest, self.upper), self.upper)
        with self.flow.when(is_judged):
            self.outside = most(self.outside + excess, 0)
            self.change_outside = most(self.change_outside + change_excess, 0)
        lasting = _NATS * most(self.outside, self.change_outside)

        # The whitener may get used to a jump before the sum has shown that it lasts. So a score
        # stays valid while the values stay outside.
        self.peak = pick(lasting > 0, most(self.peak, score), 0)
        held = pick(most(excess, change_excess) > 0, self.peak, score)
        leap = most(above, change_above) - most(self.highest - self.lower - _SUNK, 0)
        limited = most(least(held, lasting), least(score, tail * leap), 0)
        return pick(is_judged, limited, 0)


def envelope_from_whitener(whitener: dict[str, Any]) -> dict[str, float]:
    """Estimate an envelope's fields for a saved state of version 1, which has only a whitener."""
    mean = whitener["followers"][0]
    level, width = abs(mean["level"]), 2 * mean["spread"] * whitener["noise"]
    last, change = abs(whitener["last"]), whitener["noise"] + _MIN_CHANGE * level
    upper = math.log(max(level + width, last, _TINY))
    return Envelope.fields() | {
        "seen": whitener["seen"],
        "upper": upper,
        "highest": upper,
        "lower": math.log(max(min(level, last), _TINY)),
        "is_signed": int(min(mean["level"], whitener["last"]) < 0),
        "change": change,
        "change_upper": math.log(max(2 * change, _TINY)),
    }
