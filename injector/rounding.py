"""Rounds tensors to a number format, and flips bits of their encoding in that format.

`emulation/`, `replay/` and `exact/` share this code, so they agree on how FP8 is scaled and how
values saturate. A format is named by a string such as "bf16" or "e4m3". Tensors stay on their
device.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES, INT_DTYPE_OF_SIZE

_FP32_EXPONENT_BITS = 0x7F800000


def bits_of(tensor: Tensor) -> Tensor:
    """View a floating-point tensor as signed integers of the same width."""
    return tensor.view(INT_DTYPE_OF_SIZE[tensor.dtype.itemsize])


def widened(tensor: Tensor) -> Tensor:
    """Convert a tensor to FP64, so that differences do not overflow. MPS has only FP32."""
    return tensor.float() if tensor.device.type == "mps" else tensor.double()


def _summable(tensor: Tensor) -> Tensor:
    """Detach a tensor, and widen it to FP32 if its type has too little range for a sum."""
    values = tensor.detach() if tensor.requires_grad else tensor
    dtype = values.dtype
    return values.float() if dtype.itemsize < 4 and dtype != torch.bfloat16 else values


def norm_of(tensor: Tensor) -> Tensor:
    """Return a tensor's Euclidean norm on its device, which does not wait for that device."""
    norm: Tensor = torch.linalg.vector_norm(_summable(tensor))
    return norm


def _finite_elements(tensor: Tensor) -> Tensor:
    """Copy a tensor's finite elements. NumPy needs far less memory for that than torch does."""
    if not tensor.is_cpu or tensor.dtype == torch.bfloat16:
        values = tensor.flatten()
        return values[values.isfinite()]
    array = tensor.numpy(force=True)
    return torch.from_numpy(array[np.isfinite(array)])


class Rms(NamedTuple):
    """The root mean square of some finite elements, or 0 if there are none, and their number."""

    value: float
    elements: int


def finite_rms(tensor: Tensor, norm: Tensor | None = None) -> Rms:
    """Measure a tensor's finite elements. Pass its `norm_of`, if that is known already.

    For a BF16 tensor, the result has only BF16's precision.
    """
    size, count = float(norm_of(tensor) if norm is None else norm), tensor.numel()
    if 2.0**-40 < size < math.inf:
        return Rms(size / math.sqrt(count), count)
    # Either some element is not finite, or the squares may have overflowed or underflowed.
    values = _finite_elements(_summable(tensor))
    largest = max(map(abs, map(float, torch.aminmax(values)))) if len(values) else 0.0
    if not largest:
        return Rms(0.0, len(values))
    return Rms(largest * float(values.div_(largest).square_().mean().sqrt()), len(values))


def rms_of(tensor: Tensor) -> float:
    """Return the root mean square of a tensor's finite elements, or 0 if it has none."""
    return finite_rms(tensor).value


def pooled_rms(pieces: Sequence[Rms]) -> float:
    """Return the RMS of a tensor's finite elements from that of each of its pieces."""
    total = max(sum(piece.elements for piece in pieces), 1)
    return math.hypot(*(value * math.sqrt(elements / total) for value, elements in pieces))


def tensor_scale(tensor: Tensor, fmt: str) -> Tensor | float:
    """Return the factor by which a tensor is multiplied before it is rounded to `fmt`.

    For FP8, it is the largest power of two that keeps every finite value within the format's range,
    and it is returned as a tensor on the same device. For other formats it is 1.
    """
    if DTYPES[fmt].itemsize > 1 or tensor.numel() == 0:
        return 1.0
    largest = tensor.detach().float().nan_to_num(0.0, 0.0, 0.0).abs().max()
    _, exponent = torch.frexp(torch.finfo(DTYPES[fmt]).max / largest.clamp_min(2.0**-100))
    return torch.ldexp(torch.ones_like(largest), exponent - 1)


def fp8_scale(magnitude: float, fmt: str, limit: float | None = None) -> float:
    """Return the largest power of two by which `magnitude` can be multiplied within a limit.

    Args:
        magnitude: A tensor's largest magnitude, or its RMS. For 0 or Inf the scale is 1, as in
            Transformer Engine.
        fmt: An FP8 format.
        limit: The most that the scaled magnitude may be. The default is the format's largest
            number, as in `tensor_scale`.
    """
    if magnitude in (0, math.inf):
        return 1.0
    limit = limit or torch.finfo(DTYPES[fmt]).max
    return math.ldexp(1.0, math.frexp(limit / max(magnitude, 2.0**-100))[1] - 1)


def _saturating_cast(values: Tensor, fmt: str) -> Tensor:
    """Cast to `fmt`. A finite value beyond the range becomes the largest number of its sign.

    In FP8, Inf also becomes the largest number, as in NVIDIA's `satfinite` cast. NaN stays NaN.
    """
    largest = torch.finfo(DTYPES[fmt]).max
    within_range = values.clamp(-largest, largest)
    if DTYPES[fmt].itemsize > 1:
        within_range = torch.where(values.isinf(), values, within_range)
    return within_range.to(DTYPES[fmt])


