"""Training in a narrow format on a device that lacks it or is slow at it, by rounding."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from stuckat.core.errors import OptionError, unknown_name
from stuckat.injector.emulation.weight_products import (
    BIAS_POSITIONS,
    CONVOLUTIONS,
    GROUPED,
    Part,
    Weights,
    grouped_parts,
    is_unroundable,
    routers_among,
)
from stuckat.injector.parallel import on_local_part
from stuckat.injector.rounding import scaled_and_rounded
from stuckat.intercept.attachment import attach, checked_model
from stuckat.intercept.handler import Handler, Stage
from stuckat.intercept.layers import (
    Layer,
    find_layers,
    is_megatron_linear,
    unwrapped,
    without_fast_path,
)
from stuckat.intercept.torch_internals import in_custom_function, map_tensors, tensors_in

Formats = tuple[str, str]  # of the forward and the backward pass

PRECISIONS: dict[str, Formats | None] = {
    "fp32": None,
    "fp16": ("fp16", "fp16"),
    "bf16": ("bf16", "bf16"),
    "fp8": ("e4m3", "e5m2"),
}
_STANDARD_LAYERS = ("linear", "conv", "multihead")
_STANDARD_FUNCTIONS = frozenset(
    ("linear", "bilinear", "addmm", "matmul", "multi_head_attention_forward", *CONVOLUTIONS)
)

_emulated: dict[int, Formats] = {}  # by a module's id


def emulated_format(module: nn.Module | None, *, backward: bool) -> str | None:
    return _emulated[id(module)][backward] if id(module) in _emulated else None


def _round(tensor: Tensor, fmt: str, is_operand: bool, parts: Sequence[Part]) -> Tensor:
    """Each of the `parts`, if there are any, has a scale of its own."""

    def rounded(local: Tensor) -> Tensor:
        if not parts:
            return scaled_and_rounded(local, fmt, is_operand=is_operand)
        result = local.clone()
        for part in parts:
            result[part] = scaled_and_rounded(local[part], fmt, is_operand=is_operand)
        return result

    return on_local_part(tensor, rounded)


class _Rounding(torch.autograd.Function):
    """An operand's gradient is a backward matmul's result, and a result's is its operand."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, formats: Formats, is_operand: bool, parts: Sequence[Part]
    ) -> Tensor:
        ctx.rounding = formats[1], not is_operand, parts
        result = _round(tensor, formats[0], is_operand, parts)
        return result.clone() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _round(gradient, *ctx.rounding), None, None, None


_rounding: Callable[[Tensor, Formats, bool, Sequence[Part]], Tensor] = _Rounding.apply


class _Call(NamedTuple):
    """A running call of one of the model's modules."""

    layer: Layer
    in_standard_layer: bool  # it is one, or is called by one
    has_gradients: bool


