"""Predict what a change of a design will do, from the evaluations so far.

Each objective, such as the time per token, is a sum of *parts*, such as the time spent on main
memory. Each part is modelled as a power law in the parameters that it depends on, and the exponents
are its *sensitivities*. They are fitted to the evaluations nearest to the *base*, which is the
design to be changed. A Gaussian process adds what a power law cannot express, such as the jump in
time when a matmul's tile no longer fits in the SRAM.

`explorer.py` uses the predictions to choose its moves. The Lumina paper (arXiv 2603.05904) calls
this the quantitative engine.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.dse.design.dependency_map import DependencyMap, Part
from stuckat.dse.design.evaluation import Evaluation
from stuckat.dse.design.space import SIZES, Design, Space
from stuckat.dse.gpu.layer import PHASES

# A design, written as an index into each parameter's list of values. The shape is (parameters,)
# for one design, and (designs, parameters) for several.
Indices = NDArray[np.intp]
Floats = NDArray[np.float64]

_NEAREST = 40  # The number of evaluations that a fit uses, besides the base design.
# This share of its objective is added to a part, so that a part near 0 has a stable logarithm.
_FLOOR = 0.01
# A GPU's resources work in parallel, so a faster array, say, exposes more of the memory's time. A
# parameter that affects a part only in this indirect way enters the fit with this weight.
_INDIRECT_WEIGHT = 0.15
# The Gaussian process's variance (relative to the power law's), length scale and noise.
_CURVATURE, _LENGTH_SCALE, _NOISE = 0.3, 1.5, 1e-5


class Grid:
    """A design space as arrays, which converts among designs, indices and features.

    Features are the inputs of the fit. A size, such as the number of cores, has one feature: its
    logarithm. A choice of protection has a one-hot feature for each of its values.

    Attributes:
        space: The parameters and their values.
        names: The parameters' names, in the order of the indices.
        feature_parameters: The name of the parameter that each feature belongs to.
    """

    def __init__(self, space: Space) -> None:
        self.space, self.names = space, list(space)
        self._value_counts = tuple(len(values) for values in space.values())
        # Each parameter has a table of shape (values, features).
        self._tables = [
            np.log(values)[:, np.newaxis] if name in SIZES else np.eye(len(values))
            for name, values in space.items()
        ]
        self.feature_parameters = np.repeat(self.names, [table.shape[1] for table in self._tables])

    def indices(self, designs: Sequence[Design]) -> Indices:
        """Give the indices of several designs."""
        return np.array(
            [
                [values.index(design[name]) for name, values in self.space.items()]
                for design in designs
            ]
        )

    def design(self, base: Design, indices: Indices) -> Design:
        """Give the design at `indices`, with `base`'s values for parameters outside the space."""
        design = dict(base)
        for (name, values), index in zip(self.space.items(), indices.tolist(), strict=True):
            design[name] = values[index]
        return design

    def features(self, indices: Indices) -> Floats:
        """Give the features of several designs, with shape (designs, features)."""
        columns = zip(self._tables, indices.T, strict=True)
        return np.hstack([table[column] for table, column in columns])

    def keys(self, indices: Indices) -> NDArray[np.intp]:
        """Give each of several designs as one integer, so that sets of them compare quickly."""
        return np.asarray(np.ravel_multi_index(tuple(indices.T), self._value_counts))


def _matern(squared_distances: Floats) -> Floats:
    """Give the Matérn 3/2 correlation, which falls from 1 as the distance grows."""
    distances = np.sqrt(np.maximum(squared_distances, 0)) / _LENGTH_SCALE
    return (1 + distances) * np.exp(-distances)


def _kernel(left: Floats, right: Floats, curved: bool) -> Floats:
    """Give the covariance of each row of `left` with each row of `right`.

    A row is a design's features minus those of the base design. The linear term is the power law,
    and `curved` adds the Gaussian process.
    """
    products: Floats = left @ right.T
    if not curved:
        return products
    left_squares = np.square(left).sum(axis=1)[:, np.newaxis]
    right_squares = np.square(right).sum(axis=1)
    correlation = _matern(left_squares + right_squares - 2 * products)
    # The base design lies at the origin and is known exactly, so the process is conditioned on it.
    conditioned = correlation - _matern(left_squares) * _matern(right_squares)
    return products + _CURVATURE * conditioned


