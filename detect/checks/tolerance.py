"""Bound the error that rounding alone can put into a matmul, whatever its order of summation.

The checks in `arithmetic.py` divide the errors that they measure by these bounds. The bounds are
worst cases and not estimates, so healthy hardware cannot raise an alarm. They widen when torch is
allowed a lower precision, such as TF32. docs/reference/checks.md gives the formula.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_TF32_ULP, _BF16_ULP = 2.0**-10, 2.0**-7  # The unit in the last place (ulp) of the number 1.
# An FP8 tensor core adds 32 products at a time, and keeps 13 fraction bits of each term.
_FP8_BLOCK, _FP8_SUM_ULP = 32, 2.0**-13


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


def _operand_ulp(device: torch.device) -> float:
    """Return the ulp of the narrower format that torch may use for FP32 matmuls, or else 0."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:  # Older versions of torch have one setting for all backends.
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return {"tf32": _TF32_ULP, "bf16": _BF16_ULP}.get(str(precision), 0.0)


def _sums_in_16_bits(dtype: torch.dtype, device: torch.device) -> tuple[bool, bool]:
    """Tell whether each addition may round to 16 bits, and whether partial sums may."""
    if device.type != "cuda" or dtype.itemsize > 2:
        return False, False
    allowed, name = torch.backends.cuda.matmul, "fp16" if dtype == torch.float16 else "bf16"
    return (
        name == "fp16" and getattr(allowed, "allow_fp16_accumulation", False),
        getattr(allowed, f"allow_{name}_reduced_precision_reduction"),
    )


def rounding_of(dtype: torch.dtype, device: torch.device, *, from_fp8: bool = False) -> Rounding:
    """Return the terms of the error bound for a matmul, under torch's current precision settings.

    Each rounding is allowed a whole ulp rather than half of one, because tensor cores truncate.
    A value that underflows may be flushed to zero.

    Args:
        dtype: The type of the matmul's result.
        device: Where the matmul runs.
        from_fp8: Whether its operands were scaled FP8 numbers.
    """
    accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    limits = torch.finfo(dtype)
    rounds_every_step, rounds_partial_sums = _sums_in_16_bits(dtype, device)
    operand_error = 2 * _operand_ulp(device) if dtype == torch.float32 else 0.0
    per_step = limits.eps if rounds_every_step else torch.finfo(accumulator).eps
    if from_fp8:
        # A check applies the scales in another order than the kernel does, and may multiply the
        # scaled operands in TF32.
        operand_error = 4 * torch.finfo(accumulator).eps + 2 * _operand_ulp(device)
    if from_fp8 and device.type == "cuda":
        per_step += _FP8_SUM_ULP / _FP8_BLOCK
        operand_error += _FP8_SUM_ULP * _FP8_BLOCK
    return Rounding(
        accumulator=accumulator,
        per_step=per_step,
        once=operand_error + (limits.eps if rounds_partial_sums else 0.0),
        of_result=limits.eps,
        underflow=limits.tiny * limits.eps if dtype == torch.float16 else limits.tiny,
        overflow_limit=limits.max / 2,
    )


def norms(matrix: Tensor, dim: int) -> Tensor:
    """Return upper bounds on the Euclidean norms of `matrix` along `dim`.

    By the Cauchy-Schwarz inequality, the product of two norms bounds `sum(|a * b|)`. So the
    tolerance is found without a second matmul, which the fault could corrupt too.
    """
    # Tiny values vanish when they are squared, so add the most that they could have contributed.
    lost = (matrix.shape[dim] * torch.finfo(matrix.dtype).tiny) ** 0.5
    return matrix.square().sum(dim).sqrt_().add_(lost)


def worst_ratio(error: Tensor, tolerance: Tensor, may_overflow: Tensor) -> Tensor:
    """Return a check's score, which is the largest ratio of an error to its tolerance.

    Args:
        error: The measured errors. One that is NaN or infinite gives an infinite score.
        tolerance: The bound on each error.
        may_overflow: Marks the errors to ignore, because healthy hardware could overflow there.
    """
    ratios = (error.abs() / tolerance).nan_to_num(torch.inf, torch.inf)
    return ratios.masked_fill(may_overflow, 0).max()
