"""Screening vectors, and the results that a matmul gives for them.

A vector is the pair of operands of one dot product, and `Vectors` holds a set of them as bit
patterns. `Arithmetic` describes the number formats of a unit, which is a hardware design such as
`fma_bf16`. It converts the sums that `circuits.py` simulates into the results that a device would
return. Every other screening module uses these two.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import FORMATS, Format

Patterns = NDArray[np.uint32]  # Numbers as the bit patterns of some format.
Values = NDArray[np.float64]  # Numbers as their values.
Marks = NDArray[np.bool_]  # A mask.
Indices = NDArray[np.int64]

ROTATION_ROWS = 4  # Up to this many vectors take turns in neighbouring rows of one matmul.

_FP8_SUM_BITS = 13  # An H100 keeps little more than this many bits of an FP8 sum.


@dataclass(frozen=True, slots=True, kw_only=True)
class Vectors:
    """A set of dot products, each of one row of A and one column of B.

    Most vectors fill a whole matmul, so that every position computes the same dot product. A few
    form a *rotation*: they share `b`, and take turns in neighbouring rows.

    Attributes:
        a: The left operands, of shape (vectors, length).
        b: The right operands, of the same shape.
        below: Which vectors share a matmul, of shape (vectors, ROTATION_ROWS). While a row computes
            vector `v`, the row that is `d` below it computes `below[v, d % ROTATION_ROWS]`.
    """

    a: Patterns
    b: Patterns
    below: Indices

    def __len__(self) -> int:
        return len(self.a)

    @classmethod
    def independent(cls, a: Patterns, b: Patterns) -> Self:
        """Make vectors from the rows of `a` and `b`, each of which fills a whole matmul."""
        return cls(
            a=a, b=b, below=np.arange(len(a)).repeat(ROTATION_ROWS).reshape(-1, ROTATION_ROWS)
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join several sets into one, and keep their rotations."""
        starts = np.cumsum([0, *map(len, parts)])
        return cls(
            a=np.vstack([part.a for part in parts]),
            b=np.vstack([part.b for part in parts]),
            below=np.vstack(
                [part.below + start for part, start in zip(parts, starts, strict=False)]
            ),
        )

    def take(self, indices: Indices) -> Self:
        """Return the vectors at these indices, as independent ones outside any rotation."""
        return self.independent(self.a[indices], self.b[indices])


def differ(left: NDArray[np.floating[Any]], right: NDArray[np.floating[Any]]) -> Marks:
    """Mark where two arrays differ.

    All NaNs count as equal, and so do +0 and -0, because healthy kernels do not agree on them.
    """
    marks: Marks = (left != right) & ~(np.isnan(left) & np.isnan(right))
    return marks


