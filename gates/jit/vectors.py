"""SIMD vectors of 32-bit numbers within a kernel.

The rest of the kernel language (`language.py`) computes on unsigned 64-bit words. Exact mode also
adds up products on the CPU's own arithmetic units, for which it needs signed 32-bit integers and
FP32 numbers. A `Vector` holds either. Its operators treat the elements as integers, and the methods
whose names end in `single` treat the same bits as FP32 numbers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from stuckat.gates.jit.language import WORD, Array, Flow, Value

_INT32, _SINGLE = ir.IntType(32), ir.FloatType()

Elements: TypeAlias = "Vector | int"  # a Python integer stands for that value in every element


def _on_integers(instruction: str) -> Callable[["Vector", Elements], "Vector"]:
    def apply(left: "Vector", right: Elements) -> "Vector":
        operation = getattr(left.code, instruction)
        return Vector(left.code, operation(left._integers(), left._like(right)._integers()))

    return apply


def _on_singles(instruction: str) -> Callable[["Vector", Elements], "Vector"]:
    def apply(left: "Vector", right: Elements) -> "Vector":
        operation = getattr(left.code, instruction)
        return Vector(left.code, operation(left._singles(), left._like(right)._singles()))

    return apply


def _comparison(sign: str) -> Callable[["Vector", Elements], "Vector"]:
    def apply(left: "Vector", right: Elements) -> "Vector":
        other = left._like(right)._integers()
        return Vector(left.code, left.code.icmp_signed(sign, left._integers(), other))

    return apply


@dataclass(frozen=True, eq=False)
class Vector:
    """A vector of 32-bit numbers or of conditions, whose values are known when the kernel runs.

    Integer arithmetic wraps around. Comparisons and `>>` are signed.

    Attributes:
        code: The builder that receives the kernel's instructions.
        ir: The LLVM value.
    """

    code: ir.IRBuilder
    ir: ir.Value

    __add__ = _on_integers("add")
    __sub__ = _on_integers("sub")
    __mul__ = _on_integers("mul")
    __and__ = _on_integers("and_")
    __or__ = _on_integers("or_")
    __xor__ = _on_integers("xor")
    __lshift__ = _on_integers("shl")
    __rshift__ = _on_integers("ashr")
    __gt__ = _comparison(">")
    __lt__ = _comparison("<")
    equals = _comparison("==")
    plus_single = _on_singles("fadd")
    minus_single = _on_singles("fsub")
    times_single = _on_singles("fmul")

    @classmethod
    def load(cls, source: Array, count: int) -> "Vector":
        """Read `count` unsigned elements of up to 32 bits, and widen them."""
        code, kind = source.code, ir.VectorType(source.pointer.type.pointee, count)
        loaded = code.load(code.bitcast(source.pointer, kind.as_pointer()), align=1)
        return cls(code, code.zext(loaded, ir.VectorType(_INT32, count)))

    @classmethod
    def of(cls, word: Value) -> "Vector":
        """Make a vector whose only element is the low half of a word."""
        code = word.code
        return cls(code, code.bitcast(code.trunc(word.ir, _INT32), ir.VectorType(_INT32, 1)))

    def store(self, target: Array) -> None:
        """Write the elements to an array of 32-bit numbers."""
        pointer = self.code.bitcast(target.pointer, self.ir.type.as_pointer())
        self.code.store(self.ir, pointer, align=1)

    def word(self) -> Value:
        """Return the first element as an unsigned word."""
        first = self.code.extract_element(self._integers(), _INT32(0))
        return Value(self.code, self.code.zext(first, WORD))

    def __len__(self) -> int:
        return int(self.ir.type.count)

    def __invert__(self) -> "Vector":
        return Vector(self.code, self.code.not_(self._integers()))

    def _like(self, other: Elements) -> "Vector":
        if isinstance(other, Vector):
            return other
        return Vector(self.code, ir.VectorType(_INT32, len(self))(other))

    def _integers(self) -> Any:
        if self.ir.type.element != _SINGLE:
            return self.ir
        return self.code.bitcast(self.ir, ir.VectorType(_INT32, len(self)))

    def _singles(self) -> Any:
        return self.code.bitcast(self.ir, ir.VectorType(_SINGLE, len(self)))

    def _intrinsic(self, name: str, first: Any, *more: Any) -> "Vector":
        return Vector(self.code, Value(self.code, first).intrinsic(name, first.type, *more).ir)

    def choose(self, if_true: Elements, if_false: Elements) -> "Vector":
        """Select each element from one of two vectors, by these conditions."""
        options = (self._like(option)._integers() for option in (if_true, if_false))
        return Vector(self.code, self.code.select(self.ir, *options))

    def any(self) -> Value:
        """Tell whether any of these conditions holds."""
        return Value(self.code, self.code.bitcast(self.ir, ir.IntType(len(self)))) > 0

    def maximum(self, other: Elements) -> "Vector":
        return self._intrinsic("smax", self._integers(), self._like(other)._integers())

    def minimum(self, other: Elements) -> "Vector":
        return self._intrinsic("smin", self._integers(), self._like(other)._integers())

    def negated_where(self, signs: "Vector") -> "Vector":
        """Negate the elements for which the same element of `signs` is negative."""
        return (self ^ signs >> 31) - (signs >> 31)

    def shifted_right(self, distance: Elements) -> "Vector":
        """Shift right as unsigned. A distance of 32 or more gives 0."""
        code, places = self.code, self._like(distance)._integers()
        is_near = Vector(code, code.icmp_unsigned("<", places, places.type(32)))
        return is_near.choose(Vector(code, code.lshr(self._integers(), places)), 0)

    def leading_zeros(self) -> "Vector":
        return self._intrinsic("ctlz", self._integers(), ir.IntType(1)(0))

    def to_single(self) -> "Vector":
        """Convert integers to FP32."""
        kind = ir.VectorType(_SINGLE, len(self))
        return Vector(self.code, self.code.sitofp(self._integers(), kind))

    def plus_product_single(self, left: "Vector", right: "Vector") -> "Vector":
        """Return `self + left * right`, rounded once."""
        return self._intrinsic("fma", left._singles(), right._singles(), self._singles())

    def is_finite_single(self) -> "Vector":
        return (self & 0x7FFFFFFF) < 0x7F800000

    def is_nan_single(self) -> "Vector":
        return (self & 0x7FFFFFFF) > 0x7F800000

    def picked(self, indices: Sequence[int], more: "Vector | None" = None) -> "Vector":
        """Return the elements with these indices, among this vector's and then those of `more`."""
        chooser = ir.VectorType(_INT32, len(indices))(list(indices))
        second = (self if more is None else more)._integers()
        return Vector(self.code, self.code.shuffle_vector(self._integers(), second, chooser))

    def repeated(self, count: int) -> "Vector":
        """Repeat the whole vector until it has `count` elements."""
        return self.picked([index % len(self) for index in range(count)])

    def folded(self, combine: Callable[["Vector", "Vector"], "Vector"], count: int) -> "Vector":
        """Combine the vector's two halves, again and again, until `count` elements are left."""
        if len(self) == count:
            return self
        half = len(self) // 2
        halves = self.picked(range(half)), self.picked(range(half, 2 * half))
        return combine(*halves).folded(combine, count)


