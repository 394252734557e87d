"""Calls one torch function with its operands and its result rounded to an emulated format.

`handler.py` decides which functions to round, and calls them through this module. Each rounding is
an autograd function that rounds the gradient too, so the backward matmuls need no handling of their
own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stuckat.injector.emulation.weight_products import (
    BIAS_POSITIONS,
    GROUPED,
    Part,
    grouped_parts,
)
from stuckat.injector.parallel import on_local_part
from stuckat.injector.rounding import scale_and_round
from stuckat.intercept.torch_internals import map_tensors


class Formats(NamedTuple):
    """The number formats of the forward pass and of the backward pass, such as E4M3 and E5M2."""

    forward: str
    backward: str

    @property
    def is_fp8(self) -> bool:
        return self.forward == "e4m3"


def _round(tensor: Tensor, fmt: str, is_operand: bool, parts: Sequence[Part]) -> Tensor:
    """Round this rank's shard of a tensor.

    `parts`, if any, index the slices of a mixture's experts. Each slice gets its own FP8 scale.
    """

    def round_shard(shard: Tensor) -> Tensor:
        if not parts:
            return scale_and_round(shard, fmt, is_operand=is_operand)
        result = shard.clone()
        for part in parts:
            result[part] = scale_and_round(shard[part], fmt, is_operand=is_operand)
        return result

    return on_local_part(tensor, round_shard)


class _RoundBothWays(torch.autograd.Function):
    """Rounds a tensor to the forward format, and its gradient to the backward format."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, formats: Formats, is_operand: bool, parts: Sequence[Part]
    ) -> Tensor:
        # The roles swap in the backward pass. An operand's gradient is the result of a backward
        # matmul, and a result's gradient is an operand of one.
        ctx.rounding = formats.backward, not is_operand, parts
        result = _round(tensor, formats.forward, is_operand, parts)
        return result.clone() if result is tensor else result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _round(gradient, *ctx.rounding), None, None, None


_round_both_ways: Callable[[Tensor, Formats, bool, Sequence[Part]], Tensor] = _RoundBothWays.apply


def _map_tensors_quickly(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Like `map_tensors`, but where possible without its tree walk, which is slow."""
    if isinstance(value, Tensor):
        return function(value)
    return value if value is None else map_tensors(function, value)


def _round_operand(
    tensor: Tensor, formats: Formats, parts: Sequence[Part] = (), *, is_bias: bool
) -> Tensor:
    # As in real FP8 training, a bias keeps its own type.
    if not tensor.is_floating_point() or (is_bias and formats.is_fp8):
        return tensor
    return _round_both_ways(tensor, formats, True, parts)


def _round_results(results: Any, formats: Formats, parts: Sequence[Part] = ()) -> Any:
    def round_one(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return _round_both_ways(tensor, formats, False, parts)

    return _map_tensors_quickly(round_one, results)


def call_layer_function(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], formats: Formats
) -> Any:
    """Call the function of a standard layer, such as `F.linear`, rounded to `formats`.

    Its positional arguments and its results are rounded. A 1-D argument is treated as a bias.
    """
    # A tensor that is passed twice must stay one object, since attention tests `query is key`.
    rounded_by_id: dict[int, Tensor] = {}

    def round_once(tensor: Tensor) -> Tensor:
        if id(tensor) not in rounded_by_id:
            rounded_by_id[id(tensor)] = _round_operand(tensor, formats, is_bias=tensor.dim() <= 1)
        return rounded_by_id[id(tensor)]

    args = [_map_tensors_quickly(round_once, value) for value in args]
    return _round_results(func(*args, **kwargs), formats)


def call_weight_product(
    func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], formats: Formats
) -> Any:
    """Call a function that multiplies by a weight outside any standard layer, with rounding.

    Args:
        func: The function.
        name: Its key in `BIAS_POSITIONS`.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        formats: What to round the arguments and the result to. In a grouped FP8 matmul each expert
            gets its own scales, as it would in a loop over the experts.
    """
    if name == "multi_head_attention_forward":
        return call_layer_function(func, args, kwargs, formats)
    parts: Sequence[Sequence[Part]] = [(), (), ()]  # of A, of B, and of the result
    if name in GROUPED and formats.is_fp8:
        offsets = args[2] if len(args) > 2 else kwargs.get("offs")
        parts = grouped_parts(args[0], args[1], offsets)

    def round_argument(key: int | str, value: Any) -> Any:
        is_bias = key in (BIAS_POSITIONS[name], "bias")
        expert_parts = parts[key] if key == 0 or key == 1 else ()
        return _map_tensors_quickly(
            lambda tensor: _round_operand(tensor, formats, expert_parts, is_bias=is_bias), value
        )

    args = [round_argument(position, value) for position, value in enumerate(args)]
    kwargs = {key: round_argument(key, value) for key, value in kwargs.items()}
    return _round_results(func(*args, **kwargs), formats, parts[2])
