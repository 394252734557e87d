"""Stuck-at faults that make a systolic element carry part of its total into the next tile.

An *element* is one multiply-add of a systolic array, and its *total* is the sum in its accumulator.
The array computes a matmul's output one rectangle (a *tile*) at a time. A healthy element discards
its total when the control bit `first` is 1, so all tiles can be computed independently.

Under some faults, each tile instead starts from what the tile before it left. `between_tiles` finds
out whether a fault is of that kind, or of the related kind that goes on adding after the control
bit `valid` falls. `carried_sums` then computes the tiles in order. `tiling.py` defines the cells,
blocks and lanes by which it addresses the sums.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stuckat.gates.exact.gateless import Singles
from stuckat.gates.exact.logic import FALSE, TRUE, Logic
from stuckat.gates.exact.systolic.parts import Element, ElementNets
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist

_LANES = SIDE * SIDE  # the lanes (dot products) in a block
# `carried_sums` computes all tiles once for each starting value, for at most this many values. A
# 32-bit total whose carried bits only go from 0 to 1 takes at most 33 values. If a fault gives
# more, nearly every tile has a new starting value, and computing all tiles from each would be
# wasted work.
_MOST_STATES = 33


class BetweenTiles(NamedTuple):
    """What a fault makes an element do between tiles."""

    bits: int  # a mask of the total's bits that the next tile may depend on; 0 for most faults
    never_restarts: bool  # the element is healthy, except that it ignores `first`
    adds_while_idle: bool  # the total depends on operands that are not valid


def between_tiles(netlist: Netlist, nets: ElementNets, fault: Fault) -> BetweenTiles:
    """Find what a fault does between the tiles of the element whose flip-flops are `nets`.

    The element's gates are evaluated symbolically, with constant control bits and with unknown
    operands and total. After constants are folded, the unknowns that remain are those that the next
    total may depend on.
    """
    logic = Logic(len(nets.total) + len(nets.operands))
    literals = range(2, 2 * logic.first, 2)
    old_total, operands = literals[: len(nets.total)], literals[len(nets.total) :]
    element = Element(netlist, nets)

    def step(total: Sequence[int], valid: int, first: int, *, faulty: bool = True) -> list[int]:
        """Return the total after one cycle with these control bits, as literals of `logic`."""
        inputs = [*operands, *total, valid, first]
        return element.step(logic, inputs, fault if faulty else None, lambda _: fault.stuck_at)

    idled = step(old_total, FALSE, FALSE)
    adds_while_idle = any(2 * node in operands for node in logic.needed(idled))
    restarted = step(idled, TRUE, TRUE)
    # Bit `i` of the old total is input node `i + 1`.
    bits = sum(1 << node - 1 for node in logic.needed(restarted) if node <= len(old_total))
    never_restarts = bool(bits) and all(
        step(old_total, valid, first) == step(old_total, valid, FALSE, faulty=False)
        for valid, first in ((TRUE, TRUE), (TRUE, FALSE), (FALSE, FALSE))
    )
    return BetweenTiles(bits, never_restarts, adds_while_idle)


def carried_sums(
    from_zero: Singles,
    before: Singles,
    bits: int,
    tiling: Tiling,
    run: Callable[[Indices, Singles], Singles],
) -> Singles:
    """Compute the (tiles, rows, columns) sums of a core that runs its tiles one after another.

    The gates are fast only on many tiles at once. Most faults carry a single bit, so a tile has
    only two possible starting values. All tiles are computed from each value, and each tile then
    takes the result for the value that the tile before it left. If there are too many values, or
    the fault affects several elements, the tiles are computed one at a time.

    Args:
        from_zero: The (tiles, rows, columns) sums if every tile started from zero.
        before: The (rows, columns) totals before the first tile.
        bits: A mask of the bits of a sum that the next tile depends on.
        tiling: The core's tiles.
        run: Takes blocks and a starting value for each of their lanes, and returns the lanes' sums
            through the faulty gates.
    """
    if not (before & bits).any() and not (from_zero[:-1] & bits).any():
        return from_zero

    def all_tiles_from(start: int) -> Singles:
        starts = np.full(len(tiling.blocks) * _LANES, start, np.uint32)
        return run(tiling.blocks, starts)[tiling.lanes]

    def one_tile_from(starts: Singles, lanes: Indices) -> Singles:
        # Cells beyond the matrix's edge may share a lane and yet need different starting values,
        # so each cell gets its own copy of its block.
        sums = run(tiling.blocks[lanes.ravel() // _LANES], starts.repeat(_LANES))
        return sums.reshape(-1, _LANES)[np.arange(lanes.size), lanes.ravel() % _LANES]

    sums, by_start = from_zero.copy(), {0: from_zero}
    for tile in range(len(sums)):
        left = sums[tile - 1] if tile else before
        if left.size == 1:
            start = left.item() & bits
            if start not in by_start and len(by_start) < _MOST_STATES:
                by_start[start] = all_tiles_from(start)
            if start in by_start:
                sums.flat[tile] = by_start[start].item(tile)
                continue
        sums[tile].flat = one_tile_from(left.ravel() & np.uint32(bits), tiling.lanes[tile])
    return sums
