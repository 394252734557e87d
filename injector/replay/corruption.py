"""Corrupting one tensor, in the tiles that a pattern draws."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.dtypes import DTYPES, FORMAT_OF
from stuckat.gates.simulate.bits import Words
from stuckat.injector.replay.chain_profile import ChainErrors, Product
from stuckat.injector.replay.patterns import Indices, Pattern, chosen_by
from stuckat.injector.rounding import (
    bits_of,
    rounded,
    scale_for,
    scaled_and_rounded,
    with_bits_changed,
)

# Which axes of a tensor are the columns of the matrix that a matmul would have given: the last one,
# the second (its channels), or all after the first (the rest of a weight).
Columns = Literal["last", "channels", "rest"]


class Change(NamedTuple):
    """What was done to a tensor."""

    memory: Tensor  # a flat view of the tensor's memory
    offsets: Tensor  # in that
    stored: Tensor  # what it held there
    before: Tensor  # the same, but rounded if its format is emulated
    after: Tensor
    details: dict[str, Any]  # for its event


def is_plain(tensor: Tensor) -> bool:
    """Tell whether a tensor holds floating-point values in memory that we can index."""
    dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return dense and tensor.dtype in FORMAT_OF


def memory_of(tensor: Tensor) -> Tensor:
    """View as one row all the memory that a tensor spans, with any gaps."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided((1 + sum((size - 1) * stride for size, stride in steps),), (1,))


def _offsets(tensor: Tensor, elements: Indices) -> Indices:
    """Find in memory the elements that have these numbers in the tensor's own order."""
    if tensor.is_contiguous():
        return elements
    offsets: Indices = np.dot(tensor.stride(), np.unravel_index(elements, tensor.shape))
    return offsets


def _on_device(values: NDArray[Any], beside: Tensor) -> Tensor:
    return torch.from_numpy(values).to(beside.device, non_blocking=True)


def altered(
    values: Tensor,
    pattern: Pattern,
    picks: Words,
    chains: ChainErrors | None,
    fmt: str,
    scale: Tensor | float,
) -> Tensor:
    """Give each value the chain's error that it picks, or else its mask, in `fmt` at `scale`."""
    if chains:
        with np.errstate(over="ignore"):
            errors = chosen_by(picks, chains.errors) * chains.factor
            return values + _on_device(errors.astype(f"f{max(values.element_size(), 4)}"), values)
    size = DTYPES[fmt].itemsize
    flips = pattern.flips(8 * size)
    masks = chosen_by(picks, flips.masks).astype(f"u{size}").view(f"i{size}")
    return with_bits_changed(values, flips.one_way, _on_device(masks, values), fmt, scale)


def corrupt_tiles(
    tensor: Tensor,
    pattern: Pattern,
    *,
    columns: Columns,
    emulated: str | None,
    seed: int,
    purpose: str,
    product: Callable[[], Product],
) -> Change:
    """Corrupt a tensor in place.

    Args:
        tensor: One that `is_plain`, and is not empty.
        pattern: The fault's errors.
        columns: How to see the tensor as a matrix.
        emulated: The format that `emulate` rounds this tensor to, if it does.
        seed: The site's.
        purpose: With the seed, it decides the draws.
        product: Measures the matmul behind the tensor, which only the "chain" profile needs.
    """
    view = tensor.movedim(1, -1) if columns == "channels" and tensor.dim() > 1 else tensor
    row_axes = max(min(1, view.dim() - 1) if columns == "rest" else view.dim() - 1, 0)
    sides = math.prod(view.shape[:row_axes]), math.prod(view.shape[row_axes:])
    chains = pattern.chain_errors(product()) if pattern.has_chains else None
    places = pattern.places(*sides, seed, purpose, chains)
    held = emulated or FORMAT_OF[tensor.dtype]
    fmt = pattern.format_for(held)

    offsets = _on_device(_offsets(view, places.elements), tensor)
    memory = memory_of(tensor)
    before = stored = memory[offsets]
    held_values = tensor
    if emulated:  # the fault meets the rounded values
        held_values = scaled_and_rounded(tensor, emulated)
        before = rounded(stored, emulated, scale_for(tensor, emulated))
    scale = 1.0 if chains else scale_for(held_values, fmt)
    after = altered(before, pattern, places.picks, chains, fmt, scale)
    if emulated and (chains or emulated != fmt):
        after = rounded(after, emulated, scale_for(held_values, emulated))
    after = after.to(tensor.dtype)
    # `emulate` rounds later. Until then, a check must find the other values as they were computed.
    memory[offsets] = (
        torch.where(bits_of(after) == bits_of(before), stored, after) if emulated else after
    )
    top, left = places.corner or (None, None)
    details = {"fault_format": fmt, "tensor_format": held, "tile_row": top, "tile_column": left}
    return Change(memory, offsets, stored, before, after, details)
