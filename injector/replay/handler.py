"""Watches a model run, and finds the tensors that replay must corrupt in each step.

Replay is the mode that copies a fault's errors into tensors. For each step, each *site* (a fault
with its options) draws a *target*: one layer and one phase to corrupt.

For a linear layer, a convolution or a module with bare weight matrices, the target's tensor is the
result of a matmul. `stuckat.intercept` reports each matmul to `ReplayHandler`, with a `Label` that
gives its layer and phase. Other layers are reached through `hooks.py`, and stored weights through
`stored_weights.py`. A target that none of these can reach is logged as unreachable.
"""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from stuckat.core.trace import FORWARD, GRAD_INPUTS, GRAD_WEIGHTS, OPTIMIZER
from stuckat.injector.executions import ModelCall
from stuckat.injector.replay.chain_profile import measure_matmul
from stuckat.injector.replay.corruption import ColumnAxes, is_dense_float
from stuckat.injector.replay.hooks import AttentionProductHook, GradientBiasHooks, output_hook
from stuckat.injector.replay.site import OPTIMIZER_LAYER, ReplaySite, Target
from stuckat.injector.replay.stored_weights import StoredWeights
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import IntegerMatmulError, Matmul, UnreachableError
from stuckat.intercept.operations import short_name
from stuckat.intercept.steps import StepCounter
from stuckat.intercept.torch_internals import in_backward, own_parameter, shard_of

# Without an optimizer, a step's backward pass may run after later steps have begun. So the targets
# of this many steps are remembered.
_MAX_REMEMBERED_STEPS = 1024
_VECTOR_OPERATIONS = ("mv", "dot", "vdot", "addmv", "addr")
# Two reasons why a target is unreachable in a compiled model.
_FUSED_AWAY = "torch.compile fuses it with other work; aim at linear layers, or run it eagerly"
_UNFUSED_ATTENTION = "torch.compile hides which matmul applies the weights; use fused attention"

Targets = dict[int, list[Target]]  # by the id of their layer's module


def _is_matmul_result(target: Target) -> bool:
    """Tell whether a target's tensor is the result of a matmul that its layer runs."""
    if not target.site.corrupts_computation:
        return False
    is_bilinear = isinstance(target.layer.module, nn.Bilinear)
    return target.layer.operation in ("linear", "conv", "matrices", "integer") and not is_bilinear


def _is_attention(target: Target) -> bool:
    """Tell whether a target's tensor is the product of attention's softmax and its values."""
    return target.site.corrupts_computation and target.layer.operation == "attention"


def _falls_back_to_output(target: Target) -> bool:
    """Tell whether to corrupt a layer's output if its call shows no matmul.

    That happens when a custom linear layer or convolution multiplies within a kernel of its own.
    """
    layer = target.layer
    is_eager_forward = target.is_hooked and target.phase == FORWARD
    return layer.operation in ("linear", "conv") and is_eager_forward and not layer.is_plain


def _oriented_result(target: Target, matmul: Matmul) -> tuple[Tensor, ColumnAxes]:
    """Return a matmul's result, transposed back if need be, and which of its axes are columns.

    Torch computes a linear layer's gradient transposed where that suits the memory layout. The
    drawn tile must not depend on that.
    """
    tensor, weight = matmul.out.tensor, own_parameter(target.layer.module, "weight")
    if target.layer.operation == "conv":
        return tensor, target.column_axes
    if weight is None or weight.dim() != 2 or tensor.dim() != 2:
        return tensor, "last"
    shape = shard_of(weight).shape
    if target.phase == GRAD_WEIGHTS:
        is_transposed = tensor.shape != shape and tensor.shape == shape[::-1]
    else:  # The input's gradient is transposed if the weight is the left operand.
        a_size, b_size = matmul.a.source.numel(), matmul.b.source.numel()
        is_transposed = target.phase == GRAD_INPUTS and a_size == shape.numel() != b_size
    return tensor.T if is_transposed else tensor, "last"


