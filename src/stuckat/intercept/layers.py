"""Finding a model's layers by name, by glob or by kind, such as "attention" or "mlp".

`find_layers` turns the `layer` argument of `inject` into a list of modules. Each module is
classified by its class and its name. The wrapper modules that `torch.compile`, checkpointing and
data parallelism add are left out of the names, so a layer has the same name however the model is
run.
"""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.intercept.torch_internals import (
    BATCH_OR_INSTANCE_NORM,
    CONVOLUTION,
    WRAPPED_MODULE_NAMES,
    own_parameter,
)

KINDS = ("attention", "mlp", "norm", "linear", "conv", "experts")

# Layers whose tensors are (batch, channels, ...). The others have their features last.
_CHANNELS_SECOND = (CONVOLUTION, BATCH_OR_INSTANCE_NORM, nn.GroupNorm)
_PLAIN_LAYER_MODULES = (
    "torch.nn.modules.linear",
    "torch.nn.modules.conv",
    "transformers.pytorch_utils",
)
_MEGATRON_LINEARS = ("ColumnParallelLinear", "RowParallelLinear")
# Each of these holds the user's model as its `module`.
_MODEL_WRAPPERS = ("DistributedDataParallel", "DataParallel", "Float16Module", "DeepSpeedEngine")
_ATTENTION = re.compile(r"(attention|attn)(\d|layer|module|block)?$", re.IGNORECASE)
# If a parameter's name or its module's class matches this, the parameter is a lookup table or a
# bias, and no matmul's operand.
_NOT_MULTIPLIED = re.compile(r"emb|pos|token|bias", re.IGNORECASE)
_QUANTISED = re.compile(r"^torch\.ao\..*quantized\..*\.(Linear|Conv)(?!Packed)\w*$")
_MLP = re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """One module of a model, with what we know of its job.

    Attributes:
        name: Its dotted name in the model, without wrappers. The model's own name is "".
        module: The module.
        operation: What the module itself computes. This is "linear", "conv", "norm", "multihead"
            (torch's `MultiheadAttention`), "attention" (the products of queries, keys and values),
            "matrices" (products with its own bare parameters, as in a mixture of experts),
            "integer" (a quantised linear or convolution of `torch.ao`), or "other".
        kinds: The words that select it in `find_layers`, such as "attention" and "linear".
    """

    name: str
    module: nn.Module
    operation: str
    kinds: frozenset[str]

    @property
    def channels_second(self) -> bool:
        """Whether its tensors have their channels on axis 1, and not on the last axis."""
        return isinstance(self.module, _CHANNELS_SECOND)

    @property
    def is_plain(self) -> bool:
        """Whether it is a stock linear or convolution, whose matmul is sure to be intercepted."""
        weight = own_parameter(self.module, "weight")
        defined_in = getattr(self.module.forward, "__module__", None)
        return defined_in in _PLAIN_LAYER_MODULES and type(weight) is nn.Parameter

    @property
    def is_innermost(self) -> bool:
        """Whether it calls no other layer. A parametrization's modules do not count as layers."""
        if "parametrizations" in self.name.split("."):
            return False
        children = (name for name, _ in self.module.named_children() if name != "parametrizations")
        return self.operation not in ("other", "attention", "matrices") or not any(children)

    def own_parameters(self) -> list[nn.Parameter]:
        """Give its parameters, without those of the layers within it."""
        return list(self.module.parameters(recurse=self.operation == "multihead"))

    def own_weights(self) -> list[nn.Parameter]:
        """Give its own parameters, without the biases."""
        if "parametrizations" in self.name.split("."):  # The parametrized layer owns these weights.
            return []
        includes_submodules = self.operation == "multihead" or is_parametrized(self.module)
        parameters = self.module.named_parameters(recurse=includes_submodules)
        return [parameter for name, parameter in parameters if "bias" not in name]

    @property
    def trains_a_weight(self) -> bool:
        """Whether its backward pass computes the gradient of a weight."""
        if self.operation == "attention":
            return False
        named = self.module.named_parameters(recurse=self.operation not in ("matrices", "other"))
        weights = [parameter for name, parameter in named if "bias" not in name]
        if not weights:
            # Megatron's output layer has none, but is handed the embedding's weight in each call.
            return is_megatron_linear(self.module)
        return any(weight.requires_grad for weight in weights)


