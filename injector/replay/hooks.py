"""Replay in what is no single matmul's result: a norm, attention, any module's output, or a
parameter's gradient. These are reached by hooks that last for one eager call, or for one step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stuckat.core.dtypes import FORMAT_OF
from stuckat.core.errors import OptionError
from stuckat.core.trace import FORWARD, GRAD_WEIGHTS
from stuckat.injector.baselines import GradientBias
from stuckat.injector.parallel import on_local_part
from stuckat.injector.replay.corruption import is_plain
from stuckat.injector.replay.layer_graph import LayerGraph, on_gradient
from stuckat.injector.replay.site import Target
from stuckat.intercept.torch_internals import (
    in_backward,
    map_tensors,
    never_compiled,
    tensors_in,
    under_torch_func,
    without_dispatch_modes,
)

_FUSED_ATTENTION = "scaled_dot_product_attention"
_BATCHED_PRODUCTS = ("matmul", "bmm", "einsum", "__matmul__")

IsRunning = Callable[[], bool]  # a graph may outlive the `with` block, and must then be healthy


class _Corruption(torch.autograd.Function):
    """A faulty chip does not know of its error, so the backward pass does not either."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return on_local_part(tensor, change)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _changed_copy(tensor: Tensor, target: Target, change: Callable[[Tensor], object]) -> Tensor:
    """Give a copy that `change` has worked on, since autograd may have saved the tensor itself."""

    def on_copy(local: Tensor) -> Tensor:
        if not is_plain(local.detach()):
            raise OptionError(
                f"layer {target.layer.name!r} must give a dense floating-point tensor"
            )
        with without_dispatch_modes():  # selective checkpointing would keep what we compute
            copy = local.detach().clone()
            change(copy)
        return copy

    if under_torch_func():
        raise OptionError("replay cannot corrupt this layer under torch.func; use backward()")
    corrupted: Tensor = _Corruption.apply(tensor, on_copy)  # type: ignore[no-untyped-call]
    return corrupted


def _reach(
    target: Target, inputs: Sequence[Tensor], output: Tensor, is_running: IsRunning
) -> Tensor:
    """Corrupt a call's output, or arrange for one of its gradients to be corrupted."""
    if target.phase == FORWARD:
        is_logged = not in_backward()  # a recomputation was logged the first time
        return _changed_copy(output, target, functools.partial(target.corrupt, is_logged=is_logged))
    graph = LayerGraph(target.layer.module, inputs, output)
    find = graph.weight_gradient if target.phase == GRAD_WEIGHTS else graph.input_gradient
    if (slot := find(target.pick)) is not None:
        change = functools.partial(target.corrupt, is_logged=True)
        on_gradient(
            slot, lambda grad: _changed_copy(grad, target, change) if is_running() else grad
        )
    return output


@contextmanager
def output_hooked(
    target: Target, is_running: IsRunning, *, only_without_matmul: bool = False
) -> Iterator[None]:
    """Within the block, reach what the target's module gives, before its own hooks see that.

    Args:
        target: The layer and its phase. Of several outputs, the first floating-point one counts.
        is_running: Whether the fault is still in the model.
        only_without_matmul: Leave a call alone if the fault has met one of its matmuls.
    """
    seen = target.matmuls_seen

    def hook(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if only_without_matmul and target.matmuls_seen != seen:
            return output
        tensors = tensors_in(output)
        if (first := next((x for x in tensors if x.is_floating_point()), None)) is None:
            raise OptionError(f"layer {target.layer.name!r} gives no floating-point tensor")
        changed = _reach(target, tensors_in((args, kwargs)), first, is_running)
        return map_tensors(lambda tensor: changed if tensor is first else tensor, output)

    with target.layer.module.register_forward_hook(hook, prepend=True, with_kwargs=True):
        yield


class AttentionProduct(TorchFunctionMode):
    """Reaches the product of attention's weights and values, fused or after a softmax."""

    def __init__(self, target: Target, is_running: IsRunning) -> None:
        super().__init__()
        self._target, self._is_running = target, is_running
        self._awaited: tuple[str, ...] = (_FUSED_ATTENTION,)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if name in self._awaited:
            self._awaited = ()
            return _reach(self._target, tensors_in((args, kwargs)), result, self._is_running)
        if name == "softmax" and self._awaited:
            self._awaited = _BATCHED_PRODUCTS
        return result


class BiasedGradients(ExitStack):
    """One step's hooks on parameters. They are added as layers run, since FSDP swaps them in."""

    def __init__(self) -> None:
        super().__init__()
        self._hooked: dict[tuple[int, int], Tensor] = {}

    def add(self, target: Target) -> None:
        fault, log = target.site.site.fault, target.site.log
        assert isinstance(fault, GradientBias)

        def add_bias(gradient: Tensor) -> None:
            before, held = gradient.clone(), FORMAT_OF[gradient.dtype]
            log.add(target.draw, before, gradient.add_(fault.size).clone(), tensor_format=held)

        @never_compiled
        def hook(gradient: Tensor) -> Tensor:
            return _changed_copy(gradient, target, add_bias)

        for parameter in target.layer.own_parameters():
            if parameter.requires_grad and (target.site.number, id(parameter)) not in self._hooked:
                self._hooked[target.site.number, id(parameter)] = parameter
                self.enter_context(parameter.register_hook(hook))  # type: ignore[no-untyped-call]
