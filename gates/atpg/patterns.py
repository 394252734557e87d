"""Cheap vectors to try before the solver: random ones, and mutations of useful ones.

Uniform bits never make a long word all zeros, or two exponents equal, and most hard faults of a
datapath need such things. So the inputs are divided into *fields*: the sign, exponent and fraction
of each number, and the other ports. A field is then set, cleared or copied as a whole.

All vectors are made as planes (see `detection.py`), with a separate random choice in every lane.
"""

import math

import numpy as np

from stuckat.core.formats import Format, number_format
from stuckat.core.seeds import random_words
from stuckat.gates.atpg.detection import WORDS
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import Words

_POOL_ROWS = 1 << 12  # spare rows of random planes, among which each draw starts anywhere
_SPARSEST = 10  # the rarest event has the chance 2 ** -_SPARSEST
_FIELD_BITS = 16  # a wide port without a format is divided into fields of this size
# The widths of a significand for which `product_corners` factorises. The solver does that itself
# for narrower ones, and trial division is too slow for wider ones.
_FACTORISED_BITS = range(16, 27)
_CORNER_POWERS = 8  # how many of the greatest powers of two it takes


def product_corners(netlist: Netlist) -> list[dict[int, int]]:
    """List fractions for a multiplier's operands whose product is a power of two, plus or minus 1.

    Only such a product tests the lowest bits of a sticky bit's logic. To find one, the solver would
    have to factorise it, which takes it minutes for FP32.

    Returns:
        For each pair of fractions, the value of each of their input bits.
    """
    operands = [port for role in "ab" for port in netlist.ports_with(role)[:1] if port.format]
    formats = [number_format(str(port.format)) for port in operands]
    if len(formats) < 2 or formats[0] != formats[1] or not isinstance(formats[0], Format):
        return []
    if (bits := formats[0].man_bits + 1) not in _FACTORISED_BITS:
        return []
    corners = []
    for power in range(2 * bits, 2 * bits - _CORNER_POWERS, -1):
        for product in (2**power - 1, 2**power + 1):
            factors = np.arange((product >> bits) + 1 | 1, math.isqrt(product) + 1, 2)
            for factor in factors[product % factors == 0][:1].tolist():
                corner: dict[int, int] = {}
                for port, number in zip(operands, (factor, product // factor), strict=True):
                    significand = number << bits - number.bit_length()
                    corner |= {port.nets[bit]: significand >> bit & 1 for bit in range(bits - 1)}
                corners.append(corner)
    return corners


class Patterns:
    """An endless, seeded source of vectors for one netlist.

    Args:
        netlist: The netlist, whose ports and formats define the fields.
        seed: Chooses the vectors.

    Attributes:
        netlist: The netlist.
        fields: For each input bit, the first bit of its field.
    """

    def __init__(self, netlist: Netlist, seed: int) -> None:
        self._seed, self._width = seed, netlist.input_bits
        self.netlist, self._drawn = netlist, 0
        self._spare: list[int] = []
        # `_number` is like `fields`, for whole numbers and ports. The bits in one place of like
        # numbers, such as bit 3 of every BF16 operand, have the same `_place`.
        self._number, self.fields, self._place = np.zeros((3, self._width), np.int64)
        for port in netlist.inputs:
            for bit, net in enumerate(port.nets):
                self._number[net] = port.nets[0]
                self.fields[net] = net - bit % _FIELD_BITS
                self._place[net] = net
        firsts: dict[str | None, int] = {}
        for port in netlist.operands:
            form, start = number_format(str(port.format)), port.nets[0]
            fraction = form.man_bits if isinstance(form, Format) else 0
            for bit, net in enumerate(port.nets):
                self._number[net] = start
                self.fields[net] = start + max(
                    low for low in (0, fraction, port.width - 1) if low <= bit
                )
                self._place[net] = firsts.setdefault(port.format, start) + bit
        # Entry `k` holds planes whose bits are set with the chance 2 ** -(k + 1).
        rows = self._width + _POOL_ROWS
        uniform = random_words(seed, "atpg planes", _SPARSEST * rows * WORDS)
        self._pool: Words = np.bitwise_and.accumulate(uniform.reshape(_SPARSEST, rows, WORDS))

    def below(self, limit: int) -> int:
        """Draw a whole number in `range(limit)`."""
        if not self._spare:
            self._spare = random_words(self._seed, "atpg choices", 256, self._drawn).tolist()
            self._drawn += 256
        return self._spare.pop() % limit

    def _sparse(self, rarity: int) -> Words:
        """Draw a plane for each input, whose bits are set with the chance 2 ** -rarity."""
        first, second = self.below(_POOL_ROWS), self.below(_POOL_ROWS)
        planes: Words
        if rarity == 1:
            planes = self._pool[0, first:][: self._width] ^ self._pool[1, second:][: self._width]
            return planes
        half = min(rarity // 2, _SPARSEST)
        rest = min(rarity - half, _SPARSEST)
        planes = self._pool[half - 1, first:][: self._width]
        return planes & self._pool[rest - 1, second:][: self._width]

    def uniform(self) -> Words:
        """Draw vectors in which every bit is 0 or 1 with equal chance."""
        return self._sparse(1)

    def biased(self) -> Words:
        """Draw vectors with like numbers, and with fields that are nearly all zeros or all ones."""
        planes = self.uniform()
        if self.below(2):
            planes ^= (planes ^ planes[self._place]) & ~self._sparse(1 + self.below(4))[self.fields]
        for groups in (self.fields, self._number):
            chosen = self._sparse(1 + self.below(3))[groups]
            chosen = ~chosen if self.below(2) else chosen
            level = self._sparse(1 + self.below(4))[groups]
            planes ^= (planes ^ level ^ self._sparse(2 + self.below(7))) & chosen
        return planes

    def mutated(self, planes: Words) -> Words:
        """Change a few bits, fields or numbers of each vector."""
        few = max(1, self._width.bit_length() - 1 - self.below(4))
        planes = planes ^ self._sparse(few)
        style = self.below(6)
        if style < 2:
            return planes
        groups = self.fields if self.below(3) else self._number
        chosen = self._sparse(max(1, few - 1 - self.below(3)))[groups]
        if style == 2:
            replacement = self.uniform()
        elif style == 3:
            replacement = planes[self._place]
        else:
            replacement = self._sparse(1 + self.below(3))[groups]
        return planes ^ (planes ^ replacement) & chosen

    def mixed(self, planes: Words, others: Words) -> Words:
        """Replace some bits or fields of each vector with those of another vector."""
        chosen = self._sparse(1 + self.below(4))
        if self.below(2):
            chosen = chosen[self.fields]
        return planes ^ (planes ^ others) & chosen
