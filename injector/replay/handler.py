"""Replay's handler: it takes each step's drawn layers to the way in which they can be reached.

A linear layer, a convolution or a bare matrix is corrupted in the result of its matmul. Other
layers go through `hooks`, and stored weights through `stored_weights`.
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
from stuckat.injector.replay.chain_profile import product_of
from stuckat.injector.replay.corruption import Columns, is_plain
from stuckat.injector.replay.hooks import AttentionProduct, BiasedGradients, output_hooked
from stuckat.injector.replay.site import OPTIMIZERS_LAYER, ReplaySite, Target
from stuckat.injector.replay.stored_weights import StoredWeights
from stuckat.injector.site import WEIGHTS
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.labels import Label
from stuckat.intercept.matmuls import IntegerMatmulError, Matmul, UnreachableError
from stuckat.intercept.operations import short_name
from stuckat.intercept.steps import StepCounter
from stuckat.intercept.torch_internals import in_backward, own_parameter, shard_of

_MOST_STEPS_KEPT = 1024  # whose backward pass may still come, if there is no optimizer
_OF_VECTORS = ("mv", "dot", "vdot", "addmv", "addr")
_COMPILED = "torch.compile fuses it with other work; aim at linear layers, or run it eagerly"
_UNFUSED = "torch.compile hides which matmul applies the weights; use fused attention"

Targets = dict[int, list[Target]]  # by their module's id


def _is_one_matmul(target: Target) -> bool:
    """Tell whether what a target corrupts is the result of a matmul that its layer runs."""
    if target.site.adds_bias or target.site.site.target:
        return False
    is_bilinear = isinstance(target.layer.module, nn.Bilinear)
    return target.layer.operation in ("linear", "conv", "matrices", "integer") and not is_bilinear


def _is_attention(target: Target) -> bool:
    plain = not target.site.adds_bias and not target.site.site.target
    return plain and target.layer.operation == "attention"


def _as_the_layer_has_it(target: Target, matmul: Matmul) -> tuple[Tensor, Columns]:
    """Torch computes a linear layer's gradient transposed where that suits its memory."""
    tensor, weight = matmul.out.tensor, own_parameter(target.layer.module, "weight")
    if target.layer.operation == "conv":
        return tensor, target.columns
    if weight is None or weight.dim() != 2 or tensor.dim() != 2:
        return tensor, "last"
    shape = shard_of(weight).shape
    if target.phase == GRAD_WEIGHTS:
        is_transposed = tensor.shape != shape and tensor.shape == shape[::-1]
    else:
        sizes = matmul.a.source.numel(), matmul.b.source.numel()
        is_transposed = target.phase == GRAD_INPUTS and sizes[0] == shape.numel() != sizes[1]
    return tensor.T if is_transposed else tensor, "last"


