"""The usual software fault models, to compare signatures with."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from stuckat.core.errors import OptionError


@dataclass(frozen=True, slots=True)
class BitFlip:
    """One bit flips, drawn uniformly from the tensor's own format, or from `bits` (0 is lowest).

    It hits one element of a tile, unless `density` gives a share of them.
    """

    bits: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.bits is None:
            return
        bits = list(self.bits) if isinstance(self.bits, list | tuple | range) else []
        if not bits or not all(
            isinstance(bit, numbers.Integral) and bit in range(64) for bit in bits
        ):
            raise OptionError(f"bits must list bit numbers from 0 to 63, not {self.bits!r}")
        object.__setattr__(self, "bits", tuple(sorted({int(bit) for bit in bits})))

    def __str__(self) -> str:
        return "bit_flip" + (f"({','.join(map(str, self.bits))})" if self.bits else "")


@dataclass(frozen=True, slots=True)
class GradientBias:
    """`size` is added to every element of the parameters' gradients, in each backward pass."""

    size: float

    def __post_init__(self) -> None:
        if not isinstance(self.size, numbers.Real) or not math.isfinite(self.size):
            raise OptionError(f"size must be a finite number, not {self.size!r}")
        object.__setattr__(self, "size", float(self.size))

    def __str__(self) -> str:
        return f"gradient_bias({self.size!r})"
