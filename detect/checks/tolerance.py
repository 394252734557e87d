"""Bound the error that rounding alone can put into a matmul, whatever its order of summation.

The checks in `arithmetic.py` divide the errors that they measure by these bounds. The bounds are
worst cases and not estimates, so healthy hardware cannot raise an alarm. They widen when torch is
allowed a lower precision, such as TF32. docs/reference/tolerances.md gives the formula.
"""

import os
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stuckat.intercept.matmuls import MatmulOutput

_TF32_ULP, _BF16_ULP = 2.0**-10, 2.0**-7  # The unit in the last place (ulp) of the number 1.
# An FP8 tensor core adds 32 products to its sum at a time, and keeps 13 fraction bits of each of
# them, of the old sum and of the new one.
_FP8_STEP_ULP = 2.0**-13 * 34 / 32
# Without fast accumulation, kernels move that sum into FP32 after 128 products. Allow twice that.
_FP8_PROMOTED_AFTER = 256
FP8_SUM_ERROR = _FP8_STEP_ULP * _FP8_PROMOTED_AFTER
# A GPU's FP32 attention splits each operand into two TF32 numbers, and drops the smallest product.
_SPLIT_TF32_ERROR = 2.0**-18


class Rounding(NamedTuple):
    """The terms of a bound on the rounding error of a dot product.

    With `k` terms, the output is within this distance of the true value:

        (k * per_step + once) * sum(|a * b|) + of_result * |output| + (k + 1) * underflow

    Attributes:
        accumulator: The type in which sums are kept. The checks compute in it too.
        per_step: The relative error of one addition.
        once: The relative error from rounding operands or partial sums. It does not grow with `k`.
        of_result: The relative error from rounding the output to its own type.
        underflow: The absolute error when a tiny value is lost.
        overflow_limit: A sum that could exceed this might overflow, and so cannot be checked.
    """

    accumulator: torch.dtype
    per_step: float
    once: float
    of_result: float
    underflow: float
    overflow_limit: float


