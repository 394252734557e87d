"""Compare the two times that activation checkpointing computes a block of layers.

An error in a block spreads to all that is computed after it. So we compare only the last matmul
that is run again in each block, and of its result only the sum of each row.

Nothing bounds the difference between two healthy runs of a whole block, since it may hold random
numbers or kernels that sum in a changing order. So a model must first repeat itself exactly for a
few steps, and a later difference must also be larger than rounding would explain.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from stuckat.core.trace import FORWARD
from stuckat.detect.checks.findings import Finding
from stuckat.detect.checks.names import CHECKPOINTING
from stuckat.detect.checks.products import CHECKED_DTYPES
from stuckat.detect.checks.schedule import is_training_call
from stuckat.intercept.attention.kernels import Attention
from stuckat.intercept.dispatch import running_check
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul

_TRIAL_STEPS = 3  # the steps in which a model must repeat itself exactly, before any alarm
# The first passes of a layer that are kept in one step. A pipeline runs several before the first
# is repeated.
_MAX_FIRST_PASSES = 256
_ULPS, _LEAST_TOLERANCE = 8, 2.0**-10  # The tolerance is this share of a usual row's sum.

_Key = tuple[int, torch.Size, torch.dtype]  # a layer's `id`, and the shape and type of its result


def _relative_difference(first_passes: Sequence[Tensor], again: Tensor) -> Tensor:
    """Compare row sums with those of the most similar first pass. Equal sums give exactly 0."""
    firsts, sizes = torch.stack(tuple(first_passes)), again.abs()
    ratios = ((firsts - again).abs_() / (sizes + sizes.mean())).nan_to_num_(torch.inf, torch.inf)
    is_equal = torch.isclose(firsts, again, rtol=0, atol=0, equal_nan=True)
    return ratios.masked_fill_(is_equal, 0).amax(1).amin()


class CheckpointComparison(Handler):
    """Runs the check `"checkpointing"`. Call `begin` and `take` as for `Checks`.

    In one step it watches every layer, to learn which matmuls end the blocks. That is the first
    step, or the one after the first in which a layer is recomputed.

    Args:
        model: The model, without its wrappers.

    Attributes:
        has_recomputed: Whether any matmul has been seen to run again.
    """

    stage, reads_matmuls = HandlerOrder.OBSERVE, True

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._is_training_call = self._is_given_up = self.has_recomputed = False
        self._first_passes: dict[_Key, list[Tensor]] = defaultdict(list)
        # Each comparison's layer, its relative difference, and the tolerance for that difference.
        self._comparisons: list[tuple[str | None, Tensor, float]] = []
        self._has_compared = False
        self._exact_steps = 0
        self._is_learning = False
        self._forward_order: dict[int, int] = {}  # While learning: when each layer first ran,
        self._recomputed: list[int] = []  # and the layers that ran again, in order.
        self._last_layers: set[int] = set()
        self._should_learn = True

    @property
    def is_idle(self) -> bool:
        return not (self._is_learning or self._last_layers)

    @property
    def focus(self) -> Collection[int] | None:
        return None if self._is_learning else self._last_layers

    def on_new_modules(self) -> None:
        self._last_layers, self._recomputed, self._exact_steps = set(), [], 0
        self._should_learn = True

    def begin_recomputation(self) -> None:
        self._should_learn |= not (self._last_layers or self._is_learning)

    def begin(self) -> None:
        """Start a step."""
        if self._recomputed:
            # Blocks are recomputed from the last to the first, and each from its own first layer.
            order = [self._forward_order.get(layer, 0) for layer in self._recomputed]
            pairs = zip(self._recomputed, order, [*order[1:], -1], strict=True)
            self._last_layers = {layer for layer, own, following in pairs if following < own}
        self._is_learning = self._should_learn and not (self._last_layers or self._is_given_up)
        self._exact_steps += self._has_compared
        self._should_learn = self._has_compared = False
        self._forward_order, self._recomputed = {}, []
        self._first_passes.clear()

    def take(self) -> list[tuple[Finding, float]]:
        """Remove the comparisons so far, and return the first that failed, with its score.

        This waits for the device. Blocks are compared from the last to the first.
        """
        comparisons, self._comparisons = self._comparisons, []
        for layer, difference, tolerance in comparisons:
            if not (size := float(difference)):
                continue
            if self._exact_steps < _TRIAL_STEPS:
                self._give_up(layer)
                return []
            if size > tolerance:
                score = size / tolerance if tolerance else math.inf
                return [(Finding(CHECKPOINTING, layer, difference), score)]
        return []

    def _give_up(self, layer: str | None) -> None:
        self._is_given_up, self._last_layers = True, set()
        warnings.warn(
            f"the check {CHECKPOINTING!r} is off, because layer {layer!r} gave other values when "
            "it was recomputed, in one of the first steps. The cause is a kernel that is not "
            "deterministic, random numbers that are not restored, or a faulty device",
            stacklevel=2,
        )

    def begin_call(self, module: nn.Module | None) -> None:
        self._is_training_call = is_training_call(self._model if module is None else module)

    def wants(self, module: nn.Module | None) -> bool:
        return id(module) in self._last_layers or (self._is_learning and module is not None)

    def wants_gradients(self, module: nn.Module | None) -> bool:
        return False

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        self._see(matmuls[-1].out.tensor, label)

    def on_attention(
        self, results: Sequence[Tensor | None], label: Label, read_call: Callable[[], Attention]
    ) -> None:
        if results[0] is not None:
            self._see(results[0], label)

    def _see(self, result: Tensor, label: Label) -> None:
        """Keep the row sums of a first pass, or compare those of a second pass with them."""
        if label.phase != FORWARD or result.dtype not in CHECKED_DTYPES:
            return
        if not self.wants(label.module) or not (label.is_recomputed or self._is_training_call):
            return
        layer = id(label.module)
        self.has_recomputed |= label.is_recomputed
        if self._is_learning:
            if label.is_recomputed:
                self._recomputed.append(layer)
            else:
                self._forward_order.setdefault(layer, len(self._forward_order))
            return
        first_passes = self._first_passes[layer, result.shape, result.dtype]
        if len(first_passes) > _MAX_FIRST_PASSES or (label.is_recomputed and not first_passes):
            return
        with running_check(label.phase):
            wide = torch.promote_types(result.dtype, torch.float32)
            sums = result.sum(-1, dtype=wide).flatten()
            if not label.is_recomputed:
                first_passes.append(sums)
                return
            difference = _relative_difference(first_passes, sums)
        tolerance = max(_ULPS * torch.finfo(result.dtype).eps, _LEAST_TOLERANCE)
        if torch.are_deterministic_algorithms_enabled():
            tolerance = 0.0
        self._comparisons.append((label.layer, difference, tolerance))
        self._has_compared = True
