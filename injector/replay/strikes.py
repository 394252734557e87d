"""Draws what one strike of a transient fault does to a matrix, in replay.

A strike is a single operation of the unit. It corrupts at most one result in an FMA or a tensor
core, and at most one tile's worth in a systolic array. It is often masked, and corrupts none.
"""

import numpy as np

from stuckat.core.seeds import choose, uniform_list
from stuckat.gates.exact.tiling import Indices
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import UnitRecord

TILE_SIDE = 16


def strike_tile(record: UnitRecord) -> tuple[int, int]:
    """Return the rows and the columns of results that one strike in a unit can reach.

    A systolic array is taken to be as large as a tile, as it is for a permanent fault.
    """
    grid = record.info["grid_rows"], record.info["grid_columns"]
    if record.info["family"] == "systolic":
        return max(grid[0], TILE_SIDE), max(grid[1], TILE_SIDE)
    return grid


def _strikes_with_wrong_results(signature: Signature) -> int:
    if signature["strikes_wrong"] is not None:
        return int(signature["strikes_wrong"])
    # Without a clock a strike is one vector, which has at least one wrong result if it has any.
    return int(min(signature["wrong"], signature["strikes_seen"] - signature["corrected"]))


def struck_cells(signature: Signature, seed: int, purpose: str) -> Indices:
    """Draw the (2, count) cells of `strike_tile` that a strike corrupts, as its signature says.

    A strike makes results wrong as often as the simulated ones did. It then corrupts a whole number
    of the cells of the shape, chosen so that each is wrong in the share `density` of all strikes.
    """
    tile = strike_tile(record_of(signature))
    cells = np.argwhere(np.outer(*map(Span.cover, spans_of(signature), tile)))
    chance = max(
        _strikes_with_wrong_results(signature) / signature["strikes"], signature["density"]
    )
    draw, rounding = uniform_list(seed, f"{purpose} masking", 2)
    count = int(signature["density"] * len(cells) / chance + rounding) if draw < chance else 0
    return cells[choose(seed, f"{purpose} cells", len(cells), count)].T
