"""Counts what replay changed in some tensors, for the event log, without leaving their device."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.injector.rounding import bits_of, widened

Floats = NDArray[np.float64]


def measure_changes(befores: Sequence[Tensor], afters: Sequence[Tensor]) -> Tensor:
    """Compare each healthy tensor with its corrupted version.

    All the pairs are concatenated first, because each torch operation has a fixed cost.

    Returns:
        (3, pairs): the number of elements that changed, the number that stopped being finite, and
        the largest finite error.
    """
    before = torch.cat([tensor.flatten() for tensor in befores])
    after = torch.cat([tensor.flatten() for tensor in afters])
    sizes = [tensor.numel() for tensor in befores]
    old, new = widened(before), widened(after)
    if before.is_cpu and all(sizes):  # NumPy needs far fewer operations, and each costs less.
        return torch.from_numpy(
            _measure_arrays(old.numpy(force=True), new.numpy(force=True), sizes)
        )
    changed = (bits_of(before) != bits_of(after)) & ~(old.isnan() & new.isnan())
    flags = torch.stack([changed, old.isfinite() & ~new.isfinite()]).to(old.dtype)
    errors = (new - old).abs().nan_to_num(0.0, 0.0, 0.0)
    counts = torch.stack([part.sum(1) for part in torch.split(flags, sizes, 1)], 1)
    # An empty part has no maximum, and its sum is the 0 that is wanted.
    largest = [part.max() if len(part) else part.sum() for part in torch.split(errors, sizes)]
    return torch.cat([counts, torch.stack(largest)[None]])


def _measure_arrays(old: Floats, new: Floats, sizes: Sequence[int]) -> Floats:
    """Compute `measure_changes` in NumPy, on the concatenated pairs. No size may be 0."""
    starts = [0, *itertools.accumulate(sizes[:-1])]
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(new - old)
    changed, non_finite = old.view(np.int64) != new.view(np.int64), ~np.isfinite(errors)
    if non_finite.any():
        errors[non_finite] = 0
        changed &= ~(np.isnan(old) & np.isnan(new))
        non_finite = np.isfinite(old) & ~np.isfinite(new)
    counts = (np.add.reduceat(flags, starts) for flags in (changed, non_finite))
    return np.array([*counts, np.maximum.reduceat(errors, starts)])
