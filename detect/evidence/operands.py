"""Find the narrow number formats that a window's operands really have.

A tensor's type may be wider than its values. An FP32 tensor can hold BF16 values, and the checks
store an FP8 operand as FP32, with its scales applied. The format decides which units may have
computed the window, and how to run it again.
"""

import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES, FORMAT_OF
from stuckat.core.formats import FORMATS
from stuckat.detect.checks.products import Product

FP8_FORMATS = ("e4m3", "e5m2")
_SCALING_ERROR = 2.0**-21  # Applying a scale, estimating it and undoing it each round in FP32.


def _peaks(rows: Tensor) -> Tensor:
    """Return each row's largest finite magnitude, as a column."""
    return rows.abs().nan_to_num(0, 0).amax(1, keepdim=True)


def _fitting(rows: Tensor, scales: Tensor, fmt: str) -> Tensor:
    """Mark the rows that hold only a format's numbers times their scale, as a column."""
    unscaled = rows / scales
    error = (unscaled.to(DTYPES[fmt]).float() - unscaled).abs()
    return ~(error > _SCALING_ERROR * unscaled.abs()).any(1, keepdim=True)


def _scales_for(rows: Tensor, peaks: Tensor, fmt: str) -> Tensor | None:
    """Find a scale for each row that takes its peak to one of the format's largest numbers."""
    largest = torch.tensor(FORMATS[fmt].largest).to(DTYPES[fmt]).view(torch.uint8)
    # Between them, these numbers have every mantissa that the peak can have.
    tops = (largest - torch.arange(1 << FORMATS[fmt].man_bits, dtype=torch.uint8)).view(DTYPES[fmt])
    found = torch.zeros_like(peaks)
    for top in tops.float():
        scales = torch.where(peaks > 0, peaks / top, 1)
        fits = _fitting(rows, scales, fmt)
        found = torch.where((found == 0) & (fits if len(peaks) > 1 else fits.all()), scales, found)
    return found.expand(len(rows), 1) if found.all() else None


def fp8_scales(rows: Tensor, fmt: str) -> Tensor | None:
    """Recover the scales of an FP8 operand from its scaled values, or return None if it is not one.

    A scale is known only up to a power of two. We take the one that puts the largest value at the
    top of the format's range, as FP8 training does.

    Args:
        rows: The rows of A or the columns of B, of shape (rows, k).
        fmt: One of `FP8_FORMATS`.

    Returns:
        A scale for each row, of shape (rows, 1). They are all the same if one scale fits all.
    """
    rows = rows.float()
    if _scales_for(rows[:1], _peaks(rows[:1]), fmt) is None:  # This spares most of the work.
        return None
    peaks = _peaks(rows)
    shared = _scales_for(rows, peaks.amax(0, keepdim=True), fmt)
    return _scales_for(rows, peaks, fmt) if shared is None else shared


def scales_on_a_unit(rows: Tensor, fmt: str) -> Tensor:
    """Return what to divide each row by before an FP8 unit reads it, even if it is not FP8.

    Such an operand gets the power of two that exact mode would give it.
    """
    if (scales := fp8_scales(rows, fmt)) is not None:
        return scales
    room = FORMATS[fmt].largest / _peaks(rows.double()).max().clamp(min=2.0**-100)
    return torch.exp2(-room.log2().floor()).expand(len(rows), 1)


def formats_of(window: Product) -> set[str]:
    """Name the formats of the units that can have computed a window.

    Those are its operands' own format, and the narrowest that holds all their values, if that is
    another.
    """
    sides = window.a, window.b.T
    own = {FORMAT_OF[side.dtype] for side in sides}
    fp8 = {fmt for fmt in FP8_FORMATS if all(fp8_scales(side, fmt) is not None for side in sides)}
    if fp8 or own != {"fp32"}:
        return own | fp8
    for fmt in ("bf16", "fp16"):
        if all(((side.to(DTYPES[fmt]) == side) | side.isnan()).all() for side in sides):
            return own | {fmt}
    return own