@dataclass(frozen=True, slots=True)
class Arithmetic:
    """A unit's number formats, and how its sums appear in a matmul's result.

    Attributes:
        operand: The format of both operands.
        accumulator: The format of the running sum, which is often wider than the result.
        products: How many products the unit adds to the sum in one step.
    """

    operand: Format
    accumulator: Format
    products: int

    @property
    def result(self) -> Format:
        """The format of the matmul's result: the operands' own, or BF16 for FP8, as in training."""
        return self.operand if self.operand.width > 8 else FORMATS["bf16"]

    @property
    def length(self) -> int:
        """The number of products in a vector.

        It is a whole number of the unit's steps, and a multiple of 16, which CUDA needs for FP8.
        """
        multiple = math.lcm(self.products, 16)
        return math.ceil(max(32, 4 * self.products) / multiple) * multiple

    @property
    def guaranteed_bits(self) -> int:
        """How many significant bits of a sum this unit, and any healthy kernel, is sure to keep."""
        return min(self.accumulator.man_bits + 1, _FP8_SUM_BITS if self.operand.width == 8 else 24)

    def rounded(self, values: Values) -> Values:
        """Round values through FP32 to the result's format, to nearest even. Overflow gives Inf."""
        with np.errstate(over="ignore", invalid="ignore"):
            singles = values.astype(np.float32)
            if self.result.name == "fp16":
                return singles.astype(np.float16).astype(np.float64)
            if self.result.name == "bf16":
                bits = singles.view(np.uint32)
                near = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
                singles = np.where(np.isnan(singles), singles, near)
            return singles.astype(np.float64)

    def as_result(self, sums: Patterns) -> Values:
        """Convert the unit's sums to the results that a chip made of this unit would return."""
        return self.rounded(self.accumulator.decode(sums))

    def on_device(self, faulty: Patterns, healthy: Patterns, usual: Values) -> Values:
        """Predict the results at a faulty position of a device, as `inject(mode="exact")` would.

        Where the fault leaves the sum unchanged, the device's own result stands. Elsewhere, a unit
        with an FP32 accumulator gives its faulty sum, and a narrower one adds its error to the
        device's result. If `usual` is this unit's own result, either rule gives the faulty unit's
        result.

        Args:
            faulty: The unit's sums with the fault, of shape (vectors,) or (faults, vectors).
            healthy: Its sums without a fault, of shape (vectors,).
            usual: The results at the device's healthy positions, of shape (vectors,).
        """
        faulty_values, healthy_values = (
            self.accumulator.decode(faulty),
            self.accumulator.decode(healthy),
        )
        changed = (faulty != healthy) & ~(np.isnan(faulty_values) & np.isnan(healthy_values))
        if self.accumulator.name != "fp32":
            with np.errstate(invalid="ignore"):
                error = faulty_values - healthy_values
                faulty_values = np.where(np.isfinite(error), usual + error, faulty_values)
        return np.where(changed, self.rounded(faulty_values), usual)

    def shown(self, faulty: Patterns, healthy: Patterns, usual: Values) -> Marks:
        """Mark the (faults, vectors) for which the fault shows in a matmul's result.

        The arguments are those of `on_device`. The faulty result must differ from the healthy one
        on a chip made of this unit. The result that `on_device` predicts must also differ from the
        kernel's `usual` one. The second test alone would blame the fault for any difference between
        the kernel's rounding and the unit's.
        """
        marks: Marks = faulty != healthy
        # Most sums are unchanged, so only the others are decoded.
        changed, vectors = faulty[marks], marks.nonzero()[1]
        wrong_on_unit = differ(self.as_result(changed), self.as_result(healthy)[vectors])
        on_device = self.on_device(changed, healthy[vectors], usual[vectors])
        marks[marks.copy()] = wrong_on_unit & differ(on_device, usual[vectors])
        return marks

    def in_order(self, vectors: Vectors) -> Values:
        """Return a typical kernel's result for every vector, summing from first to last in FP32."""
        sums = np.zeros(len(vectors), np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            for products in (self.operand.decode(vectors.a) * self.operand.decode(vectors.b)).T:
                sums = (sums + products).astype(np.float32)
        return self.rounded(sums.astype(np.float64))

    def known(self, vectors: Vectors, healthy: Patterns) -> Marks:
        """Mark the vectors with a known result: every healthy kernel must agree with this unit.

        That holds if nothing is rounded in any order of summation, and nothing is subnormal, since
        a kernel may flush subnormals. Nothing is rounded if all the products are multiples of one
        power of two, the quantum, and the sum of their magnitudes fits in `guaranteed_bits` bits.

        Args:
            vectors: The dot products.
            healthy: The unit's fault-free sum for each.
        """
        fmt, accumulator = self.operand, self.accumulator
        a, b = fmt.decode(vectors.a), fmt.decode(vectors.b)
        all_normal = _is_normal_or_zero(a, fmt).all(axis=1) & _is_normal_or_zero(b, fmt).all(axis=1)
        usable = np.expand_dims(all_normal, axis=1)
        products = np.where(usable, a, 0) * np.where(usable, b, 0)
        # The quantum is the value of the lowest set bit in any product.
        fractions, exponents = np.frexp(np.abs(products))
        significands = np.ldexp(fractions, 53).astype(np.int64)
        lowest_bits = np.ldexp((significands & -significands).astype(np.float64), exponents - 53)
        quantum = np.where(products == 0, np.inf, lowest_bits).min(axis=1)
        size, total = np.abs(products).sum(axis=1), products.sum(axis=1)
        known: Marks = (
            all_normal & (size < quantum * 2**self.guaranteed_bits) & (size <= accumulator.largest)
        )
        known &= (quantum >= accumulator.smallest_normal) & _is_normal_or_zero(total, self.result)
        known &= (total == self.rounded(total)) & (total == accumulator.decode(healthy))
        return known


def _is_normal_or_zero(values: Values, fmt: Format) -> Marks:
    marks: Marks = (values == 0) | np.isfinite(values) & (np.abs(values) >= fmt.smallest_normal)
    return marks
