"""`emulate`, which trains a model in a narrow number format by rounding around its matmuls.

It is for devices that lack the format or are slow at it. Within the model's call, a
`TorchFunctionMode` sees every torch function, and passes those that multiply by a weight to
`round_function.py`. The code that injects faults calls `emulated_format`, so that a fault can flip
the bits of the emulated format instead of those of the tensor's real dtype.

A *standard layer* is a linear layer, a convolution or a `MultiheadAttention`.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.injector.emulation.round_function import (
    Formats,
    call_layer_function,
    call_weight_product,
)
from stuckat.injector.emulation.weight_products import (
    BIAS_POSITIONS,
    CONVOLUTIONS,
    WeightTracker,
    is_unroundable,
    routers_among,
)
from stuckat.intercept.attachment import attach, checked_model
from stuckat.intercept.handler import Handler, HandlerOrder
from stuckat.intercept.layers import (
    Layer,
    find_layers,
    is_megatron_linear,
    unwrapped,
    without_fast_path,
)
from stuckat.intercept.torch_internals import in_custom_function, tensors_in

PRECISIONS: dict[str, Formats | None] = {
    "fp32": None,
    "fp16": Formats("fp16", "fp16"),
    "bf16": Formats("bf16", "bf16"),
    "fp8": Formats("e4m3", "e5m2"),
}
# The standard layers, as values of `Layer.operation`, and the functions with which they multiply.
_STANDARD_LAYERS = ("linear", "conv", "multihead")
_STANDARD_FUNCTIONS = frozenset(
    ("linear", "bilinear", "addmm", "matmul", "multi_head_attention_forward", *CONVOLUTIONS)
)

_formats_by_module_id: dict[int, Formats] = {}  # for every layer that `emulate` is rounding


def emulated_format(module: nn.Module | None, *, backward: bool) -> str | None:
    """Return the format that `emulate` rounds a module's forward or backward pass to, or None."""
    formats = _formats_by_module_id.get(id(module))
    if formats is None:
        return None
    return formats.backward if backward else formats.forward


class _Call(NamedTuple):
    """A running call of one of the model's modules."""

    layer: Layer
    in_standard_layer: bool  # The module is a standard layer, or runs within a call of one.
    has_gradients: bool  # Autograd was enabled when the call began.


class _RoundingMode(TorchFunctionMode):
    """Sees every torch function within one top-level call of the model, and rounds the products.

    Attributes:
        calls: The stack of running module calls, with the innermost last.
        is_on: False while the mode handles a function, since torch disables it for that time.
    """

    def __init__(self, handler: "_EmulationHandler", weights: WeightTracker) -> None:
        super().__init__()
        self._handler, self._formats, self._weights = handler, handler.formats, weights
        self.calls: list[_Call] = []
        self.is_on = True

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Round nothing while Dynamo traces. `on_graph` later refuses the graph if it has weights.
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        self.is_on = False
        try:
            return self._handle(func, args, kwargs)
        finally:
            self.is_on = True

    def _handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Call a function: with rounding if it is a product to emulate, and otherwise as it is."""
        name = getattr(func, "__name__", "").partition(".")[0]
        call, weights = self.calls[-1], self._weights
        if call.in_standard_layer and name in _STANDARD_FUNCTIONS:
            return call_layer_function(func, args, kwargs, self._formats)
        has_weight = weights.any_weight_in(args) or weights.any_weight_in(kwargs.values())
        is_product = name in BIAS_POSITIONS
        if not has_weight and not is_product:
            return func(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if id(call.layer.module) not in self._handler.exempt_ids:
            has_matrix = weights.any_weight_matrix_in(tensors)
            has_matrix_and_data = has_matrix and any(map(weights.is_data, tensors))
            if is_product and (has_matrix_and_data or _rounds_every_matmul(call.layer)):
                return self._round_product(func, name, args, kwargs)
            if has_matrix_and_data and is_unroundable(func, name):
                raise _cannot_round(call.layer, f"it multiplies by a weight in {name}")
        result = func(*args, **kwargs)
        weights.follow(name, tensors, result)
        return result

    def _round_product(
        self, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Round a product that is outside any standard layer, or refuse it."""
        layer, _, has_gradients = self.calls[-1]
        if kwargs.get("out") is not None:
            raise _cannot_round(layer, f"it calls {name} with out=")
        if has_gradients and in_custom_function():
            raise _cannot_round(layer, "it multiplies within an autograd Function of its own")
        # An attention module is not marked as emulated, since its other products are not rounded.
        if layer.operation != "attention":
            _formats_by_module_id[id(layer.module)] = self._formats
        return call_weight_product(func, name, args, kwargs, self._formats)


def _rounds_every_matmul(layer: Layer) -> bool:
    """Tell whether a layer consists of bare weight matrices, as a mixture's experts do.

    All its matmuls are rounded, even where sharding makes the weight look like ordinary data.
    """
    return layer.operation == "matrices" and ("experts" in layer.kinds or layer.is_innermost)


