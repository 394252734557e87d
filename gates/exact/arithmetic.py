"""A fault-free unit's arithmetic, done by the CPU's own instructions in place of gates.

That is many times as fast as the gates, and has two uses. If it gives exactly the bits of the
gates, it supplies the fault-free sums. If it only comes near, as for a user's unit, it still
supplies the guesses that `speculation.py` then checks on the gates.

`Arithmetic` is the interface. `Fused` implements it for fused multiply-adds, and `tensor_core.py`
for tensor cores. Everything here emits code into a kernel. A sum is always held as an FP32 bit
pattern, even if the unit's own format is narrower.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Protocol

from stuckat.core.formats import Format
from stuckat.gates.exact.tiling import SIDE
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.vectors import Vector, VectorVariable, transposed

Fields = Sequence[Vector]  # some numbers of an operand, in the form that `Arithmetic.add` takes
Factors = tuple[Fields, Fields]  # numbers from A, and as many from B

INF, SIGN = 0x7F800000, 0x80000000  # FP32 bit patterns
_NAN = 0x7FC00000  # the only NaN that the built-in fused multiply-adds produce


class Arithmetic(Protocol):
    """How a fault-free unit adds one step's products to a sum.

    Attributes:
        formats: The formats of A and of B.
        products: How many products a step adds.
        result: The format of the sums.
        fields: How many vectors `decode` returns.
        together: How many of one sum's products `add` can take side by side in a vector.
        uses_fpu: Whether `add` uses the CPU's floating-point unit, which may be set to flush
            subnormal numbers to zero.
    """

    fields: ClassVar[int]
    uses_fpu: ClassVar[bool]

    @property
    def formats(self) -> tuple[Format, Format]: ...

    @property
    def products(self) -> int: ...

    @property
    def result(self) -> Format: ...

    @property
    def together(self) -> int: ...

    def __hash__(self) -> int:
        """Let equal arithmetics share their compiled kernels."""

    def decode(self, patterns: Vector, side: int) -> Fields:
        """Prepare bit patterns of A (side 0) or of B (side 1) for `add`."""

    def add(self, flow: Flow, factors: Sequence[Factors], sums: Vector) -> Vector:
        """Add one step's products to some sums.

        Either each entry of `factors` holds one product for each sum, or there is only one sum and
        each entry holds `together` of its products.
        """

    def rounded(self, singles: Vector) -> Vector:
        """Round FP32 numbers to the precision of the unit's sums. It is used only for guesses."""

    def finished(self, sums: Vector) -> Vector:
        """Give each NaN among the last step's sums the bits that the gates give it."""


def _power_of_two(exponent: int) -> int:
    return (exponent + 127) << 23


def as_singles(patterns: Vector, fmt: Format) -> Vector:
    """Convert bit patterns of a format to FP32."""
    if fmt.exp_bits == 8:
        return patterns << 32 - fmt.width
    top = (1 << fmt.width - 1) - 1
    magnitude = patterns & top
    moved = magnitude << 23 - fmt.man_bits
    subnormal = magnitude.to_single().times_single(_power_of_two(1 - fmt.bias - fmt.man_bits))
    finite = (magnitude < 1 << fmt.man_bits).choose(subnormal, moved + _power_of_two(-fmt.bias))
    if fmt.has_inf:
        single = (magnitude < top >> fmt.man_bits << fmt.man_bits).choose(finite, moved | INF)
    else:
        single = (magnitude < top).choose(finite, _NAN)
    return single | patterns << 32 - fmt.width & SIGN


def as_patterns(singles: Vector, fmt: Format) -> Vector:
    """Undo `as_singles`. A number beyond the format's range gives Inf, or NaN if it has no Inf."""
    if fmt.exp_bits == 8:
        return singles.shifted_right(32 - fmt.width)
    top, magnitude = (1 << fmt.width - 1) - 1, singles & 0x7FFFFFFF
    normal = magnitude - _power_of_two(-fmt.bias) >> 23 - fmt.man_bits
    if fmt.has_inf:
        inf = top >> fmt.man_bits << fmt.man_bits
        normal = singles.is_nan_single().choose(normal & top | inf, normal.minimum(inf))
    # FP32 numbers near this power of two lie as far apart as the format's subnormals do. So adding
    # it leaves a subnormal's pattern in the low bits.
    subnormal = magnitude.plus_single(_power_of_two(24 - fmt.bias - fmt.man_bits)) & top
    pattern = (magnitude < _power_of_two(1 - fmt.bias)).choose(subnormal, normal.minimum(top))
    return pattern | (singles & SIGN).shifted_right(32 - fmt.width)