def accumulator_of(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which sums of this type are kept."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def _ulp_of(precision: str, device: torch.device) -> float:
    """Return the ulp of the narrower format that an `fp32_precision` setting allows, or else 0."""
    # These variables let oneDNN narrow its operands behind torch's back, as is usual on Graviton.
    modes = (os.environ.get(f"{name}_DEFAULT_FPMATH_MODE") for name in ("ONEDNN", "DNNL"))
    if device.type != "cuda" and any(mode and mode.upper() != "STRICT" for mode in modes):
        return _BF16_ULP
    return {"tf32": _TF32_ULP, "bf16": _BF16_ULP}.get(precision, 0.0)


def _operand_ulp(device: torch.device) -> float:
    """Return the ulp of the narrower format that torch may use for FP32 matmuls, or else 0."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:  # Older versions of torch have one setting for all backends.
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return _ulp_of(str(precision), device)


def convolution_operand_ulp(device: torch.device) -> float:
    """Return the same for FP32 convolutions, which have their own setting. cuDNN's is TF32."""
    backend: Any = torch.backends.cudnn if device.type == "cuda" else torch.backends.mkldnn
    return _ulp_of(backend.conv.fp32_precision, device)


def _sums_in_16_bits(dtype: torch.dtype, device: torch.device) -> tuple[bool, bool]:
    """Tell whether each addition may round to 16 bits, and whether partial sums may."""
    if device.type != "cuda" or dtype.itemsize > 2:
        return False, False
    allowed, name = torch.backends.cuda.matmul, "fp16" if dtype == torch.float16 else "bf16"
    return (
        name == "fp16" and getattr(allowed, "allow_fp16_accumulation", False),
        getattr(allowed, f"allow_{name}_reduced_precision_reduction"),
    )


def rounding_of(dtype: torch.dtype, device: torch.device) -> Rounding:
    """Return the terms of the error bound for a matmul, under torch's current precision settings.

    Each rounding is allowed a whole ulp rather than half of one, because tensor cores truncate.
    A value that underflows may be flushed to zero.

    Args:
        dtype: The type of the matmul's result.
        device: Where the matmul runs.
    """
    accumulator, limits = accumulator_of(dtype), torch.finfo(dtype)
    rounds_every_step, rounds_partial_sums = _sums_in_16_bits(dtype, device)
    operand_error = 2 * _operand_ulp(device) if dtype == torch.float32 else 0.0
    per_step = limits.eps if rounds_every_step else torch.finfo(accumulator).eps
    return Rounding(
        accumulator=accumulator,
        per_step=per_step,
        once=operand_error + (limits.eps if rounds_partial_sums else 0.0),
        of_result=limits.eps,
        underflow=limits.tiny * limits.eps if dtype == torch.float16 else limits.tiny,
        overflow_limit=limits.max / 2,
    )


def rounded_more(rounding: Rounding, count: int) -> Rounding:
    """Allow for `count` more roundings of terms or partial sums, each to the nearest result.

    Such an addition never loses more than the term that it adds, so the allowance has a ceiling.
    """
    more = min(count * rounding.of_result / 2, 1 + rounding.of_result)
    return rounding._replace(once=rounding.once + more)


def matmul_rounding(out: MatmulOutput) -> Rounding:
    """Return the bound for a matmul that has just run, with its factors and scales applied to it.

    A convolution needs more, which `convolutions.py` adds.
    """
    device = out.tensor.device
    rounding = rounding_of(out.tensor.dtype, device)
    per_step, once, underflow = rounding.per_step, rounding.once, rounding.underflow
    overflow_limit = rounding.overflow_limit
    for factor in (abs(out.alpha), abs(out.beta)):
        if factor not in (0, 1):
            # Some kernels round the factor to the result's type, and round before and after it.
            once += 2 * rounding.of_result + min(rounding.underflow / factor, 1)
            underflow *= max(factor, 1)
            overflow_limit *= min(factor, 1) if factor < rounding.overflow_limit else 0
    if out.alpha == 0:  # The product may overflow unseen, and then turn the result into NaN.
        overflow_limit = 0
    if out.decoders:
        once += 4 * torch.finfo(torch.float32).eps  # The kernel scales in another order than we do.
    if out.decoders and out.decoders.fp8_sums:
        if device.type == "cpu":  # It may decode the operands, and run an FP32 matmul.
            once += 2 * _operand_ulp(device)
        elif out.decoders.fp8_sums == "fast":
            per_step += _FP8_STEP_ULP
        else:
            once += FP8_SUM_ERROR
    rounding = rounding._replace(
        per_step=per_step, once=once, underflow=underflow, overflow_limit=overflow_limit
    )
    return rounded_more(rounding, out.roundings)


def attention_rounding(dtype: torch.dtype, device: torch.device) -> Rounding:
    """Return the bound for a fused attention kernel, whose matmuls always sum in FP32 or FP64."""
    rounding, once = rounding_of(dtype, device), 0.0
    if dtype == torch.float32:
        once = rounding.once + (0.0 if device.type == "cpu" else _SPLIT_TF32_ERROR)
    elif device.type != "cpu" and (device.type != "cuda" or torch.version.hip is not None):
        once = rounding.of_result  # Triton's kernels may scale the queries, and round them again.
    return rounding._replace(per_step=torch.finfo(rounding.accumulator).eps, once=once)


def norms(matrix: Tensor, dim: int) -> Tensor:
    """Return upper bounds on the Euclidean norms of `matrix` along `dim`.

    By the Cauchy-Schwarz inequality, the product of two norms bounds `sum(|a * b|)`. So the
    tolerance is found without a second matmul, which the fault could corrupt too.
    """
    # Tiny values vanish when they are squared, so add the most that they could have contributed.
    lost = (matrix.shape[dim] * torch.finfo(matrix.dtype).tiny) ** 0.5
    if matrix.is_cpu and matrix.stride(dim) != 1:  # There, `vector_norm` is several times slower.
        return matrix.square().sum(dim).sqrt_().add_(lost)
    exact: Tensor = torch.linalg.vector_norm(matrix, dim=dim)
    return exact.add_(lost)


def worst_ratio(error: Tensor, tolerance: Tensor, may_overflow: Tensor) -> Tensor:
    """Return a check's score, which is the largest ratio of an error to its tolerance.

    Args:
        error: The measured errors. One that is NaN or infinite gives an infinite score.
        tolerance: The bound on each error.
        may_overflow: Marks the errors to ignore, because healthy hardware could overflow there.
    """
    ratios = (error / tolerance).abs_().masked_fill_(may_overflow, 0)
    return ratios.max().nan_to_num_(torch.inf, torch.inf)
