"""Compare the two times that activation checkpointing computes a block of layers.

An error in a block spreads to all that is computed after it. So we compare only the last two layers
that are run again in each block, which may be the parallel ones of a gated MLP. Of their results we
keep only the sum of each row.

Nothing bounds the difference between two healthy runs of a whole block, since it may hold random
numbers, state, or kernels that sum in a changing order. So a model must first repeat itself exactly
for a few steps. A later difference must be larger than rounding would explain, and must spare half
of the rows. A faulty unit touches few rows, while a change in the software moves nearly all.
"""

import itertools
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from stuckat.core.trace import FORWARD
from stuckat.detect.checks.findings import Finding
from stuckat.detect.checks.names import CHECKPOINTING
from stuckat.detect.checks.products import CHECKED_DTYPES
from stuckat.detect.checks.schedule import is_being_captured, is_training_call
from stuckat.intercept.attention.kernels import Attention
from stuckat.intercept.dispatch import running_check
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import Matmul

_LAYERS_COMPARED = 2
_TRIAL_STEPS = 3  # the steps in which a model must repeat itself exactly, before any alarm
# The most first passes of a layer that wait for their second. A pipeline runs several in a row.
_MAX_FIRST_PASSES = 256
_ULPS, _LEAST_TOLERANCE = 8, 2.0**-10  # The tolerance is this share of a usual row's sum.

_Key = tuple[int, int, int]  # a layer's `id`, and the rows and columns of its result


def _difference(first_passes: Sequence[Tensor], again: Tensor) -> Tensor:
    """Compare row sums with those of the most similar first pass.

    Returns:
        Two numbers: the share of the rows that differ at all, and the largest relative difference.
    """
    firsts, sizes = torch.stack(tuple(first_passes)), again.abs()
    ratios = ((firsts - again).abs_() / (sizes + sizes.mean())).nan_to_num_(torch.inf, torch.inf)
    differs = ~torch.isclose(firsts, again, rtol=0, atol=0, equal_nan=True)
    shares, largest = differs.mean(1, dtype=ratios.dtype), ratios.where(differs, 0).amax(1)
    return torch.stack([shares, largest]).index_select(1, shares.argmin(0, keepdim=True))[:, 0]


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
        self._second_passes: Counter[_Key] = Counter()
        # Each comparison's layer, its `_difference`, and the tolerance for that difference.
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
            ends = [index for index, later in enumerate([*order[1:], -1]) if later < order[index]]
            self._last_layers = set()
            for start, end in itertools.pairwise([-1, *ends]):
                block = dict.fromkeys(self._recomputed[start + 1 : end + 1])
                self._last_layers.update(list(block)[-_LAYERS_COMPARED:])
        self._is_learning = self._should_learn and not (self._last_layers or self._is_given_up)
        self._exact_steps += self._has_compared
        self._should_learn = self._has_compared = False
        self._forward_order, self._recomputed = {}, []
        self._first_passes.clear()
        self._second_passes.clear()

    def take(self) -> list[tuple[Finding, float]]:
        """Remove the comparisons so far, and return the first that failed, with its score.

        This waits for the device. Blocks are compared from the last to the first.
        """
        comparisons, self._comparisons = self._comparisons, []
        for layer, difference, tolerance in comparisons:
            share, size = difference.tolist()
            if not share:
                continue
            if self._exact_steps < _TRIAL_STEPS:
                self._give_up(layer)
                return []
            if share > 1 / 2 and math.isfinite(size):
                self._begin_new_trial(layer)
                return []
            if size > tolerance:
                score = size / tolerance if tolerance else math.inf
                return [(Finding(CHECKPOINTING, layer, difference[1]), score)]
        return []

    def _begin_new_trial(self, layer: str | None) -> None:
        self._exact_steps, self._has_compared = 0, False
        warnings.warn(
            f"layer {layer!r} gave other values in most of its rows when it was recomputed. That "
            "is no alarm, since a change in the model does it too, as when an observer or dropout "
            "is turned on. If nothing has changed, suspect the device",
            stacklevel=2,
        )

    def _give_up(self, layer: str | None) -> None:
        self._is_given_up, self._last_layers = True, set()
        warnings.warn(
            f"the check {CHECKPOINTING!r} is off, because layer {layer!r} gave other values when "
            "it was recomputed, before the model had shown that it repeats itself. The cause is a "
            "kernel that is not deterministic, state or random numbers that are not restored, or a "
            "faulty device",
            stacklevel=2,
        )

    def begin_call(self, module: nn.Module | None) -> None:
        self._is_training_call = is_training_call(self._model if module is None else module)

    def wants(self, module: nn.Module | None) -> bool:
        return id(module) in self._last_layers or (self._is_learning and module is not None)

    def wants_gradients(self, module: nn.Module | None) -> bool:
        return False

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        self._see([matmul.out.tensor for matmul in matmuls], label)

    def on_attention(
        self, results: Sequence[Tensor | None], label: Label, read_call: Callable[[], Attention]
    ) -> None:
        if results[0] is not None:
            self._see([results[0]], label)

    def _see(self, parts: Sequence[Tensor], label: Label) -> None:
        """Keep the row sums of a first pass, or compare those of a second pass with them.

        Args:
            parts: An operation's result. A grouped matmul has a part for each expert.
            label: Its label.
        """
        dtype = parts[0].dtype
        if label.phase != FORWARD or dtype not in CHECKED_DTYPES or is_being_captured():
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
        with running_check(label.phase):
            wide = torch.promote_types(dtype, torch.float32)
            sums = torch.cat([part.sum(-1, dtype=wide).flatten() for part in parts])
            key = layer, len(sums), sum(part.numel() for part in parts) // len(sums)
            first_passes = self._first_passes[key]
            if len(first_passes) > _MAX_FIRST_PASSES or (label.is_recomputed and not first_passes):
                return
            if not label.is_recomputed:
                first_passes.append(sums)
                return
            difference = _difference(first_passes, sums)
        self._second_passes[key] += 1
        if self._second_passes[key] == len(first_passes):
            del self._first_passes[key], self._second_passes[key]
        tolerance = max(_ULPS * torch.finfo(dtype).eps, _LEAST_TOLERANCE)
        if torch.are_deterministic_algorithms_enabled():
            tolerance = 0.0
        self._comparisons.append((label.layer, difference, tolerance))
        self._has_compared = True
