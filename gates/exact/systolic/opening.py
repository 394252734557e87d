"""Sum a systolic element's tiles in order, under a fault that acts in only some cycles.

In the idle cycle before a tile, an element's gates still see the last tile's total. A transition
fault remembers what drove its site then, and a fault in the accumulator may let the old total
through. A tile's *opening* is that idle cycle and the first valid one. All that the old total can
do to a tile, it does there.

The gates are fast only on many tiles at once, so a tile cannot wait for the one before it. But for
nearly all faults, the opening depends on just one bit of information about the old total, its
*key*. So all tiles are summed at once, each from the healthy total of the tile before it. A tile is
summed again only if the faulty total has the other key, and that changes its opening.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stuckat.gates.exact.acting import Acting, Once, hit, marks
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.circuit import Circuit, shown_literal
from stuckat.gates.exact.dot_products import FaultyGates
from stuckat.gates.exact.gateless import Singles
from stuckat.gates.exact.logic import FALSE, TRUE, Logic
from stuckat.gates.exact.systolic.parts import Element, ElementNets
from stuckat.gates.exact.tiling import SIDE, Indices, Tiling
from stuckat.gates.netlist.faults import Fault
from stuckat.gates.netlist.graph import Netlist

Flags = NDArray[np.bool_]

_WIDTH = 32  # the bits of a total, and of each value that the circuits take and give
_LANES = SIDE * SIDE  # the lanes (dot products) in a block
# A new total may give the next tile another key in turn. After this many rounds of following that,
# or if a round has more than this share of the tiles, all the rest are summed from their other key.
_MOST_ROUNDS, _MOST_SHARE = 3, 1 / 8


@functools.lru_cache(maxsize=128)
def _own_lanes(tiling: Tiling) -> tuple[Indices, Indices]:
    """Return blocks, and (tiles, cells) lanes in them, such that no two cells share a lane.

    Cells beyond the matrix's edge may share one in a `Tiling`, but need their own starting totals.
    """
    lanes, is_repeat = tiling.lanes.flatten(), np.ones(tiling.lanes.size, bool)
    is_repeat[np.unique(lanes, return_index=True)[1]] = False
    copied, within = np.divmod(lanes[is_repeat], _LANES)
    lanes[is_repeat] = (len(tiling.blocks) + np.arange(len(copied))) * _LANES + within
    return np.vstack([tiling.blocks, tiling.blocks[copied]]), lanes.reshape(len(tiling.lanes), -1)


class Tiles(NamedTuple):
    """A core's tiles, and the faulty gates to sum them on.

    `numbers` has each tile's number for `acting`. The rest are as for `FaultyGates.sums`.
    """

    gates: FaultyGates
    tiling: Tiling
    operands: tuple[Patterns, Patterns]
    length: int
    threads: int
    acting: Acting
    numbers: Indices

    def sums(self, tiles: Indices, starts: Singles) -> Singles:
        """Sum some tiles from the totals that their cells hold before, in the shape of those."""
        blocks, lanes = _own_lanes(self.tiling)
        numbers = self.numbers[tiles].repeat(lanes.shape[1])
        job = self.operands, self.length, self.threads, starts.ravel(), self.acting, numbers
        return self.gates.faulty_sums(blocks, lanes[tiles].ravel(), *job).reshape(starts.shape)

    def opening_inputs(self, tiles: Indices) -> Singles:
        """Return each tile's first operands, and whether the fault acts in its first two cycles."""
        block, lane = np.divmod(self.tiling.lanes[tiles, 0, 0], _LANES)
        rows = self.tiling.blocks[block].T * SIDE + np.divmod(lane, SIDE)
        (a, b), inputs = self.operands, np.empty((len(tiles), 2), np.uint32)
        inputs[:, 0] = a[rows[0], 0] | b[rows[1], 0].astype(np.uint32) << 8 * a.itemsize
        # A `Duty` draws the same for a step, however many follow it.
        steps = self.gates.steps(self.length) if isinstance(self.acting, Once) else 2
        acts = marks(self.acting, self.numbers[tiles], steps)
        inputs[:, 1] = acts[:, 0] + 2 * acts[:, 1]
        return inputs


def _followed(leads_to: Flags) -> Flags:
    """Follow a chain of states from state 0, where state `s` at `t` leads to `leads_to[s, t]`.

    A step either sets the state, whatever it was, or keeps or inverts it. So a state is the XOR of
    `leads_to[0]` over the steps since the last one that set it.
    """
    from_zero, steps = leads_to[0], np.arange(leads_to.shape[1])
    last_set = np.maximum.accumulate(steps * (from_zero == leads_to[1]))
    parity = np.logical_xor.accumulate(from_zero)
    return np.append(False, parity ^ (parity ^ from_zero)[last_set])


