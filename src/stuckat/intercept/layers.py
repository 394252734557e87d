"""Finding a model's layers by name or by kind, within whatever wraps the model."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from stuckat.core.errors import OptionError, unknown_name
from stuckat.intercept.torch_internals import (
    BATCH_OR_INSTANCE_NORM,
    CONVOLUTION,
    WRAPPED_MODULE_NAMES,
    own_parameter,
)

KINDS = ("attention", "mlp", "norm", "linear", "conv", "experts")

_CHANNELS_SECOND = (CONVOLUTION, BATCH_OR_INSTANCE_NORM, nn.GroupNorm)
_HOMES_OF_PLAIN_LAYERS = (
    "torch.nn.modules.linear",
    "torch.nn.modules.conv",
    "transformers.pytorch_utils",
)
_MEGATRON_LINEARS = ("ColumnParallelLinear", "RowParallelLinear")
# Each of these holds the user's model as its `module`.
_MODEL_WRAPPERS = ("DistributedDataParallel", "DataParallel", "Float16Module", "DeepSpeedEngine")
_ATTENTION = re.compile(r"(attention|attn)(\d|layer|module|block)?$", re.IGNORECASE)
_TABLE = re.compile(r"emb|pos|token|bias", re.IGNORECASE)  # looked up or added, not multiplied
_QUANTISED = re.compile(r"^torch\.ao\..*quantized\..*\.(Linear|Conv)(?!Packed)\w*$")
_MLP = re.compile(r"mlp|ffn|feed_?forward", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    name: str
    module: nn.Module
    # "linear", "conv", "norm", "multihead", "attention" (its products), "matrices" (bare ones, as
    # a mixture's experts are), "integer" (a linear or convolution of torch.ao) or "other"
    operation: str
    kinds: frozenset[str]

    @property
    def channels_second(self) -> bool:
        return isinstance(self.module, _CHANNELS_SECOND)

    @property
    def is_plain(self) -> bool:
        """Whether it is one of the usual layers, which multiply through torch's own operations."""
        weight = own_parameter(self.module, "weight")
        home = getattr(self.module.forward, "__module__", None)
        return home in _HOMES_OF_PLAIN_LAYERS and type(weight) is nn.Parameter

    @property
    def is_innermost(self) -> bool:
        """Whether it calls no other layer. What computes a parametrized weight is no layer."""
        if "parametrizations" in self.name.split("."):
            return False
        children = (name for name, _ in self.module.named_children() if name != "parametrizations")
        return self.operation not in ("other", "attention", "matrices") or not any(children)

    def own_parameters(self) -> list[nn.Parameter]:
        return list(self.module.parameters(recurse=self.operation == "multihead"))

    def own_weights(self) -> list[nn.Parameter]:
        """Give its own parameters, without the biases."""
        if "parametrizations" in self.name.split("."):  # those count as the parametrized layer's
            return []
        is_whole = self.operation == "multihead" or is_parametrized(self.module)
        own = self.module.named_parameters(recurse=is_whole)
        return [parameter for name, parameter in own if "bias" not in name]

    @property
    def trains_a_weight(self) -> bool:
        own = self.module.named_parameters(recurse=self.operation not in ("matrices", "other"))
        weights = [parameter.requires_grad for name, parameter in own if "bias" not in name]
        # Megatron's output layer is handed the embedding's weight in each call.
        return self.operation != "attention" and any(weights or [is_megatron_linear(self.module)])


_fast_path_before: list[bool] = []  # an entry for each open block; they may close in any order