class _Fit(NamedTuple):
    """One kernel regression, shared by the parts that depend on the same parameters."""

    feature_weights: Floats  # (features,)
    curved: bool  # Whether it has the Gaussian process as well as the power law.
    inputs: Floats  # (evaluations, features): weighted offsets from the base design.
    coefficients: Floats  # (evaluations, parts)
    base_amounts: Floats  # (parts, objectives): each part's amount, in its objective's column.


class Sensitivities:
    """A local model of the objectives around one evaluated design, the base.

    Args:
        grid: The design space.
        edges: The parameters that each part depends on. A part that is not listed may depend on
            any.
        objectives: The objectives to predict.
        evaluations: All evaluations so far.
        indices: The designs of those evaluations.
        base: The position of the base design in `evaluations`.

    Attributes:
        parts: Every part of those objectives, in the order of the columns that `predict` gives.
    """

    def __init__(
        self,
        grid: Grid,
        edges: DependencyMap,
        objectives: Sequence[str],
        evaluations: Sequence[Evaluation],
        indices: Indices,
        base: int,
    ) -> None:
        features, base_result = grid.features(indices), evaluations[base]
        self._grid, self._origin = grid, features[base]
        self._base_values = np.array([base_result.values[name] for name in objectives])
        by_distance = np.argsort(np.square(features - self._origin).sum(axis=1), kind="stable")
        nearest = by_distance[1 : _NEAREST + 1]  # The very nearest is the base itself.
        breakdowns = [evaluations[position].parts for position in (base, *nearest.tolist())]

        # A part of the area or the risk is close to a plain power law. The Gaussian process is
        # added for the parts of a time, which are not, and for any part that `edges` does not list.
        groups: dict[tuple[frozenset[str], bool], list[Part]] = defaultdict(list)
        for objective in objectives:
            for part in base_result.parts[objective]:
                parameters = edges.get((objective, part), frozenset(grid.names))
                curved = objective in PHASES or (objective, part) not in edges
                groups[parameters, curved].append((objective, part))

        self._fits: list[_Fit] = []
        self.parts: list[Part] = []
        for (parameters, curved), parts in groups.items():
            indirect_weight, floor = (_INDIRECT_WEIGHT, _FLOOR) if curved else (0.0, 0.0)
            is_direct = np.isin(grid.feature_parameters, list(parameters))
            weights = np.where(is_direct, 1.0, indirect_weight)
            inputs = (features[nearest] - self._origin) * weights
            amounts = np.array(  # The base is the first row.
                [[row[objective].get(part, 0.0) for objective, part in parts] for row in breakdowns]
            )
            amounts = amounts + [floor * base_result.values[name] + 1e-9 for name, _ in parts]
            covariance = _kernel(inputs, inputs, curved) + _NOISE * np.eye(len(inputs))
            coefficients = np.linalg.solve(covariance, np.log(amounts[1:] / amounts[0]))
            belongs = [[name == objective for objective in objectives] for name, _ in parts]
            base_amounts = amounts[0][:, np.newaxis] * belongs
            self._fits.append(_Fit(weights, curved, inputs, coefficients, base_amounts))
            self.parts += parts

    def predict(self, indices: Indices) -> tuple[Floats, Floats]:
        """Predict the figures of the designs at `indices`.

        Returns:
            The objectives, with shape (designs, objectives), and the growth of each part from the
            base design, with shape (designs, parts). A growth of -0.1 is a fall of 10%.
        """
        offsets = self._grid.features(indices) - self._origin
        values: Floats = np.tile(self._base_values, (len(indices), 1))
        growths = []
        for fit in self._fits:
            covariance = _kernel(offsets * fit.feature_weights, fit.inputs, fit.curved)
            growth = np.expm1(np.minimum(covariance @ fit.coefficients, 20))
            values += growth @ fit.base_amounts
            growths.append(growth)
        return np.maximum(values, self._base_values * 1e-3), np.hstack(growths)
