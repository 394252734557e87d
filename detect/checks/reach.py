"""Choose the shapes of the probe's matmuls, so that they reach every unit of an unknown chip.

A chip cuts a matmul's output into tiles, and deals them to its cores in turn (see `core/chip.py`).
We know only a limit on its number of units. An output with four times that many elements, and at
least a tile's height, gives every core at least two tiles of full height.

That leaves the tiles at the right edge, which may be too narrow to use all of a core's columns. If
a row has `t` tiles, a core gets nothing but those only when `t` divides the number of cores. So
after one main shape, we add wider ones until no chip has that bad luck with all of them.
"""

import functools
import math

import numpy as np

Shape = tuple[int, int]  # the rows and columns of a matmul's output

_MAX_TILE_SIDE = 1024  # as in `Chip`
_OUTPUTS_PER_UNIT = 4
_MIN_HEIGHT = 64  # In a flatter matmul, the operands would cost more than the output.
_ALIGNMENT = 16  # A GPU uses its fastest kernels only for rows that are aligned.
# The probe's columns repeat after 11. It checks a width that is a multiple of this more quickly.
COLUMN_PERIOD = 11 * _ALIGNMENT


@functools.cache
def shapes_that_reach(units: int) -> tuple[Shape, ...]:
    """Return shapes that together use every unit of any chip of up to `units` units.

    If `units` and the width of a chip's tiles are powers of two, the first shape is enough.
    """
    longest_side = min(_MAX_TILE_SIDE, units)
    tile_widths = np.arange(1, longest_side + 1)
    # For each width of tile: a chip has been missed only if its cores are a multiple of this.
    unlucky_cores = np.ones(longest_side, np.int64)
    shapes: list[Shape] = []
    tallest_missed, least_width = longest_side, 0
    while tallest_missed:
        height = max(tallest_missed, _MIN_HEIGHT)
        width = max(math.ceil(_OUTPUTS_PER_UNIT * units / height), least_width)
        width += -width % (COLUMN_PERIOD if shapes else _ALIGNMENT)
        shapes.append((height, width))
        least_width = width + longest_side  # This changes `t` for every width of tile.
        unlucky_cores = np.lcm(unlucky_cores, -(-width // tile_widths))
        unlucky_cores[(width % tile_widths == 0) | (unlucky_cores > units)] = units + 1
        tallest_missed = int((units // (unlucky_cores * tile_widths)).max())
    return tuple(shapes)