@contextmanager
def without_fast_path() -> Iterator[None]:
    """Stop torch's Transformer layers from fusing their submodules away at inference."""
    _fast_path_before.append(torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(_fast_path_before.pop())


def _is_named(module: nn.Module, names: Sequence[str]) -> bool:
    """Know another library's class by its name, which spares importing the library."""
    return any(kind.__name__ in names for kind in type(module).__mro__)


def unwrapped(model: nn.Module) -> nn.Module:
    """Take off the wrappers of compiling and data parallelism, so that layers keep their names."""
    while True:
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise OptionError(
                "DataParallel runs copies of the layers, which a fault cannot follow; "
                "use DistributedDataParallel"
            )
        if _is_named(model, ["OptimizedModule"]):
            (model,) = model.children()
        elif _is_named(model, _MODEL_WRAPPERS):
            model = model.get_submodule("module")
        else:
            return model


def plain_name(name: str) -> str:
    """Take the wrappers of compiling, checkpointing and sharding out of a module's name."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULE_NAMES)


def is_megatron_linear(module: nn.Module) -> bool:
    return _is_named(module, _MEGATRON_LINEARS)


def is_linear(module: nn.Module) -> bool:
    """Hugging Face's Conv1D is a Linear with a transposed weight."""
    return isinstance(module, nn.Linear) or _is_named(module, ("Conv1D", *_MEGATRON_LINEARS))


def bare_matrices(module: nn.Module) -> list[nn.Parameter]:
    """Give a module's own parameters that it probably multiplies by."""
    return [
        parameter
        for name, parameter in module.named_parameters(recurse=False)
        if not nn.parameter.is_lazy(parameter)
        and parameter.dim() > 1
        and min(parameter.shape[-2:]) > 1
        and not _TABLE.search(f"{type(module).__name__} {name}")
    ]


def _operation(module: nn.Module) -> str:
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
        return "other" if name.startswith("_") else "norm"  # not a weight's parametrization
    if _ATTENTION.search(name):
        return "attention"
    holds_originals = isinstance(module, nn.ParameterList | nn.ParameterDict | nn.ModuleList)
    return "matrices" if bare_matrices(module) and not holds_originals else "other"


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
    """Give every module once.

    Args:
        module: The one to start from.
        path: The parts of its name.
        within: Whether it lies in attention, or in an MLP.
        operations: What each module of the model does, by its id.
    """

    def attends(part: nn.Module) -> bool:
        return operations[id(part)] in ("attention", "multihead")

    operation, labels = operations[id(module)], (type(module).__name__, *path[-1:])
    holds_attention = any(attends(part) for part in module.modules() if part is not module)
    if attends(module) or any(map(_ATTENTION.search, labels)):
        within = frozenset({"attention"})
    elif any(map(_MLP.search, labels)):
        within = frozenset({"mlp"})
    if operation == "attention" and holds_attention:
        operation = "other"  # the one inside computes the products
    kinds = _kinds(module, operation, within)
    yield Layer(name=".".join(path), module=module, operation=operation, kinds=kinds)
    if operation in ("multihead", "integer"):  # their parts hold weights, and are never called
        return
    children = dict(module.named_children())
    if "attention" not in within and holds_attention:
        # Beside attention, in one block, is that block's MLP.
        within = frozenset({"mlp"} if any(map(attends, children.values())) else ())
    for name, child in children.items():
        own_path = path if name in WRAPPED_MODULE_NAMES else (*path, name)
        yield from _walk(child, own_path, within, operations)


# The sets of layers that a fault may be aimed at, each with how a message names it.
_SETS: dict[str, tuple[Callable[[Layer], bool], str]] = {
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
    """Give the layers that some patterns choose, in the model's own order.

    Args:
        model: The model.
        patterns: Kinds, names or globs. A name also chooses the layers within it. None chooses all.
        among: The layers to choose from. "known" are those whose operation we know, and "standard"
            those without bare or integer matrices. "leaves" are those without sublayers, but there
            a name chooses just the module that has it, whatever that holds.
    """
    counts, wanted = _SETS[among]
    operations = {id(module): _operation(module) for module in model.modules()}
    by_module: dict[int, Layer] = {}  # a shared module has its first name
    for layer in _walk(model, (), frozenset({"mlp"}), operations):
        by_module.setdefault(id(layer.module), layer)
    every = {layer.name: layer for layer in by_module.values()}  # a wrapper gives way to its module
    layers = {layer.name: layer for layer in by_module.values() if counts(layer)}
    if not layers:
        raise OptionError(f"the model has no {wanted}")
    if patterns is None:
        return list(layers.values())
    named, chosen = every if among == "leaves" else layers, set[str]()
    for pattern in patterns:
        bare = plain_name(pattern).removeprefix("module.")  # as DistributedDataParallel names them
        globs = {pattern, bare} | (set() if among == "leaves" else {f"{pattern}.*", f"{bare}.*"})
        matched = {name for name in named if any(fnmatch.fnmatchcase(name, glob) for glob in globs)}
        if pattern.lower() in KINDS:
            matched |= {name for name, layer in layers.items() if pattern.lower() in layer.kinds}
            if not matched:
                raise OptionError(
                    f"the model has no layer of the kind {pattern!r}; use names or globs"
                )
        if not matched:
            raise unknown_name("layer", pattern, [*named, *KINDS])
        chosen |= matched
    return [layer for name, layer in named.items() if name in chosen]
