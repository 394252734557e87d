"""Turning a drifting, autocorrelated signal into residuals that are nearly independent.

Four followers predict each value: a mean with a long memory, and three ever quicker straight lines.
Each learns the autocorrelation of its own errors, which for Adam's moment is beta1. The slowest one
that predicts about as well as any gives the residual.
"""

import math
from dataclasses import dataclass, field

from stuckat.detect.statistics.baseline import Baseline

WARM_UP = 20  # values, without a baseline

_MEMORIES = (200, 64, 20, 6)  # steps
_RECORD = 100  # steps over which followers are compared
_HANDICAPS = (0.0, 0.3, 0.4, 0.5)  # on their records, times the root of the newest step's weight
_LAG = 32  # steps, at most, before a better follower is used; or it would hide the fault
_NOISE_MEMORY = 64
_CORRELATION_MEMORY = 1000
_DOUBT = 6  # the noise is taken as 1 + _DOUBT / steps times its estimate
_BETA1 = 0.9
_LEAN = 0.3  # standard errors
_HEAD_START = 20  # the steps that a baseline is worth
_OUTLIER = 4.0  # mean sizes; nothing larger is learnt from in full
_ROUNDING = 1e-6  # a smaller relative change may be FP32's rounding alone
_TINY, _HUGE = 1e-100, 1e100  # so that no ratio or square overflows
_MEAN_SIZE = math.sqrt(2 / math.pi)  # of a standard normal number


def _judged(estimate: float, count: int) -> float:
    """Give the autocorrelation to remove, from an estimate on `count` values.

    Removing too little leaves runs of one sign, which look like a shift, and too much hides a real
    one. An estimate of 0.9 from 200 values is off by 0.03, which changes a shift by a third; so the
    usual beta1 is taken while the values agree with it.
    """
    unbiased = max(-0.9, min(estimate + (1 + 3 * estimate) / count, 1.0))  # Kendall's correction
    if -5 < (unbiased - _BETA1) / math.sqrt((1 - _BETA1**2) / count) < 1.3 and unbiased > 0.5:
        return _BETA1
    return min(unbiased + _LEAN * math.sqrt((1 - unbiased**2) / count), 1.0)


@dataclass(slots=True)
class Follower:
    level: float = 0.0
    slope: float = 0.0
    error: float = 0.0  # the last value, less the level
    spread: float = 1.0  # the mean size of that, in units of the noise
    products: float = 0.0  # of successive errors
    squares: float = 1.0
    record: float = 0.0  # the recent residuals' mean logarithmic size
    autocorrelation: float = 0.0  # in use
    next_autocorrelation: float = 0.0

    def follow(self, value: float, noise: float, gain: float, trend: float, weight: float) -> float:
        """Give the residual, in units of `noise`, and then learn from the value."""
        level = self.level + self.slope
        now, last = (value - level) / noise, self.error / noise
        residual = now - self.autocorrelation * last
        self.record += weight * (math.log1p(abs(residual)) - self.record)
        limit = _OUTLIER * self.spread
        # A line's errors are large and correlated while the curve bends, which it must soon forget.
        fading, most = (weight, _OUTLIER) if trend else (1 / _CORRELATION_MEMORY, 2 * limit)
        excess = math.hypot(now, last) / most
        trusted = last / excess / excess if excess > 1 else last
        self.products += trusted * now - self.products * fading
        self.squares += trusted * last - (self.squares - 1) * fading
        tamed = limit if now > limit else -limit if now < -limit else now
        spread = self.spread + 0.1 * (abs(tamed) - self.spread)
        self.spread = spread if spread > 1 else 1.0
        self.error = value - level
        self.level = level + gain * tamed * noise
        self.slope += trend * tamed * noise
        return residual

    def adopt(self, count: int) -> None:
        if count <= WARM_UP:  # while the noise is a guess, so are the weights of the values
            self.products, self.squares = 0.75 * self.products, 0.75 * self.squares + 0.25
        self.autocorrelation = self.next_autocorrelation
        self.next_autocorrelation = _judged(self.products / self.squares, count)


