"""Tells apart the executions of a layer's matmuls within one step.

A marginal fault has fresh random draws in every execution, and a transient fault acts in only one.
Those draws are selected by the execution's name, which counts only executions of the same kind in
the same step, layer and phase. So the model's own draws do not change when a detector adds its
matmuls, when an evaluation runs between two steps, or when a run is resumed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import nn

from stuckat.core.trace import FORWARD
from stuckat.intercept.labels import Label
from stuckat.intercept.steps import StepCounter

# The kinds of execution. `NO_GRADIENTS` is a forward pass with gradients off.
OWN, NO_GRADIENTS, RECOMPUTED, CHECK, RERUN = "own", "no gradients", "recomputed", "check", "rerun"
# A backward pass may lag behind by more steps than this. Its counts then start at 0, as they would
# have anyway.
_STEPS_KEPT = 8


class Execution(NamedTuple):
    """The name of one execution of a matmul within its step.

    Attributes:
        kind: Who runs it, and why.
        layer: Its layer's name.
        phase: Its phase.
        number: How many with the same kind, layer and phase came before it in the step.
    """

    kind: str
    layer: str | None
    phase: str | None
    number: int

    def __str__(self) -> str:
        return f"{self.kind} {self.layer} {self.phase} {self.number}"


class ModelCall(NamedTuple):
    """A call of the model, or of a part of it, from outside the model.

    Attributes:
        module: What was called. None stands for a compiled graph.
        has_gradients: Whether gradients were on.
        is_evaluation: It is an evaluation between an optimizer's steps, which no transient fault
            strikes.
    """

    module: nn.Module | None = None
    has_gradients: bool = True
    is_evaluation: bool = False

    @classmethod
    def of(cls, module: nn.Module | None, steps: StepCounter) -> Self:
        """Describe the call that is about to begin."""
        has_gradients = torch.is_grad_enabled()
        # Reentrant checkpointing turns gradients off in training too, so the mode counts as well.
        is_training = has_gradients or (steps.model if module is None else module).training
        return cls(module, has_gradients, bool(steps.optimizers) and not is_training)


def kind_of(label: Label, call: ModelCall) -> str:
    """Give the kind of a matmul's execution, where `call` is the model's latest."""
    if label.is_check:
        return CHECK
    if label.is_rerun:
        return RERUN
    if label.is_recomputed:
        return RECOMPUTED
    return OWN if call.has_gradients or label.phase != FORWARD else NO_GRADIENTS


class ExecutionCounter:
    """Names the executions that one fault meets."""

    def __init__(self) -> None:
        self._by_step: dict[int, dict[tuple[str | None, ...], Iterator[int]]] = {}

    def next(self, step: int, kind: str, layer: str | None, phase: str | None) -> Execution:
        """Name an execution that is about to be corrupted. Call this once for each."""
        if (counts := self._by_step.get(step)) is None:
            counts = self._by_step.setdefault(step, defaultdict(itertools.count))
            for old in list(self._by_step)[:-_STEPS_KEPT]:
                self._by_step.pop(old, None)
        return Execution(kind, layer, phase, next(counts[kind, layer, phase]))
