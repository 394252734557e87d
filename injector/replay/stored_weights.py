"""Replay in stored weights, with `target="weights"`: they are corrupted where they lie."""

import bisect
import itertools

import torch
from torch import Tensor

from stuckat.core.errors import OptionError
from stuckat.injector.replay.corruption import Change, Columns, is_plain
from stuckat.injector.replay.site import Target
from stuckat.injector.rounding import bits_of
from stuckat.intercept.layers import Layer
from stuckat.intercept.torch_internals import shard_of


def _values_of(weight: Tensor) -> Tensor:
    """Give the memory of this rank's part, through which autograd notices no change."""
    return shard_of(weight).data


def check_weights(layer: Layer) -> None:
    """Refuse a layer whose weights are not stored as plain floating-point numbers."""
    for weight in layer.own_weights():
        if not is_plain(values := _values_of(weight)):
            stored = values.dtype if type(values) is Tensor else type(values).__name__
            raise OptionError(
                f"layer {layer.name!r} stores its weight as {stored}, and target='weights' needs "
                "floating-point numbers; choose other layers with `layer`"
            )


class StoredWeights:
    """The changes that are in a model's weights now."""

    def __init__(self) -> None:
        self._changes: list[Change] = []
        self._targets: set[Target] = set()

    def corrupt(self, target: Target) -> None:
        """Corrupt one of the target's weights, drawn by size, unless it is corrupt already."""
        if target in self._targets:
            return
        self._targets.add(target)
        weights = [_values_of(weight) for weight in target.layer.own_weights()]
        ends = list(itertools.accumulate(weight.numel() for weight in weights))
        weight = weights[min(bisect.bisect(ends, target.pick * ends[-1]), len(ends) - 1)]
        # A closure's second evaluation corrupts the weight again, within the same step.
        is_logged, target.activation.ran = not target.activation.ran, True
        columns: Columns = "last" if target.layer.operation == "matrices" else "rest"
        if change := target.corrupt(weight, is_logged=is_logged, columns=columns):
            self._changes.append(change)
        torch.clear_autocast_cache()

    def restore(self) -> None:
        """Undo every change, except where the user has written other values since."""
        if self._changes:
            torch.clear_autocast_cache()
        while self._changes:
            change = self._changes.pop()
            now = change.memory[change.offsets]
            untouched = bits_of(now) == bits_of(change.after)
            change.memory[change.offsets] = torch.where(untouched, change.stored, now)
        self._targets.clear()
