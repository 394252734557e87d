"""The arithmetic of a fault-free tensor core, in the CPU's integer instructions.

It gives the bits of `rtl/tensor_dot.sv`, which states the rules. In short, the products and the sum
so far are aligned to the largest exponent among them, cut to a fixed number of places, and added
exactly. The result is truncated toward zero.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from stuckat.core.formats import FORMATS, Format
from stuckat.gates.exact.arithmetic import INF, SIGN, Factors, Fields
from stuckat.gates.jit.language import Flow
from stuckat.gates.jit.vectors import Vector, VectorVariable

# A zero gets an exponent so low that its product has no part in the largest exponent. Inf and NaN
# get one so high that their product's exponent is above _FINITE, even if the other factor is zero.
_ZERO_EXPONENT, _FINITE, _SPECIAL_EXPONENT = -1000, 2000, 4000
_NAN = 0x7FFFFFFF


def _combined(
    combine: Callable[[Vector, Vector], Vector], terms: Iterable[Vector], count: int
) -> Vector:
    """Combine the terms that belong to each of `count` sums."""
    return functools.reduce(combine, terms).folded(combine, count)


@dataclass(frozen=True, slots=True)
class TensorCore:
    """A tensor core's `Arithmetic`. The attributes are the parameters of its RTL.

    Attributes:
        fmt: The operands' format.
        products: How many products a step adds.
        fraction_bits: The places that an aligned term keeps below the largest exponent.
        result_fraction_bits: The places that the result keeps below its leading one.
        least_exponent: The largest exponent counts as this if it is lower.
    """

    fmt: Format
    products: int
    fraction_bits: int
    result_fraction_bits: int
    least_exponent: int

    result: ClassVar[Format] = FORMATS["fp32"]
    fields: ClassVar[int] = 2
    uses_fpu: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # Each product is below 4, and their sum must fit in a signed 32-bit integer.
        assert 4 * self.products << self.fraction_bits <= 1 << 31

    @property
    def formats(self) -> tuple[Format, Format]:
        return self.fmt, self.fmt

    @property
    def together(self) -> int:
        return self.products

    def decode(self, patterns: Vector, side: int) -> Fields:
        """Return signed significands and unbiased exponents. A NaN's significand is 0."""
        fmt, hidden = self.fmt, 1 << self.fmt.man_bits
        top = (1 << fmt.width - 1) - 1
        magnitude = patterns & top
        exponent = (magnitude >> fmt.man_bits).maximum(1)
        significand = magnitude + hidden - (exponent << fmt.man_bits)
        inf = top + 1 - hidden
        is_special = magnitude > (inf if fmt.has_inf else top) - 1
        significand = (magnitude > (inf if fmt.has_inf else top - 1)).choose(0, significand)
        exponent = magnitude.equals(0).choose(_ZERO_EXPONENT, exponent - fmt.bias)
        if side == 0:  # This gives the products as many places as an aligned term has.
            significand <<= self.fraction_bits - 2 * fmt.man_bits
        return [
            significand.negated_where(patterns << 32 - fmt.width),
            is_special.choose(_SPECIAL_EXPONENT, exponent),
        ]

    def add(self, flow: Flow, factors: Sequence[Factors], sums: Vector) -> Vector:
        count, width = len(sums), len(factors[0][0][0])
        exponents = [a[1] + b[1] for a, b in factors]
        magnitude = sums & 0x7FFFFFFF
        biased = (magnitude >> 23).maximum(1)
        significand = magnitude + (1 << 23) - (biased << 23)
        exponent = magnitude.equals(0).choose(self.least_exponent, biased - 127)
        largest = _combined(Vector.maximum, exponents, count).maximum(exponent)
        repeated, terms = largest.repeated(width), []
        for (a, b), product_exponent in zip(factors, exponents, strict=True):
            product = a[0] * b[0]
            aligned = product.negated_where(product).shifted_right(repeated - product_exponent)
            terms.append(aligned.negated_where(product))
        addend = (significand << 8).shifted_right(largest - exponent + (31 - self.fraction_bits))
        total = self._normalised(
            _combined(operator.add, terms, count), addend.negated_where(sums), largest
        )
        result = VectorVariable(flow, total)
        with flow.when(((largest > _FINITE) | ~sums.is_finite_single()).any()):
            result.value = self._with_specials(factors, sums, total)
        return result.value

    def _normalised(self, products: Vector, addend: Vector, largest: Vector) -> Vector:
        """Add two aligned integers, and truncate their sum to an FP32 pattern."""
        # The sum may need 33 bits. Half of it has the same sign, and cannot overflow.
        signs = (products & addend) + ((products ^ addend) >> 1)
        magnitude = (products + addend).negated_where(signs)
        zeros = (magnitude | 1).leading_zeros()
        below = largest + (157 - self.fraction_bits) - zeros  # the biased exponent, less 1
        # The hidden bit adds the missing 1 to the exponent. A subnormal is shifted further.
        significand = (magnitude << zeros).shifted_right(~(below.minimum(0) - 9))
        pattern = (below.maximum(0).minimum(254) << 23) + self.rounded(significand)
        signed = pattern.minimum(INF) | signs & SIGN
        return significand.equals(0).choose(0, pattern.equals(0).choose(0, signed))

    def _with_specials(self, factors: Sequence[Factors], sums: Vector, total: Vector) -> Vector:
        """Replace the totals that have a term which is Inf or NaN.

        A NaN counts as both +Inf and -Inf. So does the product of Inf and 0, since its significand
        is 0 as well.
        """
        plus, minus = 1, 2
        flags = []
        for a, b in factors:
            product = a[0] * b[0]
            infinities = product.equals(0).choose(plus | minus, (product > 0).choose(plus, minus))
            flags.append((a[1] + b[1] > _FINITE).choose(infinities, 0))
        own = sums.is_nan_single().choose(plus | minus, (sums < 0).choose(minus, plus))
        found = _combined(operator.or_, flags, len(sums)) | sums.is_finite_single().choose(0, own)
        special = found.equals(plus).choose(INF, found.equals(minus).choose(SIGN | INF, _NAN))
        return found.equals(0).choose(total, special)

    def rounded(self, singles: Vector) -> Vector:
        return singles & -1 << 23 - self.result_fraction_bits

    def finished(self, sums: Vector) -> Vector:
        return sums
