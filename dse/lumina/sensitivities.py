"""The quantitative engine: what the evaluations so far say that a change of a design will do.

Each part of each objective is a power law in the parameters that the map gives it, whose exponents
are the sensitivities. They are fitted to the evaluations nearest the design, and a Gaussian process
takes up what a power law cannot, such as a tile that stops fitting.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from stuckat.dse.design.evaluation import Evaluation
from stuckat.dse.design.space import SIZES, Design, Space
from stuckat.dse.design.structure import Map, Part
from stuckat.dse.gpu.layer import PHASES

Places = NDArray[np.intp]  # (designs, parameters): indices into a space's values
Floats = NDArray[np.float64]

_NEAREST = 40
_FLOOR = 0.01  # of its objective, added to a part so that one near 0 has a tame logarithm
_INDIRECT = 0.15  # the weight of a parameter that has no edge to a time, but may hide or expose it
_CURVATURE, _LENGTH, _NOISE = 0.3, 1.5, 1e-5


class Grid:
    """A space as arrays. A size's feature is its logarithm, and a protection has one a value."""

    def __init__(self, space: Space) -> None:
        self.space, self.names = space, list(space)
        self.sizes = np.array([len(each) for each in space.values()])
        self._codes = [
            np.log(values)[:, np.newaxis] if name in SIZES else np.eye(len(values))
            for name, values in space.items()
        ]
        self.owners = np.repeat(self.names, [each.shape[1] for each in self._codes])

    def places(self, designs: Sequence[Design]) -> Places:
        return np.array([[own.index(each[n]) for n, own in self.space.items()] for each in designs])

    def design(self, base: Design, places: Places) -> Design:
        chosen = zip(self.space.items(), places.tolist(), strict=True)
        return {**base, **{name: values[at] for (name, values), at in chosen}}

    def features(self, places: Places) -> Floats:
        return np.hstack([codes[own] for codes, own in zip(self._codes, places.T, strict=True)])

    def keys(self, places: Places) -> Places:
        return np.asarray(np.ravel_multi_index(tuple(places.T), tuple(self.sizes)))


def _kernel(left: Floats, right: Floats, curved: bool) -> Floats:
    products: Floats = left @ right.T
    if not curved:
        return products
    lefts, rights = np.square(left).sum(axis=1)[:, np.newaxis], np.square(right).sum(axis=1)

    def near(squares: Floats) -> Floats:
        distances = np.sqrt(np.maximum(squares, 0)) / _LENGTH
        return (1 + distances) * np.exp(-distances)

    # Conditioned on the base, at the origin, where nothing is uncertain.
    bends = near(lefts + rights - 2 * products) - near(lefts) * near(rights)
    return products + _CURVATURE * bends


class Sensitivities:
    def __init__(
        self,
        grid: Grid,
        edges: Map,
        objectives: Sequence[str],
        evaluations: Sequence[Evaluation],
        places: Places,
        base: int,
    ) -> None:
        features = grid.features(places)
        self._grid, self._objectives, self._origin = grid, objectives, features[base]
        order = np.argsort(np.square(features - self._origin).sum(axis=1), kind="stable")
        nearest, own = order[1 : _NEAREST + 1], evaluations[base]
        self._values = np.array([own.values[name] for name in objectives])
        groups: dict[tuple[frozenset[str], bool], list[Part]] = defaultdict(list)
        for name in objectives:
            for part in own.parts[name]:
                known = edges.get((name, part))
                reach = frozenset(grid.names) if known is None else known
                groups[reach, name in PHASES or known is None].append((name, part))
        self._fits, self.parts = [], list[Part]()
        for (reach, curved), parts in groups.items():
            weights = np.where(np.isin(grid.owners, list(reach)), 1.0, _INDIRECT * curved)
            floors = np.array([_FLOOR * own.values[name] * curved + 1e-9 for name, _ in parts])
            rows = [evaluations[at].parts for at in (base, *nearest.tolist())]
            amounts = np.array([[row[n].get(p, 0.0) for n, p in parts] for row in rows]) + floors
            seen = (features[nearest] - self._origin) * weights
            gram = _kernel(seen, seen, curved) + _NOISE * np.eye(len(seen))
            solved = np.linalg.solve(gram, np.log(amounts[1:] / amounts[0]))
            into = amounts[0][:, np.newaxis] * [[n == e for e in objectives] for n, _ in parts]
            self._fits.append((weights, curved, seen, solved, into))
            self.parts += parts

    def predict(self, places: Places) -> tuple[Floats, Floats]:
        """Give (designs, objectives), and (designs, `parts`): the share by which a part grows."""
        offsets, growths = self._grid.features(places) - self._origin, []
        values: Floats = np.tile(self._values, (len(places), 1))
        for weights, curved, seen, solved, into in self._fits:
            logs = _kernel(offsets * weights, seen, curved) @ solved
            growths.append(np.expm1(np.minimum(logs, 20)))
            values += growths[-1] @ into
        return np.maximum(values, self._values * 1e-3), np.hstack(growths)
