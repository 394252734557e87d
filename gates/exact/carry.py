"""Faults that let a systolic element's accumulator carry something from one tile into the next.

A healthy element forgets its total when `first` comes, so its tiles can be computed side by side.
Under these faults each tile must start from what the one before it left. Their relatives make the
element go on adding after `valid` has fallen.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stuckat.gates.exact.fused import Singles
from stuckat.gates.exact.logic import FALSE, TRUE, Logic
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.netlist.faults import STEM, Fault
from stuckat.gates.netlist.graph import Netlist

_LANES = SIDE * SIDE  # of a block
# Bits that can only rise take a total through at most 33 states. One that takes more has a new
# state in nearly every tile, and then it is wasteful to compute later tiles from each.
_MOST_STATES = 33


class ElementNets(NamedTuple):
    """The flip-flops that an element's next total is computed from."""

    operands: Sequence[int]
    total: Sequence[int]
    valid: int
    first: int


class Carry(NamedTuple):
    bits: int  # a mask of the total's bits that the next tile may depend on; 0 for most faults
    never_restarts: bool  # the element is healthy, except that it ignores `first`
    adds_while_idle: bool  # the total depends on operands that are not valid


def carry_of(netlist: Netlist, nets: ElementNets, fault: Fault) -> Carry:
    """Find what a tile's start leaves of the total, by folding the control bits into the gates."""
    logic = Logic(len(nets.total) + len(nets.operands))
    literals = range(2, 2 * logic.first, 2)
    old_total, operands = literals[: len(nets.total)], literals[len(nets.total) :]
    inputs = [*nets.operands, *nets.total, nets.valid, nets.first]
    outputs = [netlist.fanin[net][0] for net in nets.total]
    order = depth_first(netlist, outputs, inputs)

    def step(total: Sequence[int], valid: int, first: int, *, faulty: bool = True) -> list[int]:
        values = dict(zip(inputs, [*operands, *total, valid, first], strict=True))
        site = fault.gate if faulty else None
        if site in values:
            values[fault.gate] = fault.stuck_at
        for gate in order:
            pins = [values[pin] for pin in netlist.fanin[gate]]
            if gate == site and fault.pin == STEM:
                values[gate] = fault.stuck_at
                continue
            if gate == site:
                pins[fault.pin] = fault.stuck_at
            values[gate] = logic.gate(netlist.kinds[gate], pins)
        return [values[net] for net in outputs]

    idled = step(old_total, FALSE, FALSE)
    adds_while_idle = any(2 * node in operands for node in logic.needed(idled))
    restarted = step(idled, TRUE, TRUE)
    bits = sum(1 << node - 1 for node in logic.needed(restarted) if node <= len(old_total))
    never_restarts = bool(bits) and all(
        step(old_total, valid, first) == step(old_total, valid, FALSE, faulty=False)
        for valid, first in ((TRUE, TRUE), (TRUE, FALSE), (FALSE, FALSE))
    )
    return Carry(bits, never_restarts, adds_while_idle)


def carried_sums(
    from_zero: Singles, bits: int, tiling: Tiling, run: Callable[[Indices, Singles], Singles]
) -> Singles:
    """Give the (tiles, rows, columns) sums of a core that computes its tiles one after another.

    The gates are only fast on many tiles at once. Most faults carry one bit, and so have two
    states: all tiles are computed from each, and each tile then takes the result that is its own.

    Args:
        from_zero: The sums in that shape, if every tile started from zero.
        bits: The bits of a sum that the next tile depends on.
        tiling: The tiles.
        run: Sums some blocks in the faulty gates, from a start for each of their lanes.
    """
    if not (from_zero[:-1] & bits).any():
        return from_zero

    def all_tiles_from(start: int) -> Singles:
        starts = np.full(len(tiling.blocks) * _LANES, start, np.uint32)
        return run(tiling.blocks, starts)[tiling.cells]

    def one_tile_from(starts: Singles, cells: Indices) -> Singles:
        # Cells beyond the matrix's edge share lanes but not starts, so each gets its own block.
        sums = run(tiling.blocks[cells.ravel() // _LANES], starts.repeat(_LANES))
        return sums.reshape(-1, _LANES)[np.arange(cells.size), cells.ravel() % _LANES]

    sums, by_start = from_zero.copy(), {0: from_zero}
    for tile in range(1, len(sums)):
        if sums[tile].size == 1:
            start = sums.item(tile - 1) & bits
            if start not in by_start and len(by_start) < _MOST_STATES:
                by_start[start] = all_tiles_from(start)
            if start in by_start:
                sums.flat[tile] = by_start[start].item(tile)
                continue
        sums[tile].flat = one_tile_from(sums[tile - 1].ravel() & bits, tiling.cells[tile])
    return sums
