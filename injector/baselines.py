"""The usual software fault models, as baselines to compare the faults of real gates with.

`inject` takes either one in place of a fault from the database. They have no gates to simulate, so
they always run in replay, the mode that writes errors directly into a tensor.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from stuckat.core.errors import OptionError


@dataclass(frozen=True, slots=True)
class BitFlip:
    """A fault that flips one random bit of a value, in the number format of the value's own tensor.

    In each step in which it is active, it corrupts one element of one tensor. To corrupt more, pass
    `density` or `spread` to `inject`.

    Args:
        bits: The bit positions to draw from, uniformly, as a list, a tuple or a range. Bit 0 is the
            lowest, so `[30]` is the top exponent bit of FP32. None means every bit of the format.
            They are stored as a sorted tuple.

    Raises:
        OptionError: If `bits` is empty, or holds anything but whole numbers from 0 to 63. A bit
            that the tensor's format lacks raises the same error later, when that tensor is
            corrupted.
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
        if not self.bits:
            return "bit_flip"
        return f"bit_flip({','.join(map(str, self.bits))})"


@dataclass(frozen=True, slots=True)
class GradientBias:
    """A fault that adds a constant to every element of the parameters' gradients.

    It acts on all the layers that `inject`'s `layer` option chooses, in every backward pass of an
    active step. So the constant is added before a loss scaler unscales the gradients.

    Args:
        size: The constant, such as 5e-5. It may be negative.

    Raises:
        OptionError: If `size` is not a finite number.
    """

    size: float

    def __post_init__(self) -> None:
        if not isinstance(self.size, numbers.Real) or not math.isfinite(self.size):
            raise OptionError(f"size must be a finite number, not {self.size!r}")
        object.__setattr__(self, "size", float(self.size))

    def __str__(self) -> str:
        return f"gradient_bias({self.size!r})"
