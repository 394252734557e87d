"""Tells apart the executions of a layer's matmuls within one step.

A marginal fault has fresh random draws in every execution, and a transient fault acts in only one.
Those draws are selected by the execution's name, which counts only executions of the same kind in
the same step, layer and phase. So the model's own draws do not change when a detector adds its
matmuls, when an evaluation runs between two steps, or when a run is resumed.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stuckat.core.trace import FORWARD
from stuckat.intercept.labels import Label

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


def kind_of(label: Label, *, has_gradients: bool) -> str:
    """Give a matmul's kind. `has_gradients` is whether the model's latest call had them on."""
    if label.is_check:
        return CHECK
    if label.is_rerun:
        return RERUN
    if label.is_recomputed:
        return RECOMPUTED
    return OWN if has_gradients or label.phase != FORWARD else NO_GRADIENTS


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
