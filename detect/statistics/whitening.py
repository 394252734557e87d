"""Turn a drifting, autocorrelated signal into residuals that are nearly independent.

The statistics in `scores.py` assume independent noise. But a loss falls over time, and Adam's
moment depends on its earlier values. So `Detector` first passes each value through a `Whitener`,
which predicts the value and returns the error of that prediction, divided by a running estimate of
the noise. That scaled error is the *residual*. If the detector was calibrated on fault-free runs,
it may also have a `Baseline`, which gives the signal's usual value and noise at each step.

The whitener runs four predictors, called followers: a mean with a long memory, and three straight
lines that adapt ever more quickly. Each learns the autocorrelation of its own errors, which for
Adam's moment is beta1. A quick follower would soon absorb a fault, so the residual comes from the
slowest one that predicts about as well as any.

This is a kernel's code, as `compiled.py` explains. The fields of `Follower` and `Whitener` are the
keys of a saved detector, and must keep their names.
"""

import math
from typing import NamedTuple

from stuckat.detect.statistics.compiled import (
    Field,
    Number,
    Numbers,
    State,
    clip,
    floor,
    hypot,
    least,
    log1p,
    most,
    pick,
    power,
    sqrt,
)
from stuckat.gates.jit.language import Flow, Value

WARM_UP = 20  # Without a baseline, this many values at the start give no residual.

# A memory is roughly the number of recent steps that a running estimate is based on.
MEMORIES = (200, 64, 20, 6)  # The memories of the four followers, from slowest to quickest.
_RECORD_MEMORY = 100  # The memory of a follower's `record`, which measures how well it predicts.
_NOISE_MEMORY = 64
_CORRELATION_MEMORY = 1000

# To be chosen, a quicker follower must predict better by a margin, so each follower's handicap is
# added to its `record`. The handicaps are multiplied by the square root of the newest step's weight
# in the records, so they are larger early in a run.
_HANDICAPS = (0.0, 0.3, 0.4, 0.5)
# A follower is chosen at least once in this many steps, and takes over only when the next choice is
# made. Switching at once would hide a fault before the statistics had seen it.
_MAX_CHOICE_INTERVAL = 32
# An early estimate of the noise is unsure, so it is multiplied by 1 + _NOISE_MARGIN / steps.
_NOISE_MARGIN = 6
_BETA1 = 0.9  # Adam's usual beta1, which is the autocorrelation of its first moment.
_CORRELATION_MARGIN = 0.3  # An estimated autocorrelation is raised by this many standard errors.
_HEAD_START = 20  # A baseline counts as this many steps of experience.
_OUTLIER = 4.0  # An error is clipped to this many times the mean size before it is learnt from.
_ROUNDING = 1e-6  # A relative change that is smaller than this may be only FP32's rounding.
_TINY, HUGE = 1e-100, 1e100  # Noises and values stay within these, so that nothing overflows.
_MEAN_SIZE = math.sqrt(2 / math.pi)  # The mean magnitude of a standard normal number.


class Usual(NamedTuple):
    """What a `Baseline` says of one step: the signal's level, noise and autocorrelation."""

    level: Number
    noise: Number
    autocorrelation: Number


def _autocorrelation_to_remove(estimate: Number, count: Number) -> Number:
    """Return the autocorrelation to remove, given an estimate from `count` values.

    Removing too little leaves streaks of residuals with one sign, which look like a shift. Removing
    too much hides a real shift. An estimate of 0.9 from 200 values is typically off by 0.03, which
    changes the apparent size of a shift by a third. So Adam's usual beta1 is used if the values
    agree with it.
    """
    # An autocorrelation estimated from few values is too low, and Kendall's correction mends that.
    unbiased = most(least(estimate + (1 + 3 * estimate) / count, 1.0), -0.9)
    standard_errors = (unbiased - _BETA1) * sqrt(count / (1 - _BETA1**2))
    agrees = (standard_errors > -5) & (standard_errors < 1.3) & (unbiased > 0.5)
    raised = unbiased + _CORRELATION_MARGIN * sqrt((1 - unbiased * unbiased) / count)
    return pick(agrees, _BETA1, least(raised, 1.0))


