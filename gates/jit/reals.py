"""Floating-point numbers within a kernel.

The rest of the kernel language (`language.py`) computes on 64-bit integers, or *words*. `decoded`
turns a word that holds a bit pattern into a `Real`, which computes in FP64, and `encoded` rounds a
`Real` back to a bit pattern. The injector's kernels use them to add up products and to write
results into tensors.
"""

from dataclasses import dataclass

from llvmlite import ir

from stuckat.gates.jit.language import WORD, Value

REAL_FORMATS = ("fp64", "fp32", "bf16", "fp16")  # the formats that a kernel can read and write
_DOUBLE, _SINGLE, _INT32 = ir.DoubleType(), ir.FloatType(), ir.IntType(32)
_INF = 0x7FF << 52  # the FP64 pattern of +Inf


@dataclass(frozen=True, eq=False)
class Real:
    """An FP64 number whose value is known only when the kernel runs.

    Attributes:
        code: The builder that receives the kernel's instructions.
        ir: The LLVM value.
    """

    code: ir.IRBuilder
    ir: ir.Value

    def __add__(self, other: "Real") -> "Real":
        return Real(self.code, self.code.fadd(self.ir, other.ir))

    def __sub__(self, other: "Real") -> "Real":
        return Real(self.code, self.code.fsub(self.ir, other.ir))

    def __mul__(self, other: "Real | float") -> "Real":
        factor = other.ir if isinstance(other, Real) else _DOUBLE(other)
        return Real(self.code, self.code.fmul(self.ir, factor))

    def magnitude_bits(self) -> Value:
        """Return the FP64 pattern of the absolute value.

        Compared as words, these patterns have the order of their values, with NaN above Inf.
        """
        return encoded(self, "fp64") & 2**63 - 1

    def is_finite(self) -> Value:
        """Tell whether the number is neither Inf nor NaN."""
        return ~(self.magnitude_bits() >= _INF)

    def is_nan(self) -> Value:
        """Tell whether the number is NaN."""
        return self.magnitude_bits() > _INF


def decoded(pattern: Value, fmt: str) -> Real:
    """Read the bit pattern `pattern` in the format `fmt`: "fp64", "fp32", "bf16" or "fp16".

    The 16-bit formats are converted with shifts, so the CPU need not support them.
    """
    code = pattern.code
    if fmt == "fp64":
        return Real(code, code.bitcast(pattern.ir, _DOUBLE))
    if fmt == "fp32":
        return Real(
            code, code.fpext(code.bitcast(code.trunc(pattern.ir, _INT32), _SINGLE), _DOUBLE)
        )
    if fmt == "bf16":
        return decoded(pattern << 16, "fp32")
    # Move FP16's fields into FP64's, then multiply by 2**(1023 - 15) to correct the exponent's
    # bias. Subnormals need no special case, but Inf and NaN need FP64's top exponent.
    moved = (pattern & 0x8000) << 48 | (pattern & 0x7FFF) << 42
    special = (pattern & 0x7C00).equals(0x7C00).choose(_INF, 0)
    return decoded(moved | special, "fp64") * 2.0**1008


def rounded_to_bf16(single: Value) -> Value:
    """Round the FP32 pattern `single` to a BF16 pattern, to nearest even. Any NaN gives 0x7FC0."""
    return ((single & 0x7FFFFFFF) > 0x7F800000).choose(
        0x7FC0, (single + 0x7FFF + (single >> 16 & 1)) >> 16
    )


def encoded(number: Real, fmt: str) -> Value:
    """Round `number` to nearest even in `fmt`, and return its bit pattern.

    The formats are those of `decoded`. For a 16-bit format the number is rounded twice, first to
    FP32, as happens in hardware with an FP32 accumulator.
    """
    code = number.code
    if fmt == "fp64":
        return Value(code, code.bitcast(number.ir, WORD))
    single = Value(code, code.zext(code.bitcast(code.fptrunc(number.ir, _SINGLE), _INT32), WORD))
    if fmt != "fp16":
        return single if fmt == "fp32" else rounded_to_bf16(single)
    magnitude = single & 0x7FFFFFFF
    # A normal number changes its exponent's bias from 127 to 15 and rounds away 13 bits. One that
    # is too large becomes Inf.
    normal = ((magnitude - 0x38000000 + 0xFFF + (magnitude >> 13 & 1)) >> 13).at_most(0x7C00)
    # FP64 numbers near 2**28 lie 2**-24 apart, as FP16's subnormals do. So adding 2**28 rounds a
    # subnormal, and leaves its pattern in the low bits.
    subnormal = encoded(decoded(magnitude, "fp32") + Real(code, _DOUBLE(2.0**28)), "fp64") & 0x7FF
    finite = (magnitude >= 0x38800000).choose(normal, subnormal)  # 0x38800000 is 2**-14
    return single >> 16 & 0x8000 | (magnitude > 0x7F800000).choose(0x7E00, finite)