class ReplayHandler(Handler):
    stage, reads_matmuls = Stage.CORRUPT, True

    def __init__(self, sites: Sequence[ReplaySite], steps: StepCounter) -> None:
        self.sites, self._steps = sites, steps
        self._is_open = False
        self._targets: Targets = {}  # of the running step
        self._earlier: dict[int, Targets] = {}  # by step
        self._biased, self._weights = BiasedGradients(), StoredWeights(sites)

    @property
    def is_running(self) -> bool:
        """Whether the `inject` block is open."""
        return self._is_open

    @is_running.setter
    def is_running(self, is_open: bool) -> None:
        self._is_open = is_open
        if is_open:  # A state dict that is taken before the first call must stay healthy too.
            self._weights.open()

    @property
    def is_idle(self) -> bool:
        return not self._targets

    def begin_step(self) -> bool:
        """Draw the running step's targets, and tell whether there are any."""
        step, targets = self._steps.step, defaultdict(list)
        for site in self.sites:
            for target in site.targets(step):
                targets[id(target.layer.module)].append(target)
        self._targets = dict(targets)
        if not self._steps.optimizers and any(t.phase != FORWARD for t in self._all_targets()):
            self._earlier[step] = self._targets
            if len(self._earlier) > _MOST_STEPS_KEPT:
                del self._earlier[next(iter(self._earlier))]
        return bool(targets)

    def end_step(self) -> None:
        self._targets = {}
        self._biased.close()
        self._biased = BiasedGradients()
        self._weights.restore()

    def restore_weights(self) -> None:
        self._weights.restore()

    def close(self) -> None:
        self._weights.close()

    def _all_targets(self) -> Iterator[Target]:
        return itertools.chain.from_iterable(self._targets.values())

    def on_new_modules(self) -> None:
        for site in self.sites:
            site.choose_layers(self._steps.model)

    def begin_call(self, module: nn.Module | None) -> None:
        for target in self._all_targets():
            if target.site.site.target == WEIGHTS:
                self._weights.corrupt(target)

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        if id(module) not in self._targets:
            return ()
        contexts = (self._context_for(t, is_compiled) for t in self._targets[id(module)])
        # Each hook goes before the others, so the first site's is added last.
        return [context for context in contexts if context is not None][::-1]

    def _context_for(
        self, target: Target, is_compiled: bool
    ) -> AbstractContextManager[object] | None:
        target.is_hooked = not is_compiled
        if is_compiled or target.site.adds_bias or target.site.site.target == WEIGHTS:
            self._without_call_hooks(target)
            return None
        target.draw.ran = True
        if _is_attention(target):
            return AttentionProduct(target, self._is_running)
        if not _is_one_matmul(target):
            return output_hooked(target, self._is_running)
        if self._has_fallback(target):
            return output_hooked(target, self._is_running, only_without_matmul=True)
        return None

    def _has_fallback(self, target: Target) -> bool:
        """A layer whose own kernel hides its matmul still has an output that can be corrupted."""
        is_layer = target.layer.operation in ("linear", "conv")
        return (
            is_layer and target.is_hooked and target.phase == FORWARD and not target.layer.is_plain
        )

    def _is_running(self) -> bool:
        return self.is_running

    def _without_call_hooks(self, target: Target) -> None:
        if target.site.site.target == WEIGHTS:
            return
        target.draw.ran = True
        if target.site.adds_bias:
            self._biased.add(target)
        elif not _is_one_matmul(target) and not _is_attention(target):
            has_phase = target.phase == FORWARD or torch.is_grad_enabled()
            if has_phase and (target.phase != FORWARD or not in_backward()):
                target.report_unreachable(type(target.layer.module).__name__, _COMPILED)

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        for module in modules if self._targets else ():
            for target in self._targets.get(id(module), ()):
                target.is_hooked = False
                self._without_call_hooks(target)

    def wants(self, module: nn.Module | None) -> bool:
        return id(OPTIMIZERS_LAYER.module if module is None else module) in self._targets

    def wants_gradients(self, module: nn.Module | None) -> bool:
        targets = self._targets.get(id(module), ())
        return any(target.phase != FORWARD for target in targets)

    def _targets_for(self, label: Label) -> list[Target]:
        """Give the targets in a label's layer and phase. An unknown phase is a gradient's."""
        step = self._steps.step_of(label)
        targets = self._targets if step == self._steps.step else self._earlier.get(step, {})
        module = OPTIMIZERS_LAYER.module if label.phase == OPTIMIZER else label.module
        return [
            target
            for target in (() if label.is_check else targets.get(id(module), ()))
            if target.phase == label.phase or (label.phase is None and target.phase != FORWARD)
        ]

    def on_matmuls(self, name: str, matmuls: Sequence[Matmul], label: Label) -> None:
        for target in self._targets_for(label):
            if _is_attention(target) and not target.is_hooked and not label.is_recomputed:
                target.report_unreachable(name, _UNFUSED, label.call)
            # Spectral normalisation multiplies vectors within a linear layer's call.
            is_aside = name in _OF_VECTORS and target.layer.operation != "matrices"
            if _is_one_matmul(target) and not is_aside:
                self._corrupt(target, matmuls, label)

    def _corrupt(self, target: Target, matmuls: Sequence[Matmul], label: Label) -> None:
        target.matmuls_seen += 1
        target.draw.ran = True
        if len(matmuls) > 1 and target.site.site.spread is None:  # the one tile is one expert's
            ends = list(itertools.accumulate(matmul.out.tensor.numel() for matmul in matmuls))
            matmuls = [matmuls[bisect.bisect(ends, target.pick * ends[-1])]]
        for matmul in matmuls:
            tensor, columns = _as_the_layer_has_it(target, matmul)
            if is_plain(tensor):
                product = functools.partial(product_of, matmul)
                target.corrupt(
                    tensor, is_logged=not label.is_recomputed, columns=columns, product=product
                )
            else:
                target.report_unreachable("matmul", f"a {tensor.dtype} result", label.call)

    def on_attention(self, results: Sequence[Tensor | None], label: Label) -> None:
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
            elif not _is_one_matmul(target) or (self._has_fallback(target) and not is_integer):
                is_missed = False
            else:  # replay needs only the result, even if the operands are sparse
                has_result = isinstance(result, Tensor) and is_plain(result)
                is_missed = not (
                    name.startswith("aten::") and has_result and label.phase == FORWARD
                )
                if not is_missed:
                    target.corrupt(result, is_logged=not label.is_recomputed)
            if is_missed:
                target.matmuls_seen += 1
                if not label.is_recomputed:
                    target.report_unreachable(short_name(name), str(reason), label.call)
