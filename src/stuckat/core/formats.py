"""The number formats, and conversion between their bit patterns and values."""

import re
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import unknown_name


@dataclass(frozen=True, slots=True)
class Format:
    """A binary format laid out as | sign | exponent | mantissa |."""

    name: str
    exp_bits: int
    man_bits: int
    dtype: np.dtype[Any]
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

    def decode(self, patterns: NDArray[np.uint64]) -> NDArray[np.float64]:
        """Give the exact value of each bit pattern."""
        with np.errstate(invalid="ignore"):  # widening a signalling NaN raises the flag
            return patterns.astype(f"u{self.dtype.itemsize}").view(self.dtype).astype(np.float64)

    def encode(self, values: NDArray[np.float64]) -> NDArray[np.uint64]:
        """Round values to the format, through FP32. Finite ones saturate at its largest number."""
        bounded = np.where(np.isinf(values), values, values.clip(-self.largest, self.largest))
        with np.errstate(invalid="ignore"):  # E4M3 turns Inf into NaN
            rounded = bounded.astype(np.float32).astype(self.dtype)
        return rounded.view(f"u{self.dtype.itemsize}").astype(np.uint64)


FORMATS = {
    each.name: each
    for each in (
        Format("fp32", 8, 23, np.dtype(np.float32)),
        Format("fp16", 5, 10, np.dtype(np.float16)),
        Format("bf16", 8, 7, np.dtype(ml_dtypes.bfloat16)),
        Format("e4m3", 4, 3, np.dtype(ml_dtypes.float8_e4m3fn), has_inf=False),
        Format("e5m2", 5, 2, np.dtype(ml_dtypes.float8_e5m2)),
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
