"""Replay in stored weights, with `target="weights"`: they are corrupted where they lie."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from stuckat.core.errors import OptionError
from stuckat.injector.replay.checkpoints import healthy_checkpoints
from stuckat.injector.replay.corruption import Change, Columns, is_plain, memory_of
from stuckat.injector.replay.site import ReplaySite, Target
from stuckat.injector.rounding import bits_of
from stuckat.injector.site import WEIGHTS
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


class _Corrupted(NamedTuple):
    owner: "StoredWeights"
    target: Target
    weight: Tensor
    change: Change


_corrupted: list[_Corrupted] = []  # of every open block, in the order in which they were made
_open_blocks: list["StoredWeights"] = []
_checkpoints = ExitStack()  # open while any block is


def _undo(weight: Tensor, change: Change) -> None:
    """Put the healthy values back, except where the user has written others since. The weight may
    have been moved or converted meanwhile."""
    memory = memory_of(_values_of(weight))
    if memory.shape == change.memory.shape:
        offsets = change.offsets.to(memory.device)
        now, wrong = memory[offsets], change.after.to(memory)
        is_wrong = (bits_of(now) == bits_of(wrong)) | (now.isnan() & wrong.isnan())
        memory[offsets] = torch.where(is_wrong, change.stored.to(memory), now)


@contextmanager
def _briefly_healthy(only: Tensor | None) -> Iterator[None]:
    """Undo every change, or those to one weight, and afterwards put back the very same bits."""
    with ExitStack() as redo:
        for _, _, weight, change in reversed(_corrupted):
            if only is None or only is weight:
                memory = memory_of(_values_of(weight))
                if memory.shape == change.memory.shape:
                    offsets = change.offsets.to(memory.device)
                    redo.callback(memory.__setitem__, offsets, memory[offsets])
                    _undo(weight, change)
        yield


def _weights_at_risk() -> list[Tensor]:
    """Give the weights that are corrupt now, or may be so later in an open block."""
    sites = [site for block in _open_blocks for site in block.sites]
    layers = [layer for site in sites for layer in site.layers_with_faulty_memory()]
    later = [weight for layer in layers for weight in layer.own_weights()]
    return [*(entry.weight for entry in _corrupted), *later]


class StoredWeights:
    """One block's changes to a model's weights."""

    def __init__(self, sites: Sequence[ReplaySite]) -> None:
        self.sites = [site for site in sites if site.site.target == WEIGHTS]
        self._hook: RemovableHandle | None = None

    def open(self) -> None:
        """From now until `close`, keep the corruption out of checkpoints and copies."""
        if self.sites:
            if not _open_blocks:
                _checkpoints.enter_context(healthy_checkpoints(_weights_at_risk, _briefly_healthy))
            _open_blocks.append(self)

    def corrupt(self, target: Target) -> None:
        """Corrupt one of the target's weights, drawn by size, unless it is corrupt already."""
        if any(entry.target is target for entry in _corrupted):
            return
        weights = target.layer.own_weights()
        ends = list(itertools.accumulate(_values_of(weight).numel() for weight in weights))
        weight = weights[min(bisect.bisect(ends, target.pick * ends[-1]), len(ends) - 1)]
        # A closure's second evaluation corrupts the weight again, within the same step.
        is_logged, target.draw.ran = not target.draw.ran, True
        columns: Columns = "last" if target.layer.operation == "matrices" else "rest"
        if change := target.corrupt(_values_of(weight), is_logged=is_logged, columns=columns):
            _corrupted.append(_Corrupted(self, target, weight, change))
            torch.clear_autocast_cache()
        if self._hook is None:  # an optimizer that `inject` was not given may update it too
            self._hook = register_optimizer_step_pre_hook(
                torch.compiler.disable(self._before_any_update)  # type: ignore[no-untyped-call]
            )

    def _before_any_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if any(id(entry.weight) in trained for entry in _corrupted if entry.owner is self):
            self.restore()

    def restore(self) -> None:
        """Undo our changes, and those of other blocks to the same weights, the latest first. The
        others are made again when the model is next called."""
        weights = {id(entry.weight) for entry in _corrupted if entry.owner is self}
        for entry in reversed(_corrupted if weights else ()):
            if id(entry.weight) in weights:
                _undo(entry.weight, entry.change)
        if weights:
            _corrupted[:] = [entry for entry in _corrupted if id(entry.weight) not in weights]
            torch.clear_autocast_cache()

    def close(self) -> None:
        self.restore()
        if self._hook is not None:
            self._hook.remove()
            self._hook = None
        if self in _open_blocks:
            _open_blocks.remove(self)
        if not _open_blocks:
            _checkpoints.close()
