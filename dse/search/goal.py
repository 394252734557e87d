"""The goal of a search, and the measures of how near a set of designs comes to it.

An *objective* is a figure to lower: one of the two times, the area, or the risk `sdc`. Each has a
bound, which is the user's limit if there is one, and otherwise the A100's value. Together the
bounds are the goal's *corner*. A design's *point* is its objectives divided by their bounds. The
design reaches the goal if every coordinate of its point is under 1. The methods of search, the
reports and the comparison of methods all judge designs in these terms.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import moocore
import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.dse.design.evaluation import AREA, OBJECTIVES, PERFORMANCE, SDC, TPOT, TTFT, Evaluation
from stuckat.dse.gpu.hardware import RETICLE_MM2

Points = NDArray[np.float64]  # Shape (designs, objectives). Lower is better.
# For each limited objective: the limit, and whether it is a share of the A100's value.
Limits = Mapping[str, tuple[float, bool]]

SHORT_NAMES = {TTFT: "ttft", TPOT: "tpot", AREA: "area", SDC: "sdc"}
# A limit is a name, a sign, a number and a unit, as in "area=750mm2" or "sdc <= 25%".
_LIMIT = re.compile(r"\s*([a-z_2]+)\s*(?:<=?|=|≤)\s*([\d.e+-]+)\s*(%|[a-z]+[2²]?|)\s*")
_TIME_UNITS = {"ms": 1e-3, "s": 1.0, "us": 1e-6}
_ABSOLUTE_UNITS = {TTFT: _TIME_UNITS, TPOT: _TIME_UNITS, AREA: {"mm2": 1.0}, SDC: {}}


def _split_limit(text: str) -> tuple[str, float, str]:
    """Split a limit into its name, its number and its unit, which may be empty."""
    match = _LIMIT.fullmatch(text.lower())
    if match:
        name, number, unit = match.groups()
        with contextlib.suppress(ValueError):
            return name, float(number), unit.replace("²", "2")
    raise OptionError(f"give a limit as area=110% or area=750mm2, not {text!r}")


def parse_limits(texts: Sequence[str]) -> Limits:
    """Read the values of the option `--at-most`, such as "area=110%" or "ttft=30ms".

    The unit is required, because a bare 110 could be a percentage and a bare 30 milliseconds.
    """
    full_names = {short: name for name, short in SHORT_NAMES.items()}
    limits = {}
    for text in texts:
        name, value, unit = _split_limit(text)
        name = full_names.get(name, name)
        if name not in OBJECTIVES:
            raise unknown_name_error("objective", name, full_names)
        if name in limits:
            raise OptionError(f"{SHORT_NAMES[name]} has two limits")
        if not 0 < value < math.inf:
            raise OptionError(f"a limit must be above 0, and {text!r} is not")
        scales = {"%": 0.01, **_ABSOLUTE_UNITS[name]}
        if unit not in scales:
            other_units = "".join(f", or {other}" for other in _ABSOLUTE_UNITS[name])
            raise OptionError(f"{text!r} needs a unit: % of the A100's{other_units}")
        # Rounding makes 110% exactly 1.1, which is how the log should show it.
        limits[name] = float(f"{value * scales[unit]:.12g}"), unit == "%"
    return limits


@dataclass(frozen=True, slots=True, kw_only=True)
class Goal:
    """The objectives that a search lowers, and the bounds that its designs must stay under.

    Attributes:
        reference: The A100's value of each objective.
        objectives: The objectives to lower.
        limits: The user's upper bounds. An objective may have a limit without being lowered.
    """

    reference: Mapping[str, float]
    objectives: tuple[str, ...] = PERFORMANCE
    limits: Limits = field(default_factory=dict)

    @property
    def tracked(self) -> tuple[str, ...]:
        """The coordinates of a point: the objectives to lower, then any that only have a limit."""
        return tuple(dict.fromkeys([*self.objectives, *self.limits]))

    def limit(self, name: str) -> float:
        """Give an objective's limit in the objective's own unit, or infinity if it has none.

        The area is always limited by the reticle, which is the largest die that can be made.
        """
        value, is_relative = self.limits.get(name, (math.inf, False))
        if is_relative:
            value *= self.reference[name]
        return min(value, RETICLE_MM2) if name == AREA else value

    @property
    def corner(self) -> Points:
        """The bound on each tracked objective: the user's limit, or else the A100's value."""
        bounds = (
            self.limit(name) if name in self.limits else min(self.limit(name), self.reference[name])
            for name in self.tracked
        )
        return np.fromiter(bounds, np.float64)

    def points(self, evaluations: Sequence[Evaluation]) -> Points:
        """Divide the designs' values by the corner's. The shape is (designs, tracked)."""
        values = [[result.values[name] for name in self.tracked] for result in evaluations]
        points: Points = np.array(values).reshape(-1, len(self.tracked)) / self.corner
        return points

    def allows(self, evaluation: Evaluation) -> bool:
        """Tell whether a design meets the limits, and fits the reticle."""
        return all(evaluation.values[name] <= self.limit(name) for name in self.tracked)

    def is_better(self, evaluation: Evaluation) -> bool:
        """Tell whether a design meets the limits, and beats the A100 in every objective."""
        beats = all(evaluation.values[name] < self.reference[name] for name in self.objectives)
        return beats and self.allows(evaluation)

    def front(self, evaluations: Sequence[Evaluation]) -> list[int]:
        """Give the indices of the Pareto front of those designs that meet the limits."""
        allowed = [index for index, result in enumerate(evaluations) if self.allows(result)]
        on_front = is_front(self.points(evaluations)[allowed, : len(self.objectives)])
        return list(itertools.compress(allowed, on_front))

    def volume(self, evaluations: Sequence[Evaluation]) -> float:
        """Give the hypervolume of those designs that reach the goal, from 0 to 1."""
        points = self.points(evaluations)
        return hypervolume(points[(points <= 1).all(axis=1), : len(self.objectives)])


def shortfall(points: Points) -> Points:
    """Measure how far each point is from the goal. A point that reaches it gets a negative value.

    The measure is the logarithm of the worst coordinate, plus a smaller penalty for every
    coordinate over 1.
    """
    logs = np.log(np.maximum(points, 1e-9))
    distances: Points = logs.max(axis=1) + 0.25 * np.maximum(logs, 0).sum(axis=1)
    return distances


def is_front(points: Points) -> NDArray[np.bool_]:
    """Mark the points on the Pareto front, which are those that no other point dominates."""
    return np.asarray(moocore.is_nondominated(points) if len(points) else [], np.bool_)


def hypervolume(points: Points) -> float:
    """Give the share of the box between the origin and the corner that the points dominate."""
    return float(moocore.hypervolume(points, ref=np.ones(points.shape[1]))) if len(points) else 0.0
