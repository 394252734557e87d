"""Applies a fault's errors to one tensor, in place and on the tensor's device.

This is the last step of replay, the mode that copies errors into a model's tensors.
`Target.corrupt` calls `corrupt_tiles`, which treats the tensor as a matrix, has an `ErrorPattern`
draw some elements, and changes only those. The `Change` that it returns goes to the event log, and
lets `stored_weights.py` undo the corruption.

The fault's `profile` option chooses between two kinds of error. With "mask", bits of the element
are flipped. With "chain", an error is added to it. That error comes from a *chain*: a whole dot
product that `chain_profile.py` has simulated on the faulty gates.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.dtypes import DTYPES, FORMAT_OF
from stuckat.gates.simulate.bits import Words
from stuckat.injector.replay.chain_profile import ChainErrors, MatmulStats
from stuckat.injector.replay.patterns import ErrorPattern, Indices, select_by_picks
from stuckat.injector.rounding import (
    bits_of,
    flip_bits,
    round_result,
    scale_and_round,
    tensor_scale,
)

# Which axes of a tensor are the columns when it is viewed as a matrix. "last" is the last axis,
# "channels" is the second, as in a convolution, and "rest" is all but the first, as in a weight.
ColumnAxes = Literal["last", "channels", "rest"]


class Change(NamedTuple):
    """What `corrupt_tiles` did to a tensor.

    Attributes:
        memory: A flat view of the tensor's memory.
        offsets: The positions in `memory` that the fault reached.
        original: The values that were at those positions.
        before: The values that the errors were applied to. They equal `original`, except that under
            `emulate` they are rounded to the emulated format.
        after: The corrupted values.
        details: Four fields for the event log: the number formats of the fault and of the tensor,
            and the top row and left column of the corrupted tile.
    """

    memory: Tensor
    offsets: Tensor
    original: Tensor
    before: Tensor
    after: Tensor
    details: dict[str, Any]


def is_dense_float(tensor: Tensor) -> bool:
    """Tell whether a tensor holds floating-point values in ordinary memory that we can index."""
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype in FORMAT_OF


def memory_of(tensor: Tensor) -> Tensor:
    """Return a flat view of all the memory that a tensor spans, including any gaps."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in axes)
    return tensor.as_strided((last_offset + 1,), (1,))


def _memory_offsets(tensor: Tensor, elements: Indices) -> Indices:
    """Convert positions in a tensor's row-major order to offsets in its memory."""
    if tensor.is_contiguous():
        return elements
    offsets: Indices = np.dot(tensor.stride(), np.unravel_index(elements, tensor.shape))
    return offsets


def _to_device_of(tensor: Tensor, values: NDArray[Any]) -> Tensor:
    return torch.from_numpy(values).to(tensor.device, non_blocking=True)


def apply_errors(
    values: Tensor,
    pattern: ErrorPattern,
    picks: Words,
    chains: ChainErrors | None,
    fmt: str,
    scale: Tensor | float,
) -> Tensor:
    """Return a copy of `values`, with one of the fault's errors applied to each element.

    Args:
        values: (elements,): the healthy values.
        pattern: Supplies the bit masks.
        picks: 32 random bits for each value, which select its error.
        chains: The errors of simulated dot products, one of which is added to each value. If None,
            bits are flipped instead.
        fmt: The format in which bits are flipped.
        scale: The factor on the values before they are rounded to `fmt`.
    """
    if chains:
        with np.errstate(over="ignore"):
            errors = select_by_picks(picks, chains.errors) * chains.factor
            errors = errors.astype(f"f{max(values.element_size(), 4)}")
            return values + _to_device_of(values, errors)
    itemsize = DTYPES[fmt].itemsize
    flips = pattern.flips(8 * itemsize)
    masks = select_by_picks(picks, flips.masks).astype(f"u{itemsize}").view(f"i{itemsize}")
    return flip_bits(values, flips.one_way, _to_device_of(values, masks), fmt, scale)


def _as_matrix(tensor: Tensor, column_axes: ColumnAxes) -> tuple[Tensor, int, int]:
    """Return a view whose column axes come last, and its numbers of rows and of columns."""
    if tensor.dim() <= 1:
        return tensor, 1, tensor.numel()
    view = tensor.movedim(1, -1) if column_axes == "channels" else tensor
    row_axes = 1 if column_axes == "rest" else view.dim() - 1
    return view, math.prod(view.shape[:row_axes]), math.prod(view.shape[row_axes:])


def corrupt_tiles(
    tensor: Tensor,
    pattern: ErrorPattern,
    *,
    column_axes: ColumnAxes,
    emulated: str | None,
    seed: int,
    purpose: str,
    execution: str,
    measure: Callable[[], MatmulStats],
) -> Change:
    """Corrupt a tensor in place, in the tiles that a pattern draws.

    Args:
        tensor: It must pass `is_dense_float`, and must not be empty.
        pattern: The fault's errors.
        column_axes: How to view the tensor as a matrix.
        emulated: The format that `emulate` will round this tensor to, if any.
        seed: The `seed` option that the user gave with the fault.
        purpose: A name for this tensor in this step. Together with `seed`, it selects the stream of
            random numbers.
        execution: Is added to `purpose` for the draws that differ each time the tensor is computed.
        measure: Returns the length and the operands' RMS of the matmul that gave the tensor. It is
            called only if dot products must be simulated.
    """
    view, rows, columns = _as_matrix(tensor, column_axes)
    stats = measure() if pattern.has_chains else None
    if pattern.is_transient:
        drawn, chains = pattern.draw_strike(rows, columns, seed, purpose, execution, stats)
    else:
        chains = pattern.chain_errors(stats) if stats else None
        drawn = pattern.draw_elements(rows, columns, seed, purpose, chains, execution)
    tensor_format = emulated or FORMAT_OF[tensor.dtype]
    fault_format = pattern.format_for(tensor_format)

    offsets = _to_device_of(tensor, _memory_offsets(view, drawn.elements))
    memory = memory_of(tensor)
    before = original = memory[offsets]
    rounded_tensor = tensor
    if emulated:  # Apply the errors to the values as the emulated format would hold them.
        rounded_tensor = scale_and_round(tensor, emulated)
        before = round_result(original, emulated, tensor_scale(tensor, emulated))
    scale = 1.0 if chains else tensor_scale(rounded_tensor, fault_format)
    after = apply_errors(before, pattern, drawn.picks, chains, fault_format, scale)
    if emulated and (chains or emulated != fault_format):
        after = round_result(after, emulated, tensor_scale(rounded_tensor, emulated))
    after = after.to(tensor.dtype)

    if emulated:
        # `emulate` rounds the tensor later. Until then, values that the fault did not change must
        # stay unrounded, or a detector's check would see the rounding as an error.
        memory[offsets] = torch.where(bits_of(after) == bits_of(before), original, after)
    else:
        memory[offsets] = after
    top, left = drawn.corner or (None, None)
    details = {
        "fault_format": fault_format,
        "tensor_format": tensor_format,
        "tile_row": top,
        "tile_column": left,
    }
    return Change(memory, offsets, original, before, after, details)
