"""The scale at which an FP8 unit reads an operand. It depends on the whole operand.

As in FP8 training, only a tensor that is cast to FP8 is scaled. If the unit's accumulator is wider
than FP8, the scale takes the operand's largest magnitude to the top of the range. With an FP8
accumulator the sums must fit too, so the scale is set by the operand's RMS.

A scale is found in two steps, so that the number between them can share a transfer from a GPU.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES
from stuckat.core.formats import FP8_SUM_RMS
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.injector.rounding import finite_rms, fp8_scale, norm_of, pooled_rms


def is_scaled(unit: MultiplyAddUnit, side: int, dtype: torch.dtype) -> bool:
    """Tell whether a unit scales its A (side 0) or B (side 1), if that operand has this type."""
    fmt = unit.formats[side]
    return fmt.width <= 8 and dtype != DTYPES[fmt.name]


def size_of(unit: MultiplyAddUnit, tensor: Tensor) -> Tensor:
    """Reduce an operand to the one number that sets its scale, on the operand's device."""
    if unit.result.width <= 8:
        return norm_of(tensor)
    return tensor.float().abs().nan_to_num(nan=0.0, posinf=math.inf).max()


def scale_of(unit: MultiplyAddUnit, side: int, pieces: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Return the power of two by which an operand is multiplied before it is converted.

    Args:
        unit: The unit that will read the operand.
        side: 0 for A, or 1 for B.
        pieces: The operand, whole or in pieces, each with its `size_of`.
    """
    fmt = unit.formats[side].name
    if unit.result.width > 8:
        return fp8_scale(max(float(size) for _, size in pieces), fmt)
    return fp8_scale(pooled_rms([finite_rms(*piece) for piece in pieces]), fmt, FP8_SUM_RMS)
