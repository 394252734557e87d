"""Find which outputs of a matmul a faulty unit computes, and arrange them for the kernels.

A chip cuts a matmul's output into tiles, and deals them to its cores in turn. Within a core, each
*cell* of the grid computes one element of every tile. A fault affects some cells of one core, so
only those cells' outputs need to be simulated.

Each output is the dot product of two *operand rows*: a row of A, and a row of B transposed. The
kernels in `chains.py` and `gateless.py` work on *blocks* of 8 rows of A by 8 rows of B transposed,
and each of a block's 64 dot products is called a *lane*. A `Tiling` lists the operand rows that are
needed, the blocks that cover the outputs, and the lane in which each output is then found.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.core.chip import Chip, count_tiles

Indices = NDArray[np.int64]

SIDE = 8  # a block takes this many rows from each operand


class Cells(NamedTuple):
    """The cells of one core that lie in any of `rows` and in any of `columns`.

    A row of -1 is a placeholder outside the grid, whose operands are zeros.
    """

    rows: tuple[int, ...]
    columns: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Tiling:
    """The operand rows, blocks and lanes for the outputs of some cells.

    A kernel takes each operand's rows in the order of `operand_rows`, followed by rows of zeros,
    and counts them off in groups of SIDE. It returns (blocks, SIDE, SIDE) sums, and a lane is an
    index into those sums once they are flattened.

    Attributes:
        operand_rows: For A and for B, a (2, needed rows) array. For each needed row, entry 0 says
            which matrix of the batch it is in, and entry 1 says which row of that matrix it is.
        blocks: (blocks, 2): each block's group of rows from A, and its group from B.
        lanes: (tiles, rows, columns): the lane of each cell's sum, in each of the core's tiles.
        inside: In the same shape, whether the cell lies within the matrix's edges.
        output_lanes: (outputs,): the lanes of the cells within the edges, `lanes[inside]`.
        elements: (3, outputs): the batch, row and column of each of those outputs.
    """

    operand_rows: tuple[Indices, Indices]
    blocks: Indices
    lanes: Indices
    inside: NDArray[np.bool_]
    output_lanes: Indices
    elements: Indices

    def padded_rows(self, operand: int) -> int:
        """Count the rows that a kernel takes of A (operand 0) or of B (operand 1).

        They fill whole groups, and end in at least one row of zeros for cells outside the matrix.
        """
        return (len(self.operand_rows[operand][0]) // SIDE + 1) * SIDE


def _order_rows(rows: Indices, partners: Indices) -> tuple[Indices, Indices]:
    """Order one operand's rows so that the blocks have few unused lanes.

    Rows become neighbours if they are multiplied by the same rows of the other operand.

    Args:
        rows: For each cell of each tile, its row of this operand, or -1 if it has none.
        partners: For each cell of each tile, its row of the other operand, or -1.

    Returns:
        The distinct rows in order, and each cell's index among them. A cell with no row gets the
        index just past the last one.
    """
    distinct, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
    order = np.lexsort((distinct, partners[first], distinct < 0))
    return distinct[order][: np.count_nonzero(distinct >= 0)], order.argsort()[inverse]


@functools.lru_cache(maxsize=128)
def tiling_of(chip: Chip, core: int, cells: Cells, shape: tuple[int, int, int]) -> Tiling:
    """Lay out the outputs that `cells` compute, in all tiles of one core of `chip`.

    `shape` is the whole output's, (batch, m, n).
    """
    (_, m, n), grid = shape, count_tiles(chip, shape)
    # Unravel first and reshape afterwards. NumPy 2.4 unravels more than 8,192 indices wrongly if
    # their last axis has length 1.
    tiles = np.unravel_index(np.arange(core, np.prod(grid), chip.cores), grid)
    batch, down, across = (indices.reshape(-1, 1, 1) for indices in tiles)
    offsets = np.array(cells.rows).reshape(-1, 1)
    row = np.where(offsets < 0, m, down * chip.rows + offsets)
    batch, row, column = np.broadcast_arrays(batch, row, across * chip.cols + cells.columns)
    a = np.where(row < m, batch * m + row, -1).ravel()
    b = np.where(column < n, batch * n + column, -1).ravel()
    (a_rows, a_index), (b_rows, b_index) = _order_rows(a, b), _order_rows(b, a)
    groups = len(b_rows) // SIDE + 1
    blocks, block = np.unique(a_index // SIDE * groups + b_index // SIDE, return_inverse=True)
    inside = (row < m) & (column < n)
    lanes = ((block * SIDE + a_index % SIDE) * SIDE + b_index % SIDE).reshape(inside.shape)
    return Tiling(
        operand_rows=(np.array(np.divmod(a_rows, m)), np.array(np.divmod(b_rows, n))),
        blocks=np.column_stack(np.divmod(blocks, groups)),
        lanes=lanes,
        inside=inside,
        output_lanes=lanes[inside],
        elements=np.stack([batch[inside], row[inside], column[inside]]),
    )
