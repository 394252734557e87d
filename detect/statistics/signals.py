"""The numbers that statistical detectors watch, read from the optimizers after their step."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from stuckat.core.errors import OptionError
from stuckat.core.workers.ranks import local_part
from stuckat.intercept.torch_internals import norm_of_each, shard_of


def parameters_of(optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from group["params"]
        # Between steps, DeepSpeed's ZeRO-3 leaves the groups empty.
        if not any(group["params"] for group in optimizer.param_groups):
            yield from optimizer.state


def _moments(optimizers: Sequence[Optimizer]) -> list[Tensor]:
    states = (own.state.get(weight, {}) for own in optimizers for weight in parameters_of([own]))
    found = (state.get("exp_avg", state.get("momentum_buffer")) for state in states)
    if not (moments := [local_part(moment) for moment in found if moment is not None]):
        raise OptionError(
            f"{type(optimizers[0]).__name__} keeps no first moment; watch grad_norm or loss instead"
        )
    return [moment for moment in moments if moment.numel()]


def _gathered(parts: list[Tensor]) -> Tensor:
    return torch.stack([part.to(parts[0].device, torch.float32) for part in parts])


def moment_mean(optimizers: Sequence[Optimizer]) -> float:
    moments = _moments(optimizers)
    sums = _gathered([moment.sum(dtype=torch.float32) for moment in moments])
    return float(sums.sum()) / sum(moment.numel() for moment in moments)


def moment_max(optimizers: Sequence[Optimizer]) -> float:
    bounds = [bound for moment in _moments(optimizers) for bound in torch.aminmax(moment)]
    return float(_gathered(bounds).abs().max())


def grad_norm(optimizers: Sequence[Optimizer]) -> float | None:
    """Give the norm of the gradients as the optimizers got them, and so after any clipping. Give
    None if they are gone: DeepSpeed frees them within its step."""
    grads = (weight.grad for weight in parameters_of(optimizers) if weight.grad is not None)
    dense = [local_part(grad.coalesce().values() if grad.is_sparse else grad) for grad in grads]
    return float(_gathered(list(norm_of_each(dense))).norm()) if dense else None


def first_non_finite(weights: Sequence[Tensor]) -> Tensor | None:
    """Find a weight that holds a NaN or an infinity. It reads each weight once."""
    if not (own := [shard_of(weight).detach() for weight in weights]):
        return None
    # A sum is the quickest pass on a CPU, and a GPU takes all the norms in one launch.
    if own[0].is_cpu:
        total = sum(values.sum().item() for values in own)
    else:
        total = _gathered(list(norm_of_each(own))).sum().item()
    if math.isfinite(total):
        return None
    # A total may also have overflowed.
    return next(
        (w for w, values in zip(weights, own, strict=True) if not values.isfinite().all()), None
    )


def infinite_among(weights: Sequence[Tensor]) -> set[int]:
    """Give the ids of the weights that hold an infinity."""
    weights = [w for w in weights if not w.is_meta and not torch.nn.parameter.is_lazy(w)]
    if first_non_finite(weights) is None:
        return set()
    return {id(weight) for weight in weights if shard_of(weight).isinf().any()}


SIGNALS: dict[str, Callable[[Sequence[Optimizer]], float | None]] = {
    signal.__name__: signal for signal in (moment_mean, moment_max, grad_norm)
}
