"""Where in an operation's results its matmuls' products lie, and what else is done to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stuckat.injector.exact.memory import as_matrices
from stuckat.injector.trace_matmuls import Convolution, Operand, UnreachableError, base_name

_WITH_BIAS = ("addmm", "baddbmm", "addbmm", "addmv", "addr")


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """A result: the product, times `alpha` and each of `scales`, plus `bias` times `beta`."""

    index: int | None = None  # among the operation's results, if it has several
    matrices: Callable[[Tensor], Operand] = as_matrices  # views a tensor of the result's shape
    alpha: float = 1.0
    scales: Sequence[Tensor] = ()
    bias: Tensor | None = None
    beta: float = 1.0
    folded: bool = False  # several of the product's elements are added into one of the result


def outputs_of(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Output]:
    """Match `matmuls_of`. Call it before the operation, which may overwrite its bias."""
    name = base_name(operation)
    if name in ("mm", "bmm", "mv", "dot", "vdot"):
        return [Output()]
    if name in _WITH_BIAS:
        beta = kwargs.get("beta", 1)
        bias = args[0].clone() if operation._schema.is_mutable else args[0]
        return [Output(alpha=kwargs.get("alpha", 1), bias=bias if beta else None, beta=beta)]
    if name == "_scaled_mm":
        scales, (bias, _, dtype) = args[2:4], [*args[4:], None, None, None][:3]
        by_line = all(
            each.dtype == torch.float32 and 1 in (*each.shape, each.numel()) for each in scales
        )
        if by_line and dtype is not None and dtype.itemsize > 1:
            return [Output(scales=scales, bias=bias)]
        raise UnreachableError("scales for blocks, or an FP8 result")
    if name == "convolution_backward":
        inputs, convolution = args[1], Convolution(args[2], *args[4:10])
        both = (
            Output(index=0, matrices=convolution.input_gradient, folded=not args[7]),
            Output(index=1, matrices=convolution.kernel_gradient),
        )
        return [output for output, wanted in zip(both, args[10], strict=False) if wanted]
    if name in ("convolution", "_convolution"):
        inputs, convolution = args[0], Convolution(args[1], *args[3:9])
        bias = None if args[2] is None else args[2].view(-1, *[1] * (inputs.dim() - 2))
        return [
            Output(
                matrices=lambda each: convolution.output(each, inputs), bias=bias, folded=args[6]
            )
        ]
    raise UnreachableError("its matmul is fused with other work")
