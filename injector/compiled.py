"""Noticing `torch.compile` and TorchScript, which would drop a fault without a word."""

import sys

import torch
from torch import nn

from stuckat.core.errors import OptionError


def refuse_compiled(model: nn.Module) -> None:
    for module in model.modules():
        compiled = hasattr(module, "_orig_mod") or module._compiled_call_impl is not None
        compiled |= hasattr(module.forward, "_torchdynamo_orig_callable")
        if compiled or isinstance(module, torch.jit.ScriptModule):
            raise compiled_error()


def compiled_error() -> OptionError:
    return OptionError(
        "torch.compile and TorchScript can skip the hooks that carry a fault or a format; "
        "run the model without them"
    )


def within_compiled() -> bool:
    """Tell whether the caller is being traced, or runs between a compiled function's graphs."""
    return torch.compiler.is_compiling() or (
        "torch._dynamo" in sys.modules
        and bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())
    )


def has_compiled() -> bool:
    """Tell whether this process has compiled any graph."""
    tools = sys.modules.get("torch._dynamo.utils")
    return tools is not None and bool(tools.counters["stats"]["unique_graphs"])


def forget_compiled_graphs() -> None:
    """Have compiled functions traced again, so that one that holds the model meets our hooks."""
    if has_compiled():
        torch._dynamo.reset_code_caches()
