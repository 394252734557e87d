"""Every design of the eight parameters at once, which gives the true Pareto front."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.dse.design.evaluation import PERFORMANCE, Evaluation
from stuckat.dse.design.space import A100, SIZES, Design, gpu_of
from stuckat.dse.gpu.area import area_parts
from stuckat.dse.gpu.layer import PHASES, Model
from stuckat.dse.search.goal import Goal, hypervolume, is_front


class Everything:
    def __init__(self, model: Model) -> None:
        axes = np.meshgrid(*map(np.array, SIZES.values()), sparse=True, indexing="ij")
        gpu = gpu_of(dict(zip(SIZES, axes, strict=True)))
        values = [sum(model.seconds(gpu, phase).values()) for phase in PHASES.values()]
        values.append(sum(area_parts(gpu).values()))
        # An axis for each parameter, and one for the three objectives.
        self.values: NDArray[np.float64] = np.stack(np.broadcast_arrays(*values), axis=-1)

    def evaluate(self, design: Design) -> Evaluation:
        values = self.values[tuple(own.index(design[name]) for name, own in SIZES.items())]
        return Evaluation(
            design=design, values=dict(zip(PERFORMANCE, values.tolist(), strict=True))
        )

    def _inside(self, goal: Goal) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        flat = self.values.reshape(-1, len(PERFORMANCE))
        inside = np.flatnonzero((flat < goal.corner).all(axis=1))
        return inside, flat[inside] / goal.corner

    def count(self, goal: Goal) -> int:
        return len(self._inside(goal)[0])

    def volume(self, goal: Goal) -> float:
        return hypervolume(self._inside(goal)[1])

    def front(self, goal: Goal) -> Sequence[Evaluation]:
        """Give the part of the front that lies inside the goal's corner."""
        inside, points = self._inside(goal)
        places = np.unravel_index(inside[is_front(points)], self.values.shape[:-1])
        columns = [
            np.array(own)[at].tolist() for own, at in zip(SIZES.values(), places, strict=True)
        ]
        designs = (dict(zip(SIZES, each, strict=True)) for each in zip(*columns, strict=True))
        return [self.evaluate({**A100, **each}) for each in designs]


everything = functools.lru_cache(maxsize=1)(Everything)
