"""`Detector`, the one interface to every statistic.

A statistic looks for a change in a signal, such as the loss. A detector takes the signal's value in
each step. `whitening.py` removes the part of the value that could be predicted, `scores.py` turns
the rest into a score, and the detector compares that score with a threshold. Without clean
runs, `envelope.py` puts a limit on the score. The statistics in `published.py` score the raw value.

A detector runs in constant memory, and its state can be saved as JSON. `watch`, `stuckat detect`
and the scorecard (a study that compares detectors) all use this class.
"""

import copy
import dataclasses
import json
import math
import numbers
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import decode_text
from stuckat.detect.statistics.baseline import Baseline, Floats, Run
from stuckat.detect.statistics.envelope import UNCALIBRATED_WARM_UP, envelope_from_whitener
from stuckat.detect.statistics.published import PUBLISHED, REFERENCE_STEPS
from stuckat.detect.statistics.scores import RESIDUAL_RULES
from stuckat.detect.statistics.scoring import RunState
from stuckat.detect.statistics.whitening import WARM_UP

KIND, VERSION = "stuckat detector", 2  # These identify a saved detector.
NAMES = (*RESIDUAL_RULES, "nan", *PUBLISHED)
# The signal that each statistic watches in `watch`, unless it is paired with another.
SIGNAL_OF = {
    "cusum": "moment_mean",
    "bandit": "moment_mean",
    "bound": "moment_max",
    "probabilistic_cusum": "moment_mean",
    "spike": "loss",
    "nan": "loss",
    "published_bound": "moment_max",
    "published_cusum": "moment_mean",
    "published_bandit": "moment_mean",
}
_MAX_FILE_BYTES = 1 << 20


def check_rate(false_alarm: object) -> float:
    """Return a false-alarm rate as a float, or raise `OptionError` if it is not between 0 and 1."""
    if not isinstance(false_alarm, numbers.Real) or not 0 < float(false_alarm) < 1:
        raise OptionError(f"false_alarm must be between 0 and 1, such as 0.05, not {false_alarm!r}")
    return float(false_alarm)


def as_run(series: ArrayLike, steps: ArrayLike | None = None, what: str = "a series") -> Run:
    """Check a user's series and convert it to a `Run`.

    Args:
        series: The values, as a 1-D array.
        steps: The step of each value. By default they count from 0.
        what: How an error message should refer to the series.
    """
    if np.ma.is_masked(series):
        raise OptionError(f"{what} has masked values; pass only the others, with their steps")
    try:
        values = np.asarray(series, np.float64)
    except (TypeError, ValueError):
        raise OptionError(f"{what} must be a 1-D array of numbers") from None
    if values.ndim != 1:
        raise OptionError(f"{what} must be a 1-D array, and not of shape {values.shape}")
    step_numbers = np.arange(len(values)) if steps is None else np.asarray(steps)
    are_whole = len(values) == 0 or step_numbers.dtype.kind in "iu"
    if step_numbers.shape != values.shape or not are_whole:
        raise OptionError("steps must hold a whole number for each value")
    step_numbers = step_numbers.astype(np.int64)
    if np.any(np.diff(step_numbers, prepend=-1) <= 0):
        raise OptionError("steps must be 0 or more, and each must be greater than the one before")
    return step_numbers, values


def _has_form_of(value: Any, template: Any) -> bool:
    """Tell whether loaded state has the same keys and lengths as `template`, and finite numbers."""
    if isinstance(template, dict):
        return set(value) == set(template) and all(
            _has_form_of(value[key], template[key]) for key in template
        )
    if isinstance(template, list):
        return len(value) == len(template) and all(map(_has_form_of, value, template))
    number_type = int if isinstance(template, int) else int | float
    return isinstance(value, number_type) and math.isfinite(value)


