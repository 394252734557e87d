"""One interface to every statistic: online, in constant memory, with state that checkpoints."""

import copy
import dataclasses
import json
import math
import numbers
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from stuckat.core.errors import OptionError, unknown_name
from stuckat.core.files.atomic import new_file
from stuckat.core.files.text import decode_text
from stuckat.detect.statistics.baseline import Baseline, Floats, Run
from stuckat.detect.statistics.published import PUBLISHED, REFERENCE
from stuckat.detect.statistics.scores import SOUND
from stuckat.detect.statistics.whitening import WARM_UP, Follower, Whitener

KIND, VERSION = "stuckat detector", 1
NAMES = (*SOUND, "nan", *PUBLISHED)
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
_SETTLING = 50  # values; the start of healthy training is wild, and only clean runs can say how
_MAX_FILE_BYTES = 1 << 20
_HUGE = 1e100  # the published sums take no more, so that they stay finite


def check_rate(false_alarm: object) -> float:
    if not isinstance(false_alarm, numbers.Real) or not 0 < float(false_alarm) < 1:
        raise OptionError(f"false_alarm must be between 0 and 1, such as 0.05, not {false_alarm!r}")
    return float(false_alarm)


def as_run(series: ArrayLike, steps: ArrayLike | None = None, what: str = "a series") -> Run:
    if np.ma.is_masked(series):
        raise OptionError(f"{what} has masked values; give those that are there, and their steps")
    try:
        values = np.asarray(series, np.float64)
    except (TypeError, ValueError):
        raise OptionError(f"{what} must be a 1-D array of numbers") from None
    if values.ndim != 1:
        raise OptionError(f"{what} must be a 1-D array, and not of shape {values.shape}")
    places = np.arange(len(values)) if steps is None else np.asarray(steps)
    if places.shape != values.shape or (len(places) and places.dtype.kind not in "iu"):
        raise OptionError("steps must hold a whole number for each value")
    if np.any(np.diff(places := places.astype(np.int64), prepend=-1) <= 0):
        raise OptionError("steps must rise, from 0 or more")
    return places, values


def _like(value: Any, model: Any) -> bool:
    """Tell whether stored state has the shape and the finite numbers that `model` has."""
    if isinstance(model, dict):
        return set(value) == set(model) and all(_like(value[key], model[key]) for key in model)
    if isinstance(model, list):
        return len(value) == len(model) and all(map(_like, value, model))
    return isinstance(value, int if isinstance(model, int) else int | float) and math.isfinite(
        value
    )


