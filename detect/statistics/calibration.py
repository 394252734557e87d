"""Set a detector's threshold from clean runs, for a chosen chance of any false alarm in a run.

A clean run is a training run with no fault, and a run's *peak* is its highest score. The method is
split conformal prediction on the peaks. Among n + 1 runs that are alike, a new one is as likely as
any other to have the highest peak, or the second highest, and so on. So its peak exceeds the k-th
highest of the n others with a chance of at most k / (n + 1), whatever the signal is like. That
holds only if none of those runs was used to tune the detector. So the runs that fit the baseline
(the signal's usual value and noise, in `baseline.py`) take no part in setting the threshold.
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
from stuckat.detect.statistics.scores import RESIDUAL_RULES

# A baseline needs at least this many clean runs. Where there are plenty, it gets this share.
_MIN_BASELINE_RUNS = 8
_MIN_BASELINE_SHARE = 0.1


def _exact_rate(false_alarm: float) -> Fraction:
    """Return the rate as an exact fraction, so that rounding cannot change a count of runs."""
    return Fraction(repr(check_rate(false_alarm)))


def runs_needed(false_alarm: float) -> int:
    """Return the fewest clean runs that can guarantee a false-alarm rate, such as 19 for 0.05."""
    return math.ceil(1 / _exact_rate(false_alarm)) - 1


def split_runs(count: int, false_alarm: float) -> tuple[list[int], list[int], int]:
    """Divide `count` clean runs between fitting the baseline and setting the threshold.

    Returns:
        The indices of the runs for the baseline, which are none if too few can be spared; the
        indices of the runs for the threshold; and a rank k. The threshold that gives the rate
        `false_alarm` is the k-th highest peak among the second group.

    Raises:
        OptionError: There are too few runs for this rate.
    """
    rate, needed = _exact_rate(false_alarm), runs_needed(false_alarm)
    if count < needed:
        raise OptionError(
            f"a false-alarm rate of {100 * false_alarm:g}% needs at least {needed:,} clean runs, "
            f"and there are {count:,}; give more, allow a higher rate, or use the self-calibrating "
            "default"
        )
    spare = max(_MIN_BASELINE_RUNS, int(_MIN_BASELINE_SHARE * count))
    rank = math.floor(rate * (count - spare + 1))
    if rank < 1 and count - _MIN_BASELINE_RUNS >= needed:
        rank = 1  # The baseline cannot have its full share, but can have _MIN_BASELINE_RUNS.
    if rank < 1:
        return [], list(range(count)), math.floor(rate * (count + 1))
    # The threshold takes just enough runs for this rank, and the baseline takes all the others.
    threshold_runs = choose(0, "calibration", count, math.ceil(rank / rate) - 1).tolist()
    return sorted(set(range(count)) - set(threshold_runs)), threshold_runs, rank


def _peaks(detector: Detector, runs: Iterable[Run]) -> Floats:
    """Return the detector's highest score in each run."""
    return np.array([detector.scores(values, steps).max() for steps, values in runs])


def _check_distinct(signals: Sequence[Sequence[Run]]) -> None:
    """Refuse two copies of one run, which say nothing of how runs differ.

    Runs whose signals are all constant may be equal without being copies, and are allowed.
    """
    seen: dict[str, int] = {}
    for index, runs in enumerate(zip(*signals, strict=True)):
        first = seen.setdefault(digest(*(values.tobytes() for _, values in runs)), index)
        if first != index and any(np.ptp(values) for _, values in runs):
            raise OptionError(
                f"clean runs {first} and {index}, counting from 0, have the same values; give each "
                "run its own seed"
            )


