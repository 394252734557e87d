"""Writing kernels in Python syntax. `compiler.py` turns them into machine code.

A kernel computes with unsigned 64-bit words, and with vectors of them. LLVM spreads a vector over
512-bit registers where the CPU has them, and over narrower ones elsewhere.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

WORD = ir.IntType(64)
_INT32, _BYTE = ir.IntType(32), ir.IntType(8)
_BYTES_AT_ONCE = 64

Operand: TypeAlias = "Value | int"


def _arithmetic(instruction: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        return Value(left.code, getattr(left.code, instruction)(left.ir, left.like(right)))

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        return Value(left.code, left.code.icmp_unsigned(sign, left.ir, left.like(right)))

    return apply


def _plain(value: Operand) -> Any:
    return value.ir if isinstance(value, Value) else WORD(value)


def _suffix(kind: Any) -> str:
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{count}{getattr(kind, 'element', kind).intrinsic_name}"


@dataclass(frozen=True, eq=False)
class Value:
    """A word, a vector of words or a condition, that exists when the kernel runs."""

    code: ir.IRBuilder
    ir: ir.Value

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return Value(self.code, self.code.not_(self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet; use Flow.when or Value.choose")

    def like(self, other: Operand) -> Any:
        """Give `other` in LLVM's terms; a Python integer takes this value's type."""
        return other.ir if isinstance(other, Value) else self.ir.type(other)

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        return Value(self.code, self.code.select(self.ir, _plain(if_true), _plain(if_false)))

    def at_most(self, limit: Operand) -> "Value":
        return (self > limit).choose(limit, self)

    def _intrinsic(self, name: str, result: Any, *more: Any) -> "Value":
        name = f"llvm.{name}.{_suffix(self.ir.type)}"
        arguments = [self.ir, *more]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.code.module
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.code, self.code.call(function, arguments))

    def trailing_zeros(self) -> "Value":
        return self._intrinsic("cttz", WORD, ir.IntType(1)(0))

    def total(self) -> "Value":
        """Add a vector's words, modulo 2**64."""
        return self._intrinsic("vector.reduce.add", self.ir.type.element)

    def any(self) -> "Value":
        """Tell whether a vector has a set bit."""
        return self._intrinsic("vector.reduce.or", WORD) > 0

    def ones(self) -> "Value":
        """Count a vector's set bits. Bytes are counted and added first, which AVX2 does best."""
        code, size = self.code, 8 * self.ir.type.count
        as_bytes = self._as(_BYTE, size)
        counts = as_bytes._intrinsic("ctpop", as_bytes.ir.type).ir
        indices = ir.VectorType(_INT32, _BYTES_AT_ONCE)
        parts = (
            code.shuffle_vector(counts, counts, indices(list(range(at, at + _BYTES_AT_ONCE))))
            for at in range(0, size, _BYTES_AT_ONCE)
        )
        summed = functools.reduce(operator.add, (Value(code, part) for part in parts))
        total = Value(code, code.zext(summed.ir, indices)).total()
        return Value(code, code.zext(total.ir, WORD))

    def nonzero_words(self) -> "Value":
        """Give a word whose bit `i` says that word `i` of this vector is not 0."""
        flags = self.code.bitcast((self > 0).ir, ir.IntType(self.ir.type.count))
        return Value(self.code, self.code.zext(flags, WORD))

    def broadcast(self, words: int) -> "Value":
        """Fill a vector with this word."""
        vector = ir.VectorType(WORD, words)
        single = self.code.insert_element(vector(ir.Undefined), self.ir, _INT32(0))
        firsts = ir.VectorType(_INT32, words)(0)
        return Value(self.code, self.code.shuffle_vector(single, single, firsts))

    def _as(self, element: Any, count: int) -> "Value":
        return Value(self.code, self.code.bitcast(self.ir, ir.VectorType(element, count)))

    def _picked(self, indices: list[int]) -> "Value":
        chooser = ir.VectorType(_INT32, len(indices))(indices)
        return Value(self.code, self.code.shuffle_vector(self.ir, self.ir, chooser))

    def bits_as_bytes(self) -> "Value":
        """Give 8 words, in which byte `i` is filled with bit `i` of this word."""
        filled = self.code.sext(self._as(ir.IntType(1), 64).ir, ir.VectorType(_BYTE, 64))
        return Value(self.code, filled)._as(WORD, 8)

    def bytes_as_words(self) -> "Value":
        """Give 8 words, in which word `i` is filled with byte `i` of this word."""
        # Each word takes from its own copy, so that the shuffle crosses no 128-bit lane.
        copies = self.broadcast(8)._as(_BYTE, 64)
        return copies._picked([at // 8 * 9 for at in range(64)])._as(WORD, 8)

    def plus_products(self, left: "Value", right: "Value") -> "Value":
        """Read all three as FP32, and add each left number times each right one, fused."""
        count, single = 2 * left.ir.type.count, ir.FloatType()
        pairs = range(count * count)
        down = left._as(single, count)._picked([at // count for at in pairs])
        across = right._as(single, count)._picked([at % count for at in pairs])
        sums = down._intrinsic("fma", down.ir.type, across.ir, self._as(single, len(pairs)).ir)
        return sums._as(WORD, self.ir.type.count)


@dataclass(frozen=True, eq=False)
class Array:
    """Flat, unchecked memory. Narrow elements are widened as unsigned."""

    code: ir.IRBuilder
    pointer: ir.Value

    def _at(self, index: Operand) -> Any:
        return self.code.gep(self.pointer, [_plain(index)])

    def __add__(self, offset: Operand) -> "Array":
        return Array(self.code, self._at(offset))

    def __getitem__(self, index: Operand) -> Value:
        loaded = self.code.load(self._at(index), align=1)
        narrow = isinstance(loaded.type, ir.IntType)
        return Value(self.code, self.code.zext(loaded, WORD) if narrow else loaded)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        kind = self.pointer.type.pointee
        stored = value.ir if isinstance(value, Value) else kind(value)
        if isinstance(kind, ir.IntType):
            stored = self.code.trunc(stored, kind)
        self.code.store(stored, self._at(index), align=1)

    def either(self, condition: Value, other: "Array") -> "Array":
        """Give this array if the condition holds, and else the other."""
        return Array(self.code, self.code.select(condition.ir, self.pointer, other.pointer))

    def take_a_number(self) -> Value:
        """Give the first word and add one to it, safely among threads."""
        return Value(self.code, self.code.atomic_rmw("add", self.pointer, WORD(1), "monotonic"))

    def vectors(self, words: int) -> "Array":
        """View words as vectors."""
        kind = ir.VectorType(WORD, words).as_pointer()
        return Array(self.code, self.code.bitcast(self.pointer, kind))

    def words(self) -> "Array":
        """View vectors as words."""
        return Array(self.code, self.code.bitcast(self.pointer, WORD.as_pointer()))


@dataclass(frozen=True, eq=False)
class Flow:
    """Loops, branches and variables."""

    code: ir.IRBuilder

    def word(self, number: int) -> Value:
        return Value(self.code, WORD(number))

    def variable(self, initial: Operand, words: int | None = None) -> Array:
        """Make a word, or a vector of `words`, that can change: an array of one element."""
        with self.code.goto_block(self.code.function.entry_basic_block):
            cell = Array(self.code, self.code.alloca(ir.VectorType(WORD, words) if words else WORD))
        cell[0] = initial
        return cell

    def when(self, condition: Value) -> AbstractContextManager[object]:
        branch: AbstractContextManager[object] = self.code.if_then(condition.ir)
        return branch

    def cases(self, chooser: Value, values: Iterable[int]) -> Iterator[int]:
        """Write the loop's body once for each value; the kernel runs the one that is chosen."""
        after = self.code.append_basic_block()
        switch = self.code.switch(chooser.ir, after)
        for value in values:
            body = self.code.append_basic_block()
            switch.add_case(WORD(value), body)
            self.code.position_at_end(body)
            yield value
            self.code.branch(after)
        self.code.position_at_end(after)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.code.append_basic_block() for _ in range(3))
        self.code.branch(test)
        self.code.position_at_end(test)
        self.code.cbranch(condition().ir, body, after)
        self.code.position_at_end(body)
        yield
        self.code.branch(test)
        self.code.position_at_end(after)

    @contextmanager
    def each(self, stop: Operand, *, start: Operand = 0) -> Iterator[Value]:
        index, limit = self.variable(start), self.variable(stop)
        with self.repeat_while(lambda: limit[0] > index[0]):
            yield index[0]
            index[0] += 1

    @contextmanager
    def each_shared(self, counter: Array, stop: Value) -> Iterator[Value]:
        """Loop over the indices that no other thread with this counter has taken."""
        index = self.variable(counter.take_a_number())
        with self.repeat_while(lambda: stop > index[0]):
            yield index[0]
            index[0] = counter.take_a_number()

    def call(self, address: Value, argument: Array) -> None:
        kind = ir.FunctionType(ir.VoidType(), [argument.pointer.type])
        self.code.call(self.code.inttoptr(address.ir, kind.as_pointer()), [argument.pointer])

    def each_of(self, firsts: Array, index: Value) -> AbstractContextManager[Value]:
        """Loop from `firsts[index]` up to `firsts[index + 1]`."""
        return self.each(firsts[index + 1], start=firsts[index])

    @contextmanager
    def each_set_bit(self, word: Value) -> Iterator[Value]:
        pending = self.variable(word)
        with self.repeat_while(lambda: pending[0] > 0):
            bit = pending[0].trailing_zeros()
            pending[0] &= pending[0] - 1
            yield bit