class _EmulationHandler(Handler):
    """Runs each call of the model's modules within a `_RoundingMode`.

    Rounding happens around a layer's function, and not around each of its matmuls. So the backward
    pass reuses the operands that the forward pass rounded, and a bias's gradient is rounded too.

    Attributes:
        formats: What to round to.
        layers: Every layer that the model has had within the block, by its module's id.
        rounded_ids: The ids of the modules that are known to need rounding before they run.
        exempt_ids: The ids of the modules that are never rounded. In FP8, those are the routers of
            a mixture of experts.
    """

    stage = HandlerOrder.QUANTISE

    def __init__(self, model: nn.Module, formats: Formats) -> None:
        self._model, self.formats = model, formats
        self._thread = threading.local()  # Its `mode` is this thread's `_RoundingMode`, if any.
        self.layers: dict[int, Layer] = {}
        self.rounded_ids: set[int] = set()
        self.exempt_ids: set[int] = set()

    def on_new_modules(self) -> None:
        layers = find_layers(self._model, None, among="all")
        for layer in layers:
            if is_megatron_linear(layer.module):
                raise OptionError(
                    f"layer {layer.name!r} is Megatron's; use its own fp16 or bf16 setting"
                )
            if isinstance(layer.module, nn.RNNBase | nn.RNNCellBase):
                raise _cannot_round(layer, "its matmuls are within one recurrent kernel")
            if layer.operation == "integer":
                raise _cannot_round(layer, "it multiplies integers")
        self.layers |= {id(layer.module): layer for layer in layers}
        if self.formats.is_fp8:  # Real FP8 training leaves a router in the model's own dtype.
            self.exempt_ids = {id(layer.module) for layer in routers_among(layers)}
        self.rounded_ids = {
            id(layer.module)
            for layer in layers
            if layer.operation in _STANDARD_LAYERS or _rounds_every_matmul(layer)
        } - self.exempt_ids
        _formats_by_module_id.update(dict.fromkeys(self.rounded_ids, self.formats))

    def around_call(
        self, module: nn.Module, *, is_compiled: bool
    ) -> Sequence[AbstractContextManager[object]]:
        if (layer := self.layers.get(id(module))) is None:
            return ()
        if is_compiled:
            self.on_graph([module], None)
            return ()
        return [self._within_call(layer)]

    @contextmanager
    def _within_call(self, layer: Layer) -> Iterator[None]:
        """Add a layer's call to this thread's `_RoundingMode`, or start one if none is running."""
        outer: _RoundingMode | None = getattr(self._thread, "mode", None)
        # A `backward()` within the model's call may recompute a layer while the outer mode is off.
        # That call needs a new mode too.
        if outer is not None and outer.is_on:
            mode, is_nested = outer, True
        else:
            mode, is_nested = _RoundingMode(self, WeightTracker(layer.module.buffers())), False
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
        """Refuse a compiled graph that may multiply by a weight, since it cannot be rounded."""
        mode: _RoundingMode | None = getattr(self._thread, "mode", None)
        if mode and _rounds_every_matmul(mode.calls[-1].layer):
            raise _compiled_error()  # A layer that must be rounded has called a compiled function.
        for module in modules:
            weights = () if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
            if id(module) in self.rounded_ids or any(weight.dim() > 1 for weight in weights):
                raise _compiled_error()


def _cannot_round(layer: Layer, reason: str) -> OptionError:
    subject = f"layer {layer.name!r}" if layer.name else "this model"
    return OptionError(
        f"emulate cannot round {subject}, since {reason}; use torch.autocast instead, or pass "
        "emulate only the model's other parts"
    )


def _compiled_error() -> OptionError:
    return OptionError(
        "emulate cannot round within torch.compile or TorchScript; run the model without them"
    )


@contextmanager
def emulate(model: nn.Module, precision: str) -> Iterator[None]:
    """Within a `with` block, run a model as if its matmuls used a narrower number format.

    Linear layers, convolutions and `MultiheadAttention` have their inputs, weights and outputs
    rounded, and the gradients of all three. So does any other product of data and a weight, as in a
    mixture of experts or a tied embedding. Sums, stored weights, norms, and the products of
    queries, keys and values keep their own dtype. In FP8, so do biases and the router of a mixture
    of experts.

    A fault that `inject` puts into a rounded layer acts on the values as the emulated format holds
    them. Use `emulate` for the healthy run as well, so that the rounding is not mistaken for an
    effect of the fault.

    With activation checkpointing, checkpoint whole modules. A matmul that is recomputed outside any
    module's call is not rounded again.

    Args:
        model: The model. It must not be compiled.
        precision: "fp32", "fp16", "bf16" or "fp8". "fp32" rounds nothing. FP16 and BF16 overflow to
            Inf, so use a `GradScaler` with FP16 as usual. FP8 is E4M3 forward and E5M2 backward. It
            saturates, and scales each tensor by a power of two. As in NVIDIA's FP8 training, an Inf
            in an FP8 matmul's operand becomes the largest number, and one in its result stays Inf.

    Raises:
        UnknownNameError: If `precision` is none of those.
        OptionError: If the model is compiled, is already within `emulate`, or has a layer whose
            matmul cannot be rounded. Such matmuls are those of an RNN, an integer layer, Megatron's
            layers, a custom autograd `Function`, another library's operation, and an in-place
            matmul. Some of these are found only when the layer runs.
    """
    if precision not in PRECISIONS:
        raise unknown_name_error("precision", str(precision), PRECISIONS)
    if (formats := PRECISIONS[precision]) is None:
        yield
        return
    model = unwrapped(checked_model(model))
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise _compiled_error()
    if not any(parameter.dim() > 1 for parameter in model.parameters() if not is_lazy(parameter)):
        find_layers(model, None, among="known")  # raises if there is nothing to round
    if any(id(module) in _formats_by_module_id for module in model.modules()):
        raise OptionError("this model is already within `emulate`")
    handler = _EmulationHandler(model, formats)
    try:
        handler.on_new_modules()
        with without_fast_path(), attach(model, handler):
            yield
    finally:
        for module_id in handler.layers:
            _formats_by_module_id.pop(module_id, None)
