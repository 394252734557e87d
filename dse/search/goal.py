"""What a search is after: the objectives, the A100's values of them, and the user's limits."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import moocore
import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, unknown_name
from stuckat.dse.design.evaluation import AREA, OBJECTIVES, PERFORMANCE, SDC, TPOT, TTFT, Evaluation
from stuckat.dse.gpu.hardware import RETICLE_MM2

Points = NDArray[np.float64]  # (designs, objectives)
Limits = Mapping[str, tuple[float, bool]]  # a number, and whether it is a share of the A100's

SHORT = {name: name.partition("_")[0] for name in OBJECTIVES}
_LIMIT = re.compile(r"\s*([a-z_2]+)\s*(?:<=?|=|≤)\s*([\d.e+-]+)\s*(%|[a-z]+[2²]?|)\s*")
_TIME_UNITS = {"ms": 1e-3, "s": 1.0, "us": 1e-6}
_UNITS = {TTFT: _TIME_UNITS, TPOT: _TIME_UNITS, AREA: {"mm2": 1.0}, SDC: {}}


def limits_from(texts: Sequence[str]) -> Limits:
    """A limit needs its unit, since 110 could be a percentage and 30 could be milliseconds."""
    names, limits = {short: name for name, short in SHORT.items()}, {}
    for text in texts:
        try:
            found = _LIMIT.fullmatch(text.lower())
            name, number, unit = found.groups() if found else ()
            value, unit = float(number), unit.replace("²", "2")
        except ValueError:
            raise OptionError(f"give a limit as area=110% or area=750mm2, not {text!r}") from None
        if (name := names.get(name, name)) not in OBJECTIVES:
            raise unknown_name("objective", name, names)
        if name in limits:
            raise OptionError(f"{SHORT[name]} has two limits")
        if not 0 < value < math.inf:
            raise OptionError(f"a limit must be above 0, and {text!r} is not")
        if unit not in (known := {"%": 0.01, **_UNITS[name]}):
            others = "".join(f", or {each}" for each in _UNITS[name])
            raise OptionError(f"{text!r} needs a unit: % of the A100's{others}")
        limits[name] = float(f"{value * known[unit]:.12g}"), unit == "%"
    return limits


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    reference: Mapping[str, float]  # the A100's
    objectives: tuple[str, ...] = PERFORMANCE
    limits: Limits = field(default_factory=dict)

    @property
    def watched(self) -> tuple[str, ...]:
        """The objectives, and then what only has a limit."""
        return tuple(dict.fromkeys([*self.objectives, *self.limits]))

    def limit(self, name: str) -> float:
        value, relative = self.limits.get(name, (math.inf, False))
        value *= self.reference[name] if relative else 1
        return min(value, RETICLE_MM2) if name == AREA else value

    @property
    def corner(self) -> Points:
        """What a design must stay under to be of any use: its limit, or else the A100's value."""
        own = (
            self.limit(name) if name in self.limits else min(self.limit(name), self.reference[name])
            for name in self.watched
        )
        return np.fromiter(own, np.float64)

    def points(self, evaluations: Sequence[Evaluation]) -> Points:
        """Give the watched values over the corner's."""
        values = [[each.values[name] for name in self.watched] for each in evaluations]
        points: Points = np.array(values).reshape(-1, len(self.watched)) / self.corner
        return points

    def allows(self, evaluation: Evaluation) -> bool:
        return all(evaluation.values[name] <= self.limit(name) for name in self.watched)

    def is_better(self, evaluation: Evaluation) -> bool:
        """Tell whether it keeps the limits, and beats the A100 on every objective."""
        beats = all(evaluation.values[name] < self.reference[name] for name in self.objectives)
        return beats and self.allows(evaluation)

    def front(self, evaluations: Sequence[Evaluation]) -> list[int]:
        """Give the indices of the Pareto front, among the designs that keep the limits."""
        allowed = [at for at, each in enumerate(evaluations) if self.allows(each)]
        points = self.points(evaluations)[allowed, : len(self.objectives)]
        return [at for at, on in zip(allowed, is_front(points), strict=True) if on]

    def volume(self, evaluations: Sequence[Evaluation]) -> float:
        points = self.points(evaluations)
        return hypervolume(points[(points <= 1).all(axis=1), : len(self.objectives)])


def shortfall(points: Points) -> Points:
    """Say how far designs are from the goal: mostly by their worst objective. Inside, it is < 0."""
    logs = np.log(np.maximum(points, 1e-9))
    worst: Points = logs.max(axis=1) + 0.25 * np.maximum(logs, 0).sum(axis=1)
    return worst


def is_front(points: Points) -> NDArray[np.bool_]:
    return np.asarray(moocore.is_nondominated(points) if len(points) else [], np.bool_)


def hypervolume(points: Points) -> float:
    """Give the share of the unit box that the points dominate."""
    return float(moocore.hypervolume(points, ref=np.ones(points.shape[1]))) if len(points) else 0.0
