"""Sums up what became of a replayed fault's draws, and words the warnings about that fault.

A *draw* is the layer and the phase that replay chose for a fault in one step, and a *site* is one
fault with its options. A `DrawSummary` has only counts and first examples, so its size does not
depend on the number of steps. `draws.py` fills it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from stuckat.core.trace import FORWARD
from stuckat.injector.events import NEVER_ACTIVE, STALLED, Row, unreachable_message

# Sorts things in the order in which they were drawn: the step, and then positions within the step.
# Steps are added out of order if a backward pass lags behind.
_Position = tuple[int, ...]


@dataclass(slots=True, kw_only=True)
class Draw:
    """The layer and phase that replay drew for a fault in one step, and what happened there.

    Attributes:
        step: The step's number.
        site: The site's position in `Injection.sites`.
        fault: The fault's name.
        rank: The rank of the faulty process.
        layer: The drawn layer's name.
        phase: The drawn phase.
        layer_ran: Whether the layer was called in that step.
        corruptions: The remaining columns of an event, for each tensor that was corrupted.
        unreachable: A name and a reason for each operation or layer that ran but could not be
            corrupted.
    """

    step: int
    site: int
    fault: str
    rank: int
    layer: str
    phase: str
    layer_ran: bool = False
    corruptions: list[Row] = field(default_factory=list)
    unreachable: list[tuple[str, str]] = field(default_factory=list)


class _Occurrences:
    """Counts names, and remembers where each one first occurred."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, _Position] = {}

    def add(self, name: str, position: _Position) -> None:
        self._counts[name] += 1
        self._first[name] = min(position, self._first.get(name, position))

    def counts(self) -> Counter[str]:
        """Return the counts, with the names in the order of their first occurrence."""
        names = sorted(self._first, key=self._first.__getitem__)
        return Counter({name: self._counts[name] for name in names})


class DrawSummary:
    """What the warnings need to know about the draws of one site."""

    def __init__(self) -> None:
        self._unreachable = _Occurrences()  # of operations, as "name (reason)"
        # The rest leaves out the draws that were only unreachable, which have their own warning.
        self._steps = self._draws = self._corruptions = 0
        self._changed_something = False
        self._reached_layers: set[str] = set()
        self._misses = _Occurrences()  # of the draws that corrupted nothing, as "phase of layer"
        self._unexpected_misses = _Occurrences()  # of layers

    def add_step(self, draws: Sequence[Draw], site: int) -> None:
        """Count a site's draws among all the draws of one step. Their rows must be complete."""
        draws_before = self._draws
        for index, draw in enumerate(draws):
            if draw.site == site:
                self._add_draw(draw, (draw.step, index))
        if self._draws > draws_before:
            self._steps += 1

    def _add_draw(self, draw: Draw, position: _Position) -> None:
        for index, (name, reason) in enumerate(draw.unreachable):
            self._unreachable.add(f"{name} ({reason})", (*position, index))
        if draw.corruptions:
            self._draws += 1
            self._corruptions += len(draw.corruptions)
            self._changed_something |= any(row["elements"] for row in draw.corruptions)
            self._reached_layers.add(draw.layer)
        elif not draw.unreachable:
            self._draws += 1
            self._misses.add(f"{draw.phase} of {draw.layer!r}", position)
            # It is normal for a layer to run and yet compute no gradient: the first layer computes
            # none for the input data. Such misses are reported only when there are many.
            if not draw.layer_ran or draw.phase == FORWARD:
                self._unexpected_misses.add(draw.layer, position)

    def problems(self, cause: str, *, no_step_ended: bool) -> Iterator[str]:
        """Yield the text of a warning for each way in which the site did less than was asked.

        Each continues a sentence that begins "the fault NAME".

        Args:
            cause: Why it may have changed nothing in the tensors that it reached.
            no_step_ended: The model was called several times, but the optimizer never ended a step.
        """
        if unreachable := self._unreachable.counts():
            yield unreachable_message(unreachable)
        elif not self._draws:
            yield NEVER_ACTIVE
        if self._draws and (problem := self._shortfall(cause, no_step_ended=no_step_ended)):
            yield problem

    def _shortfall(self, cause: str, *, no_step_ended: bool) -> str | None:
        """Write a warning about the most serious way in which the site did too little, if any."""
        if not self._corruptions:
            return (
                f"REACHED NOTHING in {self._steps:,} active steps: its layers did not run, or did "
                "not compute that phase; check layer and phase, and call this very model"
            )
        if not self._changed_something:
            return f"changed nothing in {self._corruptions:,} tensors: {cause}"
        if no_step_ended and self._corruptions > self._draws:
            return STALLED
        layers = self._unexpected_misses.counts()
        if example := next((layer for layer in layers if layer not in self._reached_layers), None):
            return (
                f"lost some steps to layers that it never reached, such as {example!r}; narrow "
                "`layer`"
            )
        misses = self._misses.counts()
        if misses.total() > max(10, self._draws / 5):
            return (
                f"reached nothing in {misses.total():,} of its {self._draws:,} turns, such as "
                f"{next(iter(misses))}, so it acted below its rate; narrow `layer` or `phase`"
            )
        return None
