"""A fault in the logic that selects which row of totals a systolic array shows.

The totals are healthy, so no element's gates are run. Each bit of a result depends only on the
selected row, and on the same bit of the totals in its column. So a small table holds all that the
readout can do. In its *case* `i`, the totals of row `r` are all ones if bit `r` of `i` is set, and
otherwise all zeros.
"""

import functools
from typing import Any

import numpy as np

from stuckat.core.chip import Chip, Place
from stuckat.gates.exact.acting import Acting, hit, marks
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.dot_products import Sums
from stuckat.gates.exact.gateless import Singles
from stuckat.gates.exact.logic import FORMS
from stuckat.gates.exact.multiplier import Carry
from stuckat.gates.exact.schedule import depth_first
from stuckat.gates.exact.systolic.parts import ArrayParts
from stuckat.gates.exact.systolic.unit import SystolicFault, inverted_bits, tile_numbers
from stuckat.gates.exact.tiling import Cells, Tiling
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import GATE_OUTPUT, OUTPUT_PORT, Fault

_ONES = np.uint32(0xFFFFFFFF)


def _tabulate(array: ArrayParts, fault: Fault, value: int) -> tuple[Singles, Singles]:
    """Run the readout in every case, with the fault's site held at `value`.

    Returns:
        The (selected row, case, column) results, and the (selected row, case, 1) value that drives
        the site, repeated in all 32 bits.
    """
    netlist, (rows, columns) = array.netlist, array.netlist.grid
    row, case = np.indices((rows, 1 << rows), np.uint8)
    values: dict[int, Any] = {
        net: case >> its_row & 1 for net, (its_row, _) in array.totals.items()
    }
    values |= {
        net: row >> bit & 1
        for port in netlist.ports_with("row")
        for bit, net in enumerate(port.nets)
    }
    driven = np.zeros_like(row)

    def seen(gate: int, pin: int, net: int) -> Any:
        if fault[:2] not in ((gate, pin), (net, GATE_OUTPUT)):
            return values[net]
        driven[:] = values[net]
        return np.full_like(row, value)

    for gate in depth_first(netlist, netlist.output_nets, array.sources):
        is_xor, invert_pins, invert_result = FORMS[netlist.kinds[gate]]
        pins = (seen(gate, pin, net) ^ invert_pins for pin, net in enumerate(netlist.fanin[gate]))
        combine, identity = (
            np.bitwise_xor if is_xor else np.bitwise_and,
            np.full_like(row, 1 - is_xor),
        )
        values[gate] = functools.reduce(combine, pins, identity) ^ invert_result
    bits = np.stack(
        [seen(bit, OUTPUT_PORT, net) for bit, net in enumerate(netlist.output_nets)], -1
    )
    results = np.packbits(bits, axis=-1, bitorder="little").view(np.uint32)
    return results.reshape(rows, 1 << rows, columns), driven[..., np.newaxis] * _ONES


class _Lookup:
    """Looks up every bit of some totals in a (selected row, case, column) table."""

    def __init__(self, table: Singles) -> None:
        cases = np.arange(table.shape[1])
        # Only the rows whose totals make a difference are kept.
        self._rows = [
            row
            for row in range(len(table))
            if not np.array_equal(table, table[:, cases ^ 1 << row])
        ]
        self._table = table[:, cases & ~sum(1 << row for row in self._rows) == 0]

    def __call__(self, totals: Singles) -> Singles:
        """Return what each selected row gives, for some (groups, rows, columns) totals.

        This is a tree of multiplexers. Each row's total selects between pairs of cases, which
        halves their number until one is left. The result may need broadcasting to all the groups.
        """
        columns = np.arange(totals.shape[-1]) % self._table.shape[-1]
        cases = list(self._table[np.newaxis, ..., columns].transpose(2, 0, 1, 3))
        for total in (totals[:, row, np.newaxis] for row in self._rows):
            pairs = zip(cases[::2], cases[1::2], strict=True)
            cases = [low ^ (low ^ high) & total for low, high in pairs]
        results: Singles = cases[0]
        return results


class ReadoutFault(SystolicFault):
    """A fault in the readout, or in the port that selects its row.

    If the netlist's array has `n` rows, a taller array on the chip is read in groups of `n` rows.
    Each group's first row is selected after its last.
    """

    def __init__(self, array: ArrayParts, fault: Fault) -> None:
        super().__init__(array, fault)
        shows = FAULT_TYPES[fault.type].shows
        forced = {row[now] for row in shows for now in (0, 1) if row[now] != now}
        tables, driven = zip(*(_tabulate(array, fault, value) for value in forced), strict=True)
        self._driven, (self._group_size, cases, _) = _Lookup(driven[0]), tables[0].shape
        selected = np.arange(cases) >> np.arange(self._group_size)[:, np.newaxis] & 1
        healthy = selected[..., np.newaxis].astype(np.uint32) * _ONES
        # These are the bits that change if the site takes a value that the fault can force.
        errors = functools.reduce(np.bitwise_or, (table ^ healthy for table in tables))
        wrong = errors.any(axis=1)
        # These are the rows and columns of the netlist's array that can be read wrongly.
        self._rows = np.flatnonzero(wrong.any(axis=1))
        self._columns = np.flatnonzero(wrong.any(axis=0))
        self._errors = _Lookup(errors if len(self._columns) != 1 else errors[..., self._columns])

    def cells(self, chip: Chip, place: Place) -> Cells:
        _, row, column = place
        rows = range(-(-chip.rows // self._group_size) * self._group_size)
        if len(self._rows) <= 1:
            # Take one group of rows, shifted so that the row that is read wrongly is at `place`.
            top = row - int(self._rows.sum())
            rows = range(top, top + self._group_size)
        columns = range(chip.cols) if len(self._columns) > 1 else [column]
        return Cells(tuple(row if 0 <= row < chip.rows else -1 for row in rows), tuple(columns))

    def _cycles(self, tiling: Tiling, length: int) -> int:
        return int(tiling.lanes.shape[1])

    def _errors_in(self, tiles: Singles) -> Singles:
        """Mark the bits of some tiles' totals that are read wrongly if the fault acts."""
        totals = tiles.reshape(-1, self._group_size, tiles.shape[-1])
        errors, fault_type = self._errors(totals), FAULT_TYPES[self._fault.type]
        if fault_type.has_memory:
            # If the site depends on the totals, it serves only one bit. The lookup is right for
            # that bit, and the others have no errors.
            now = self._driven(totals)
            errors = errors & inverted_bits(fault_type, np.roll(now, 1, axis=1), now)
        return np.broadcast_to(errors, totals.shape).reshape(tiles.shape)

    def sums(
        self,
        tiling: Tiling,
        operands: tuple[Patterns, Patterns],
        length: int,
        threads: int,
        carry: Carry | None = None,
        acting: Acting = None,
    ) -> Sums:
        healthy = self._healthy_sums(tiling, operands, length, threads)[tiling.lanes]
        if acting is None:
            faulty = healthy ^ self._errors_in(healthy)
        else:
            faulty, cycles = healthy.copy(), self._cycles(tiling, length)
            numbers = tile_numbers(tiling, carry, acting)
            if len(tiles := hit(acting, numbers, cycles, threads)):
                acts = marks(acting, numbers[tiles], cycles)[..., np.newaxis]
                faulty[tiles] ^= self._errors_in(healthy[tiles]) * acts
        return np.array([faulty[tiling.inside], healthy[tiling.inside]])
