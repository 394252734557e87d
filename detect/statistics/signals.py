"""The signals that statistical detectors watch: numbers read from the optimizers after a step.

`Monitor` and a study's detector log look these up by name in `SIGNALS`. Each signal covers only
this rank's part of a sharded tensor, so none needs communication. The search for non-finite
weights is here too, since it reads the same parameters.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from stuckat.core.errors import OptionError
from stuckat.core.workers.ranks import local_part
from stuckat.intercept.torch_internals import foreach_norm, shard_of


def parameters_of(optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    """Yield every parameter that these optimizers update."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]
        # Between steps, DeepSpeed's ZeRO-3 leaves the groups empty.
        if not any(group["params"] for group in optimizer.param_groups):
            yield from optimizer.state


def _moments(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    """Return Adam's first moment, or SGD's momentum, for each parameter that has one."""
    moments = []
    for optimizer in optimizers:
        for weight in parameters_of([optimizer]):
            state = optimizer.state.get(weight, {})
            moment = state.get("exp_avg", state.get("momentum_buffer"))
            if moment is not None:
                moments.append(local_part(moment))
    if not moments:
        raise OptionError(
            f"{type(optimizers[0]).__name__} keeps no first moment; watch grad_norm or loss instead"
        )
    return [moment for moment in moments if moment.numel()]


def _stacked(parts: list[Tensor]) -> Tensor:
    """Stack scalars, which may be on several devices, into one FP32 tensor."""
    return torch.stack([part.to(parts[0].device, torch.float32) for part in parts])


def moment_mean(optimizers: Sequence[Optimizer]) -> float:
    """Return the mean of all elements of the optimizers' first moments."""
    moments = _moments(optimizers)
    sums = _stacked([moment.sum(dtype=torch.float32) for moment in moments])
    return float(sums.sum()) / sum(moment.numel() for moment in moments)


def moment_max(optimizers: Sequence[Optimizer]) -> float:
    """Return the largest magnitude among the elements of the optimizers' first moments."""
    bounds = [bound for moment in _moments(optimizers) for bound in torch.aminmax(moment)]
    return float(_stacked(bounds).abs().max())


def grad_norm(optimizers: Sequence[Optimizer]) -> float | None:
    """Return the norm of the gradients as the optimizers received them, and so after any clipping.

    Return None if the gradients are gone, as they are after a DeepSpeed step.
    """
    grads = (weight.grad for weight in parameters_of(optimizers) if weight.grad is not None)
    dense = [local_part(grad.coalesce().values() if grad.is_sparse else grad) for grad in grads]
    return float(_stacked(list(foreach_norm(dense))).norm()) if dense else None


def first_non_finite(weights: Sequence[Tensor]) -> Tensor | None:
    """Return the first of `weights` that holds a NaN or an infinity, or None.

    In the usual case, where all are finite, each weight is read only once.
    """
    shards = [shard_of(weight).detach() for weight in weights]
    if not shards:
        return None
    # One NaN or infinity makes any total non-finite. Sums are the quickest total on a CPU, while a
    # GPU can take all the norms in one launch.
    if shards[0].is_cpu:
        total = sum(values.sum().item() for values in shards)
    else:
        total = _stacked(list(foreach_norm(shards))).sum().item()
    if math.isfinite(total):
        return None
    for weight, values in zip(weights, shards, strict=True):
        if not values.isfinite().all():
            return weight
    return None  # Every weight is finite, and only the total overflowed.


def infinite_among(weights: Sequence[Tensor]) -> set[int]:
    """Return the `id` of each of `weights` that holds an infinity."""
    weights = [
        weight
        for weight in weights
        if not weight.is_meta and not torch.nn.parameter.is_lazy(weight)
    ]
    if first_non_finite(weights) is None:
        return set()
    return {id(weight) for weight in weights if shard_of(weight).isinf().any()}


SIGNALS: dict[str, Callable[[Sequence[Optimizer]], float | None]] = {
    signal.__name__: signal for signal in (moment_mean, moment_max, grad_norm)
}