class Detector:
    """A statistic and its threshold. Feed it one value a step.

    Built by name, a sound form calibrates itself: it learns the signal from the run, and aims at
    a chance of `false_alarm`, or less, of any alarm in `steps` clean steps. Only `calibrate`
    guarantees a rate. A published form has the paper's limit, and ignores both arguments.
    """

    def __init__(self, name: str, false_alarm: float = 0.05, steps: int = 100_000) -> None:
        if name not in NAMES:
            raise unknown_name("detector", str(name), NAMES)
        if not isinstance(steps, numbers.Integral) or steps < 1:
            raise OptionError(f"steps must be a whole number, 1 or more, not {steps!r}")
        self.name: str = name
        self.false_alarm: float = check_rate(false_alarm)
        self.steps: int = int(steps)
        self.clean_runs: int = 0  # that it was calibrated on
        self.baseline: Baseline | None = None
        if name in SOUND:
            chances = SOUND[name].tests * max(self.steps, 100)
            self.threshold: float = math.log(chances) - math.log(self.false_alarm)
        else:
            self.threshold = PUBLISHED[name].limit if name in PUBLISHED else 0.0
        self.reset()

    def __repr__(self) -> str:
        return f"<Detector {self.name}, threshold {self.threshold:.3g}>"

    @property
    def warm_up(self) -> int:
        """The number of first values among which only one that is not finite can alarm."""
        if self.name in SOUND:
            return 0 if self.baseline else WARM_UP if self.clean_runs else _SETTLING
        return REFERENCE if self.name in PUBLISHED and PUBLISHED[self.name].sums else 0

    def reset(self) -> None:
        """Forget the run, and keep the calibration."""
        rule = SOUND.get(self.name) or PUBLISHED.get(self.name)
        self.score = 0.0
        self._sums = [0.0] * (rule.sums if rule else 0)
        self._whitener = Whitener()

    def update(self, x: float) -> bool:
        """Take a step's value, and tell whether its score is above the threshold.

        A value that is not finite scores infinity, and otherwise counts as missing. The published
        forms let NaN pass, as a comparison with their limit does.
        """
        x = float(x)
        if not math.isfinite(x):
            self.skip()
            self.score = 0.0 if self.name in PUBLISHED and math.isnan(x) else math.inf
        elif rule := SOUND.get(self.name):
            whitened = self._whitener.residual(x, self.baseline)
            judged = self._whitener.seen > self.warm_up
            self.score = rule.update(self._sums, *whitened) if whitened and judged else 0.0
        elif published := PUBLISHED.get(self.name):
            self.score = published.update(self._sums, max(-_HUGE, min(x, _HUGE)))
        else:
            self.score = 0.0
        return self.score > self.threshold

    def skip(self, count: int = 1) -> None:
        """Count steps that have no value."""
        if not isinstance(count, numbers.Integral) or count < 0:
            raise OptionError(f"count must be a whole number, 0 or more, not {count!r}")
        self._whitener.skip(int(count))

    def _replayed(self, run: Run) -> Iterator[float]:
        fresh, expected = copy.copy(self), 0
        fresh.reset()
        for step, value in zip(run[0].tolist(), run[1].tolist(), strict=True):
            if step > expected:
                fresh.skip(step - expected)
            fresh.update(value)
            expected = step + 1
            yield fresh.score

    def scores(self, series: ArrayLike, steps: ArrayLike | None = None) -> Floats:
        """Score a whole run from a fresh state, and leave the online state alone.

        Where values are missing, `steps` gives the step of each one that is there.
        """
        return np.fromiter(self._replayed(as_run(series, steps)), np.float64)

    def first_alarm(self, series: ArrayLike, steps: ArrayLike | None = None) -> int | None:
        """Give the index of the first of `scores` that is above the threshold."""
        scores = enumerate(self._replayed(as_run(series, steps)))
        return next((at for at, score in scores if score > self.threshold), None)

    def _run_state(self) -> dict[str, Any]:
        return {"sums": list(self._sums), "whitener": dataclasses.asdict(self._whitener)}

    def state_dict(self) -> dict[str, Any]:
        """Give the calibration and the run so far, as strict JSON can hold them."""
        return {
            "kind": KIND,
            "version": VERSION,
            "name": self.name,
            "false_alarm": self.false_alarm,
            "steps": self.steps,
            "clean_runs": self.clean_runs,
            "threshold": repr(float(self.threshold)),  # as text, since either may be infinite
            "score": repr(self.score),
            "baseline": dataclasses.asdict(self.baseline) if self.baseline else {},
            "run": self._run_state(),
        }

    @classmethod
    def _restored(cls, state: Any, source: str) -> Self:
        if not isinstance(state, Mapping) or state.get("kind") != KIND:
            raise OptionError(f"{source} is not a saved detector")
        if state.get("version") != VERSION:
            raise OptionError(
                f"{source} has format version {state.get('version')!r}, and this release reads "
                f"version {VERSION}; upgrade stuckat, or calibrate again"
            )
        try:
            new = cls(state["name"], state["false_alarm"], state["steps"])
            new.clean_runs = int(state["clean_runs"])
            new.threshold, new.score = float(state["threshold"]), float(state["score"])
            whole = _like(run := state["run"], new._run_state()) and not math.isnan(new.threshold)
            if fitted := state["baseline"]:
                curve = [0.0] * max(len(fitted["knots"]), 1)
                model = {"knots": curve, "levels": curve, "noises": curve, "autocorrelation": 0.0}
                whole = whole and _like(fitted, model) and min(fitted["noises"]) > 0
                new.baseline = Baseline(**copy.deepcopy(fitted))
            followers = [Follower(**each) for each in run["whitener"]["followers"]]
            new._whitener = Whitener(**{**run["whitener"], "followers": followers})
            new._sums = list(run["sums"])
        except (LookupError, TypeError, ValueError, OverflowError):
            whole = False
        if not whole:
            raise OptionError(f"{source} is a damaged detector; calibrate again")
        return new

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the calibration and the run of a detector of the same name."""
        new = self._restored(state, "the state")
        if new.name != self.name:
            raise OptionError(f"the state is of {new.name}, and this detector is {self.name}")
        vars(self).update(vars(new))

    def save(self, path: str | os.PathLike[str]) -> None:
        with new_file(Path(path)) as draft:
            draft.write_text(json.dumps(self.state_dict(), allow_nan=False) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with Path(path).open("rb") as file:
            text = decode_text(file.read(_MAX_FILE_BYTES), str(path), OptionError)
        try:
            state = json.loads(text)
        except (ValueError, RecursionError):
            state = None
        return cls._restored(state, str(path))
