"""Which outputs of a batch of matmuls some units of one core compute, and their order in lanes."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, tiles_in

Indices = NDArray[np.int64]

SIDE = 8  # a block is SIDE lines of A by SIDE lines of B: the 64 lanes of one word


class Cells(NamedTuple):
    """Units of one core: those in both these rows and these columns. A row of -1 is absent."""

    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Tiling:
    """Lines are A's rows and B's columns.

    A kernel takes each operand's `lines` in groups of SIDE, with lines of zeros after them, and
    gives (blocks, SIDE, SIDE) sums.
    """

    lines: tuple[Indices, Indices]  # (2, lines): each one's batch, and its number within that
    blocks: Indices  # (blocks, 2): a group of A's lines, and one of B's, both in `padded_lines`
    cells: Indices  # (tiles, rows, columns): where each cell's sum is among the kernel's
    inside: NDArray[np.bool_]  # the same shape: the cell is within the matrix
    sums: Indices  # `cells[inside]`
    elements: Indices  # (3, outputs): the batch, row and column of each of those

    def padded_lines(self, operand: int) -> int:
        return (len(self.lines[operand][0]) // SIDE + 1) * SIDE


def core_of(
    chip: Chip, shape: tuple[int, int, int], batch: Indices, row: Indices, column: Indices
) -> Indices:
    """Give the core that computes each of some outputs."""
    _, down, across = tiles_in(chip, shape)
    return ((batch * down + row // chip.rows) * across + column // chip.cols) % chip.cores


def _ranked(own: Indices, other: Indices) -> tuple[Indices, Indices]:
    """Order the distinct lines so that those with the same partners are neighbours, which fills
    the blocks. Give them, and each pair's place among them; a line of -1 comes after all."""
    lines, first, inverse = np.unique(own, return_index=True, return_inverse=True)
    order = np.lexsort((lines, other[first], lines < 0))
    return lines[order][: np.count_nonzero(lines >= 0)], order.argsort()[inverse]


@functools.lru_cache(maxsize=128)
def tiling_of(chip: Chip, core: int, cells: Cells, shape: tuple[int, int, int]) -> Tiling:
    """`shape` is the output's: (batch, m, n)."""
    (_, m, n), grid = shape, tiles_in(chip, shape)
    # NumPy 2.4 unravels wrongly past 8,192 indices if their last axis has length 1.
    tiles = np.unravel_index(np.arange(core, np.prod(grid), chip.cores), grid)
    batch, down, across = (each.reshape(-1, 1, 1) for each in tiles)
    offsets = np.array(cells.rows).reshape(-1, 1)
    row = np.where(offsets < 0, m, down * chip.rows + offsets)
    batch, row, column = np.broadcast_arrays(batch, row, across * chip.cols + cells.columns)
    a = np.where(row < m, batch * m + row, -1).ravel()
    b = np.where(column < n, batch * n + column, -1).ravel()
    (a_lines, a_at), (b_lines, b_at) = _ranked(a, b), _ranked(b, a)
    groups = len(b_lines) // SIDE + 1
    blocks, block = np.unique(a_at // SIDE * groups + b_at // SIDE, return_inverse=True)
    inside = (row < m) & (column < n)
    places = ((block * SIDE + a_at % SIDE) * SIDE + b_at % SIDE).reshape(inside.shape)
    return Tiling(
        lines=(np.array(np.divmod(a_lines, m)), np.array(np.divmod(b_lines, n))),
        blocks=np.column_stack(np.divmod(blocks, groups)),
        cells=places,
        inside=inside,
        sums=places[inside],
        elements=np.stack([batch[inside], row[inside], column[inside]]),
    )