@dataclass(slots=True)
class Whitener:
    step: int = 0  # missing values included
    seen: int = 0
    last: float = 0.0
    noise: float = 0.0  # the residuals' mean size, in units of the baseline's
    resolution: float = 0.0  # the smallest change so far: a rounded signal hides smaller ones
    widening: float = 1.0  # of the next residual's variance, by missing values
    chosen: int = 0
    next_chosen: int = 0
    next_choice: int = 0  # when
    followers: list[Follower] = field(default_factory=lambda: [Follower() for _ in _MEMORIES])

    def skip(self, count: int) -> None:
        self.step += count
        kept = self.followers[self.chosen].autocorrelation ** 2
        added = count if kept == 1 else (1 - kept**count) / (1 - kept)
        self.widening = added + kept**count * self.widening
        for each in self.followers:
            each.level += each.slope * count
            each.error *= each.autocorrelation**count

    def _begin(self, value: float, baseline: Baseline | None) -> None:
        self.last, self.resolution = value, 0.1 * abs(value) or _HUGE
        self.noise = 1.0 if baseline else max(0.1 * abs(value), _TINY)
        for each in self.followers:
            if baseline:
                each.spread = max(1 - baseline.autocorrelation**2, 0.05) ** -0.5
                each.squares = _CORRELATION_MEMORY * each.spread**2
                each.products = each.squares * baseline.autocorrelation
                each.autocorrelation = each.next_autocorrelation = baseline.autocorrelation
                if self.step:  # a late first value has none before it to be predicted from
                    self.widening = each.spread**2
            else:
                each.level = value

    def _choose(self, count: int, weight: float) -> None:
        records = [
            each.record + handicap * math.sqrt(weight)
            for each, handicap in zip(self.followers, _HANDICAPS, strict=True)
        ]
        self.chosen, self.next_chosen = self.next_chosen, records.index(min(records))
        for each in self.followers:
            each.adopt(count)
        self.next_choice = self.seen + min(self.seen // 8, _LAG)

    def residual(self, value: float, baseline: Baseline | None) -> tuple[float, float] | None:
        """Give a finite value's residual and its size, in standard deviations were the noise
        normal, or None during the warm-up. The size is no less than rounding may hide."""
        value = max(-_HUGE, min(value, _HUGE))
        if not self.seen:
            self._begin(value, baseline)
        if (change := abs(value - self.last)) > _ROUNDING * abs(value):
            self.resolution = min(self.resolution, change)
        level, unit = baseline.at(self.step) if baseline else (0.0, 1.0)
        self.last, self.step, self.seen = value, self.step + 1, self.seen + 1
        age = self.seen + (_HEAD_START if baseline else 0)
        noise = max(self.noise * unit, _TINY) * math.sqrt(self.widening)
        self.widening = 1.0

        weight, residuals = max(3 / (age + 2), 1 / _RECORD), []
        for memory, each in zip(_MEMORIES, self.followers, strict=True):
            if memory == _MEMORIES[0]:
                gain, trend = 1 / min(age, memory), 0.0
            else:  # a least-squares line through so many values
                span = min(age, 2 * memory)
                gain, trend = (4 * span - 2) / (span * (span + 1)), 6 / (span * (span + 1))
            residuals.append(each.follow(value - level, noise, gain, trend, weight))
        residual = residuals[self.chosen]
        # A signal that has only ever been 0 has no resolution, and is not getting quieter.
        size = max(abs(residual), self.resolution / 2 / noise if self.resolution < _HUGE else 1.0)
        if self.seen >= self.next_choice:
            count = _CORRELATION_MEMORY if baseline else min(age, _CORRELATION_MEMORY)
            self._choose(count, weight)

        warming = age <= WARM_UP
        if warming and not baseline and self.seen <= 3:
            self.noise = size * noise if self.seen > 1 and size else self.noise
        else:
            gain = max(3 / (age + 3), 1 / _NOISE_MEMORY)
            self.noise = max(self.noise * (1 + gain * (min(size, _OUTLIER) - 1)), _TINY)
        scale = _MEAN_SIZE / (1 + _DOUBT / age)
        return None if warming else (residual * scale, size * scale)
