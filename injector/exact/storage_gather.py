"""Simulates faulty storage for operands that the kernels cannot read: on a GPU, or in FP8.

Torch's indexing picks out the values that land in the fault's slots. It also picks out their
partners, and the outputs that they may spoil, before the gates have said which values change. So
one transfer brings all that the CPU needs. `storage_loads.py` defines the terms.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices
from stuckat.injector.exact import transfer
from stuckat.injector.exact.memory import indices_of
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.severity import healthy_norm
from stuckat.injector.exact.storage_errors import errors_of
from stuckat.injector.exact.storage_loads import GATHERED, Acts, Geometry, Loads, Operands
from stuckat.injector.exact.writing import values_needed
from stuckat.injector.rounding import bits_of, cast_operand
from stuckat.intercept.matmuls import Matmul, Operand


class _Side(NamedTuple):
    """Where the loads lie in one operand.

    Attributes:
        corner: (loads,): the first row of A, or the first column of B, of each load's tile.
        is_inside: (loads, lines of a tile): whether a line lies within the matrix.
        line: (loads, sources): the line of this operand that each source slot holds a value of.
        holds: (loads, sources): whether it does hold one.
    """

    corner: Indices
    is_inside: NDArray[np.bool_]
    line: Indices
    holds: NDArray[np.bool_]


class _Picker:
    """Lists the elements that some loads need, and puts their copies where the kernels expect."""

    def __init__(self, unit: Storage, geometry: Geometry, loads: Loads) -> None:
        tile_of_load = np.repeat(np.arange(loads.tile_count), np.diff(loads.tiles[:, 3]))
        self._batch, top, left, _ = loads.tiles[tile_of_load].T
        positions = loads.ends[:, np.newaxis] - unit.capacity + unit.sources
        line, self._inner = np.divmod(positions, geometry.k)
        self._unit, self._source_of = unit, np.searchsorted(unit.sources, unit.reached)

        def side_of(corner: Indices, line: Indices, tile_size: int, size: int) -> _Side:
            extent = np.minimum(size - corner, tile_size)[:, np.newaxis]
            return _Side(corner, np.arange(tile_size) < extent, line, (line >= 0) & (line < extent))

        self._sides = (
            side_of(top, line, geometry.rows, geometry.m),
            side_of(left, line - geometry.rows, geometry.cols, geometry.n),
        )
        # For each operand, the (load, entry, line) of its partners of the other's reached values.
        self._partners = [
            (other.holds[:, self._source_of, np.newaxis] & own.is_inside[:, np.newaxis]).nonzero()
            for own, other in (self._sides, self._sides[::-1])
        ]

    def pick(self, side: int, operand: Operand) -> Tensor:
        """Gather an operand's values in the source slots, and then those that are partners."""
        own = self._sides[side]
        load, source = own.holds.nonzero()
        partner_load, entry, partner_line = self._partners[side]
        loads = np.concatenate([load, partner_load])
        rows = own.corner[loads] + np.concatenate([own.line[load, source], partner_line])
        columns = self._inner[loads, np.concatenate([source, self._source_of[entry]])]
        return operand.view[indices_of(operand, self._batch[loads], rows, columns)]

    def outputs(self, shape: tuple[int, int, int]) -> Indices:
        """List in order the outputs that the fault may change, as flat indices into `shape`."""
        outputs = []
        for side, (load, entry, line) in enumerate(self._partners):
            own, other = self._sides[side], self._sides[1 - side]
            crossed = other.corner[load] + other.line[load, self._source_of[entry]]
            row, column = (crossed, own.corner[load] + line)[:: 1 if side else -1]
            outputs.append(np.ravel_multi_index((self._batch[load], row, column), shape))
        return np.unique(np.concatenate(outputs))

    def operands(self, picked: list[Tensor]) -> Operands:
        """Arrange the CPU's copies of what `pick` gave for A and for B."""
        values = np.zeros(self._inner.shape)
        longer_side = max(side.is_inside.shape[1] for side in self._sides)
        partners = np.zeros((len(values), len(self._source_of), longer_side))
        for side, places, copy in zip(self._sides, self._partners, picked, strict=True):
            numbers, count = copy.double().numpy(force=True), np.count_nonzero(side.holds)
            values[side.holds], partners[places] = numbers[:count], numbers[count:]
        written = bits_of(cast_operand(torch.from_numpy(values), self._unit.format.name)).numpy()
        reached = values.take(self._source_of, axis=1)
        return Operands(reached, written, partners, {"a_format": GATHERED, "b_format": GATHERED})


def gathered_errors(
    unit: Storage,
    matmul: Matmul,
    geometry: Geometry,
    loads: Loads,
    threads: int,
    acts: Acts,
    is_whole: bool,
) -> Results:
    """Give the results of `errors_of`, for operands on any device and in any format.

    If `is_whole`, these are all of the matmul's loads. For a matmul on a GPU, the results then also
    hold what `write` and the event's severity need from it.
    """
    picker, shape = _Picker(unit, geometry, loads), matmul.shape[:3]
    picked = [picker.pick(0, matmul.a), picker.pick(1, matmul.b)]
    if transfer.is_local(matmul.a.view):
        return errors_of(unit, geometry, loads, picker.operands(picked), threads, acts)
    extras = [healthy_norm(matmul)] if is_whole else []
    # Where outputs are added together, the elements that `write` needs depend on which are wrong.
    if is_whole and not matmul.out.folded:
        outputs = picker.outputs(shape)
        extras += values_needed(matmul.out, np.array(np.unravel_index(outputs, shape)), None)
    copies = transfer.fetch([*picked, *extras])
    results = errors_of(unit, geometry, loads, picker.operands(copies[:2]), threads, acts)
    if len(extras) > 1:
        wrong = np.searchsorted(outputs, np.ravel_multi_index(tuple(results.elements), shape))
        results = results._replace(fetched=[copy[torch.from_numpy(wrong)] for copy in copies[3:]])
    return results._replace(healthy_norm=copies[2] if extras else None)