class Follower(State):
    """One predictor of the signal: a running line, plus a share of its own last error.

    Attributes:
        level: The line's value at the latest step.
        slope: The line's change in one step. It stays 0 in the follower that is a mean.
        error: The latest value, minus what the line predicted for it.
        spread: The mean magnitude of those errors, in units of the noise. It is at least 1.
        products: A fading sum of the products of successive errors.
        squares: A fading sum of the squared errors. `products / squares` is the estimate of their
            autocorrelation.
        record: Its track record, the recent mean of log(1 + |residual|). Lower is better.
        autocorrelation: The share of `error` that it expects to see again in the next step.
        next_autocorrelation: A newer estimate, which takes effect at the next choice of follower.
    """

    level = Field(0.0)
    slope = Field(0.0)
    error = Field(0.0)
    spread = Field(1.0)
    products = Field(0.0)
    squares = Field(1.0)
    record = Field(0.0)
    autocorrelation = Field(0.0)
    next_autocorrelation = Field(0.0)

    def follow(
        self, value: Number, noise: Number, gain: Number, trend: Number | None, weight: Number
    ) -> Number:
        """Return a value's residual in units of `noise`, and then learn from the value.

        Args:
            value: The signal, minus the baseline's level if there is one.
            noise: The mean size that a residual is expected to have in this step.
            gain: The share of the error by which the level moves.
            trend: The share of the error by which the slope moves. It is None for a mean.
            weight: The weight of this step in the track record.
        """
        level = self.level + self.slope
        now, last = (value - level) / noise, self.error / noise
        residual = now - self.autocorrelation * last
        self.record += weight * (log1p(abs(residual)) - self.record)
        limit = _OUTLIER * self.spread

        # Update the estimate of the autocorrelation. While the signal bends, a line's errors are
        # large and correlated, so a line must forget them much sooner than the mean does.
        fading, largest_pair = (
            (1 / _CORRELATION_MEMORY, 2 * limit) if trend is None else (weight, _OUTLIER)
        )
        # A pair of errors beyond `largest_pair` counts only as much as a pair of that size.
        excess = most(hypot(now, last) / largest_pair, 1)
        weighted_last = last / excess / excess
        self.products += weighted_last * now - self.products * fading
        self.squares += weighted_last * last - (self.squares - 1) * fading

        # Move the line, by a clipped error so that one outlier cannot drag it away.
        clipped = clip(now, limit)
        self.spread = most(self.spread + 0.1 * (abs(clipped) - self.spread), 1)
        self.error = value - level
        self.level = level + gain * clipped * noise
        if trend is not None:
            self.slope += trend * clipped * noise
        return residual

    def update_autocorrelation(self, count: Number) -> None:
        """Start to use `next_autocorrelation`, and then estimate it anew from `count` values."""
        with self.flow.when(count <= WARM_UP):
            # The earliest errors were scaled by a mere guess at the noise, so they fade faster.
            self.products, self.squares = 0.75 * self.products, 0.75 * self.squares + 0.25
        self.autocorrelation = self.next_autocorrelation
        self.next_autocorrelation = _autocorrelation_to_remove(self.products / self.squares, count)


