"""Draws what one strike of a transient fault does to a matrix, in replay.

A strike is a single operation of the unit. It corrupts at most one result in an FMA or a tensor
core, and at most one tile's worth in a systolic array. It is often masked, and corrupts none.
"""

import numpy as np

from stuckat.core.seeds import choose, uniform_list
from stuckat.gates.exact.tiling import Indices
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of


def grid_of(signature: Signature) -> tuple[int, int]:
    """Return the rows and the columns of results that a signature's unit has."""
    info = record_of(signature).info
    return info["grid_rows"], info["grid_columns"]


def struck_cells(signature: Signature, seed: int, purpose: str) -> Indices:
    """Draw the (2, count) cells of the unit's grid that one strike corrupts, as its signature says.

    A strike is seen with the signature's `activation`. It then corrupts a whole number of the cells
    of the shape, chosen so that each is wrong in the share `density` of all strikes.
    """
    cells = np.argwhere(np.outer(*map(Span.cover, spans_of(signature), grid_of(signature))))
    chance = max(signature["activation"], signature["density"])
    is_seen, rounding = uniform_list(seed, f"{purpose} masking", 2)
    count = int(signature["density"] * len(cells) / chance + rounding) if is_seen < chance else 0
    return cells[choose(seed, f"{purpose} cells", len(cells), count)].T
