"""Thresholds from clean runs, for a chosen chance of any false alarm in a run.

Of n + 1 runs that are alike, a new one is as likely as any other to have the highest peak score, or
the second highest, and so on. So its peak passes the k-th highest of n others with a chance of at
most k / (n + 1), whatever the signal is like. This holds only if all are scored by a rule that none
of them has shaped: the runs that fit a baseline therefore have no part in the threshold.
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import digest
from stuckat.core.seeds import choose
from stuckat.detect.statistics.baseline import Floats, Run, fit_baseline
from stuckat.detect.statistics.detector import Detector, as_run, check_rate
from stuckat.detect.statistics.scores import SOUND

FEWEST_FOR_BASELINE = 8
_SHARE_FOR_BASELINE = 0.1  # at least


def _rate(false_alarm: float) -> Fraction:
    """In binary, 0.05 times 20 need not be 1."""
    return Fraction(repr(check_rate(false_alarm)))


def runs_needed(false_alarm: float) -> int:
    return math.ceil(1 / _rate(false_alarm)) - 1


def split(count: int, false_alarm: float) -> tuple[list[int], list[int], int]:
    """Give the runs that fit the baseline, those that set the threshold, and how many of these
    may be above it, plus one."""
    rate, needed = _rate(false_alarm), runs_needed(false_alarm)
    if count < needed:
        raise OptionError(
            f"a false-alarm rate of {100 * false_alarm:g}% needs at least {needed:,} clean runs, "
            f"and there are {count:,}; give more, allow a higher rate, or use the self-calibrating "
            "default"
        )
    spare = max(FEWEST_FOR_BASELINE, int(_SHARE_FOR_BASELINE * count))
    rank = max(math.floor(rate * (count - spare + 1)), count - FEWEST_FOR_BASELINE >= needed)
    if rank < 1:
        return [], list(range(count)), math.floor(rate * (count + 1))
    setting = choose(0, "calibration", count, math.ceil(rank / rate) - 1).tolist()
    return sorted(set(range(count)) - set(setting)), setting, rank


def _peaks(detector: Detector, runs: Iterable[Run]) -> Floats:
    return np.array([detector.scores(values, steps).max() for steps, values in runs])


def _check_distinct(signals: Sequence[Sequence[Run]]) -> None:
    """Copies of a run say nothing of how runs differ. Constant signals may well be equal."""
    seen: dict[str, int] = {}
    for at, runs in enumerate(zip(*signals, strict=True)):
        first = seen.setdefault(digest(*(values.tobytes() for _, values in runs)), at)
        if first != at and any(np.ptp(values) for _, values in runs):
            raise OptionError(
                f"clean runs {first} and {at}, counting from 0, have the same values; give each "
                "run its own seed"
            )


def calibrate_together(
    watched: Sequence[tuple[str, Sequence[Run]]], false_alarm: float
) -> list[Detector]:
    """Calibrate several detectors, each on its own signal of the same clean runs, so that
    `false_alarm` is the chance that any of them alarms. It takes no more runs than one does."""
    count = len(watched[0][1])
    fitting, setting, rank = split(count, false_alarm)
    _check_distinct([runs for _, runs in watched])
    detectors, usual, peaks = [], [], []
    for name, runs in watched:
        detector = Detector(name, false_alarm, max(int(steps[-1]) + 1 for steps, _ in runs))
        detector.clean_runs, typical = count, detector.threshold
        if fitting and name in SOUND:
            detector.baseline = fit_baseline([runs[at] for at in fitting])
        if (shortest := min(len(values) for _, values in runs)) <= detector.warm_up:
            raise OptionError(
                f"{name} needs more than {detector.warm_up} values to warm up, and a clean run has "
                f"only {shortest}"
            )
        if fitting and len(watched) > 1:  # so that one restless signal does not dull the others
            typical = max(float(np.median(_peaks(detector, (runs[at] for at in fitting)))), 1.0)
        detectors.append(detector)
        usual.append(typical if len(watched) > 1 else 1.0)
        peaks.append(_peaks(detector, (runs[at] for at in setting)))
    shares = np.array(peaks) / np.array(usual)[:, None]  # (detectors, runs)
    limit = np.sort(shares.max(axis=0))[-rank]
    for detector, typical, own, share in zip(detectors, usual, peaks, shares, strict=True):
        # The product may round to just below the very peak that gave the limit.
        detector.threshold = float(max(limit * typical, own[share <= limit].max()))
    return detectors


def calibrate(name: str, clean_series: Iterable[ArrayLike], false_alarm: float = 0.05) -> Detector:
    """Give a detector that alarms in a run like the clean ones with a chance of `false_alarm`, or
    less. `clean_series` has a 1-D array for each run, from its first step to its last.

    5% needs 19 runs. With 8 more, the level, noise and autocorrelation are estimated from those,
    and the detector needs no warm-up. A published form keeps its statistic, and gets a threshold.
    """
    plain = Detector(name, false_alarm)
    runs = [as_run(each, what=f"clean run {at}") for at, each in enumerate(clean_series)]
    for at, (steps, values) in enumerate(runs):
        if not len(values):
            raise OptionError(f"clean run {at} is empty")
        if len(broken := np.flatnonzero(~np.isfinite(values))):
            raise OptionError(
                f"clean run {at} has {values[broken[0]]} at step {steps[broken[0]]}, which is "
                "always an alarm; leave that run out"
            )
    return plain if name == "nan" else calibrate_together([(name, runs)], false_alarm)[0]
