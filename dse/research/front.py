"""Evaluate all 4,741,632 combinations of a GPU's sizes at once, to find the true Pareto front.

The GPU model broadcasts over arrays, so this takes seconds. Each design has the A100's protection
against faults, and three objectives: the time to first token, the time per output token and the
area. `stuckat dse front` prints the front, and `comparison.py` scores searches against it.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.dse.design.evaluation import PERFORMANCE, Evaluation
from stuckat.dse.design.space import A100, SIZES, Design, gpu_of
from stuckat.dse.gpu.area import area_parts
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.search.goal import Goal, hypervolume, is_front


class AllDesigns:
    """The figures of every design, according to one GPU model.

    A design reaches a `goal` if it is under the goal's bound in every objective. The goals given to
    these methods must have the objectives in `PERFORMANCE`, and no limit on `sdc`.

    Attributes:
        values: An array with an axis for each size, and a last axis for the three objectives.
    """

    def __init__(self, model: Model) -> None:
        axes = np.meshgrid(*map(np.array, SIZES.values()), sparse=True, indexing="ij")
        gpu = gpu_of(dict(zip(SIZES, axes, strict=True)))
        values = [sum(model.seconds(gpu, phase).values()) for phase in PHASES.values()]
        values.append(sum(area_parts(gpu).values()))
        self.values: NDArray[np.float64] = np.stack(np.broadcast_arrays(*values), axis=-1)

    def evaluate(self, design: Design) -> Evaluation:
        """Look up a design's two times and its area. The result has no parts, and no `sdc`."""
        indices = tuple(sizes.index(design[name]) for name, sizes in SIZES.items())
        values = dict(zip(PERFORMANCE, self.values[indices].tolist(), strict=True))
        return Evaluation(design=design, values=values)

    def _in_goal(self, goal: Goal) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """Give the flat indices of the designs that reach the goal, and their scaled values."""
        rows = self.values.reshape(-1, len(PERFORMANCE))
        flat_indices = np.flatnonzero((rows < goal.corner).all(axis=1))
        return flat_indices, rows[flat_indices] / goal.corner

    def count(self, goal: Goal) -> int:
        """Count the designs that reach the goal."""
        flat_indices, _ = self._in_goal(goal)
        return len(flat_indices)

    def volume(self, goal: Goal) -> float:
        """Give the hypervolume of the true front, which no search can exceed."""
        _, points = self._in_goal(goal)
        return hypervolume(points)

    def front(self, goal: Goal) -> Sequence[Evaluation]:
        """Give the Pareto front of the designs that reach the goal."""
        flat_indices, points = self._in_goal(goal)
        evaluations = []
        for flat_index in flat_indices[is_front(points)]:
            design = dict(A100)
            indices = np.unravel_index(flat_index, self.values.shape[:-1])
            for (name, sizes), index in zip(SIZES.items(), indices, strict=True):
                design[name] = sizes[int(index)]
            evaluations.append(self.evaluate(design))
        return evaluations


@functools.lru_cache(maxsize=1)
def all_designs(model: Model) -> AllDesigns:
    """Give the figures of every design. They take 114 MB, so only the latest result is cached."""
    return AllDesigns(model)