class _RoundedProducts(TorchFunctionMode):
    """Sees every function of torch within one thread's outermost call of the model."""

    def __init__(self, quantiser: "_Quantiser", weights: Weights) -> None:
        super().__init__()
        self._quantiser, self._formats, self._weights = quantiser, quantiser.formats, weights
        self.calls: list[_Call] = []
        self.is_on = True  # torch switches a mode off while the mode handles a function

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # `on_graph` refuses a graph that has weights
            return func(*args, **kwargs)
        self.is_on = False
        try:
            return self._handle(func, args, kwargs)
        finally:
            self.is_on = True

    def _handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, call = getattr(func, "__name__", "").partition(".")[0], self.calls[-1]
        if call.in_standard_layer and name in _STANDARD_FUNCTIONS:
            return self._as_standard_layer(func, args, kwargs)
        weights = self._weights
        has_weight = weights.are_among(args) or weights.are_among(kwargs.values())
        if not has_weight and name not in BIAS_POSITIONS:
            return func(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if id(call.layer.module) not in self._quantiser.wide:
            by_weight = weights.has_matrix(tensors) and any(map(weights.is_data, tensors))
            if name in BIAS_POSITIONS and (by_weight or _is_bare(call.layer)):
                return self._as_bare_product(func, name, args, kwargs)
            if by_weight and is_unroundable(func, name):
                raise _refusal(call.layer, f"it multiplies by a weight in {name}")
        result = func(*args, **kwargs)
        weights.follow(name, tensors, result)
        return result

    def _as_standard_layer(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        once: dict[int, Tensor] = {}  # attention tests whether its query is its key

        def operand(tensor: Tensor) -> Tensor:
            if id(tensor) not in once:
                once[id(tensor)] = self._operand(tensor, is_bias=tensor.dim() <= 1)
            return once[id(tensor)]

        return self._result(func(*(_mapped(operand, value) for value in args), **kwargs))

    def _as_bare_product(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        layer, _, has_gradients = self.calls[-1]
        if kwargs.get("out") is not None:
            raise _refusal(layer, f"it calls {name} with out=")
        if has_gradients and in_custom_function():
            raise _refusal(layer, "it multiplies within an autograd Function of its own")
        if layer.operation != "attention":  # whose other products are not rounded
            _emulated[id(layer.module)] = self._formats
        if name == "multi_head_attention_forward":
            return self._as_standard_layer(func, args, kwargs)
        parts: Sequence[Sequence[Part]] = [(), (), ()]
        if name in GROUPED and self._formats[0] == "e4m3":
            parts = grouped_parts(
                args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs")
            )

        def operands(key: int | str, value: Any) -> Any:
            is_bias = key in (BIAS_POSITIONS[name], "bias")
            own = parts[key] if key == 0 or key == 1 else ()
            return _mapped(lambda tensor: self._operand(tensor, own, is_bias=is_bias), value)

        args = [operands(position, value) for position, value in enumerate(args)]
        kwargs = {key: operands(key, value) for key, value in kwargs.items()}
        return self._result(func(*args, **kwargs), parts[2])

    def _operand(self, tensor: Tensor, parts: Sequence[Part] = (), *, is_bias: bool) -> Tensor:
        # As in FP8 training, a bias stays wide.
        if not tensor.is_floating_point() or (is_bias and self._formats[0] == "e4m3"):
            return tensor
        return _rounding(tensor, self._formats, True, parts)

    def _result(self, result: Any, parts: Sequence[Part] = ()) -> Any:
        def rounded(tensor: Tensor) -> Tensor:
            is_real = tensor.is_floating_point()
            return _rounding(tensor, self._formats, False, parts) if is_real else tensor

        return _mapped(rounded, result)


def _mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Walking a tree costs more than rounding a small tensor, and most values are no trees."""
    if isinstance(value, Tensor):
        return function(value)
    return value if value is None else map_tensors(function, value)


def _is_bare(layer: Layer) -> bool:
    """All matmuls of such a layer are rounded, even if sharding has hidden its parameters."""
    return layer.operation == "matrices" and ("experts" in layer.kinds or layer.is_innermost)


class _Quantiser(Handler):
    """Rounds around each layer's function, and not around each of its matmuls. So the backward pass
    reuses the operands that the forward pass rounded, and a bias's gradient is rounded too."""

    stage = Stage.QUANTISE

    def __init__(self, model: nn.Module, formats: Formats) -> None:
        self._model, self.formats, self._thread = model, formats, threading.local()
        self.layers: dict[int, Layer] = {}  # by a module's id, like the two sets
        self.rounded: set[int] = set()
        self.wide: set[int] = set()

    def on_new_modules(self) -> None:
        layers = find_layers(self._model, None, among="all")
        for layer in layers:
            if is_megatron_linear(layer.module):
                raise OptionError(
                    f"layer {layer.name!r} is Megatron's; use its own fp16 or bf16 setting"
                )
            if isinstance(layer.module, nn.RNNBase | nn.RNNCellBase):
                raise _refusal(layer, "its matmuls are within one recurrent kernel")
            if layer.operation == "integer":
                raise _refusal(layer, "it multiplies integers")
        self.layers |= {id(layer.module): layer for layer in layers}
        if self.formats[0] == "e4m3":  # FP8 recipes keep a router in the model's own type
            self.wide = {id(layer.module) for layer in routers_among(layers)}
        self.rounded = {
            id(layer.module)
            for layer in layers
            if layer.operation in _STANDARD_LAYERS or _is_bare(layer)
        } - self.wide
        _emulated.update(dict.fromkeys(self.rounded, self.formats))

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        if (layer := self.layers.get(id(module))) is None:
            return ()
        if is_compiled:
            self.on_graph([module], None)
            return ()
        return [self._within(layer)]

    @contextmanager
    def _within(self, layer: Layer) -> Iterator[None]:
        outer: _RoundedProducts | None = getattr(self._thread, "mode", None)
        # A `backward` within the model's call may recompute a layer, while the outer mode is off.
        is_nested = outer is not None and outer.is_on
        mode = (
            outer
            if outer and is_nested
            else _RoundedProducts(self, Weights(layer.module.buffers()))
        )
        is_standard = layer.operation in _STANDARD_LAYERS
        in_standard_layer = is_standard or (is_nested and mode.calls[-1].in_standard_layer)
        mode.calls.append(_Call(layer, in_standard_layer, torch.is_grad_enabled()))
        self._thread.mode = mode
        try:
            with nullcontext() if is_nested else mode:
                yield
        finally:
            mode.calls.pop()
            self._thread.mode = outer

    def on_graph(self, modules: Sequence[nn.Module], why_opaque: str | None) -> None:
        mode: _RoundedProducts | None = getattr(self._thread, "mode", None)
        if mode and _is_bare(mode.calls[-1].layer):  # it calls a compiled function
            raise _compiled_error()
        for module in modules:
            own = () if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
            if id(module) in self.rounded or any(parameter.dim() > 1 for parameter in own):
                raise _compiled_error()


def _refusal(layer: Layer, reason: str) -> OptionError:
    return OptionError(
        f"emulate cannot round {f'layer {layer.name!r}' if layer.name else 'this model'}, since "
        f"{reason}; use torch.autocast instead, or pass emulate only the model's other parts"
    )


def _compiled_error() -> OptionError:
    return OptionError(
        "emulate cannot round within torch.compile or TorchScript; run the model without them"
    )


@contextmanager
def emulate(model: nn.Module, precision: str) -> Iterator[None]:
    """Within the block, round what a model's matmul layers take and give, and those gradients.

    Products are summed, and tensors are stored, in their own type. A fault in such a layer meets
    the bits of the emulated format. A mixture's experts are rounded as linear layers are, and so
    is any other product of data and a weight. A layer that cannot be rounded is refused.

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
    if not any(parameter.dim() > 1 for parameter in model.parameters() if not is_lazy(parameter)):
        find_layers(model, None, among="known")  # raises if there is nothing to round
    if any(id(module) in _emulated for module in model.modules()):
        raise OptionError("this model is already within `emulate`")
    quantiser = _Quantiser(model, formats)
    try:
        quantiser.on_new_modules()
        with without_fast_path(), attach(model, quantiser):
            yield
    finally:
        for key in quantiser.layers:
            _emulated.pop(key, None)
