"""The number formats, and conversion between their bit patterns and values.

The ports of a hardware unit carry bit patterns. Fault simulation encodes its input values as
patterns, and decodes a faulty result to measure its error. The ml_dtypes package can convert too,
and the tests compare with it, but it takes over a second to import.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import unknown_name_error

# If a unit's sums are in FP8 as well as its operands, the operands are scaled to about this root
# mean square, which leaves room for the sums.
FP8_SUM_RMS = 0.5


@dataclass(frozen=True, slots=True)
class Format:
    """A binary floating-point format, laid out as | sign | exponent | mantissa |.

    Attributes:
        name: Its key in `FORMATS`, such as "bf16".
        exp_bits: The width of the exponent field.
        man_bits: The width of the mantissa field, without the hidden bit.
        has_inf: Whether the top exponent stands for Inf and NaN, as in IEEE 754. E4M3 uses it for
            finite numbers instead, and keeps one mantissa for NaN.
    """

    name: str
    exp_bits: int
    man_bits: int
    has_inf: bool = True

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
        """The largest finite value."""
        ulp = 2.0**-self.man_bits
        if self.has_inf:
            return (2 - ulp) * 2.0**self.bias
        return (2 - 2 * ulp) * 2.0 ** (self.bias + 1)

    def field(self, bit: int) -> str:
        """Name the field that holds a bit, counting from the least significant."""
        if bit < self.man_bits:
            return "mantissa"
        return "sign" if bit == self.width - 1 else "exponent"

    @property
    def _top_exponent(self) -> int:
        """The bit pattern whose exponent field is all ones, and whose other bits are zero."""
        return ((1 << self.exp_bits) - 1) << self.man_bits

    def decode(self, patterns: NDArray[np.unsignedinteger[Any]]) -> NDArray[np.float64]:
        """Give the exact value of each bit pattern."""
        if self.width < 32:
            return _value_table(self).take(patterns.astype(np.int64))
        with np.errstate(invalid="ignore"):  # NumPy warns when it widens a signalling NaN.
            return patterns.astype(np.uint32).view(np.float32).astype(np.float64)

    def encode(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """Cast values to this format, and give their bit patterns.

        The cast goes through FP32, and rounds to nearest even. A finite value beyond the range
        becomes the largest number of its sign. In FP8 so does Inf, as in NVIDIA's `satfinite` cast;
        the wider formats keep Inf. NaN stays NaN.
        """
        if self.width == 8:
            values = np.clip(values, -self.largest, self.largest)
        return self.encode_keeping_inf(values)

    def encode_keeping_inf(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """Do as `encode`, but give Inf its own pattern in FP8 too. E4M3 has none, and gives NaN.

        Use this where Inf is meant as a unit's operand or result, and is not the overflow of a
        cast.
        """
        magnitude = np.fmin(np.abs(values), self.largest).astype(np.float32)
        # The mantissa keeps its hidden bit, and is added to an exponent field that is one too low.
        # That sum is right for subnormals too, and when rounding carries into the exponent.
        exponent = np.frexp(np.maximum(magnitude, np.float32(self.smallest_normal)))[1] - 1
        mantissa = np.rint(np.ldexp(magnitude, self.man_bits - exponent)).astype(np.int32)
        patterns = (((exponent + self.bias - 1) << self.man_bits) + mantissa).astype(np.uint64)
        nan_mantissa = 1 << (self.man_bits - 1) if self.has_inf else (1 << self.man_bits) - 1
        patterns[np.isinf(values)] = self._top_exponent | (0 if self.has_inf else nan_mantissa)
        patterns[np.isnan(values)] = self._top_exponent | nan_mantissa
        sign_bits = np.signbit(values) * np.uint64(1 << (self.width - 1))
        signed: NDArray[np.uint64] = patterns | sign_bits
        return signed


@functools.cache
def _value_table(fmt: Format) -> NDArray[np.float64]:
    """Give the value of every bit pattern of a format, indexed by the pattern."""
    exponent, mantissa = np.divmod(np.arange(1 << (fmt.width - 1)), 1 << fmt.man_bits)
    hidden = np.where(exponent > 0, 1 << fmt.man_bits, 0)
    magnitudes = np.ldexp(hidden + mantissa, np.maximum(exponent, 1) - fmt.bias - fmt.man_bits)
    magnitudes[magnitudes > fmt.largest] = np.nan
    if fmt.has_inf:
        magnitudes[fmt._top_exponent] = np.inf
    return np.concatenate([magnitudes, -magnitudes])


FORMATS = {
    fmt.name: fmt
    for fmt in (
        Format("fp32", 8, 23),
        Format("fp16", 5, 10),
        Format("bf16", 8, 7),
        Format("e4m3", 4, 3, has_inf=False),
        Format("e5m2", 5, 2),
    )
}


@dataclass(frozen=True, slots=True)
class IntegerFormat:
    """An integer format: two's complement, or unsigned.

    Attributes:
        name: "intN" or "uintN".
        width: N, the number of bits.
        signed: Whether the top bit is a sign.
        smallest_normal: The smallest positive value. The name matches `Format.smallest_normal`.
    """

    name: str
    width: int
    signed: bool
    smallest_normal: float = 1.0

    def field(self, bit: int) -> str:
        """Give "sign" for the sign bit, and "" for any other. Bit 0 is the least significant."""
        return "sign" if self.signed and bit == self.width - 1 else ""

    def decode(self, patterns: NDArray[np.uint64]) -> NDArray[np.longdouble]:
        """Give each pattern's value, in a type that on x86 holds 64 bits exactly."""
        unused_bits = 64 - self.width
        left_aligned = patterns << np.uint64(unused_bits)
        # Shifting back down extends the sign, if the type has one.
        words = left_aligned.view(np.int64) if self.signed else left_aligned
        return (words >> unused_bits).astype(np.longdouble)


def number_format(name: str) -> Format | IntegerFormat:
    """Look up a floating-point format, or `intN` or `uintN` for N up to 64."""
    if (match := re.fullmatch(r"(u?)int([1-9][0-9]?)", name)) and int(match[2]) <= 64:
        return IntegerFormat(name, int(match[2]), signed=not match[1])
    if name not in FORMATS:
        raise unknown_name_error(
            "number format", name, [*FORMATS, "int1 to int64", "uint1 to uint64"]
        )
    return FORMATS[name]
