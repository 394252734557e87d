"""Say what the positions of the wrong outputs have in common, and which others the unit computed.

A chip cuts a matmul's output into tiles, and one unit computes the same element of each tile that
its core gets. So one faulty unit leaves rows and columns that repeat with the tile's sides as their
periods. A fault on a wire or in storage leaves rows or columns of neighbours instead.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stuckat.detect.screening.vectors import Indices

_FEWEST_FOR_A_PATTERN = 5  # Fewer random positions often share a period by chance.
_FEWEST_UNITS = 16  # A lattice that holds more than one output in this many is not one unit's.


@dataclass(frozen=True, slots=True, kw_only=True)
class Pattern:
    """What the positions of some wrong outputs have in common.

    Attributes:
        kind: A phrase, such as "one element of each tile".
        positions: How many different positions it rests on.
        row_period: Every wrong row is `row` plus a multiple of this. It is 0 if all are one row,
            and 1 if the rows have no period. The tile's height divides it.
        row: The wrong rows' remainder, or the one wrong row.
        column_period: The same for columns.
        column: The same for columns.
        neighbours: Whether two wrong outputs of one matmul are adjacent, in a row or in a column.
    """

    kind: str
    positions: int
    row_period: int
    row: int
    column_period: int
    column: int
    neighbours: bool

    def __str__(self) -> str:
        sides = ("row", self.row, self.row_period), ("column", self.column, self.column_period)
        facts = [
            f"{name}s {first} + {period}n" if period else f"{name} {first}"
            for name, first, period in sides
            if period != 1
        ]
        return f"{self.kind} ({', '.join(facts)})" if facts else self.kind


def has_neighbours(positions: Indices) -> bool:
    """Tell whether any two of these (matrix, row, column) positions are adjacent."""
    present = set(map(tuple, positions.tolist()))
    return any(
        (matrix, row + 1, column) in present or (matrix, row, column + 1) in present
        for matrix, row, column in present
    )


def _kind(row_period: int, column_period: int, *, neighbours: bool) -> str:
    if row_period != 1 and column_period != 1:
        return "one element of each tile"
    if row_period != 1:
        return "one row of each tile" if row_period else "one row"
    if column_period != 1:
        return "one column of each tile" if column_period else "one column"
    return "patches of neighbours" if neighbours else "scattered"


def pattern_of(windows: Sequence[Indices]) -> Pattern:
    """Summarise the wrong positions of some windows, each given as (outputs, 3) and not empty."""
    positions = np.unique(np.concatenate(windows)[:, 1:], axis=0)
    row, column = positions[0].tolist()
    row_period, column_period = np.gcd.reduce(positions - positions[0], axis=0).tolist()
    neighbours = any(map(has_neighbours, windows))
    if len(positions) >= _FEWEST_FOR_A_PATTERN:
        kind = _kind(row_period, column_period, neighbours=neighbours)
    else:
        kind = "one position" if len(positions) == 1 else "too few to show a pattern"
    return Pattern(
        kind=kind,
        positions=len(positions),
        row_period=row_period,
        row=row % row_period if row_period else row,
        column_period=column_period,
        column=column % column_period if column_period else column,
        neighbours=neighbours,
    )


def _lattice_basis(differences: Indices) -> tuple[int, int, int]:
    """Find `(down, shift, across)` such that the differences generate a lattice with that basis.

    The basis vectors are `(down, shift)` and `(0, across)`. This is Euclid's algorithm on the rows,
    which gives the Hermite normal form.
    """
    down = shift = across = 0
    for rows, columns in differences.tolist():
        other = rows, columns
        while other[0]:
            times = down // other[0]
            (down, shift), other = other, (down - times * other[0], shift - times * other[1])
        across = math.gcd(across, other[1])
        shift = shift % across if across else shift
    return (down, shift, across) if down >= 0 else (-down, -shift, across)


def on_the_same_unit(wrong: Indices, rows: range, columns: range) -> Indices:
    """List the positions of a window that the unit which computed `wrong` must have computed too.

    If tiles are dealt to the cores in turn, one unit's positions form a lattice. So any sum of the
    differences between its wrong positions leads to another of its positions.

    Args:
        wrong: The (row, column) of wrong outputs in one matrix, from matmuls of one shape.
        rows: The window's rows within that matrix.
        columns: Its columns.

    Returns:
        Each position's row and column within the window. There are none if the wrong outputs lie
        too close together to be one unit's.
    """
    down, shift, across = _lattice_basis(wrong - wrong[0])
    if 0 < down * across < _FEWEST_UNITS or across == 1 or (down, shift) == (1, 0):
        return np.zeros((0, 2), np.int64)
    to_row, to_column = np.array(rows) - wrong[0, 0], np.array(columns) - wrong[0, 1]
    (lattice_rows,) = np.nonzero((to_row % down if down else to_row) == 0)
    offsets = to_column - shift * (to_row[lattice_rows, np.newaxis] // max(down, 1))
    found = np.argwhere((offsets % across if across else offsets) == 0)
    return np.stack([lattice_rows[found[:, 0]], found[:, 1]], axis=1)
