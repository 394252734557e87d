"""Training in a narrow format on a device that lacks it or is slow at it, by rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stuckat.core.errors import OptionError, unknown_name
from stuckat.injector.parallel import on_local_part
from stuckat.injector.rounding import scaled_and_rounded
from stuckat.intercept.attachment import attach, checked_model
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.layers import find_layers, is_megatron_linear, unwrapped, without_fast_path
from stuckat.intercept.torch_internals import map_tensors

# The formats of the forward and the backward pass.
PRECISIONS = {
    "fp32": None,
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "fp8": ("e4m3", "e5m2"),
}
_MULTIPLYING = (
    *("linear", "bilinear", "addmm", "matmul", "multi_head_attention_forward"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in "123"),
)

_emulated: dict[int, tuple[str, str]] = {}  # by a module's id


def emulated_format(module: nn.Module | None, *, backward: bool) -> str | None:
    return _emulated[id(module)][backward] if id(module) in _emulated else None


def _round(tensor: Tensor, fmt: str, is_operand: bool) -> Tensor:
    return on_local_part(
        tensor, lambda local: scaled_and_rounded(local, fmt, is_operand=is_operand)
    )


class _Rounding(torch.autograd.Function):
    """An operand's gradient is a backward matmul's result, and a result's is its operand."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, formats: tuple[str, str], is_operand: bool) -> Tensor:
        ctx.backward_format, ctx.is_operand = formats[1], is_operand
        result = _round(tensor, formats[0], is_operand)
        return result.clone() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _round(gradient, ctx.backward_format, not ctx.is_operand), None, None


_rounding: Callable[[Tensor, tuple[str, str], bool], Tensor] = _Rounding.apply


class _RoundedProducts(TorchFunctionMode):
    def __init__(self, formats: tuple[str, str]) -> None:
        super().__init__()
        self._formats = formats

    def _round(self, tensor: Tensor) -> Tensor:
        # As in FP8 training, a bias stays wide.
        narrow = tensor.is_floating_point() and (tensor.dim() > 1 or self._formats[0] != "e4m3")
        return _rounding(tensor, self._formats, True) if narrow else tensor

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") not in _MULTIPLYING:
            return func(*args, **kwargs or {})
        once: dict[int, Tensor] = {}  # attention tests whether its query is its key

        def operand(tensor: Tensor) -> Tensor:
            if id(tensor) not in once:
                once[id(tensor)] = self._round(tensor)
            return once[id(tensor)]

        result = func(*map_tensors(operand, args), **kwargs or {})
        return map_tensors(lambda tensor: _rounding(tensor, self._formats, False), result)


class _Quantiser(Handler):
    """Rounds around each layer's function, and not around each of its matmuls. So the backward pass
    reuses the operands that the forward pass rounded, and a bias's gradient is rounded too."""

    stage = Stage.QUANTISE

    def __init__(self, modules: set[int], formats: tuple[str, str]) -> None:
        self._modules, self._formats = modules, formats

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        if id(module) not in self._modules:
            return ()
        if is_compiled:
            raise _compiled_error()
        return [_RoundedProducts(self._formats)]

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        if any(id(module) in self._modules for module in modules):
            raise _compiled_error()


def _compiled_error() -> OptionError:
    return OptionError(
        "emulate cannot round within torch.compile or TorchScript; run the model without them"
    )


@contextmanager
def emulate(model: nn.Module, precision: str) -> Iterator[None]:
    """Within the block, round what a model's matmul layers take and give, and those gradients.

    Products are summed, and tensors are stored, in their own type. A fault in such a layer meets
    the bits of the emulated format.

    Args:
        model: The model. It must not be compiled.
        precision: "fp32" (no rounding), "fp16", "bf16", or "fp8", which is E4M3 forward and E5M2
            backward, with a scale for each tensor. As in NVIDIA's recipe, an Inf in an FP8
            matmul's operand saturates, and one in its result stays.
    """
    if precision not in PRECISIONS:
        raise unknown_name("precision", str(precision), PRECISIONS)
    if (formats := PRECISIONS[precision]) is None:
        yield
        return
    model = unwrapped(checked_model(model))
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise _compiled_error()
    layers = find_layers(model, None, among="standard")
    own = {
        id(layer.module) for layer in layers if layer.operation in ("linear", "conv", "multihead")
    }
    if own & set(_emulated):
        raise OptionError("this model is already within `emulate`")
    if megatron := [layer.name for layer in layers if is_megatron_linear(layer.module)]:
        raise OptionError(f"layer {megatron[0]!r} is Megatron's; use its own fp16 or bf16 setting")
    _emulated.update(dict.fromkeys(own, formats))
    try:
        with without_fast_path(), attach(model, _Quantiser(own, formats)):
            yield
    finally:
        for key in own:
            del _emulated[key]
