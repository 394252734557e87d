"""What checking a convolution needs beyond checking a matmul.

A convolution is a matmul on unfolded patches, but torch may compute it in another way. It may keep
partial sums in 16 bits, or use the FFT or Winograd's algorithm. Those two mix the pixels of a whole
tile, so an output's error can exceed what its own patch could explain. Torch does not say which
algorithm ran, and the bounds here allow for every one that could have.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stuckat.detect.checks.tolerance import Rounding, convolution_operand_ulp, rounded_more
from stuckat.intercept.matmuls import Convolution, Matmul, UnreachableError

# An algorithm's *gain* bounds the sum of the magnitudes of an output's transformed terms, as a
# multiple of the norm of the image times the norm of the filter. For the FFT, that is Parseval's
# theorem. For Winograd's algorithm it follows from the norms of the transforms' rows, which give
# 380 for tiles of 6 x 6 and 610 for tiles of 8 x 8.
_FFT_GAIN, _WINOGRAD_GAIN = 1, 1024
_TRANSFORM_STEPS = 256  # The three transforms together add no more error than so many additions.
_TRANSFORM_ROUNDINGS = 3  # Two transformed operands and their product may be stored in 16 bits.


def _gain(convolution: Convolution, result: Tensor) -> int | None:
    """Return the largest gain among the algorithms that torch may choose.

    It is 0 if all of them compute plain dot products, but may spread a NaN by multiplying it with a
    zero. It is None if they cannot do even that.
    """
    taps = tuple(convolution.kernel.shape[2:])
    if result.device.type == "cpu":
        # NNPACK and ARM's depthwise kernel are in FP32. On x86, oneDNN is chosen before NNPACK.
        onednn: Any = torch.backends.mkldnn
        has_onednn = onednn.is_available() and onednn.enabled
        is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        if result.dtype != torch.float32 or (has_onednn and is_x86):
            return None
        return _WINOGRAD_GAIN
    gain = _WINOGRAD_GAIN
    if result.is_cuda and torch.version.hip is None:
        if any(step != 1 for step in (*convolution.stride, *convolution.dilation)):
            return 0
        if taps == (5, 5):
            raise UnreachableError(
                "cuDNN may compute a 5 x 5 convolution with large Winograd tiles, whose rounding "
                "has no published bound"
            )
        gain = _WINOGRAD_GAIN if taps == (3, 3) else _FFT_GAIN
    if gain == _WINOGRAD_GAIN and result.dtype == torch.float16:
        raise UnreachableError(
            "Winograd's algorithm may compute this convolution, and its rounding in FP16 could be "
            "as large as any error"
        )
    return gain


def _narrow_roundings(matmul: Matmul, convolution: Convolution, is_kernel_gradient: bool) -> int:
    """Count how often a kernel may round an output's partial sum to a 16-bit type."""
    taps, is_cpu = math.prod(convolution.kernel.shape[2:]), matmul.out.tensor.device.type == "cpu"
    if is_kernel_gradient:
        # A CPU adds up the images one by one. A GPU may split the sum in any way.
        return len(matmul.a.source) if is_cpu else matmul.a.k
    if is_cpu:
        return taps + 1 if matmul.out.folded else 0  # Overlapping patches are added one by one.
    return taps + 2


