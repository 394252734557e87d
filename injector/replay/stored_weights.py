"""Corrupts weights in memory for `inject(..., target="weights")`, and restores them.

A weight is corrupted when the step first calls the model. It is restored before the optimizer's
update, when the step ends and when the `inject` block ends, so errors do not pile up. Several
blocks may corrupt the same weight, so this module keeps one list of changes for all of them.

A `ReplaySite` is one fault with its options, and a `Target` is a layer that it corrupts in a step.
"""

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
from stuckat.injector.replay.corruption import Change, ColumnAxes, is_dense_float, memory_of
from stuckat.injector.replay.site import ReplaySite, Target
from stuckat.injector.rounding import bits_of
from stuckat.intercept.layers import Layer
from stuckat.intercept.torch_internals import shard_of


def _values_of(weight: Tensor) -> Tensor:
    """Return this rank's part of a weight, as a view that can change without autograd noticing."""
    return shard_of(weight).data


def check_weights(layer: Layer) -> None:
    """Raise `OptionError` unless a layer's weights are stored as plain floating-point numbers."""
    for weight in layer.own_weights():
        values = _values_of(weight)
        if not is_dense_float(values):
            stored = values.dtype if type(values) is Tensor else type(values).__name__
            raise OptionError(
                f"layer {layer.name!r} stores its weight as {stored}, and target='weights' needs "
                "floating-point numbers; choose other layers with `layer`"
            )


class _CorruptWeight(NamedTuple):
    """A change to a weight that has not been undone yet, and the block and target that made it."""

    owner: "StoredWeights"
    target: Target
    weight: Tensor
    change: Change


_corrupt_weights: list[_CorruptWeight] = []  # the changes of all open blocks, oldest first
_open_blocks: list["StoredWeights"] = []
_checkpoint_protection = ExitStack()  # holds `healthy_checkpoints` while any block is open


def _undo(weight: Tensor, change: Change) -> None:
    """Put a weight's healthy values back, except where the user has written new ones since.

    The weight may have moved to another device or dtype in the meantime.
    """
    memory = memory_of(_values_of(weight))
    if memory.shape == change.memory.shape:
        offsets = change.offsets.to(memory.device)
        current, faulty = memory[offsets], change.after.to(memory)
        still_faulty = (bits_of(current) == bits_of(faulty)) | (current.isnan() & faulty.isnan())
        memory[offsets] = torch.where(still_faulty, change.original.to(memory), current)


@contextmanager
def _briefly_healthy(only: Tensor | None) -> Iterator[None]:
    """Make the weight `only`, or every weight if that is None, healthy within a `with` block.

    The corrupted bits are put back afterwards.
    """
    with ExitStack() as redo:
        for _, _, weight, change in reversed(_corrupt_weights):
            if only is None or only is weight:
                memory = memory_of(_values_of(weight))
                if memory.shape == change.memory.shape:
                    offsets = change.offsets.to(memory.device)
                    redo.callback(memory.__setitem__, offsets, memory[offsets])
                    _undo(weight, change)
        yield


def _weights_at_risk() -> list[Tensor]:
    """Return the weights that are corrupt now, and those that an open block may corrupt later."""
    sites = [site for block in _open_blocks for site in block.sites]
    layers = [layer for site in sites for layer in site.layers_with_faulty_memory()]
    later = [weight for layer in layers for weight in layer.own_weights()]
    return [*(entry.weight for entry in _corrupt_weights), *later]


class StoredWeights:
    """Makes and undoes one `inject` block's changes to a model's weights."""

    def __init__(self, sites: Sequence[ReplaySite]) -> None:
        self.sites = [site for site in sites if site.corrupts_weights]
        self._optimizer_hook: RemovableHandle | None = None

    def open(self) -> None:
        """From now until `close`, keep the corruption out of checkpoints and copies."""
        if self.sites:
            if not _open_blocks:
                _checkpoint_protection.enter_context(
                    healthy_checkpoints(_weights_at_risk, _briefly_healthy)
                )
            _open_blocks.append(self)

    def corrupt(self, target: Target) -> None:
        """Corrupt one weight of the target's layer, unless the target has corrupted one already.

        A weight's chance of being drawn is in proportion to its size.
        """
        if any(entry.target is target for entry in _corrupt_weights):
            return
        weights = target.layer.own_weights()
        ends = list(itertools.accumulate(_values_of(weight).numel() for weight in weights))
        weight = weights[min(bisect.bisect(ends, target.pick * ends[-1]), len(ends) - 1)]
        # An optimizer may evaluate its closure again within the step. The weight is then corrupted
        # again, but it is logged only the first time.
        is_logged = not target.draw.layer_ran
        target.draw.layer_ran = True
        column_axes: ColumnAxes = "last" if target.layer.operation == "matrices" else "rest"
        if change := target.corrupt(
            _values_of(weight), is_logged=is_logged, column_axes=column_axes
        ):
            _corrupt_weights.append(_CorruptWeight(self, target, weight, change))
            torch.clear_autocast_cache()  # It may hold a cast of the healthy weight.
        if self._optimizer_hook is None:
            # This hook is global, since an optimizer that `inject` was not given may update the
            # weight too.
            self._optimizer_hook = register_optimizer_step_pre_hook(
                torch.compiler.disable(self._before_any_update)  # type: ignore[no-untyped-call]
            )

    def _before_any_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Restore the weights if this optimizer is about to update one that we have corrupted."""
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if any(id(entry.weight) in trained for entry in _corrupt_weights if entry.owner is self):
            self.restore()

    def restore(self) -> None:
        """Make the weights that this block has corrupted healthy again.

        Changes may overlap, so other blocks' changes to the same weights are undone too, the latest
        first. Those blocks corrupt the weights again when the model is next called.
        """
        weight_ids = {id(entry.weight) for entry in _corrupt_weights if entry.owner is self}
        if not weight_ids:
            return
        for entry in reversed(_corrupt_weights):
            if id(entry.weight) in weight_ids:
                _undo(entry.weight, entry.change)
        _corrupt_weights[:] = [
            entry for entry in _corrupt_weights if id(entry.weight) not in weight_ids
        ]
        torch.clear_autocast_cache()

    def close(self) -> None:
        """Restore the weights. If no other block is open, stop protecting checkpoints too."""
        self.restore()
        if self._optimizer_hook is not None:
            self._optimizer_hook.remove()
            self._optimizer_hook = None
        if self in _open_blocks:
            _open_blocks.remove(self)
        if not _open_blocks:
            _checkpoint_protection.close()