class VectorVariable:
    """A variable that holds a `Vector`, which is read and written as `variable.value`.

    Args:
        flow: The kernel that is being written.
        initial: The first value.
        singles: Whether the values will be used as FP32 numbers. It changes no bits, but keeps a
            short vector in the registers in which it is used.
    """

    def __init__(self, flow: Flow, initial: Vector, *, singles: bool = False) -> None:
        self._code, self._kind = (
            flow.code,
            ir.VectorType(_SINGLE if singles else _INT32, len(initial)),
        )
        with flow.code.goto_block(flow.code.function.entry_basic_block):
            self._cell = flow.code.alloca(self._kind)
        self.value = initial

    @property
    def value(self) -> Vector:
        return Vector(self._code, self._code.load(self._cell))

    @value.setter
    def value(self, vector: Vector) -> None:
        self._code.store(self._code.bitcast(vector.ir, self._kind), self._cell)


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Transpose 8 vectors of 8 elements.

    Only the last of the three rounds moves elements between the 128-bit halves of a register, so
    each new vector costs one instruction.
    """
    vectors = list(rows)
    for first, second, low in (
        ((0, 2, 4, 6), (1, 3, 5, 7), (0, 8, 1, 9, 4, 12, 5, 13)),
        ((0, 1, 4, 5), (2, 3, 6, 7), (0, 1, 8, 9, 4, 5, 12, 13)),
    ):
        orders = low, [index + 2 for index in low]
        pairs = zip(first, second, strict=True)
        vectors = [vectors[i].picked(order, vectors[j]) for i, j in pairs for order in orders]
    halves = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)
    return [vectors[i].picked(half, vectors[i + 4]) for half in halves for i in range(4)]