class Whitener(State):
    """Turns one run's values into residuals, a step at a time.

    Attributes:
        step: The number of the next step. Steps without a value count too.
        seen: How many values it has had.
        last: The latest value.
        noise: The residuals' mean size. With a baseline, it is a multiple of the baseline's noise.
        resolution: The smallest change between two values so far. If the signal was rounded when
            it was logged, smaller changes are hidden.
        widening: The factor by which missing steps have raised the next residual's variance.
        chosen: The index of the follower whose residuals are used.
        next_chosen: The follower that takes over at the next choice.
        next_choice: The value of `seen` at which that choice is made.
        followers: The predictors, from the slowest to the quickest. Their fields are stored after
            the whitener's own.
    """

    step = Field(0)
    seen = Field(0)
    last = Field(0.0)
    noise = Field(0.0)
    resolution = Field(0.0)
    widening = Field(1.0)
    chosen = Field(0)
    next_chosen = Field(0)
    next_choice = Field(0)

    def __init__(self, flow: Flow, numbers: Numbers) -> None:
        super().__init__(flow, numbers)
        first, size = len(Whitener.fields()), len(Follower.fields())
        self.followers = [
            Follower(flow, numbers + (first + index * size)) for index in range(len(MEMORIES))
        ]

    def _of_chosen(self, numbers: list[Number]) -> Number:
        """Return the chosen follower's entry, from a list with one for each follower."""
        result = numbers[0]
        for index, number in enumerate(numbers[1:], 1):
            result = pick(self.chosen.equals(index), number, result)
        return result

    @property
    def has_resolution(self) -> Value:
        """Whether the signal has had any value but 0."""
        return self.resolution < HUGE

    def skip(self, count: Number) -> None:
        """Move the predictions on by `count` steps that have no value, and widen the next error."""
        self.step += count
        correlation = self._of_chosen([follower.autocorrelation for follower in self.followers])
        retained = correlation * correlation
        left = power(retained, count)
        added = pick(retained.equals(1), count, (1 - left) / (1 - retained))
        self.widening = added + left * self.widening
        for follower in self.followers:
            follower.level += follower.slope * count
            follower.error *= power(follower.autocorrelation, count)

    def _begin(self, value: Number, usual: Usual | None) -> None:
        """Set the starting estimates, from the baseline or else from the first value alone."""
        self.last, self.resolution = value, pick(value.equals(0), HUGE, 0.1 * abs(value))
        self.noise = 1.0 if usual else most(0.1 * abs(value), _TINY)
        for follower in self.followers:
            if usual:
                variance = 1 / most(1 - usual.autocorrelation * usual.autocorrelation, 0.05)
                follower.spread, follower.squares = sqrt(variance), _CORRELATION_MEMORY * variance
                follower.products = follower.squares * usual.autocorrelation
                follower.autocorrelation = follower.next_autocorrelation = usual.autocorrelation
                # A run that is joined late has no previous value to predict from.
                self.widening = pick(self.step > 0, variance, self.widening)
            else:
                follower.level = value

    def _choose_follower(self, count: Number, weight: Number) -> None:
        """Switch to the follower that was chosen last time, and choose the one to use next."""
        records = [
            follower.record + handicap * sqrt(weight)
            for follower, handicap in zip(self.followers, _HANDICAPS, strict=True)
        ]
        self.chosen, best = self.next_chosen, least(*records)
        for index in reversed(range(len(records))):  # Of equal records, the slowest wins.
            self.next_chosen = pick(records[index].equals(best), index, self.next_chosen)
        for follower in self.followers:
            follower.update_autocorrelation(count)
        self.next_choice = self.seen + least(floor(self.seen / 8), _MAX_CHOICE_INTERVAL)

    def residual(self, value: Number, usual: Usual | None) -> tuple[Number, Number]:
        """Take the next step's value, and return its residual and that residual's size.

        Args:
            value: The signal, whose magnitude must be at most `HUGE`.
            usual: What clean runs have in common in this step, if the detector has a baseline.

        Returns:
            The residual and its size, which mean nothing during the warm-up. Both are in standard
            deviations if the noise is normal. The size is the residual's magnitude, but at least
            half of `resolution` on the same scale. Otherwise a signal that was logged with few
            digits would seem to have too little noise.
        """
        with self.flow.when(self.seen.equals(0)):
            self._begin(value, usual)
        change = abs(value - self.last)
        with self.flow.when(change > _ROUNDING * abs(value)):
            self.resolution = least(self.resolution, change)
        level, usual_noise = (usual.level, usual.noise) if usual else (0.0, 1.0)
        self.last, self.step, self.seen = value, self.step + 1, self.seen + 1
        age = self.seen + (_HEAD_START if usual else 0)
        noise = most(self.noise * usual_noise, _TINY) * sqrt(self.widening)
        self.widening = 1.0

        weight, residuals = most(3 / (age + 2), 1 / _RECORD_MEMORY), []
        for memory, follower in zip(MEMORIES, self.followers, strict=True):
            if memory == MEMORIES[0]:
                gain, trend = 1 / least(age, memory), None
            else:  # These gains give the least-squares line through the last `span` values.
                span = least(age, 2 * memory)
                gain, trend = (4 * span - 2) / (span * (span + 1)), 6 / (span * (span + 1))
            residuals.append(follower.follow(value - level, noise, gain, trend, weight))
        residual = self._of_chosen(residuals)
        # A signal that has only ever been 0 has no resolution. It gets the ordinary size, 1, so
        # that it does not seem to be growing quieter.
        hidden = pick(self.has_resolution, self.resolution / 2 / noise, 1.0)
        size = most(abs(residual), hidden)
        with self.flow.when(self.seen >= self.next_choice):
            count = least(age + (_CORRELATION_MEMORY if usual else 0), _CORRELATION_MEMORY)
            self._choose_follower(count, weight)

        # Update the noise. The guess from the first value is so poor that the errors of the second
        # and third values simply replace it.
        gain = most(3 / (age + 3), 1 / _NOISE_MEMORY)
        updated = most(self.noise * (1 + gain * (least(size, _OUTLIER) - 1)), _TINY)
        replaced = pick((age > 1) & (size > 0), size * noise, self.noise)
        self.noise = pick(age <= 3, replaced, updated)
        scale = _MEAN_SIZE / (1 + _NOISE_MARGIN / age)
        return residual * scale, size * scale
