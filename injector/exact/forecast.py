"""Forecasts how many operations a faulty unit has still to do in the running step.

`strikes.py` needs that number to draw one operation of a step before the step has ended.
`CountedForecast` expects the matmuls of the step before, at the sizes that the running step has
shown. Where no step came before, `model_forecast.py` takes its place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import nn

from stuckat.core.trace import FORWARD, GRAD_INPUTS, GRAD_WEIGHTS
from stuckat.injector.executions import NO_GRADIENTS, OWN, Execution
from stuckat.intercept.matmuls import Matmul

Shape = tuple[int, int, int, int]  # (batch, m, n, k)
Name = tuple[int, Execution]  # an execution, after the number of its pass within the step

# A forecast is revised when sizes change. In a mixture of experts they change in every matmul, so
# the revisions of a step stop once they have counted this many matmuls.
MOST_RECOUNTED = 1 << 15


class Work(NamedTuple):
    """All that decides how many operations a matmul gives the faulty unit.

    Attributes:
        module: The module that runs it, or None outside the model.
        layer: That module's name.
        phase: Its phase.
        shape: Its sizes.
        first_tile: For a part of a matmul, the number of the part's first tile.
    """

    module: nn.Module | None
    layer: str | None
    phase: str | None
    shape: Shape
    first_tile: int = 0


Count = Callable[[Work], int]  # gives 0 outside the fault's layers and phases


class Forecast(Protocol):
    """Follows one step, matmul by matmul."""

    def after(self, name: Name, work: Work, matmul: Matmul) -> int:
        """Hear of the step's next matmul, and give the operations that are expected after it."""


def is_first_pass(execution: Execution) -> bool:
    """Tell whether an execution belongs to a forward pass, and does not repeat one."""
    return execution.phase == FORWARD and execution.kind in (OWN, NO_GRADIENTS)


class CountedForecast:
    """Expects the matmuls of an earlier step, in the same order.

    Args:
        earlier: That step's matmuls.
        count: Counts a matmul's operations in the running step.
    """

    def __init__(self, earlier: dict[Name, Work], count: Count) -> None:
        self._works, self._count = list(earlier.values()), count
        self._positions = {name: position for position, name in enumerate(earlier)}
        self._next = 0  # the position of the first matmul that is still expected
        # What the earlier step's sizes have become: on the axis that counts tokens, and on others.
        self._tokens: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        # For a count of tokens that was not seen yet: the mean change, and the sums behind it.
        self._token_ratio, self._old_macs, self._new_macs = 1.0, 0, 0
        self._recounted = 0
        self._counts = list(map(count, self._works))
        self._total = sum(self._counts)

    def _resized(self, work: Work) -> Work:
        token_axis = 3 if work.phase == GRAD_WEIGHTS else 1
        batch, m, n, k = (
            self._tokens.get(size, round(size * self._token_ratio))
            if axis == token_axis and work.phase in (FORWARD, GRAD_INPUTS, GRAD_WEIGHTS)
            else self._sizes.get(size, size)
            for axis, size in enumerate(work.shape)
        )
        return work._replace(shape=(batch, m, n, k))

    def _learn_sizes(self, earlier: Work, now: Work) -> bool:
        """Note how a forward matmul's sizes have changed, and tell whether that is news."""
        is_news = self._resized(earlier).shape != now.shape
        for axis, (old, new) in enumerate(zip(earlier.shape, now.shape, strict=True)):
            if axis == 1:
                self._tokens[old] = new
                self._old_macs += old * math.prod(now.shape[2:])
                self._new_macs += new * math.prod(now.shape[2:])
                self._token_ratio = self._new_macs / max(self._old_macs, 1)
            elif self._sizes.get(old) != old:  # A size that has once stayed is a layer's width.
                self._sizes[old] = new
        return is_news

    def after(self, name: Name, work: Work, matmul: Matmul) -> int:
        position = self._positions.get(name, -1)
        if position >= self._next:  # Any that were passed over will not come.
            self._total -= sum(self._counts[self._next : position + 1])
            self._next = rest = position + 1
            may_revise = is_first_pass(name[1]) and self._recounted < MOST_RECOUNTED
            if may_revise and self._learn_sizes(self._works[position], work):
                self._recounted += len(self._works) - rest
                self._counts[rest:] = map(self._count, map(self._resized, self._works[rest:]))
                self._total = sum(self._counts[rest:])
        return self._total
