"""Hooks that corrupt a tensor that is not the result of a single matmul.

Such tensors are a norm's output and gradients, the result of attention, any module's output, and
the parameters' gradients for a `GradientBias`. A `Target` names the layer and the phase that one
fault corrupts in the running step.

`ReplayHandler` adds a hook for just one eager call of the layer, or for one step in the case of a
`GradientBias`. So no hook stays in a copy of the model.
"""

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
from stuckat.injector.replay.corruption import is_dense_float
from stuckat.injector.replay.layer_graph import LayerGraph, hook_gradient
from stuckat.injector.replay.site import Target
from stuckat.intercept.dispatch import is_running_again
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

# Tells whether the `inject` block is still open. An autograd graph may outlive the block, and its
# backward pass must then be healthy.
IsOpen = Callable[[], bool]


class _StraightThrough(torch.autograd.Function):
    """Changes a tensor, and passes its gradient back untouched, as a faulty chip would."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        return on_local_part(tensor, change)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _changed_copy(tensor: Tensor, target: Target, change: Callable[[Tensor], object]) -> Tensor:
    """Return a copy that `change` has modified in place.

    The original must stay as it is, because autograd may have saved it.
    """

    def on_copy(local: Tensor) -> Tensor:
        if not is_dense_float(local.detach()):
            raise OptionError(
                f"layer {target.layer.name!r} must give a dense floating-point tensor"
            )
        # Selective checkpointing is a dispatch mode, and would otherwise cache these operations.
        with without_dispatch_modes():
            copy = local.detach().clone()
            change(copy)
        return copy

    if under_torch_func():
        raise OptionError("replay cannot corrupt this layer under torch.func; use backward()")
    corrupted: Tensor = _StraightThrough.apply(tensor, on_copy)  # type: ignore[no-untyped-call]
    return corrupted


def _corrupt_call(
    target: Target, inputs: Sequence[Tensor], output: Tensor, is_open: IsOpen
) -> Tensor:
    """Corrupt one call of a layer in the target's phase, and return the output to use.

    In the forward phase that is a corrupted copy. In a backward phase it is the output itself, and
    a hook is left on the autograd node that will compute the gradient.
    """
    if target.phase == FORWARD:
        is_logged = not in_backward()  # Activation checkpointing repeats a call that is logged.
        return _changed_copy(output, target, functools.partial(target.corrupt, is_logged=is_logged))
    graph = LayerGraph(target.layer.module, inputs, output)
    find = graph.weight_gradient if target.phase == GRAD_WEIGHTS else graph.input_gradient
    if (slot := find(target.pick)) is not None:
        change = functools.partial(target.corrupt, is_logged=True)
        hook_gradient(slot, lambda grad: _changed_copy(grad, target, change) if is_open() else grad)
    return output


@contextmanager
def output_hook(
    target: Target, is_open: IsOpen, *, only_without_matmul: bool = False
) -> Iterator[None]:
    """Within the block, corrupt the output or a gradient of the target's module.

    The module's other forward hooks see the corrupted output.

    Args:
        target: The layer and its phase. Of several outputs, the first floating-point one is used.
        is_open: Tells whether the fault is still in the model.
        only_without_matmul: Leave the call alone if it ran a matmul, since that matmul's result has
            been corrupted already.
    """
    matmuls_before = target.matmuls_seen

    def hook(_: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if only_without_matmul and target.matmuls_seen != matmuls_before:
            return output
        tensors = tensors_in(output)
        first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
        if first is None:
            raise OptionError(f"layer {target.layer.name!r} gives no floating-point tensor")
        changed = _corrupt_call(target, tensors_in((args, kwargs)), first, is_open)
        return map_tensors(lambda tensor: changed if tensor is first else tensor, output)

    with target.layer.module.register_forward_hook(hook, prepend=True, with_kwargs=True):
        yield


class AttentionProductHook(TorchFunctionMode):
    """Corrupts the product of the softmax and the values, in one call of an attention module.

    That product is the first call of fused attention, or else the first matmul after a softmax.
    """

    def __init__(self, target: Target, is_open: IsOpen) -> None:
        super().__init__()
        self._target, self._is_open = target, is_open
        self._awaited_functions: tuple[str, ...] = (_FUSED_ATTENTION,)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name in self._awaited_functions:
            self._awaited_functions = ()
            return _corrupt_call(self._target, tensors_in((args, kwargs)), result, self._is_open)
        if name == "softmax" and self._awaited_functions:
            self._awaited_functions = _BATCHED_PRODUCTS
        return result


class GradientBiasHooks(ExitStack):
    """The parameter hooks that add a `GradientBias` during one step. `close` removes them.

    A layer's hooks are added only when it runs, because FSDP swaps its parameters in just then.
    """

    def __init__(self) -> None:
        super().__init__()
        # Keyed by the fault's index in `Injection.sites` and the parameter's id. The parameter is
        # kept so that Python cannot reuse that id.
        self._hooked: dict[tuple[int, int], Tensor] = {}

    def add(self, target: Target) -> None:
        """Hook the trainable parameters of a target's layer, once for each fault."""
        fault, log = target.site.config.fault, target.site.log
        assert isinstance(fault, GradientBias)

        def add_bias(gradient: Tensor) -> None:
            before = gradient.clone()
            after = gradient.add_(fault.size).clone()
            if not is_running_again():
                fmt = FORMAT_OF[gradient.dtype]
                log.add_corruption(target.draw, before, after, tensor_format=fmt)

        @never_compiled
        def hook(gradient: Tensor) -> Tensor:
            return _changed_copy(gradient, target, add_bias)

        for parameter in target.layer.own_parameters():
            key = target.site.index, id(parameter)
            if parameter.requires_grad and key not in self._hooked:
                self._hooked[key] = parameter
                self.enter_context(parameter.register_hook(hook))  # type: ignore[no-untyped-call]
