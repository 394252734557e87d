"""The small language, embedded in Python, in which kernels are written.

A kernel's body is an ordinary Python function that `compiler.py` runs once. Its operations on
`Value`s and `Array`s compute nothing: each one emits an LLVM instruction. So Python's `for` and
`if` act at compile time and unroll the code, while the methods of `Flow` give the loops and
branches that act when the kernel runs:

    @Kernel
    def double(flow, numbers, count):
        with flow.each(count) as index:
            numbers[index] *= 2

A kernel computes with unsigned 64-bit words, and with SIMD vectors of them. LLVM spreads a vector
over 512-bit registers where the CPU has them, and over narrower ones elsewhere.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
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
        return Value(left.code, getattr(left.code, instruction)(left.ir, left._coerce(right)))

    return apply


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def apply(left: "Value", right: Operand) -> "Value":
        return Value(left.code, left.code.icmp_unsigned(sign, left.ir, left._coerce(right)))

    return apply


def _as_ir(value: Operand) -> Any:
    """Return the LLVM value of an operand. A Python integer becomes a constant word."""
    return value.ir if isinstance(value, Value) else WORD(value)


def _intrinsic_suffix(kind: Any) -> str:
    """Spell a type as LLVM does in the names of intrinsics, such as `v8i64`."""
    count = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return f"{count}{getattr(kind, 'element', kind).intrinsic_name}"


@dataclass(frozen=True, eq=False)
class Value:
    """A word, a vector of words or a condition, whose value is known only when the kernel runs.

    Arithmetic wraps around, and comparisons are unsigned. A Python integer may be the right
    operand. Test for equality with `equals`, because `==` compares the Python objects.

    Attributes:
        code: The builder that receives the kernel's instructions.
        ir: The LLVM value.
    """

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
        raise TypeError(
            "a kernel's value is not known until it runs; use Flow.when or Value.choose"
        )

    def _coerce(self, other: Operand) -> Any:
        """Return the LLVM value of `other`. A Python integer takes this value's type."""
        return other.ir if isinstance(other, Value) else self.ir.type(other)

    def choose(self, if_true: Operand, if_false: Operand) -> "Value":
        """Select one of two values by this condition, without a branch."""
        return Value(self.code, self.code.select(self.ir, _as_ir(if_true), _as_ir(if_false)))

    def at_most(self, limit: Operand) -> "Value":
        """Return the smaller of this word and `limit`."""
        return (self > limit).choose(limit, self)

    def intrinsic(self, name: str, result: Any, *more: Any) -> "Value":
        """Call `llvm.<name>` on this value and `more`. The intrinsic returns the type `result`."""
        name = f"llvm.{name}.{_intrinsic_suffix(self.ir.type)}"
        arguments = [self.ir, *more]
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.code.module
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Value(self.code, self.code.call(function, arguments))

    def trailing_zeros(self) -> "Value":
        """Return the index of this word's lowest set bit, or 64 if the word is 0."""
        return self.intrinsic("cttz", WORD, ir.IntType(1)(0))

    def total(self) -> "Value":
        """Add a vector's words, modulo 2**64."""
        return self.intrinsic("vector.reduce.add", self.ir.type.element)

    def any(self) -> "Value":
        """Tell whether a vector has a set bit."""
        return self.intrinsic("vector.reduce.or", WORD) > 0

    def ones(self) -> "Value":
        """Count a vector's set bits.

        The bits of each byte are counted and those counts are added, which is fastest on AVX2.
        """
        code, size = self.code, 8 * self.ir.type.count
        as_bytes = self._reinterpret(_BYTE, size)
        counts = as_bytes.intrinsic("ctpop", as_bytes.ir.type).ir
        indices = ir.VectorType(_INT32, _BYTES_AT_ONCE)
        parts = (
            code.shuffle_vector(counts, counts, indices(list(range(start, start + _BYTES_AT_ONCE))))
            for start in range(0, size, _BYTES_AT_ONCE)
        )
        summed = functools.reduce(operator.add, (Value(code, part) for part in parts))
        total = Value(code, code.zext(summed.ir, indices)).total()
        return Value(code, code.zext(total.ir, WORD))

    def nonzero_words(self) -> "Value":
        """Return a word whose bit `i` is set if word `i` of this vector is not 0."""
        flags = self.code.bitcast((self > 0).ir, ir.IntType(self.ir.type.count))
        return Value(self.code, self.code.zext(flags, WORD))

    def broadcast(self, words: int) -> "Value":
        """Return a vector of `words` copies of this word."""
        vector = ir.VectorType(WORD, words)
        single = self.code.insert_element(vector(ir.Undefined), self.ir, _INT32(0))
        all_from_first = ir.VectorType(_INT32, words)(0)
        return Value(self.code, self.code.shuffle_vector(single, single, all_from_first))

    def _reinterpret(self, element: Any, count: int) -> "Value":
        """View the same bits as a vector of `count` elements of the type `element`."""
        return Value(self.code, self.code.bitcast(self.ir, ir.VectorType(element, count)))

    def _shuffled(self, indices: list[int]) -> "Value":
        """Return the vector whose element `i` is element `indices[i]` of this one."""
        chooser = ir.VectorType(_INT32, len(indices))(indices)
        return Value(self.code, self.code.shuffle_vector(self.ir, self.ir, chooser))

    def bits_as_bytes(self, words: int) -> "Value":
        """Return `words` words, in which byte `i` is filled with bit `i` of this word."""
        code, count = self.code, 8 * words
        bits = Value(code, code.trunc(self.ir, ir.IntType(count)))._reinterpret(
            ir.IntType(1), count
        )
        return Value(code, code.sext(bits.ir, ir.VectorType(_BYTE, count)))._reinterpret(
            WORD, words
        )

    def bytes_as_words(self, words: int) -> "Value":
        """Return `words` words, in which word `i` is filled with byte `i` of this word."""
        # Word i reads byte i of copy i, which is byte 9 * i of the vector. That keeps the shuffle
        # within each 128-bit part of a register, where it is cheap.
        copies = self.broadcast(words)._reinterpret(_BYTE, 8 * words)
        picked = copies._shuffled([byte // 8 * 9 for byte in range(8 * words)])
        return picked._reinterpret(WORD, words)


@dataclass(frozen=True, eq=False)
class Array:
    """A pointer into flat memory, with no bounds checks.

    Reading an element of fewer than 64 bits widens it as unsigned, and writing one truncates the
    value. As in C, `array + n` starts `n` elements further on.

    Attributes:
        code: The builder that receives the kernel's instructions.
        pointer: The LLVM pointer to the first element.
    """

    code: ir.IRBuilder
    pointer: ir.Value

    def _address_of(self, index: Operand) -> Any:
        return self.code.gep(self.pointer, [_as_ir(index)])

    def __add__(self, offset: Operand) -> "Array":
        return Array(self.code, self._address_of(offset))

    def __getitem__(self, index: Operand) -> Value:
        loaded = self.code.load(self._address_of(index), align=1)
        narrow = isinstance(loaded.type, ir.IntType)
        return Value(self.code, self.code.zext(loaded, WORD) if narrow else loaded)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        kind = self.pointer.type.pointee
        stored = value.ir if isinstance(value, Value) else kind(value)
        if isinstance(kind, ir.IntType):
            stored = self.code.trunc(stored, kind)
        self.code.store(stored, self._address_of(index), align=1)

    def either(self, condition: Value, other: "Array") -> "Array":
        """Return this array if `condition` holds, and `other` if it does not."""
        return Array(self.code, self.code.select(condition.ir, self.pointer, other.pointer))

    def atomic_fetch_increment(self) -> Value:
        """Add one to the first word atomically, and return the value that it had before."""
        return Value(self.code, self.code.atomic_rmw("add", self.pointer, WORD(1), "monotonic"))

    def vectors(self, words: int) -> "Array":
        """View the same memory as an array of vectors, each of `words` words."""
        kind = ir.VectorType(WORD, words).as_pointer()
        return Array(self.code, self.code.bitcast(self.pointer, kind))

    def words(self) -> "Array":
        """View the same memory as an array of words."""
        return self.numbers(64)

    def numbers(self, bits: int) -> "Array":
        """View the same memory as an array of numbers, each of `bits` bits."""
        return Array(self.code, self.code.bitcast(self.pointer, ir.IntType(bits).as_pointer()))


@dataclass(frozen=True, eq=False)
class Flow:
    """The loops, branches and variables of a kernel. A `Flow` is every kernel's first argument.

    Attributes:
        code: The builder that receives the kernel's instructions.
    """

    code: ir.IRBuilder

    def word(self, number: int) -> Value:
        """Make a constant word. A Python integer cannot be a left operand, as in `1 << value`."""
        return Value(self.code, WORD(number))

    def vector(self, words: Sequence[Value]) -> Value:
        """Make a vector of these words."""
        vector = ir.VectorType(WORD, len(words))(ir.Undefined)
        for index, word in enumerate(words):
            vector = self.code.insert_element(vector, word.ir, _INT32(index))
        return Value(self.code, vector)

    def variable(self, initial: Operand, words: int | None = None) -> Array:
        """Make a variable that holds one word, or one vector of `words` words.

        The result is an array of one element, so read and write it as `variable[0]`.
        """
        with self.code.goto_block(self.code.function.entry_basic_block):
            cell = Array(self.code, self.code.alloca(ir.VectorType(WORD, words) if words else WORD))
        cell[0] = initial
        return cell

    def buffer(self, count: int, *, bits: int = 64) -> Array:
        """Reserve a small array of `count` numbers on the stack. It is not initialised."""
        with self.code.goto_block(self.code.function.entry_basic_block):
            memory = self.code.alloca(ir.ArrayType(ir.IntType(bits), count))
            memory.align = 64
            return Array(self.code, memory).numbers(bits)

    def when(self, condition: Value) -> AbstractContextManager[object]:
        """Run the `with` block only if `condition` holds."""
        branch: AbstractContextManager[object] = self.code.if_then(condition.ir)
        return branch

    def cases(self, selector: Value, values: Iterable[int]) -> Iterator[int]:
        """Write a switch statement, as in `for value in flow.cases(selector, values)`.

        The loop's body is compiled once for each value, which it sees as a Python integer. The
        kernel runs the copy whose value equals `selector`, or none of them.
        """
        after = self.code.append_basic_block()
        switch = self.code.switch(selector.ir, after)
        for value in values:
            body = self.code.append_basic_block()
            switch.add_case(WORD(value), body)
            self.code.position_at_end(body)
            yield value
            self.code.branch(after)
        self.code.position_at_end(after)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Repeat the `with` block while `condition()` holds. It is tested before each pass."""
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
        """Run the `with` block for each index in `range(start, stop)`."""
        index, limit = self.variable(start), self.variable(stop)
        with self.repeat_while(lambda: limit[0] > index[0]):
            yield index[0]
            index[0] += 1

    @contextmanager
    def each_shared(self, counter: Array, stop: Value) -> Iterator[Value]:
        """Divide the indices in `range(stop)` among threads, and loop over this thread's share.

        The threads claim indices one at a time from `counter`, a shared word that starts at 0.
        """
        index = self.variable(counter.atomic_fetch_increment())
        with self.repeat_while(lambda: stop > index[0]):
            yield index[0]
            index[0] = counter.atomic_fetch_increment()

    def call(self, address: Value, argument: Array) -> None:
        """Call the C function at `address`, which takes one pointer and returns nothing."""
        kind = ir.FunctionType(ir.VoidType(), [argument.pointer.type])
        self.code.call(self.code.inttoptr(address.ir, kind.as_pointer()), [argument.pointer])

    def each_in_group(self, offsets: Array, group: Value) -> AbstractContextManager[Value]:
        """Loop over one group's indices, which are `range(offsets[group], offsets[group + 1])`."""
        return self.each(offsets[group + 1], start=offsets[group])

    @contextmanager
    def each_set_bit(self, word: Value) -> Iterator[Value]:
        """Run the `with` block for the index of each set bit of `word`, lowest first."""
        pending = self.variable(word)
        with self.repeat_while(lambda: pending[0] > 0):
            bit = pending[0].trailing_zeros()
            pending[0] &= pending[0] - 1
            yield bit