class ReplayHandler(Handler):
    """Corrupts the targets of this rank's replayed sites. `Injection` tells it of each step."""

    stage, reads_matmuls = HandlerOrder.CORRUPT, True

    def __init__(self, sites: Sequence[ReplaySite], steps: StepCounter) -> None:
        self.sites, self._steps = sites, steps
        self._is_open = False
        self._targets: Targets = {}  # those of the running step
        self._earlier_targets: dict[int, Targets] = {}  # by step
        self._bias_hooks, self._weights = GradientBiasHooks(), StoredWeights(sites)

    def open(self) -> None:
        """Begin the `inject` block."""
        self._is_open = True
        # Protect checkpoints from now on. A state dict shares the weights' memory, so one that is
        # taken before the first call would otherwise be corrupted later.
        self._weights.open()

    def close(self) -> None:
        """End the `inject` block. Weights are restored, and hooks left in a graph do nothing."""
        self._is_open = False
        self._weights.close()

    def is_open(self) -> bool:
        """Tell whether the `inject` block is still running."""
        return self._is_open

    @property
    def is_idle(self) -> bool:
        return not self._targets

    def begin_step(self) -> bool:
        """Draw the running step's targets, and tell whether there are any."""
        step, targets = self._steps.step, defaultdict(list)
        for site in self.sites:
            for target in site.draw_targets(step):
                targets[id(target.layer.module)].append(target)
        self._targets = dict(targets)
        has_backward_target = any(target.phase != FORWARD for target in self._all_targets())
        if has_backward_target and not self._steps.optimizers:
            self._earlier_targets[step] = self._targets
            if len(self._earlier_targets) > _MAX_REMEMBERED_STEPS:
                del self._earlier_targets[next(iter(self._earlier_targets))]
        return bool(targets)

    def end_step(self) -> None:
        """Drop the step's targets and hooks, and restore any weights that it corrupted."""
        self._targets = {}
        self._bias_hooks.close()
        self._bias_hooks = GradientBiasHooks()
        self._weights.restore()

    def restore_weights(self) -> None:
        """Make the stored weights healthy, as they must be before an optimizer updates them."""
        self._weights.restore()

    def _all_targets(self) -> Iterator[Target]:
        return itertools.chain.from_iterable(self._targets.values())

    def on_new_modules(self) -> None:
        for site in self.sites:
            site.choose_layers(self._steps.model)

    def begin_call(self, module: nn.Module | None) -> None:
        for target in self._all_targets():
            target.call = ModelCall.of(module, self._steps)
            if target.site.corrupts_weights:
                self._weights.corrupt(target)

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        if id(module) not in self._targets:
            return ()
        hooks = (self._hook_for(target, is_compiled) for target in self._targets[id(module)])
        # Each new hook is put in front of the others. Reversing makes the first site act first.
        return [hook for hook in hooks if hook is not None][::-1]

    def _hook_for(self, target: Target, is_compiled: bool) -> AbstractContextManager[object] | None:
        """Return the hook that one call of a target's layer needs, if it needs any."""
        target.is_hooked = not is_compiled
        if is_compiled or target.site.adds_bias or target.site.corrupts_weights:
            self._handle_unhooked_call(target)
            return None
        target.draw.layer_ran = True
        if _is_attention(target):
            return AttentionProductHook(target, self.is_open)
        if not _is_matmul_result(target):
            return output_hook(target, self.is_open)
        if _falls_back_to_output(target):
            return output_hook(target, self.is_open, only_without_matmul=True)
        return None

    def _handle_unhooked_call(self, target: Target) -> None:
        """Handle a call that gets no forward hook. A target that needs one is unreachable."""
        if target.site.corrupts_weights:
            return
        target.draw.layer_ran = True
        if target.site.adds_bias:
            self._bias_hooks.add(target)
        elif not _is_matmul_result(target) and not _is_attention(target):
            # Report neither a recomputed forward pass, nor a gradient that will not be computed.
            is_missed = not in_backward() if target.phase == FORWARD else torch.is_grad_enabled()
            if is_missed:
                target.report_unreachable(type(target.layer.module).__name__, _FUSED_AWAY)

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        if not self._targets:
            return
        for module in modules:
            for target in self._targets.get(id(module), ()):
                target.is_hooked = False
                self._handle_unhooked_call(target)

    def wants(self, module: nn.Module | None) -> bool:
        return id(OPTIMIZER_LAYER.module if module is None else module) in self._targets

    def wants_gradients(self, module: nn.Module | None) -> bool:
        targets = self._targets.get(id(module), ())
        return any(target.phase != FORWARD for target in targets)

    def _targets_for(self, label: Label) -> list[Target]:
        """Return the targets in an operation's step, layer and phase.

        An unknown phase matches both backward phases. A detector's own matmul matches nothing.
        """
        if label.is_check:
            return []
        step = self._steps.step_of(label)
        targets = self._targets if step == self._steps.step else self._earlier_targets.get(step, {})
        module = OPTIMIZER_LAYER.module if label.phase == OPTIMIZER else label.module
        return [
            target
            for target in targets.get(id(module), ())
            if target.phase == label.phase or (label.phase is None and target.phase != FORWARD)
        ]

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        for target in self._targets_for(label):
            if _is_attention(target) and not target.is_hooked and not label.is_recomputed:
                target.report_unreachable(name, _UNFUSED_ATTENTION, label.call)
            # Spectral normalisation multiplies vectors within a linear layer's call. Those products
            # are not the layer's result.
            is_incidental = name in _VECTOR_OPERATIONS and target.layer.operation != "matrices"
            if _is_matmul_result(target) and not is_incidental:
                self._corrupt_result(target, matmuls, label)

    def _corrupt_result(self, target: Target, matmuls: Sequence[Matmul], label: Label) -> None:
        """Corrupt one operation's result. A grouped operation has a matmul for each expert."""
        target.matmuls_seen += 1
        target.draw.layer_ran = True
        if len(matmuls) > 1 and target.site.config.spread is None:
            # Only one tile is corrupted, so draw one expert, in proportion to its result's size.
            ends = list(itertools.accumulate(matmul.out.tensor.numel() for matmul in matmuls))
            matmuls = [matmuls[bisect.bisect(ends, target.pick * ends[-1])]]
        for matmul in matmuls:
            tensor, column_axes = _oriented_result(target, matmul)
            if is_dense_float(tensor):
                target.corrupt(
                    tensor,
                    is_logged=not label.is_recomputed,
                    column_axes=column_axes,
                    measure=functools.partial(measure_matmul, matmul),
                )
            else:
                target.report_unreachable("matmul", f"a {tensor.dtype} result", label.call)

    def on_attention(
        self, results: Sequence[Tensor | None], label: Label, read_call: object
    ) -> None:
        # This method corrupts only compiled attention. `AttentionProductHook` handles eager calls.
        for target in self._targets_for(label):
            if _is_attention(target) and not target.is_hooked:
                tensors = [tensor for tensor in results if tensor is not None]
                tensor = tensors[int(target.pick * len(tensors))]
                target.corrupt(tensor, is_logged=not label.is_recomputed)

    def on_unreachable(
        self, name: str, reason: UnreachableError, label: Label, result: Any
    ) -> None:
        is_integer = isinstance(reason, IntegerMatmulError)
        for target in self._targets_for(label):
            if _is_attention(target):
                is_missed = not target.is_hooked
            elif not _is_matmul_result(target) or (
                _falls_back_to_output(target) and not is_integer
            ):
                is_missed = False  # The target does not depend on this matmul.
            else:
                # Replay needs only the result, even if the operands are unreadable or sparse.
                has_result = isinstance(result, Tensor) and is_dense_float(result)
                is_missed = not (
                    name.startswith("aten::") and has_result and label.phase == FORWARD
                )
                if not is_missed:
                    target.corrupt(result, is_logged=not label.is_recomputed)
            if is_missed:
                target.matmuls_seen += 1
                if not label.is_recomputed:
                    target.report_unreachable(short_name(name), str(reason), label.call)
