"""Remember a search's steps, to choose the design to move from and to rule out bad moves.

A *step* is one evaluated design. A *move* changes a few parameters of an earlier step, its
*parent*. A step has *failed* if it beats its parent in no objective. A *size* is a numeric
parameter, such as the number of cores.

`explorer.py` consults the memory before each move. The memory is computed from the steps alone, so
a search can resume from its log. The Lumina paper (arXiv 2603.05904) calls it the trajectory
memory.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.dse.design.space import SIZES
from stuckat.dse.lumina.sensitivities import Grid, Indices
from stuckat.dse.search.goal import Goal, Points, is_front, shortfall
from stuckat.dse.search.loop import Step

_NO_REVERSAL_STEPS = 3  # A change that was made within this many steps may not be reversed.
# If this many recent steps failed with a size too large, or too small, that size gets a limit.
_FAILURES_FOR_LIMIT = 3
_RECENT_STEPS = 20
_RETRY_PENALTY = 0.3  # A design loses this much merit for each move that was made from it.


class Memory:
    """The steps of a search, and what follows from them.

    The methods refer to a step by its *position* in `steps`, which is not its number in the log.

    Attributes:
        steps: The start, and every step since.
        indices: The steps' designs, as an index into each parameter's list of values. The shape is
            (steps, parameters).
        points: The steps' objectives divided by the goal's bounds, so that values under 1 reach the
            goal. The shape is (steps, tracked objectives).
    """

    def __init__(self, grid: Grid, goal: Goal) -> None:
        self._grid, self._goal = grid, goal
        self.steps: list[Step] = []
        self.indices: Indices = np.zeros((0, len(grid.names)), np.intp)
        self.points: Points = np.zeros((0, len(goal.tracked)))
        self._position_by_number: dict[int | None, int] = {}
        self._moves_from = Counter[int]()

    def catch_up(self, steps: Sequence[Step]) -> None:
        """Take in those of the search's `steps` that were added since the last call."""
        for step in steps[len(self.steps) :]:
            if step.move.parent is not None:
                self._moves_from[self._position_by_number[step.move.parent]] += 1
            self._position_by_number[step.number] = len(self.steps)
            self.steps.append(step)
            self.indices = np.vstack([self.indices, self._grid.indices([step.result.design])])
            self.points = np.vstack([self.points, self._goal.points([step.result])])

    def parent_of(self, position: int) -> int | None:
        """Give the position of a step's parent, or None if the step has no parent."""
        return self._position_by_number.get(self.steps[position].move.parent)

    def is_new(self, designs: Indices) -> NDArray[np.bool_]:
        """Mark those of `designs` that have not been evaluated."""
        return ~np.isin(self._grid.keys(designs), self._grid.keys(self.indices))

    def front(self) -> NDArray[np.intp]:
        """Give the positions of the Pareto front of the designs that reach the goal."""
        in_goal = np.flatnonzero((self.points < 1).all(axis=1))
        return in_goal[is_front(self.points[in_goal, : len(self._goal.objectives)])]

    def bases(self) -> list[int]:
        """List the positions of the designs to move from, with the most promising first.

        A design is promising if it is good and few moves have been made from it. The list ends with
        every step, in case no move from a promising design is left.
        """
        candidates = self.front()
        if len(candidates):
            # A design's merit is the logarithm of the volume that it dominates by itself.
            merits = np.log1p(-self.points[candidates, : len(self._goal.objectives)]).sum(axis=1)
        else:
            candidates = np.arange(len(self.points))
            merits = -20 * shortfall(self.points)
        tries = np.array([self._moves_from[position] for position in candidates.tolist()])
        # The start is exempt, since the search begins by changing each of its parameters in turn.
        tries[candidates == 0] = 0
        order = np.argsort(_RETRY_PENALTY * tries - merits, kind="stable")
        return [*candidates[order].tolist(), *range(len(self.steps))]

    def prediction_error(self, position: int) -> float:
        """Give the largest relative error in the prediction for the step at `position`."""
        step = self.steps[position]
        predicted = step.move.predicted or {}
        errors = (abs(value / step.result.values[name] - 1) for name, value in predicted.items())
        return max(errors, default=0.0)

    def _failed(self, position: int) -> bool:
        """Tell whether a step improved on its parent in no objective."""
        parent = self.parent_of(position)
        return parent is not None and bool((self.points[position] >= self.points[parent]).all())

    def permits(self, base: int, designs: Indices) -> NDArray[np.bool_]:
        """Mark those of `designs` that are allowed as a move from the step at position `base`."""
        permitted = np.ones(len(designs), np.bool_)
        is_size = np.isin(self._grid.names, list(SIZES))

        # If a recent move made the base, no size that it changed may go back to its earlier value.
        parent = self.parent_of(base)
        is_recent = base >= len(self.steps) - _NO_REVERSAL_STEPS
        if parent is not None and is_recent and self.steps[base].move.kind == "move":
            changed = (self.indices[base] != self.indices[parent]) & is_size
            permitted &= ~(changed & (designs == self.indices[parent])).any(axis=1)

        # The good designs are the base and those on the front. If several recent failures had a
        # larger size than every good design, the smallest of those failed values becomes an upper
        # limit. With a sign of -1, the same code finds lower limits.
        recent = range(max(len(self.steps) - _RECENT_STEPS, 0), len(self.steps))
        failed = self.indices[[position for position in recent if self._failed(position)]]
        good = self.indices[[*self.front().tolist(), base]]
        for sign in (1, -1):
            beyond = (sign * failed > (sign * good).max(axis=0)) & is_size
            for parameter in np.flatnonzero(beyond.sum(axis=0) >= _FAILURES_FOR_LIMIT).tolist():
                limit = (sign * failed[beyond[:, parameter], parameter]).min()
                permitted &= sign * designs[:, parameter] < limit
        return permitted
