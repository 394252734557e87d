"""Trajectory memory: what the steps so far say to do next, and not to do again.

All of it follows from the steps alone, so a search resumes from its log.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.dse.design.space import SIZES
from stuckat.dse.lumina.sensitivities import Grid, Places
from stuckat.dse.search.goal import Goal, Points, is_front, shortfall
from stuckat.dse.search.loop import Step

SURPRISE = 0.15
_COOLING = 3  # evaluations within which a change is not reversed
_FAILURES, _RECALLED = 3, 20  # so many failed moves among the last so many make a limit


class Memory:
    def __init__(self, grid: Grid, goal: Goal) -> None:
        self._grid, self._goal = grid, goal
        self.steps: list[Step] = []
        self.places: Places = np.zeros((0, len(grid.names)), np.intp)
        self.points: Points = np.zeros((0, len(goal.watched)))
        self._index: dict[int | None, int] = {}
        self._tries = Counter[int]()

    def catch_up(self, steps: Sequence[Step]) -> None:
        for step in steps[len(self.steps) :]:
            if step.move.parent is not None:
                self._tries[self._index[step.move.parent]] += 1
            self._index[step.number] = len(self.steps)
            self.steps.append(step)
            self.places = np.vstack([self.places, self._grid.places([step.result.design])])
            self.points = np.vstack([self.points, self._goal.points([step.result])])

    def parent_of(self, at: int) -> int | None:
        return self._index.get(self.steps[at].move.parent)

    def is_new(self, places: Places) -> NDArray[np.bool_]:
        return ~np.isin(self._grid.keys(places), self._grid.keys(self.places))

    def front(self) -> Places:
        """Give the Pareto front of the designs that reach the goal."""
        inside = np.flatnonzero((self.points < 1).all(axis=1))
        return inside[is_front(self.points[inside, : len(self._goal.objectives)])]

    def bases(self) -> list[int]:
        """Give the designs to move from, best first: those that are good, and were seldom tried."""
        if len(front := self.front()):
            merits = np.log1p(-self.points[front, : len(self._goal.objectives)]).sum(axis=1)
        else:
            front = np.arange(len(self.points))
            merits = -20 * shortfall(self.points)
        tries = np.array([self._tries[at] for at in front.tolist()]) * (front > 0)
        order: list[int] = front[np.argsort(0.3 * tries - merits, kind="stable")].tolist()
        return [*order, *range(len(self.steps))]

    def surprise(self, at: int) -> float:
        """Give the largest error of a step's prediction."""
        step = self.steps[at]
        predicted = step.move.predicted or {}
        errors = (abs(each / step.result.values[name] - 1) for name, each in predicted.items())
        return max(errors, default=0.0)

    def _failed(self, at: int) -> bool:
        parent = self.parent_of(at)
        return parent is not None and bool((self.points[at] >= self.points[parent]).all())

    def permits(self, base: int, places: Places) -> NDArray[np.bool_]:
        """Mark the moves that reverse no recent change, and pass no limit set by failures."""
        permitted = np.ones(len(places), np.bool_)
        ordered = np.isin(self._grid.names, list(SIZES))
        parent = self.parent_of(base)
        recent = base >= len(self.steps) - _COOLING and self.steps[base].move.kind == "move"
        if parent is not None and recent:
            changed = (self.places[base] != self.places[parent]) & ordered
            permitted &= ~(changed & (places == self.places[parent])).any(axis=1)
        latest = range(max(len(self.steps) - _RECALLED, 0), len(self.steps))
        failed = self.places[[at for at in latest if self._failed(at)]]
        good = self.places[[*self.front().tolist(), base]]
        for sign in (1, -1):
            beyond = (sign * failed > (sign * good).max(axis=0)) & ordered
            for at in np.flatnonzero(beyond.sum(axis=0) >= _FAILURES).tolist():
                permitted &= sign * places[:, at] < (sign * failed[beyond[:, at], at]).min()
        return permitted
