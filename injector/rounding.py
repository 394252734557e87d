"""Rounding tensors to a number format, and changing their bits in one. All stays on the device."""

import math

import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES, INTEGERS


def bits_of(tensor: Tensor) -> Tensor:
    return tensor.view(INTEGERS[tensor.dtype.itemsize])


def widened(tensor: Tensor) -> Tensor:
    """Give values exactly, in a type with room for their differences."""
    return tensor.float() if tensor.device.type == "mps" else tensor.double()


def rms_of(tensor: Tensor) -> float:
    """Give the root mean square of the finite elements, or 0; for BF16, to its own precision."""
    values = tensor.detach()
    if values.dtype.itemsize < 4 and values.dtype != torch.bfloat16:
        values = values.float()
    size = float(torch.linalg.vector_norm(values))
    if 2.0**-40 < size < math.inf:
        return size / math.sqrt(values.numel())
    values = values[values.isfinite()]  # or its squares left the range
    largest = float(values.abs().max()) if len(values) else 0.0
    return largest and largest * float((values / largest).square().mean().sqrt())


def scale_for(tensor: Tensor, fmt: str) -> Tensor | float:
    """FP8 is scaled for each tensor: by the power of two that takes its largest finite magnitude
    to the top binade of the range. Other formats are not scaled."""
    if DTYPES[fmt].itemsize > 1 or tensor.numel() == 0:
        return 1.0
    largest = tensor.detach().float().nan_to_num(0.0, 0.0, 0.0).abs().max()
    _, exponent = torch.frexp(torch.finfo(DTYPES[fmt]).max / largest.clamp_min(2.0**-100))
    return torch.ldexp(torch.ones_like(largest), exponent - 1)


def fp8_scale(size: float, fmt: str, wanted: float | None = None) -> float:
    """Give what `scale_for` does, from a magnitude that is known; or aim it at `wanted`.

    A magnitude of 0 or Inf gives no scale, so it is 1, as in Transformer Engine.
    """
    if size in (0, math.inf):
        return 1.0
    wanted = wanted or torch.finfo(DTYPES[fmt]).max
    return math.ldexp(1.0, math.frexp(wanted / max(size, 2.0**-100))[1] - 1)


def _saturated(values: Tensor, fmt: str) -> Tensor:
    """Cast, and take a finite value beyond the range to the largest number of its sign.

    In FP8 that goes for Inf too, as in NVIDIA's `satfinite` cast. NaN stays NaN.
    """
    largest = torch.finfo(DTYPES[fmt]).max
    within_range = values.clamp(-largest, largest)
    if DTYPES[fmt].itemsize > 1:
        within_range = torch.where(values.isinf(), values, within_range)
    return within_range.to(DTYPES[fmt])


def converted(values: Tensor, fmt: str, scale: float = 1.0) -> Tensor:
    """Give an operand as a unit takes it. FP16 and FP8 saturate; the others have FP32's range."""
    if values.dtype == DTYPES[fmt] or fmt in ("fp32", "bf16"):
        return values.to(DTYPES[fmt])
    return _saturated((values if values.dtype.itemsize >= 4 else values.float()) * scale, fmt)


def _through_fp8(values: Tensor, fmt: str, scale: Tensor | float) -> Tensor:
    wide = values if values.dtype.itemsize >= 4 else values.float()
    return (_saturated(wide * scale, fmt).to(wide.dtype) / scale).to(values.dtype)


def rounded(values: Tensor, fmt: str, scale: Tensor | float) -> Tensor:
    """Round a matmul's result to `fmt`, and give it in its own type.

    FP16 and BF16 overflow to Inf, and FP8 saturates. An Inf stays even in FP8: NVIDIA's recipe
    keeps results in a wider type, so there no cast hides one from the loss or from the optimizer.
    """
    if DTYPES[fmt].itemsize > 1:
        return values.to(DTYPES[fmt]).to(values.dtype)
    return torch.where(values.isinf(), values, _through_fp8(values, fmt, scale))


def scaled_and_rounded(values: Tensor, fmt: str, *, is_operand: bool = False) -> Tensor:
    """Give `rounded` at the tensor's own scale, or cast an operand as FP8 training does.

    The two differ only for FP8, in a tensor that holds Inf. Transformer Engine can take no scale
    from such an operand, so it casts it with a scale of 1, and the Inf becomes the largest number.

    A CPU converts to FP8 one element at a time. Adding and taking away a number whose last place
    is FP8's rounds alike, several times faster, wherever neither can leave FP32's range.
    """
    if DTYPES[fmt].itemsize == 1 and values.is_cpu and values.dtype == torch.float32:
        low, high = map(float, torch.aminmax(values)) if values.numel() else (0.0, 0.0)
        if 2.0**-60 < (largest := max(-low, high)) < 2.0**60:
            limits, factor = torch.finfo(DTYPES[fmt]), fp8_scale(largest, fmt)
            binades = (bits_of(values) & 0x7F800000).view(torch.float32)
            large = binades.clamp_min_(limits.tiny / factor).mul_(1.5 * 2**23 * limits.eps)
            return (values + large).sub_(large).copysign_(values)
    own_scale = scale_for(values, fmt)
    if is_operand and DTYPES[fmt].itemsize == 1:
        return _through_fp8(values, fmt, torch.where(values.isinf().any(), 1.0, own_scale))
    return rounded(values, fmt, own_scale)


def with_bits_changed(
    values: Tensor, one_way: tuple[int, int], masks: Tensor, fmt: str, scale: Tensor | float
) -> Tensor:
    """XOR each value's pattern in `fmt` with its mask; the `one_way` bits only rise, and only fall.

    A value of another type is scaled and rounded to `fmt`, changed there, and moved by the
    difference, so that the rounding is not blamed on the fault. A result that is not finite
    replaces it. The result is in the widened type, unless the values are in `fmt`.
    """
    width = 8 * DTYPES[fmt].itemsize
    rising, falling = (bits - (bits >> width - 1 << width) for bits in one_way)  # as signed

    def changed(numbers: Tensor) -> Tensor:
        bits = bits_of(numbers)
        flips = masks & ~(bits & rising | ~bits & falling) if rising or falling else masks
        return (bits ^ flips).view(numbers.dtype)

    if values.dtype == DTYPES[fmt]:
        return changed(values)
    wide = widened(values)
    before = _saturated(wide * scale, fmt)
    after = changed(before)
    old, new = before.to(wide.dtype) / scale, after.to(wide.dtype) / scale
    moved = torch.where(new.isfinite() & old.isfinite(), new + (wide - old), new)
    return torch.where(bits_of(after) == bits_of(before), wide, moved)