def cast_operand(values: Tensor, fmt: str, scale: float = 1.0) -> Tensor:
    """Cast a matmul's operand to `fmt`, the format that a hardware unit reads.

    For FP16 and FP8, the values are multiplied by `scale`, and they saturate. FP32 and BF16 have
    range enough to need neither.
    """
    if values.dtype == DTYPES[fmt] or fmt in ("fp32", "bf16"):
        return values.to(DTYPES[fmt])
    wide = values if values.dtype.itemsize >= 4 else values.float()
    return _saturating_cast(wide * scale, fmt)


def _fp8_round_trip(values: Tensor, fmt: str, scale: Tensor | float) -> Tensor:
    """Scale, cast to FP8, cast back, and undo the scale."""
    wide = values if values.dtype.itemsize >= 4 else values.float()
    return (_saturating_cast(wide * scale, fmt).to(wide.dtype) / scale).to(values.dtype)


def round_result(values: Tensor, fmt: str, scale: Tensor | float) -> Tensor:
    """Round a matmul's result to `fmt`, and return it in its original dtype.

    FP16 and BF16 overflow to Inf. FP8 is rounded at `scale`, and saturates. An Inf stays Inf even
    in FP8. That is because NVIDIA's FP8 training keeps results in a wider type, so an Inf in a
    result does reach the loss and the optimizer.
    """
    if DTYPES[fmt].itemsize > 1:
        return values.to(DTYPES[fmt]).to(values.dtype)
    return torch.where(values.isinf(), values, _fp8_round_trip(values, fmt, scale))


def _round_to_fp8_by_adding(values: Tensor, fmt: str, scale: float) -> Tensor:
    """Round FP32 values as `_fp8_round_trip` does, but several times faster on a CPU.

    A CPU converts to FP8 one element at a time. Instead, this adds a large number to each value and
    subtracts it again. The number is chosen so that FP32's rounding of the sum drops exactly the
    bits that FP8 lacks. The caller must make sure that nothing can leave FP32's range.
    """
    limits = torch.finfo(DTYPES[fmt])
    # Clearing the sign and the fraction leaves the power of two at or below each magnitude.
    binades = (bits_of(values) & _FP32_EXPONENT_BITS).view(torch.float32)
    large = binades.clamp_min_(limits.tiny / scale).mul_(1.5 * 2**23 * limits.eps)
    return (values + large).sub_(large).copysign_(values)


def scale_and_round(values: Tensor, fmt: str, *, is_operand: bool = False) -> Tensor:
    """Round a whole tensor to `fmt` at its `tensor_scale`, and return it in its original dtype.

    Args:
        values: A matmul's operand or result.
        fmt: The format to round to.
        is_operand: This matters only for FP8, in a tensor that holds Inf. A result keeps its Inf.
            An operand is cast as Transformer Engine does it: the scale is 1, since none can be
            computed from Inf, and the Inf becomes the largest number.
    """
    is_fp8 = DTYPES[fmt].itemsize == 1
    if is_fp8 and values.is_cpu and values.dtype == torch.float32:
        low, high = map(float, torch.aminmax(values)) if values.numel() else (0.0, 0.0)
        largest = max(-low, high)
        if 2.0**-60 < largest < 2.0**60:
            return _round_to_fp8_by_adding(values, fmt, fp8_scale(largest, fmt))
    scale = tensor_scale(values, fmt)
    if is_operand and is_fp8:
        return _fp8_round_trip(values, fmt, torch.where(values.isinf().any(), 1.0, scale))
    return round_result(values, fmt, scale)


def _as_signed(bits: int, width: int) -> int:
    """Read a bit pattern as two's complement, since torch's integer types are signed."""
    sign = bits >> (width - 1)
    return bits - (sign << width)


def flip_bits(
    values: Tensor, one_way: tuple[int, int], masks: Tensor, fmt: str, scale: Tensor | float
) -> Tensor:
    """XOR each value's bit pattern in `fmt` with its mask.

    If the values have another dtype, a copy of each is scaled, rounded to `fmt`, and flipped. The
    change that the flip made to the copy is then added to the value, so that the rounding does not
    count as part of the fault's error. If the copy is not finite, before the flip or after it, the
    flipped copy replaces the value.

    Args:
        values: The values to corrupt. They are not modified.
        one_way: The bits that may flip only from 0 to 1, and those that may flip only from 1 to 0.
        masks: A signed integer for each value, as wide as `fmt`.
        fmt: The format whose bits the masks refer to.
        scale: The factor on the values before they are rounded to `fmt`.

    Returns:
        The corrupted values: in `fmt` if that is their dtype, and otherwise `widened`.
    """
    width = 8 * DTYPES[fmt].itemsize
    only_rise, only_fall = (_as_signed(bits, width) for bits in one_way)

    def flipped(numbers: Tensor) -> Tensor:
        bits, flips = bits_of(numbers), masks
        if only_rise or only_fall:
            flips = masks & ~(bits & only_rise | ~bits & only_fall)
        return (bits ^ flips).view(numbers.dtype)

    if values.dtype == DTYPES[fmt]:
        return flipped(values)
    wide = widened(values)
    before = _saturating_cast(wide * scale, fmt)
    after = flipped(before)
    old, new = before.to(wide.dtype) / scale, after.to(wide.dtype) / scale
    corrupted = torch.where(new.isfinite() & old.isfinite(), new + (wide - old), new)
    return torch.where(bits_of(after) == bits_of(before), wide, corrupted)
