"""Putting a matmul's changes into the result of the operation that it was part of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stuckat.gates.exact.tiling import Indices
from stuckat.injector.exact.faulty_chip import Changes
from stuckat.injector.hardware import Floats
from stuckat.injector.rounding import bits_of
from stuckat.injector.trace_matmuls import Convolution, Operand, UnreachableError, base_name

_WITH_BIAS = ("addmm", "baddbmm", "addbmm", "addmv", "addr")


def _as_matrices(tensor: Tensor) -> Operand:
    columns = tensor if tensor.dim() > 1 else tensor.reshape(-1, 1)
    return Operand(source=tensor, view=columns if tensor.dim() == 3 else columns[None])


@dataclass(frozen=True, slots=True, kw_only=True)
class Output:
    """A result that is the product, times each of `factors`, plus `bias` times `beta`."""

    index: int | None = None  # among the operation's results, if it has several
    matrices: Callable[[Tensor], Operand] = _as_matrices  # views a tensor of the result's shape
    factors: Sequence[Tensor | float] = ()
    bias: Tensor | None = None
    beta: float = 1.0
    folded: bool = False  # several of the product's elements are added into one of the result


@dataclass(frozen=True, slots=True, kw_only=True)
class Effect:
    elements: int = 0  # that changed in the result
    non_finite: int = 0
    max_error: float = 0.0
    worst: float = 0.0  # the largest of faulty minus fault-free, which may be Inf


def outputs_of(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Output]:
    """Match `matmuls_of`. Call it before the operation, which may overwrite its bias."""
    name = base_name(operation)
    if name in ("mm", "bmm", "mv", "dot", "vdot"):
        return [Output()]
    if name in _WITH_BIAS:
        beta = kwargs.get("beta", 1)
        bias = args[0].clone() if operation._schema.is_mutable else args[0]
        return [Output(factors=[kwargs.get("alpha", 1)], bias=bias if beta else None, beta=beta)]
    if name == "_scaled_mm":
        scales, (bias, result_scale) = args[2:4], [*args[4:6], None, None][:2]
        if result_scale is None and all(each.dtype == torch.float32 and 1 in (*each.shape, each.numel()) for each in scales):
            return [Output(factors=scales, bias=bias)]
        raise UnreachableError("scales for blocks, or for the result")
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
            Output(matrices=lambda each: convolution.output(each, inputs), bias=bias, folded=args[6])
        ]
    raise UnreachableError("its matmul is fused with other work")


def _memory(operand: Operand, elements: Sequence[Indices]) -> tuple[Tensor, Tensor]:
    """Give the memory of some matrices as a vector, and where in it some elements lie."""
    view, split = operand.view, 1 + operand.line_axes
    batch, line, place = elements
    indices = (
        batch,
        *(np.unravel_index(line, view.shape[1:split]) if split > 2 else [line]),
        *(np.unravel_index(place, view.shape[split:]) if view.dim() > split + 1 else [place]),
    )
    offsets = sum(index * stride for index, stride in zip(indices, view.stride(), strict=True))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return view.as_strided((extent,), (1,)), torch.from_numpy(offsets).to(view.device)


def _floats(values: Tensor) -> Floats:
    return values.cpu().double().numpy(force=True)


def _values(tensor: Tensor | float, output: Output, result: Tensor, changes: Changes) -> Floats | float:
    if not isinstance(tensor, Tensor):
        return tensor
    memory, where = _memory(output.matrices(tensor.expand(result.shape)), changes.elements)
    return _floats(memory[where])


def _folded(output: Output, result: Tensor, changes: Changes) -> Changes:
    """Add up the errors that fall on each element, numbered as in one row. Padding takes some."""
    numbers = torch.arange(1, result.numel() + 1).view(result.shape)
    memory, where = _memory(output.matrices(numbers), changes.elements)
    targets, inverse = np.unique(memory[where].numpy(), return_inverse=True)
    errors = np.bincount(inverse, changes.errors)[targets > 0].astype(np.float64)
    elements = np.unravel_index(targets[targets > 0] - 1, (len(result), 1, result[0].numel()))
    return Changes(elements=elements, faulty=errors, errors=errors, replace=False)


def write(output: Output, result: Tensor, changes: Changes) -> Effect:
    """Change the result where it lies."""
    if output.folded:
        changes = _folded(output, result, changes)
        output = Output(matrices=lambda each: Operand(source=each, view=each[:, None]))
    if not len(changes.errors):
        return Effect()
    memory, where = _memory(output.matrices(result), changes.elements)
    before = memory[where].cpu()
    old, faulty, errors = _floats(before), changes.faulty, changes.errors
    with np.errstate(invalid="ignore", over="ignore"):
        for factor in (_values(each, output, result, changes) for each in output.factors):
            faulty, errors = faulty * factor, errors * factor
        if output.bias is not None:
            faulty = faulty + output.beta * _values(output.bias, output, result, changes)
        if not changes.replace:
            faulty = np.where(np.isfinite(errors), old + errors, faulty)
        after = torch.from_numpy(faulty).to(result.dtype)
        bits_of(memory)[where] = bits_of(after).to(result.device)
        new = _floats(after)
        moved = np.abs(new - old)
    same = (bits_of(after) == bits_of(before)).numpy() | np.isnan(old) & np.isnan(new)
    worst = float(np.abs(errors).max())
    return Effect(
        elements=len(same) - np.count_nonzero(same),
        non_finite=np.count_nonzero(np.isfinite(old) & ~np.isfinite(new)),
        max_error=float(moved.max(where=np.isfinite(moved), initial=0.0)),
        worst=np.inf if np.isnan(worst) else worst,
    )