def _largest_norm(values: Tensor, kept_axes: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Bound the largest Euclidean norm over all the other axes, as `tolerance.norms` does."""
    axes = [axis for axis in range(values.dim()) if axis not in kept_axes]
    norms: Tensor = torch.linalg.vector_norm(values, dim=axes, dtype=dtype)
    return norms.max().add_(math.sqrt(values.numel() * torch.finfo(dtype).tiny))


def convolution_bounds(matmul: Matmul, rounding: Rounding) -> tuple[Rounding, Tensor | None]:
    """Widen the bound on a matmul's rounding to one that holds for a convolution.

    Args:
        matmul: One of the three matmuls of a convolution.
        rounding: The bound that it would have as a plain matmul.

    Returns:
        The wider bound, and the `Product.slack` of all its outputs.

    Raises:
        UnreachableError: Torch may have used an algorithm whose rounding cannot be bounded.
    """
    convolution, result = matmul.out.convolution, matmul.out.tensor
    assert convolution is not None
    gain = _gain(convolution, result)
    is_kernel_gradient = matmul.out.matrices == convolution.kernel_gradient
    operand_error = 0.0
    if result.dtype == torch.float32:
        operand_error = max(rounding.once, 2 * convolution_operand_ulp(result.device))
        rounding = rounding._replace(once=operand_error)
    elif result.dtype.itemsize == 2:
        operand_error = _TRANSFORM_ROUNDINGS * rounding.of_result
        count = _narrow_roundings(matmul, convolution, is_kernel_gradient)
        rounding = rounded_more(rounding, count)
    if gain is None:
        return rounding, None

    # The whole tensors count, since a kernel may transform several images or channels together.
    first, second, wide = matmul.a.source, matmul.b.source, rounding.accumulator
    if is_kernel_gradient:
        length, norms = matmul.a.k, [_largest_norm(side, [1], wide) for side in (first, second)]
    else:
        images, filters = (
            torch.unflatten(values, axis, (convolution.groups, -1))
            for values, axis in ((first, 1), (second, 0))
        )
        length, outputs = images.shape[2], 2 if matmul.out.folded else 1
        norms = [_largest_norm(images, [0, 1], wide), _largest_norm(filters, [0, outputs], wide)]
    relative = operand_error + (length + _TRANSFORM_STEPS) * torch.finfo(wide).eps
    # In this order, the slack is infinite if a transformed value could overflow.
    return rounding, (norms[0] * norms[1]).mul_(2 * gain).mul_(relative / 2)


def gathered_patches(
    matmul: Matmul, group: int, box: Sequence[slice], channels: slice
) -> tuple[Tensor, Tensor]:
    """Give the operands of some pixels of a result into which overlapping patches were added.

    Such a result is also a plain convolution, of the flipped kernel with an image that has zeros
    between its pixels. Only the part of that image which the box needs is made.

    Args:
        matmul: A transposed convolution, or the gradient of a convolution's input.
        group: The group of channels.
        box: A slice of the images, and then one of each axis of the result's positions.
        channels: The result's channels, within the group.

    Returns:
        The patches, as (images, *positions, channels, *taps), and the filters, as (result's
        channels, channels, *taps).
    """
    convolution = matmul.out.convolution
    assert convolution is not None
    taps, (strides, paddings, dilations) = convolution.kernel.shape[2:], convolution.settings()
    source = torch.unflatten(matmul.a.source, 1, (convolution.groups, -1))[box[0], group]
    sizes, taken, placed = [], [], []
    for axis, span in enumerate(box[1:]):
        stride, reach = strides[axis], dilations[axis] * (taps[axis] - 1)
        # Pixel i of the source lies at i * stride, and the box needs the places from low to high.
        low, high = span.start + paddings[axis] - reach, span.stop + paddings[axis]
        first = max(0, math.ceil(low / stride))
        stop = max(first, min(source.shape[2 + axis], math.ceil(high / stride)))
        start = first * stride - low
        sizes.append(high - low)
        taken.append(slice(first, stop))
        placed.append(slice(start, start + (stop - first) * stride, stride))
    patches = source.new_zeros(*source.shape[:2], *sizes)
    patches[:, :, *placed] = source[:, :, *taken]
    for axis, (count, dilation) in enumerate(zip(taps, dilations, strict=True)):
        patches = patches.unfold(2 + axis, dilation * (count - 1) + 1, 1)[..., ::dilation]
    filters = torch.unflatten(convolution.kernel, 0, (convolution.groups, -1))[group, :, channels]
    return patches.movedim(1, 1 + len(taps)), filters.flip([*range(-len(taps), 0)]).transpose(0, 1)
