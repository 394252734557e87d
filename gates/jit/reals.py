"""Floating-point numbers within a kernel. They are FP64, and come from and go to bit patterns."""

from dataclasses import dataclass

from llvmlite import ir

from stuckat.gates.jit.language import WORD, Value

_DOUBLE, _SINGLE, _INT32 = ir.DoubleType(), ir.FloatType(), ir.IntType(32)
_INF = 0x7FF << 52


@dataclass(frozen=True, eq=False)
class Real:
    code: ir.IRBuilder
    ir: ir.Value

    def __add__(self, other: "Real") -> "Real":
        return Real(self.code, self.code.fadd(self.ir, other.ir))

    def __sub__(self, other: "Real") -> "Real":
        return Real(self.code, self.code.fsub(self.ir, other.ir))

    def __mul__(self, other: "Real | float") -> "Real":
        factor = other.ir if isinstance(other, Real) else _DOUBLE(other)
        return Real(self.code, self.code.fmul(self.ir, factor))

    def size(self) -> Value:
        """Give the magnitude's FP64 pattern. These are in the order of their values, then NaN."""
        return encoded(self, "fp64") & 2**63 - 1

    def is_finite(self) -> Value:
        return ~(self.size() >= _INF)

    def is_nan(self) -> Value:
        return self.size() > _INF


def decoded(pattern: Value, fmt: str) -> Real:
    """Read "fp64", "fp32", "bf16" or "fp16". The last two need no help from the CPU."""
    code = pattern.code
    if fmt == "fp64":
        return Real(code, code.bitcast(pattern.ir, _DOUBLE))
    if fmt == "fp32":
        return Real(
            code, code.fpext(code.bitcast(code.trunc(pattern.ir, _INT32), _SINGLE), _DOUBLE)
        )
    if fmt == "bf16":
        return decoded(pattern << 16, "fp32")
    moved = (pattern & 0x8000) << 48 | (pattern & 0x7FFF) << 42
    special = (pattern & 0x7C00).equals(0x7C00).choose(_INF, 0)
    return decoded(moved | special, "fp64") * 2.0**1008


def rounded_to_bf16(single: Value) -> Value:
    """Take an FP32 pattern."""
    return ((single & 0x7FFFFFFF) > 0x7F800000).choose(
        0x7FC0, (single + 0x7FFF + (single >> 16 & 1)) >> 16
    )


def encoded(number: Real, fmt: str) -> Value:
    """Round to nearest even; to 16 bits by way of FP32, as an FP32 accumulator's result is."""
    code = number.code
    if fmt == "fp64":
        return Value(code, code.bitcast(number.ir, WORD))
    single = Value(code, code.zext(code.bitcast(code.fptrunc(number.ir, _SINGLE), _INT32), WORD))
    if fmt != "fp16":
        return single if fmt == "fp32" else rounded_to_bf16(single)
    size = single & 0x7FFFFFFF
    normal = ((size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13).at_most(0x7C00)
    # The last place of 2**28 is FP16's smallest step.
    subnormal = encoded(decoded(size, "fp32") + Real(code, _DOUBLE(2.0**28)), "fp64") & 0x7FF
    finite = (size >= 0x38800000).choose(normal, subnormal)
    return single >> 16 & 0x8000 | (size > 0x7F800000).choose(0x7E00, finite)