@dataclass(frozen=True, slots=True)
class Fused:
    """Adds the products in turn by FP32 fused multiply-adds, and then rounds to the sums' format.

    This is exactly IEEE 754's fused multiply-add if a step has one product and the sums are FP32.
    """

    formats: tuple[Format, Format]
    result: Format
    products: int = 1

    fields: ClassVar[int] = 1
    uses_fpu: ClassVar[bool] = True
    together: ClassVar[int] = 1

    def decode(self, patterns: Vector, side: int) -> Fields:
        return [as_singles(patterns, self.formats[side])]

    def add(self, flow: Flow, factors: Sequence[Factors], sums: Vector) -> Vector:
        for (a,), (b,) in factors:
            sums = sums.plus_product_single(a, b)
        return self.rounded(sums)

    def rounded(self, singles: Vector) -> Vector:
        if self.result.name == "fp32":
            return singles
        # Adding a number whose last place is the format's rounds the lower places away.
        exponent = (singles & INF).maximum(_power_of_two(1 - self.result.bias))
        large = exponent + ((23 - self.result.man_bits << 23) + (1 << 22))
        return singles.plus_single(large).minus_single(large)

    def finished(self, sums: Vector) -> Vector:
        return sums.is_nan_single().choose(_NAN, sums)


def keeps_subnormals() -> bool:
    """Tell whether the CPU keeps subnormal numbers, as the netlists do.

    After `torch.set_flush_denormal(True)` it does not, and the gates must be run instead.
    """
    smallest = 5e-324
    return smallest + smallest > 0


def each_task(
    flow: Flow, counter: Array, tasks: Value, *, needs_subnormals: bool
) -> AbstractContextManager[Value]:
    """Share tasks among threads, as `Flow.each_shared` does.

    Each thread has its own setting for subnormal numbers, and a worker that was started while they
    were flushed goes on flushing them. With `needs_subnormals`, such a thread takes no tasks. The
    calling thread must have passed `keeps_subnormals`, so that one thread is sure to take them.
    """
    if needs_subnormals:
        # The compiler must not know this subnormal, or it would do the addition itself.
        tiny = Vector.of(tasks) & 0xFF | 1
        is_kept = tiny.plus_single(tiny).equals(tiny + tiny).any()
        counter = counter.either(is_kept, flow.variable(tasks))
    return flow.each_shared(counter, tasks)


def sum_block(
    flow: Flow,
    arithmetic: Arithmetic,
    operands: tuple[Array, Array],
    stride: Value,
    steps: Value,
    sums: Array,
) -> None:
    """Emit code that sums the dot products of a block: 8 rows of A with 8 rows of B transposed.

    Args:
        flow: The kernel that is being written.
        arithmetic: How to add. Its sums must be FP32, and its products 1 or a multiple of 8.
        operands: The first of the block's rows in each operand. Rows are padded to 8 numbers.
        stride: The distance between rows, in numbers.
        steps: The steps in a dot product.
        sums: Receives the (8, 8) bit patterns.
    """
    products, fields = arithmetic.products, range(arithmetic.fields)
    depth = max(products, SIDE)  # the numbers of each row that are decoded at a time
    size, steps_at_once = SIDE * depth, depth // products
    # A step of one product is so short that the CPU needs several independent sums to stay busy.
    rows_at_once = SIDE if products == 1 else 1
    # For each field, `left` is (rows, depth) and `right` is (depth, rows).
    left, right = (flow.buffer(len(fields) * size, bits=32) for _ in operands)
    totals, (a, b) = flow.buffer(SIDE * SIDE, bits=32), operands
    Vector.of(flow.word(0)).repeated(SIDE * SIDE).store(totals)
    with flow.each((steps + steps_at_once - 1) // steps_at_once) as part:
        with flow.each(depth // SIDE) as group:
            k = part * depth + group * SIDE
            columns = transposed([Vector.load(b + (stride * i + k), SIDE) for i in range(SIDE)])
            for i, column in enumerate(columns):
                row_fields = arithmetic.decode(Vector.load(a + (stride * i + k), SIDE), 0)
                for field, vector in enumerate(row_fields):
                    vector.store(left + (group * SIDE + (field * size + i * depth)))
                for field, vector in enumerate(arithmetic.decode(column, 1)):
                    vector.store(right + ((group * SIDE + i) * SIDE + field * size))

        def factors(row: Value, k: Value) -> Factors:
            ours, theirs = left + (row * depth + k), right + k * SIDE
            return (
                [Vector.load(ours + field * size, 1).repeated(SIDE) for field in fields],
                [Vector.load(theirs + field * size, SIDE) for field in fields],
            )

        with flow.each(SIDE // rows_at_once) as first:
            rows = [first * rows_at_once + offset for offset in range(rows_at_once)]
            running = [VectorVariable(flow, Vector.load(totals + row * SIDE, SIDE)) for row in rows]
            count = (steps - part * steps_at_once).at_most(steps_at_once) if products == 1 else 1
            with flow.each(count) as step:
                for row, total in zip(rows, running, strict=True):
                    terms = [factors(row, step * products + k) for k in range(products)]
                    total.value = arithmetic.add(flow, terms, total.value)
            for row, total in zip(rows, running, strict=True):
                total.value.store(totals + row * SIDE)
    arithmetic.finished(Vector.load(totals, SIDE * SIDE)).store(sums)