class Opening(NamedTuple):
    """How a tile depends on the total before it, under one fault.

    Attributes:
        state: From the old total and `Tiles.opening_inputs`, computes all that the element and the
            fault's site remember after the opening.
        key: Computes a total's key, or is None if one bit is not enough.
    """

    state: Circuit
    key: Circuit | None

    def _keys(self, totals: Singles) -> Flags:
        assert self.key
        return self.key.evaluate(totals.reshape(-1, 1)).reshape(totals.shape).astype(bool)

    def _depends_on_key(self, tiles: Tiles, chosen: Indices, examples: Singles) -> Flags:
        """Tell for some tiles whether two totals lead to different openings."""
        inputs = np.empty((2, len(chosen), 3), np.uint32)
        inputs[..., 0], inputs[..., 1:] = examples[:, np.newaxis], tiles.opening_inputs(chosen)
        states = self.state.evaluate(inputs.reshape(-1, 3)).reshape(2, len(chosen), -1)
        differs: Flags = (states[0] != states[1]).any(axis=1)
        return differs

    def settle(self, tiles: Tiles, totals: Singles) -> None:
        """Turn the healthy totals after each tile into the faulty ones.

        Args:
            tiles: The tiles. Those in which the fault does not act stay healthy.
            totals: (tiles + 1, rows, columns): the totals before the first tile, and after each.
        """
        acted_in = hit(tiles.acting, tiles.numbers, tiles.gates.steps(tiles.length), tiles.threads)
        if not len(acted_in):
            return
        if not self.key or totals[0].size > 1:
            for tile in acted_in[:, np.newaxis]:
                totals[tile + 1] = tiles.sums(tile, totals[tile])
            return
        # Row 0 of `ends` has the totals if a tile starts with the key that was assumed, and row 1
        # if it starts with the other. Until a tile has been tried with that, they are the same.
        assumed, ends = totals[:, 0, 0].copy(), np.tile(totals[1:, 0, 0], (2, 1))
        ends[:, acted_in] = tiles.sums(acted_in, assumed[acted_in])
        totals[1:, 0, 0] = ends[0]
        keys = self._keys(np.stack([assumed, totals[:, 0, 0]]))
        if not (is_other := keys[0] != keys[1])[acted_in].any():
            return
        where = is_other.argmax()
        examples = np.array([assumed[where], totals[where, 0, 0]])[:: -1 if keys[0, where] else 1]
        leads_to, is_untried = np.tile(is_other[1:], (2, 1)), np.zeros(ends.shape[1], bool)
        is_untried[acted_in] = True

        def worth_summing(are_wanted: Flags) -> Indices:
            """Mark some tiles as tried, and list those whose other key changes their opening."""
            wanted = np.flatnonzero(are_wanted)
            is_untried[wanted] = False
            return wanted[self._depends_on_key(tiles, wanted, examples)] if len(wanted) else wanted

        for rounds in itertools.count():
            if not len(chosen := worth_summing(is_untried & is_other[:-1])):
                break
            if rounds >= _MOST_ROUNDS or len(chosen) > max(_MOST_SHARE * len(acted_in), SIDE):
                chosen = np.append(chosen, worth_summing(is_untried))
            ends[1, chosen] = tiles.sums(chosen, examples[1 - keys[0, chosen]])
            leads_to[1, chosen] = self._keys(ends[1, chosen]) != keys[0, chosen + 1]
            is_other = _followed(leads_to)
        totals[1:, 0, 0] = np.where(is_other[:-1], ends[1], ends[0])


def opening_of(netlist: Netlist, nets: ElementNets, fault: Fault) -> Opening | None:
    """Find how an element's tiles depend on each other under a fault, or return None if they don't.

    The opening is evaluated symbolically, so the answer holds in whichever cycles the fault acts.
    """
    assert len(nets.total) == _WIDTH >= len(nets.operands)
    logic, element = Logic(3 * _WIDTH), Element(netlist, nets)
    old_total, operands, flags = np.arange(2, 2 * logic.first, 2).reshape(3, _WIDTH).tolist()
    (acts_while_idle, acts_at_first, any_value), operands = (
        flags[:3],
        operands[: len(nets.operands)],
    )

    def step(inputs: Sequence[int], before: int | None, acts: int) -> tuple[list[int], int]:
        """Return the total after a cycle, and what the fault's site remembers of it."""
        driven = FALSE

        def shown(now: int) -> int:
            nonlocal driven
            driven = now
            return shown_literal(logic, fault.type, now if before is None else before, now, acts)

        total = element.step(logic, inputs, fault, shown)
        return total, driven if fault.model.has_memory else FALSE

    idled, idle_value = step(
        [*[FALSE] * len(operands), *old_total, FALSE, FALSE], None, acts_while_idle
    )

    def opened(before: int) -> tuple[list[int], list[int]]:
        """Return the state after the opening, and the bits of the old total that it depends on."""
        total, value = step([*operands, *idled, TRUE, TRUE], before, acts_at_first)
        state = [*total, *[value] * _WIDTH]
        return state, [2 * node for node in logic.needed(state) if node <= _WIDTH]

    state, bits = opened(idle_value)
    if not bits:
        return None
    # The key is one bit of the total, or else the value of the site in the idle cycle.
    key = bits[0] if len(bits) == 1 else None if opened(any_value)[1] else idle_value
    nodes = range(1, logic.first)
    of_key = None if key is None else Circuit(logic, nodes[:_WIDTH], [key] * _WIDTH, _WIDTH)
    return Opening(Circuit(logic, nodes, state, _WIDTH), of_key)
