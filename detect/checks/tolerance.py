"""How far rounding alone can take a matmul's result, in any order of summation."""

from typing import NamedTuple

import torch
from torch import Tensor

_TF32, _BF16 = 2.0**-10, 2.0**-7  # an ulp of 1
# An FP8 tensor core adds 32 products at a time, and keeps 13 fraction bits of each term.
_FP8_BLOCK, _FP8_SUM_ULP = 32, 2.0**-13


class Rounding(NamedTuple):
    """An output of a dot product of `k` terms is within
    `(k * step + once) * sum(|a * b|) + result * |output| + (k + 1) * floor` of the true one."""

    wide: torch.dtype  # the accumulator's type, in which checks are computed too
    step: float
    once: float
    result: float
    floor: float
    largest: float  # a sum that may pass this may overflow


def _operand_ulp(device: torch.device) -> float:
    """Torch may be allowed to multiply FP32 in a narrower format."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)
    if precision is None:  # an older torch has only the one setting
        precision = {"high": "tf32", "medium": "bf16"}.get(torch.get_float32_matmul_precision())
    return {"tf32": _TF32, "bf16": _BF16}.get(str(precision), 0.0)


def _sums_narrowly(dtype: torch.dtype, device: torch.device) -> tuple[bool, bool]:
    """Tell whether a GPU may round to a 16-bit type each step's sum, and partial sums."""
    if device.type != "cuda" or dtype.itemsize > 2:
        return False, False
    allowed, name = torch.backends.cuda.matmul, "fp16" if dtype == torch.float16 else "bf16"
    return (
        name == "fp16" and getattr(allowed, "allow_fp16_accumulation", False),
        getattr(allowed, f"allow_{name}_reduced_precision_reduction"),
    )


def rounding_of(dtype: torch.dtype, device: torch.device, *, of_fp8: bool = False) -> Rounding:
    """Take a whole ulp for each rounding, since tensor cores truncate; and underflow as a flush."""
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    own, (each_step, partial_sums) = torch.finfo(dtype), _sums_narrowly(dtype, device)
    operands = 2 * _operand_ulp(device) if dtype == torch.float32 else 0.0
    step = own.eps if each_step else torch.finfo(wide).eps
    if of_fp8:  # scales are applied in another order, and a check may multiply them in TF32
        operands = 4 * torch.finfo(wide).eps + 2 * _operand_ulp(device)
    if of_fp8 and device.type == "cuda":
        step, operands = step + _FP8_SUM_ULP / _FP8_BLOCK, operands + _FP8_SUM_ULP * _FP8_BLOCK
    return Rounding(
        wide=wide,
        step=step,
        once=operands + own.eps * partial_sums,
        result=own.eps,
        floor=own.tiny * own.eps if dtype == torch.float16 else own.tiny,
        largest=own.max / 2,
    )


def norms(matrix: Tensor, dim: int) -> Tensor:
    """Give upper bounds, although small squares underflow. By Cauchy and Schwarz, the product of
    two bounds `sum(|a * b|)`, with no matmul that a fault could reach."""
    lost = (matrix.shape[dim] * torch.finfo(matrix.dtype).tiny) ** 0.5
    return matrix.square().sum(dim).sqrt_().add_(lost)


def excess(error: Tensor, tolerance: Tensor, may_overflow: Tensor) -> Tensor:
    """Give the largest error over its tolerance. One that is not finite, where nothing could have
    overflowed, is infinitely large."""
    ratios = (error.abs() / tolerance).nan_to_num(torch.inf, torch.inf)
    return ratios.masked_fill(may_overflow, 0).max()
