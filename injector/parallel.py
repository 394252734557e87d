"""Support for distributed training: refusing set-ups that hide matmuls, and changing shards.

`inject` calls `refuse_unreachable` on each model before it adds any hook. The code that corrupts or
rounds a sharded tensor uses `on_local_part`, so that it adds no communication between ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stuckat.core.errors import OptionError
from stuckat.core.workers.ranks import is_sharded, local_part
from stuckat.intercept.layers import is_megatron_linear


def refuse_unreachable(model: nn.Module) -> None:
    """Raise `OptionError` if a model hides its matmuls from stuckat.

    That includes a model that combines a matmul's result with other results before a fault could
    change it. The message names the layer and the setting to change.
    """
    for name, module in model.named_modules():
        problem = None
        if isinstance(module, torch.jit.ScriptModule):
            problem = (
                "TorchScript, which calls no modules; use the model as it was before scripting"
            )
        elif any(kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__):
            problem = "Transformer Engine's fused layers; use plain ones, or Megatron's local spec"
        elif not is_megatron_linear(module):
            continue
        elif getattr(module, "sequence_parallel", False):
            problem = "Megatron's sequence parallelism; set sequence_parallel=False"
        elif getattr(module.config, "pipeline_model_parallel_size", 1) > 1:
            problem = "Megatron's pipeline parallelism; set pipeline_model_parallel_size=1"
        elif getattr(module, "gradient_accumulation_fusion", False):
            problem = "Megatron's gradient_accumulation_fusion; set it to False"
        if problem:
            raise OptionError(f"layer {name!r}: stuckat cannot reach its matmuls under {problem}")


def on_local_part(tensor: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `change` to this rank's shard of a DTensor, or to the whole of a plain tensor.

    The result is sharded as `tensor` is. No rank communicates.
    """
    if not is_sharded(tensor):
        return change(tensor)
    changed: Tensor = type(tensor).from_local(
        change(local_part(tensor)),
        tensor.device_mesh,
        tensor.placements,
        run_check=False,
        shape=tensor.shape,
        stride=tensor.stride(),
    )
    return changed
