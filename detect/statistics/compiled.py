"""The numbers and the state with which a statistic is written, so that it compiles to machine code.

Each step of a statistic depends on the step before, so NumPy cannot vectorise it, and Python would
take most of a minute for a million values. So the statistics are kernels (`gates/jit/language.py`):
their Python code runs once, and each operation on a `Number` emits an instruction. In such code,
Python's `if` can test only what is known at compile time. Use `pick` or `Flow.when` for the rest.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir

from stuckat.gates.jit.language import Array, Flow, Value

_DOUBLE = ir.DoubleType()
Operand: TypeAlias = "Number | float"


def _as_ir(operand: Operand) -> Any:
    return operand.ir if isinstance(operand, Number) else _DOUBLE(float(operand))


def _arithmetic(instruction: str, order: int = 1) -> Callable[["Number", Operand], "Number"]:
    def apply(left: "Number", right: Operand) -> "Number":
        return Number(
            left.code, getattr(left.code, instruction)(*[left.ir, _as_ir(right)][::order])
        )

    return apply


def _comparison(sign: str) -> Callable[["Number", Operand], Value]:
    def apply(left: "Number", right: Operand) -> Value:
        return Value(left.code, left.code.fcmp_ordered(sign, left.ir, _as_ir(right)))

    return apply


def _c_function(name: str) -> Callable[..., "Number"]:
    """Wrap a function of C's maths library, whose first argument must be a `Number`."""

    def call(first: "Number", *others: Operand) -> "Number":
        module, arguments = first.code.module, [first.ir, *map(_as_ir, others)]
        signature = ir.FunctionType(_DOUBLE, [_DOUBLE] * len(arguments))
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return Number(first.code, first.code.call(function, arguments))

    return call


erfc, floor, hypot, log, log1p, power, sqrt = map(
    _c_function, ("erfc", "floor", "hypot", "log", "log1p", "pow", "sqrt")
)


@dataclass(frozen=True, eq=False)
class Number:
    """An FP64 number whose value is known only when the kernel runs.

    A comparison gives a condition, which is false if either side is NaN. Join conditions with `&`,
    `|` and `~`, and test for equality with `equals`.

    Attributes:
        code: The builder that receives the kernel's instructions.
        ir: The LLVM value.
    """

    code: ir.IRBuilder
    ir: ir.Value

    __add__, __radd__ = _arithmetic("fadd"), _arithmetic("fadd", -1)
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", -1)
    __mul__, __rmul__ = _arithmetic("fmul"), _arithmetic("fmul", -1)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", -1)
    __gt__, __ge__, __lt__, __le__, equals = map(_comparison, (">", ">=", "<", "<=", "=="))

    def __neg__(self) -> "Number":
        return Number(self.code, self.code.fneg(self.ir))

    def __abs__(self) -> "Number":
        return _c_function("fabs")(self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's number is not known until it runs; use Flow.when or pick")


def constant(flow: Flow, value: float) -> Number:
    """Make a `Number` of a Python number."""
    return Number(flow.code, _as_ir(value))


def pick(condition: Value, if_true: Operand, if_false: Operand) -> Number:
    """Select one of two numbers. Both are computed, which is harmless since no operation traps."""
    code = condition.code
    return Number(code, code.select(condition.ir, _as_ir(if_true), _as_ir(if_false)))


def most(first: Number, *others: Operand) -> Number:
    """Return the largest of some numbers."""
    for other in others:
        first = pick(first < other, other, first)
    return first


def least(first: Number, *others: Operand) -> Number:
    """Return the smallest of some numbers."""
    for other in others:
        first = pick(first > other, other, first)
    return first


def clip(number: Number, limit: Operand) -> Number:
    """Return the number that is nearest to `number` between `-limit` and `limit`."""
    return most(least(number, limit), -limit)


@dataclass(frozen=True, eq=False)
class Numbers:
    """A kernel's view of an FP64 array. As in C, `numbers + n` starts `n` elements further on."""

    array: Array

    def __add__(self, offset: int) -> "Numbers":
        return Numbers(self.array + offset)

    def __getitem__(self, index: Value | int) -> Number:
        code = self.array.code
        return Number(code, code.bitcast(self.array[index].ir, _DOUBLE))

    def __setitem__(self, index: Value | int, number: Operand) -> None:
        code = self.array.code
        self.array[index] = Value(code, code.bitcast(_as_ir(number), ir.IntType(64)))


class Field:
    """One number of a `State`, which a kernel reads and writes as an attribute.

    Args:
        initial: Its value at the start of a run. If this is an `int`, it is saved as one.
    """

    def __init__(self, initial: float) -> None:
        self.initial, self.index = initial, 0

    def __set_name__(self, owner: type["State"], name: str) -> None:
        self.index = list(owner.fields()).index(name)

    def __get__(self, state: "State", owner: type) -> Number:
        return state.numbers[self.index]

    def __set__(self, state: "State", number: Operand) -> None:
        state.numbers[self.index] = number


class State:
    """What a kernel keeps from one step to the next: the `Field`s of a subclass, in an array."""

    def __init__(self, flow: Flow, numbers: Numbers) -> None:
        self.flow, self.numbers = flow, numbers

    @classmethod
    def fields(cls) -> dict[str, float]:
        """Return each field's name and initial value, in the order in which they are stored."""
        members: Mapping[str, object] = vars(cls)
        return {name: field.initial for name, field in members.items() if isinstance(field, Field)}