# For each open `without_fast_path` block, whether the fast path was on before it. The blocks share
# this stack, so torch's original setting comes back in whatever order they close.
_fast_path_before: list[bool] = []


@contextmanager
def without_fast_path() -> Iterator[None]:
    """Within the block, make torch's Transformer layers call their submodules at inference too.

    Their fast path is one fused kernel, which would hide those submodules and their matmuls.
    """
    _fast_path_before.append(torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(_fast_path_before.pop())


def _has_class_name(module: nn.Module, names: Sequence[str]) -> bool:
    """Do as `isinstance`, but by class names, so that their library need not be imported."""
    return any(kind.__name__ in names for kind in type(module).__mro__)


def unwrapped(model: nn.Module) -> nn.Module:
    """Give the model inside any compiled or data-parallel wrapper, so layers keep their names."""
    while True:
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise OptionError(
                "DataParallel runs copies of the layers, which a fault cannot follow; "
                "use DistributedDataParallel"
            )
        if _has_class_name(model, ["OptimizedModule"]):
            (model,) = model.children()
        elif _has_class_name(model, _MODEL_WRAPPERS):
            model = model.get_submodule("module")
        else:
            return model


def name_without_wrappers(name: str) -> str:
    """Drop the parts of a module's name that wrappers add, such as "_orig_mod" when compiled."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULE_NAMES)


def is_megatron_linear(module: nn.Module) -> bool:
    """Tell whether a module is one of Megatron's tensor-parallel linear layers."""
    return _has_class_name(module, _MEGATRON_LINEARS)


def is_linear(module: nn.Module) -> bool:
    """Tell whether a module is a linear layer: torch's, Megatron's, or Hugging Face's Conv1D.

    Despite its name, Conv1D is a `Linear` with a transposed weight.
    """
    return isinstance(module, nn.Linear) or _has_class_name(module, ("Conv1D", *_MEGATRON_LINEARS))


def bare_matrices(module: nn.Module) -> list[nn.Parameter]:
    """Give the module's own parameters that are probably operands of its matmuls."""
    return [
        parameter
        for name, parameter in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
        and parameter.dim() > 1
        and min(parameter.shape[-2:]) > 1
        and not _NOT_MULTIPLIED.search(f"{type(module).__name__} {name}")
    ]


def _operation(module: nn.Module) -> str:
    """Classify a module, with one of the words of `Layer.operation`."""
    name = type(module).__name__
    if is_linear(module) or isinstance(module, nn.Bilinear):
        return "linear"
    if _QUANTISED.search(f"{type(module).__module__}.{name}"):
        return "integer"
    if isinstance(module, CONVOLUTION):
        return "conv"
    if isinstance(module, nn.MultiheadAttention):
        return "multihead"
    if isinstance(module, BATCH_OR_INSTANCE_NORM | nn.GroupNorm | nn.LayerNorm):
        return "norm"
    if re.search(r"Norm([123]d|Gated)?$", name) and next(module.children(), None) is None:
        # A private class, such as torch's _WeightNorm, is a weight's parametrization and no layer.
        return "other" if name.startswith("_") else "norm"
    if _ATTENTION.search(name):
        return "attention"
    # A container's parameters are used by the module that owns it.
    is_container = isinstance(module, nn.ParameterList | nn.ParameterDict | nn.ModuleList)
    return "matrices" if bare_matrices(module) and not is_container else "other"


def _kinds(module: nn.Module, operation: str, within: frozenset[str]) -> frozenset[str]:
    if operation == "norm":
        return frozenset({"norm"})
    if operation == "matrices" and any(matrix.dim() == 3 for matrix in bare_matrices(module)):
        return within | {"experts"}
    if operation == "integer":
        return within | {"conv" if "Conv" in type(module).__name__ else "linear"}
    return within | {operation}


def _walk(
    module: nn.Module, path: tuple[str, ...], within: frozenset[str], operations: dict[int, str]
) -> Iterator[Layer]:
    """Yield a module and all the modules within it, as layers.

    Args:
        module: The module to start from.
        path: The parts of its dotted name.
        within: The kind of block that it lies in: {"attention"}, {"mlp"}, or empty for neither.
        operations: The operation of each module of the model, by the module's `id`.
    """

    def is_attention(part: nn.Module) -> bool:
        return operations[id(part)] in ("attention", "multihead")

    operation, names = operations[id(module)], (type(module).__name__, *path[-1:])
    holds_attention = any(is_attention(part) for part in module.modules() if part is not module)
    if is_attention(module) or any(map(_ATTENTION.search, names)):
        within = frozenset({"attention"})
    elif any(map(_MLP.search, names)):
        within = frozenset({"mlp"})
    if operation == "attention" and holds_attention:
        operation = "other"  # The attention module within it computes the products.
    kinds = _kinds(module, operation, within)
    yield Layer(name=".".join(path), module=module, operation=operation, kinds=kinds)
    if operation in ("multihead", "integer"):  # Their parts hold weights, and are never called.
        return
    children = dict(module.named_children())
    if "attention" not in within and holds_attention:
        # If a child is attention, this module is a transformer block, and the other children are
        # its MLP. If attention lies deeper, the children here, such as embeddings, are neither.
        within = frozenset({"mlp"} if any(map(is_attention, children.values())) else ())
    for name, child in children.items():
        child_path = path if name in WRAPPED_MODULE_NAMES else (*path, name)
        yield from _walk(child, child_path, within, operations)


# The sets of layers that a fault may be aimed at. Each has a test for its members, and the words
# that complete the message "the model has no ...".
_LAYER_SETS: dict[str, tuple[Callable[[Layer], bool], str]] = {
    "all": (lambda _: True, "module"),
    "known": (
        lambda layer: layer.operation != "other",
        "Linear, convolution, norm or attention layer",
    ),
    "standard": (
        lambda layer: layer.operation not in ("other", "matrices", "integer"),
        "Linear, convolution, norm or attention layer",
    ),
    "leaves": (lambda layer: layer.is_innermost, "module"),
    "trained": (
        lambda layer: any(parameter.requires_grad for parameter in layer.own_parameters()),
        "parameter to train",
    ),
    "weighted": (lambda layer: bool(layer.own_weights()), "weight"),
}
LayerSet = Literal["all", "known", "standard", "leaves", "trained", "weighted"]


def find_layers(
    model: nn.Module, patterns: Sequence[str] | None, *, among: LayerSet = "known"
) -> list[Layer]:
    """Give the layers that some patterns select, in the model's own order.

    Args:
        model: The model.
        patterns: Kinds, names or globs. A name also selects the layers within it. None selects all.
        among: The layers to select from:

            - "all": every module.
            - "known": those whose operation is not "other".
            - "standard": the known ones, except for "matrices" and "integer".
            - "leaves": those that call no other layer. With "leaves", a name selects only the
              module of that name, which need not be a leaf.
            - "trained": those with a parameter that needs a gradient.
            - "weighted": those with a weight.

    Raises:
        StuckatError: The model has no such layers, or a pattern matches none.
    """
    is_member, description = _LAYER_SETS[among]
    operations = {id(module): _operation(module) for module in model.modules()}
    by_module: dict[int, Layer] = {}  # a shared module has its first name
    for layer in _walk(model, (), frozenset({"mlp"}), operations):
        by_module.setdefault(id(layer.module), layer)
    # A wrapper and its module have the same name. The module comes later, and so wins.
    all_layers = {layer.name: layer for layer in by_module.values()}
    layers = {layer.name: layer for layer in by_module.values() if is_member(layer)}
    if not layers:
        raise OptionError(f"the model has no {description}")
    if patterns is None:
        return list(layers.values())
    candidates = all_layers if among == "leaves" else layers
    chosen = set[str]()
    for pattern in patterns:
        # The user may have copied a name from a wrapped model, such as DistributedDataParallel's.
        bare = name_without_wrappers(pattern).removeprefix("module.")
        globs = {pattern, bare}
        if among != "leaves":
            globs |= {f"{pattern}.*", f"{bare}.*"}
        matched = {
            name for name in candidates if any(fnmatch.fnmatchcase(name, glob) for glob in globs)
        }
        if pattern.lower() in KINDS:
            matched |= {name for name, layer in layers.items() if pattern.lower() in layer.kinds}
            if not matched:
                raise OptionError(
                    f"the model has no layer of the kind {pattern!r}; use names or globs"
                )
        if not matched:
            raise unknown_name_error("layer", pattern, [*candidates, *KINDS])
        chosen |= matched
    return [layer for name, layer in candidates.items() if name in chosen]
