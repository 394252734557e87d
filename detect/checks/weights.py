"""The check that the trained weights are finite, and the same test of their gradients.

Reading every weight would cost about 1% of a step with a small batch. So where the budget does not
allow it, the matrices take turns. The vectors, such as biases and norms, are read in every step.
They cost little, and a NaN that has passed through the model reaches their gradients too.
"""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from stuckat.detect.statistics.signals import first_non_finite, infinite_among, parameters_of
from stuckat.intercept.layers import name_without_wrappers
from stuckat.intercept.torch_internals import shard_of


def has_non_finite_gradient(optimizers: Sequence[Optimizer], most_weights: int) -> bool:
    """Tell whether an update would spoil the weights. Past `most_weights`, read only vectors."""
    # A loss scaler gives a fused optimizer this attribute, with which it skips such an update.
    unguarded = [one for one in optimizers if getattr(one, "found_inf", None) is None]
    gradients = [weight.grad for weight in parameters_of(unguarded)]
    dense = [grad for grad in gradients if grad is not None and not grad.is_sparse]
    if sum(shard_of(grad).numel() for grad in dense) > most_weights:
        # A model without trained vectors, such as one with only adapters, has one matrix read.
        dense = [grad for grad in dense if grad.dim() <= 1] or dense[:1]
    return first_non_finite(dense) is not None


class WeightsCheck:
    """Looks for a NaN or an infinity among the weights that some optimizers train.

    Attributes:
        has_run: Whether there has been a trained weight to look at.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        # A parameter that holds an infinity from the start, such as a mask, may keep it.
        self._masks = infinite_among(list(parameters_of(optimizers)))
        self._is_broken = self.has_run = False

    def newly_broken(self, step: int, most_weights: int | None) -> Tensor | None:
        """Return the first parameter that is not finite, unless the last call found one too.

        Args:
            step: The step's number, which chooses the matrices to read.
            most_weights: About how many weights to read, or None for all.
        """
        # Megatron trains copies of the weights, which have gradients but do not require them.
        trained = [
            weight
            for weight in parameters_of(self._optimizers)
            if weight.requires_grad or weight.grad is not None
        ]
        self.has_run |= bool(trained)
        was_broken = self._is_broken
        if most_weights is not None and not was_broken:
            turns = math.ceil(sum(shard_of(weight).numel() for weight in trained) / most_weights)
            if turns > 1:
                matrices = [weight for weight in trained if weight.dim() > 1]
                vectors = [weight for weight in trained if weight.dim() <= 1]
                if self._first_broken([*vectors, *matrices[step % turns :: turns]]) is None:
                    return None
        broken = self._first_broken(trained)
        self._is_broken = broken is not None
        return None if was_broken else broken

    def _first_broken(self, weights: Sequence[Tensor]) -> Tensor | None:
        broken = first_non_finite([weight for weight in weights if id(weight) not in self._masks])
        if broken is not None:
            return broken
        masks = (weight for weight in weights if id(weight) in self._masks)
        return next((mask for mask in masks if shard_of(mask).isnan().any()), None)

    def layer_of(self, broken: Tensor) -> str | None:
        """Name the layer that holds a parameter from `newly_broken`, if that can be told."""
        names = {id(weight): name for name, weight in self._model.named_parameters()}
        name = names.get(id(broken))
        if name is None:
            # DeepSpeed and Megatron update copies, which have no names. Search the model instead.
            weights = [weight for weight in self._model.parameters() if weight.requires_grad]
            name = names.get(id(first_non_finite(weights)))
        return None if name is None else name_without_wrappers(name).rpartition(".")[0]
