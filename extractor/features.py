"""A program that turns one result's flipped bits into the planes that a signature counts."""

import functools
from collections.abc import Sequence

import numpy as np

from stuckat.core.formats import Format
from stuckat.gates.bits import Words
from stuckat.gates.machine import AND, AND_NOT, ONE, OR, XOR, Machine, Step, as_program


class Features:
    """Each plane marks the vectors whose result is wrong in one way. The slices index them.

    `wrong`: at all; `zeroed`, `nans`, `infs`: became that, when the right result was not;
    `rises`, `falls`: by bit; `multiplicity`: in exactly 1, 2, ... bits; `by_row`: in each grid row.
    """

    wrong, zeroed, nans, infs = range(4)

    def __init__(self, fmt: Format, grid_rows: int) -> None:
        width = fmt.width
        self.rises, self.falls, self.multiplicity = (
            slice(4 + part * width, 4 + (part + 1) * width) for part in range(3)
        )
        self.by_row = slice(self.multiplicity.stop, self.multiplicity.stop + grid_rows)
        self.count = self.by_row.stop

        # Rows: | flips | golden | the row port's bits | the program's own |
        self._width, self._row_bits = width, grid_rows.bit_length() - 1
        self._steps: list[Step] = []
        self._used = 2 * width + self._row_bits
        flips, golden = range(width), range(width, 2 * width)
        faulty = [self._step(flip, bit, XOR) for flip, bit in zip(flips, golden, strict=True)]
        wrong = self._fold(flips, OR)
        became = zip(self._classify(fmt, faulty), self._classify(fmt, golden), strict=True)
        self._outputs = [
            wrong,
            *(self._step(now, before, AND_NOT) for now, before in became),
            *(self._step(flip, bit, AND_NOT) for flip, bit in zip(flips, golden, strict=True)),
            *(self._step(flip, bit, AND) for flip, bit in zip(flips, golden, strict=True)),
            *self._decode(self._add_up(flips), wrong)[1 : width + 1],
            *self._decode(range(2 * width, 2 * width + self._row_bits), wrong),
        ]
        self._program = as_program(self._steps)

    def _step(self, left: int, right: int, truth: int) -> int:
        self._steps.append((self._used, left, right, truth))
        self._used += 1
        return self._used - 1

    def _fold(self, rows: Sequence[int], truth: int) -> int:
        return functools.reduce(lambda left, right: self._step(left, right, truth), rows)

    def _classify(self, fmt: Format, bits: Sequence[int]) -> tuple[int, int, int]:
        """Give the rows that mark zeros, NaNs and infinities."""
        mantissa, exponent = bits[: fmt.man_bits], bits[fmt.man_bits : -1]
        some, top = self._fold(mantissa, OR), self._fold(exponent, AND)
        zero = self._step(some, self._fold(exponent, OR), OR ^ ONE)
        if fmt.has_inf:
            return zero, self._step(top, some, AND), self._step(top, some, AND_NOT)
        return zero, self._step(top, self._fold(mantissa, AND), AND), self._step(top, top, XOR)

    def _add_up(self, bits: Sequence[int]) -> list[int]:
        """Count the set bits, in binary, with a tree of adders."""
        digits, column = [], list(bits)
        while column:
            carries = []
            while len(column) > 1:
                one, two, *column = column
                total, carry = self._step(one, two, XOR), self._step(one, two, AND)
                if column:
                    three = column.pop(0)
                    carry = self._step(carry, self._step(total, three, AND), OR)
                    total = self._step(total, three, XOR)
                column.append(total)
                carries.append(carry)
            digits.append(column[0])
            column = carries
        return digits

    def _decode(self, digits: Sequence[int], where: int) -> list[int]:
        """Give, for each value of a binary number, the row that marks it within `where`."""
        rows = [where]
        for digit in digits:
            rows = [self._step(row, digit, truth) for truth in (AND_NOT, AND) for row in rows]
        return rows

    def machine(self) -> Machine:
        """Build a machine that takes (groups, width, WORDS) flips, after `load`."""
        return Machine(self._program, self._used, self._outputs)

    def load(self, machine: Machine, golden: Words, row_port: Words) -> None:
        loaded = np.concatenate([golden, row_port])
        machine.memory[self._width : self._width + len(loaded)] = loaded