def calibrate_together(
    watched: Sequence[tuple[str, Sequence[Run]]], false_alarm: float
) -> list[Detector]:
    """Calibrate several detectors on the same clean runs, so that they share one false-alarm rate.

    This needs no more runs than one detector does.

    Args:
        watched: Each statistic's name, with the signal that it watches in every clean run. The
            runs must be in the same order for all.
        false_alarm: The chance that any of the detectors alarms in a clean run.

    Returns:
        A detector for each entry of `watched`.
    """
    count = len(watched[0][1])
    baseline_runs, threshold_runs, rank = split_runs(count, false_alarm)
    _check_distinct([runs for _, runs in watched])
    detectors, typical_peaks, peaks = [], [], []
    for name, runs in watched:
        detector = Detector(name, false_alarm, max(int(steps[-1]) + 1 for steps, _ in runs))
        detector.clean_runs, typical = count, detector.threshold
        if baseline_runs and name in RESIDUAL_RULES:
            detector.baseline = fit_baseline([runs[index] for index in baseline_runs])
        shortest = min(len(values) for _, values in runs)
        if shortest <= detector.warm_up:
            raise OptionError(
                f"{name} needs more than {detector.warm_up} values to warm up, and a clean run has "
                f"only {shortest}"
            )
        # Each detector's peaks are compared with its own typical peak. Otherwise one signal that
        # always scores high would raise the thresholds of all the others.
        if baseline_runs and len(watched) > 1:
            baseline_peaks = _peaks(detector, (runs[index] for index in baseline_runs))
            typical = max(float(np.median(baseline_peaks)), 1.0)
        detectors.append(detector)
        typical_peaks.append(typical if len(watched) > 1 else 1.0)
        peaks.append(_peaks(detector, (runs[index] for index in threshold_runs)))
    relative_peaks = np.array(peaks) / np.array(typical_peaks)[:, None]  # (detectors, runs)
    limit = np.sort(relative_peaks.max(axis=0))[-rank]
    for detector, typical, its_peaks, its_relative_peaks in zip(
        detectors, typical_peaks, peaks, relative_peaks, strict=True
    ):
        # `limit * typical` may round to just below the peak that set the limit. That peak must not
        # count as an alarm.
        detector.threshold = float(
            max(limit * typical, its_peaks[its_relative_peaks <= limit].max())
        )
    return detectors


def calibrate(name: str, clean_series: Iterable[ArrayLike], false_alarm: float = 0.05) -> Detector:
    """Make a detector whose threshold is set from clean runs, for a chosen false-alarm rate.

    The rate holds for any kind of signal, as long as a new run is like the clean ones and no longer
    than they are. It holds on average over calibrations, so any one threshold may do somewhat
    better or worse. One faulty run among the clean ones can make the detector far less sensitive.

    A rate of 5% needs 19 runs. With 27 or more, the detector also learns the signal's usual value,
    noise and autocorrelation, and can alarm from the first step. With fewer than 27, it does not
    judge the first 20 values. A `published_` statistic is computed as usual, but gets a calibrated
    threshold in place of the fixed one from its paper.

    Args:
        name: The statistic, such as `"cusum"`. `Detector` lists them all.
        clean_series: A 1-D array for each fault-free run, with the signal's value at every step
            from the first. Each run needs its own seed.
        false_alarm: The highest acceptable chance of any alarm in a whole clean run.

    Returns:
        The detector. Pass it to `watch`, feed it with `update`, or `save` it.

    Raises:
        StuckatError: The name or the rate is invalid; there are too few runs for the rate; two runs
            are the same; or a run is too short, is not 1-D, or holds a NaN or an infinity.

    For example::

        detector = stuckat.detect.calibrate("cusum", clean_losses, false_alarm=0.05)
        index = detector.first_alarm(new_losses)  # None if there is no alarm
    """
    uncalibrated = Detector(name, false_alarm)
    runs = [as_run(series, what=f"clean run {index}") for index, series in enumerate(clean_series)]
    for index, (steps, values) in enumerate(runs):
        if not len(values):
            raise OptionError(f"clean run {index} is empty")
        broken = np.flatnonzero(~np.isfinite(values))
        if len(broken):
            raise OptionError(
                f"clean run {index} has {values[broken[0]]} at step {steps[broken[0]]}, which is "
                "always an alarm; leave that run out"
            )
    return uncalibrated if name == "nan" else calibrate_together([(name, runs)], false_alarm)[0]