class Detector:
    """A statistic with a threshold, which alarms when a signal, such as the loss, changes course.

    Pass a detector to `watch`, feed it values yourself with `update`, or run it on a whole series
    with `first_alarm`.

    These are the statistics, with what each alarms on. After each name is the signal that `watch`
    gives it by default. `moment_mean` and `moment_max` are the mean and the largest magnitude of
    the optimizer's first moment.

    - `cusum` (`moment_mean`): a lasting shift up or down, or a wider or narrower spread.
    - `bandit` (`moment_mean`): the same changes as `cusum`. It uses two-armed-bandit sums. Such a
      sum adds each step's evidence, but subtracts the evidence whenever the sum is negative.
    - `probabilistic_cusum` (`moment_mean`): the same changes, over about the last 8 or 32 steps.
    - `bound` (`moment_max`): one value that is far too high or too low.
    - `spike` (`loss`): one value that is far too high.
    - `nan` (`loss`): only a NaN or an infinity. The five above alarm on those too.
    - `published_bound` (`moment_max`): a magnitude above 20.
    - `published_cusum` (`moment_mean`): a mean that differs from that of the first 50 values.
    - `published_bandit` (`moment_mean`): the same difference, found with two-armed-bandit sums.

    The first five work on residuals: what is left of a value once the signal's level, trend and
    autocorrelation have been removed. So they adapt to normal training, and also to a fault that
    creeps in slowly or lasts. An alarm marks a change, and may stop while the fault goes on. The
    last three are from Zhang, Zhang and Yan (2025), for comparison; two of them alarm in most clean
    runs.

    A detector that you construct by name calibrates itself, by learning the signal from the run. It
    judges nothing but NaN and infinity in the first 50 values. Healthy training changes too, so it
    alarms only if the signal also leaves the range of magnitudes that it has had: by a factor of
    about 3 for some steps, or of 30 or more in one step (1.1 for `spike`). `false_alarm` is then
    an aim, which held on the real runs that we measured. For a guaranteed rate, and to find smaller
    changes, get the detector from `calibrate` instead.

    Args:
        name: The statistic, from the list above.
        false_alarm: The target for the chance of any alarm in a whole fault-free (clean) run,
            between 0 and 1.
        steps: How long that run is. A longer run needs a higher threshold. The `published_`
            statistics keep the paper's thresholds, and ignore this and `false_alarm`.

    Attributes:
        name: The statistic's name.
        false_alarm: The false-alarm rate that it was made or calibrated for.
        steps: The length of run that it was made for, or that of the longest clean run.
        threshold: A score above this is an alarm.
        score: The score of the latest value that was passed to `update`.
        clean_runs: How many runs it was calibrated on, or 0 if it calibrates itself.

    Raises:
        StuckatError: The name is unknown, or `false_alarm` or `steps` is out of range.
    """

    def __init__(self, name: str, false_alarm: float = 0.05, steps: int = 100_000) -> None:
        if name not in NAMES:
            raise unknown_name_error("detector", str(name), NAMES)
        if not isinstance(steps, numbers.Integral) or steps < 1:
            raise OptionError(f"steps must be a whole number, 1 or more, not {steps!r}")
        self.name: str = name
        self.false_alarm: float = check_rate(false_alarm)
        self.steps: int = int(steps)
        self.clean_runs: int = 0
        self.baseline: Baseline | None = None
        if name in RESIDUAL_RULES:
            # By the union bound, the chance that any of this many tests exceeds the threshold is
            # about `false_alarm`, or less.
            tests = RESIDUAL_RULES[name].tests * max(self.steps, 100)
            self.threshold: float = math.log(tests) - math.log(self.false_alarm)
        else:
            self.threshold = PUBLISHED[name].limit if name in PUBLISHED else 0.0
        self.reset()

    def __repr__(self) -> str:
        return f"<Detector {self.name}, threshold {self.threshold:.3g}>"

    @property
    def warm_up(self) -> int:
        """How many values at the start of a run are not judged, unless they are NaN or infinite."""
        if self.name in RESIDUAL_RULES:
            if self.baseline:
                return 0
            return WARM_UP if self.clean_runs else UNCALIBRATED_WARM_UP
        needs_reference = self.name in PUBLISHED and PUBLISHED[self.name].state_size > 0
        return REFERENCE_STEPS if needs_reference else 0

    def reset(self) -> None:
        """Forget the values seen so far, ready for a new run. The calibration is kept."""
        self.score = 0.0
        self._run = RunState.at_start(self.name)

    def _advance(self, run: RunState, values: ArrayLike, missing: ArrayLike) -> Floats:
        """Give `run` some values, each after `missing` steps with none, and return their scores."""
        return run.advance(
            np.ascontiguousarray(values, np.float64),
            np.ascontiguousarray(missing, np.float64),
            self.baseline,
            self.warm_up,
            is_calibrated=self.clean_runs > 0,
        )

    def update(self, x: float) -> bool:
        """Take the next step's value, and tell whether it is an alarm.

        Args:
            x: The value. A NaN or an infinity scores infinity, and otherwise counts as a missing
                step. The `published_` statistics do not alarm on NaN, just as a plain comparison
                with their threshold would not.

        Returns:
            True if the new `score` is above `threshold`.
        """
        self.score = float(self._advance(self._run, [float(x)], [0])[0])
        return self.score > self.threshold

    def skip(self, count: int = 1) -> None:
        """Move on past steps that have no value, so that later values keep their step numbers.

        Args:
            count: How many steps are missing.

        Raises:
            StuckatError: `count` is negative or is not a whole number.
        """
        if not isinstance(count, numbers.Integral) or count < 0:
            raise OptionError(f"count must be a whole number, 0 or more, not {count!r}")
        if count:  # A NaN counts as the last of the missing steps.
            self._advance(self._run, [math.nan], [count - 1])

    def scores(self, series: ArrayLike, steps: ArrayLike | None = None) -> Floats:
        """Score a whole run from its start. The state that `update` uses is not changed.

        Args:
            series: The signal's values, as a 1-D array.
            steps: The step of each value, for a run with gaps: whole numbers from 0 up, in rising
                order. By default the values are from steps 0, 1, 2 and so on.

        Returns:
            A float64 array with the score of each value. Those above `threshold` are alarms.

        Raises:
            StuckatError: `series` is not a 1-D array of numbers, or `steps` does not fit it.
        """
        step_numbers, values = as_run(series, steps)
        missing = np.diff(step_numbers, prepend=-1) - 1
        return self._advance(RunState.at_start(self.name), values, missing)

    def first_alarm(self, series: ArrayLike, steps: ArrayLike | None = None) -> int | None:
        """Find the first alarm in a whole run. The state that `update` uses is not changed.

        Args:
            series: The signal's values, as a 1-D array.
            steps: The step of each value, for a run with gaps, as for `scores`.

        Returns:
            The index in `series` of the first value that alarms, or None if none does. If you pass
            `steps`, the alarm's step is `steps[index]`.

        Raises:
            StuckatError: `series` is not a 1-D array of numbers, or `steps` does not fit it.
        """
        alarms = np.flatnonzero(self.scores(series, steps) > self.threshold)
        return int(alarms[0]) if len(alarms) else None

    def state_dict(self) -> dict[str, Any]:
        """Return the calibration and the state of the run so far, for a checkpoint.

        Returns:
            Plain numbers and text, which strict JSON can hold. Its size does not grow with the run.
        """
        return {
            "kind": KIND,
            "version": VERSION,
            "name": self.name,
            "false_alarm": self.false_alarm,
            "steps": self.steps,
            "clean_runs": self.clean_runs,
            # These two are stored as text, because they may be infinite.
            "threshold": repr(float(self.threshold)),
            "score": repr(self.score),
            "baseline": dataclasses.asdict(self.baseline) if self.baseline else {},
            "run": self._run.as_dict(),
        }

    @classmethod
    def _from_state(cls, state: Any, source: str) -> Self:
        """Check a `state_dict` and build a detector from it. Errors refer to it as `source`."""
        if not isinstance(state, Mapping) or state.get("kind") != KIND:
            raise OptionError(f"{source} is not a saved detector")
        if state.get("version") not in (1, VERSION):
            raise OptionError(
                f"{source} has format version {state.get('version')!r}, and this release reads "
                f"versions 1 and {VERSION}; upgrade stuckat, or calibrate again"
            )
        try:
            new = cls(state["name"], state["false_alarm"], state["steps"])
            new.clean_runs = int(state["clean_runs"])
            new.threshold, new.score = float(state["threshold"]), float(state["score"])
            run = state["run"]
            if state["version"] == 1:
                run = {**run, "envelope": envelope_from_whitener(run["whitener"])}
            is_intact = _has_form_of(run, new._run.as_dict()) and not math.isnan(new.threshold)
            if fitted := state["baseline"]:
                curve = [0.0] * max(len(fitted["knots"]), 1)
                template = {
                    "knots": curve,
                    "levels": curve,
                    "noises": curve,
                    "autocorrelation": 0.0,
                }
                is_intact = (
                    is_intact and _has_form_of(fitted, template) and min(fitted["noises"]) > 0
                )
                new.baseline = Baseline(**copy.deepcopy(fitted))
            new._run = RunState.from_dict(new.name, run)
        except (LookupError, TypeError, ValueError, OverflowError):
            is_intact = False
        if not is_intact:
            raise OptionError(f"{source} is a damaged detector; calibrate again")
        return new

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace this detector's calibration and state with saved ones.

        Args:
            state: What `state_dict` returned, from a detector with the same `name`.

        Raises:
            StuckatError: The state is damaged, has another version, or is for another statistic.
        """
        new = self._from_state(state, "the state")
        if new.name != self.name:
            raise OptionError(
                f"the state was saved by {new.name}, but this detector is {self.name}"
            )
        vars(self).update(vars(new))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` to a JSON file, which `Detector.load` reads.

        Args:
            path: The file to write. An existing file is replaced in one atomic step.
        """
        with new_file(Path(path)) as draft:
            draft.write_text(json.dumps(self.state_dict(), allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a detector from a file that `save` wrote.

        Args:
            path: The JSON file.

        Returns:
            The detector, with the calibration and the state that it had when it was saved.

        Raises:
            StuckatError: The file is not a saved detector, is damaged, or has another version.
            OSError: The file cannot be opened.
        """
        with Path(path).open("rb") as file:
            text = decode_text(file.read(_MAX_FILE_BYTES), str(path), OptionError)
        try:
            state = json.loads(text)
        except (ValueError, RecursionError):
            state = None
        return cls._from_state(state, str(path))
