"""Finding the layers of a model that a fault can strike."""

import fnmatch
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from stuckat.core.errors import OptionError, unknown_name

_MULTIPLYING = (nn.Linear, nn.Bilinear, nn.modules.conv._ConvNd, nn.MultiheadAttention)


def _multiplies(module: nn.Module) -> bool:
    # Hugging Face's Conv1D is a Linear with a transposed weight; naming it spares the import.
    return isinstance(module, _MULTIPLYING) or type(module).__name__ == "Conv1D"


@contextmanager
def without_fast_path() -> Iterator[None]:
    """Stop torch's Transformer layers from fusing their submodules away at inference."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


def find_layers(model: nn.Module, patterns: str | Sequence[str] | None) -> dict[str, nn.Module]:
    """Give the matmul layers that have, or lie within, one of the names or globs; or all."""
    modules = dict(model.named_modules())
    for module in modules.values():
        compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
        if compiled or isinstance(module, torch.jit.ScriptModule):
            raise OptionError(
                "torch.compile and TorchScript can skip the hooks that carry a fault; "
                "inject into the model without them"
            )
    # MultiheadAttention uses its projection's weights without calling it.
    uncalled = {
        each.out_proj for each in modules.values() if isinstance(each, nn.MultiheadAttention)
    }
    layers = {
        name: each for name, each in modules.items() if _multiplies(each) and each not in uncalled
    }
    if not layers:
        raise OptionError("the model has no Linear, Conv1D, convolution or attention layer")
    if patterns is None:
        return layers
    chosen: set[str] = set()
    for pattern in patterns if isinstance(patterns, list | tuple) else [patterns]:
        if not isinstance(pattern, str):
            raise OptionError(f"layer takes names and globs, not {type(pattern).__name__}")
        matched = {*fnmatch.filter(layers, pattern), *fnmatch.filter(layers, f"{pattern}.*")}
        if not matched:
            raise unknown_name("matmul layer", pattern, layers)
        chosen |= matched
    if not chosen:
        raise OptionError("layer is an empty list; pass None to choose among all layers")
    return {name: module for name, module in layers.items() if name in chosen}
