"""The number formats, and conversion between their bit patterns and values.

ml_dtypes does this too, and is the tests' oracle, but it takes over a second to import.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import unknown_name

FP8_SUM_RMS = 0.5  # what FP8 operands are scaled to where their sums must fit in eight bits too


@dataclass(frozen=True, slots=True)
class Format:
    """A binary format laid out as | sign | exponent | mantissa |."""

    name: str
    exp_bits: int
    man_bits: int
    has_inf: bool = True  # E4M3 spends its top exponent on numbers, and keeps one NaN

    @property
    def width(self) -> int:
        return 1 + self.exp_bits + self.man_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exp_bits - 1)) - 1

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        last_place = 2.0**-self.man_bits
        if self.has_inf:
            return (2 - last_place) * 2.0**self.bias
        return (2 - 2 * last_place) * 2.0 ** (self.bias + 1)

    def field(self, bit: int) -> str:
        """Name the field that holds a bit, counting from the least significant."""
        if bit < self.man_bits:
            return "mantissa"
        return "sign" if bit == self.width - 1 else "exponent"

    @property
    def _top_exponent(self) -> int:
        return ((1 << self.exp_bits) - 1) << self.man_bits

    def decode(self, patterns: NDArray[np.unsignedinteger[Any]]) -> NDArray[np.float64]:
        """Give the exact value of each bit pattern."""
        if self.width < 32:
            return _values(self).take(patterns.astype(np.int64))
        with np.errstate(invalid="ignore"):  # widening a signalling NaN raises the flag
            return patterns.astype(np.uint32).view(np.float32).astype(np.float64)

    def encode(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """Cast values to this format, through FP32 and to nearest even, and give their patterns.

        A finite value beyond the range becomes the largest number of its sign. In FP8 so does Inf,
        as in NVIDIA's `satfinite` cast; the wider formats keep it. NaN stays NaN.
        """
        if self.width == 8:
            values = np.clip(values, -self.largest, self.largest)
        return self.encode_keeping_inf(values)

    def encode_keeping_inf(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """Do as `encode`, but give Inf its own pattern in FP8 too. E4M3 has none, and gives NaN.

        This is for spelling a unit's special operands and results, which no cast has touched.
        """
        size = np.fmin(np.abs(values), self.largest).astype(np.float32)
        # Counting from the subnormals' exponent, a carry out of the mantissa is what it should be.
        exponent = np.frexp(np.maximum(size, np.float32(self.smallest_normal)))[1] - 1
        mantissa = np.rint(np.ldexp(size, self.man_bits - exponent)).astype(np.int32)
        patterns = ((exponent + self.bias - 1 << self.man_bits) + mantissa).astype(np.uint64)
        quiet = 1 << self.man_bits - 1 if self.has_inf else (1 << self.man_bits) - 1
        patterns[np.isinf(values)] = self._top_exponent | (0 if self.has_inf else quiet)
        patterns[np.isnan(values)] = self._top_exponent | quiet
        signed: NDArray[np.uint64] = patterns | np.signbit(values) * np.uint64(1 << self.width - 1)
        return signed


@functools.cache
def _values(fmt: Format) -> NDArray[np.float64]:
    """Give the value of every pattern."""
    exponent, mantissa = np.divmod(np.arange(1 << fmt.width - 1), 1 << fmt.man_bits)
    hidden = np.where(exponent > 0, 1 << fmt.man_bits, 0)
    sizes = np.ldexp(hidden + mantissa, np.maximum(exponent, 1) - fmt.bias - fmt.man_bits)
    sizes[sizes > fmt.largest] = np.nan
    if fmt.has_inf:
        sizes[fmt._top_exponent] = np.inf
    return np.concatenate([sizes, -sizes])


FORMATS = {
    each.name: each
    for each in (
        Format("fp32", 8, 23),
        Format("fp16", 5, 10),
        Format("bf16", 8, 7),
        Format("e4m3", 4, 3, has_inf=False),
        Format("e5m2", 5, 2),
    )
}


@dataclass(frozen=True, slots=True)
class Integer:
    """Two's complement, or unsigned."""

    name: str
    width: int
    signed: bool
    smallest_normal: float = 1.0

    def field(self, bit: int) -> str:
        return "sign" if self.signed and bit == self.width - 1 else ""

    def decode(self, patterns: NDArray[np.uint64]) -> NDArray[np.longdouble]:
        """Give each pattern's value, in a type that on x86 holds 64 bits exactly."""
        spare = 64 - self.width
        raised = patterns << np.uint64(spare)
        return ((raised.view(np.int64) if self.signed else raised) >> spare).astype(np.longdouble)


def number_format(name: str) -> Format | Integer:
    """Look up a floating-point format, or `intN` or `uintN` for N up to 64."""
    if (found := re.fullmatch(r"(u?)int([1-9][0-9]?)", name)) and int(found[2]) <= 64:
        return Integer(name, int(found[2]), signed=not found[1])
    if name not in FORMATS:
        raise unknown_name("number format", name, [*FORMATS, "int1 to int64", "uint1 to uint64"])
    return FORMATS[name]
