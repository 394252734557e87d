"""Holds each of replay's draws until nothing more can happen to it, and then logs its events.

A *draw* is the layer and the phase that replay chose for a fault in one step. Its rows cannot be
logged at once, for two reasons:

- The values from before and after each corruption are reduced to counts on the tensor's device. The
  counts are fetched much later, so that logging seldom waits for a GPU.
- A backward pass may run any number of steps after its forward pass, and corrupt a tensor then.

So a draw stays *open* while the object through which it can change, its `Target`, is alive. Now and
then the other draws are *closed*: their rows go to the `EventLog`, and they are counted in their
site's `DrawSummary`, from which the warnings come.
"""

import copy
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from stuckat.injector.events import EventLog, Row
from stuckat.injector.replay.changes import measure_changes
from stuckat.injector.replay.summary import Draw, DrawSummary

# These bound the memory. When a limit is passed, the data is reduced, fetched or logged.
_MAX_UNMEASURED_ELEMENTS = 1 << 16  # values that are not yet reduced to counts
_OVERHEAD_ELEMENTS = 64  # added to each tensor's size, so that empty ones cannot pile up
_MAX_UNFETCHED_BATCHES = 1024  # batches of counts that are still on the device
_MAX_NEW_DRAWS = 2048  # draws that were made since others were last closed


@dataclass(slots=True)
class _OpenStep:
    """The draws of one step, and a weak reference to each one's `Target`."""

    draws: list[Draw] = field(default_factory=list)
    targets: list[weakref.ref[Any]] = field(default_factory=list)

    def may_change(self) -> bool:
        return any(target() is not None for target in self.targets)

    def rows(self, *, is_running: bool) -> Iterator[Row]:
        """Yield the step's events. While it runs, no draw is "not_reached": its layer may come."""
        for draw in self.draws:
            rows = draw.corruptions + [
                {"outcome": "unreachable", "operation": name} for name, _ in draw.unreachable
            ]
            if not rows and not is_running:
                rows = [{"outcome": "not_reached"}]
            shared = {
                "step": draw.step,
                "site": draw.site,
                "fault": draw.fault,
                "rank": draw.rank,
                "layer": draw.layer,
                "phase": draw.phase,
                "mode": "replay",
            }
            yield from (shared | row for row in rows)


class DrawLog:
    """The draws of all the replayed sites of one `inject` block on this rank.

    Args:
        events: Receives the rows of the draws that are closed.
    """

    def __init__(self, events: EventLog) -> None:
        self._events = events
        self._open_steps: dict[int, _OpenStep] = {}  # by step, in ascending order
        self._new_draws = 0
        self._summaries: dict[int, DrawSummary] = defaultdict(DrawSummary)  # by site
        # Rows with their values before and after, grouped by device and dtype.
        self._unmeasured: dict[object, list[tuple[Row, Tensor, Tensor]]] = defaultdict(list)
        self._unmeasured_elements = 0
        # Rows in batches, each with its result of `measure_changes`, still on the device.
        self._unfetched: list[tuple[Sequence[Row], Tensor]] = []
        # Autograd has a thread for each GPU, and a user may read the events from yet another.
        self._lock = threading.RLock()

    def add_draw(self, draw: Draw, target: object) -> None:
        """Log a draw of the running step. It may be changed for as long as `target` is alive."""
        with self._lock:
            step = self._open_steps.setdefault(draw.step, _OpenStep())
            step.draws.append(draw)
            step.targets.append(weakref.ref(target))
            self._new_draws += 1

    def forget_unused_draws(self, step: int) -> None:
        """Forget the draws of a step that began, but in which the model never ran."""
        with self._lock:
            draws = self._open_steps.get(step, _OpenStep()).draws
            while draws and not draws[-1].layer_ran:
                draws.pop()

    def add_corruption(self, draw: Draw, before: Tensor, after: Tensor, **row: Any) -> None:
        """Log a tensor that replay has corrupted.

        Args:
            draw: The draw that chose the tensor's layer.
            before: The healthy values of the elements that the fault reached.
            after: Their corrupted values. Do not modify either tensor until `end_step` has run.
            **row: Further columns of the event.
        """
        with self._lock:
            self._unmeasured[before.device, before.dtype].append((row, before, after))
            draw.corruptions.append(row)
            self._unmeasured_elements += before.numel() + _OVERHEAD_ELEMENTS
            if self._unmeasured_elements > _MAX_UNMEASURED_ELEMENTS:
                self._measure_pending()

    def end_step(self) -> None:
        """Release the step's tensors, and close earlier draws if many have piled up."""
        with self._lock:
            self._measure_pending()
            if self._new_draws > _MAX_NEW_DRAWS:
                self._close_finished_steps()

    def _measure_pending(self) -> None:
        """Reduce the logged tensors to counts on their device, and release the tensors."""
        self._unmeasured_elements = 0
        while self._unmeasured:
            _, pending = self._unmeasured.popitem()
            rows, befores, afters = zip(*pending, strict=True)
            with torch.no_grad():
                self._unfetched.append((rows, measure_changes(befores, afters)))
        if len(self._unfetched) > _MAX_UNFETCHED_BATCHES:
            self._fetch_counts()

    def _fetch_counts(self) -> None:
        """Copy the measured counts into their rows. This waits for the device."""
        while self._unfetched:
            rows, measured = self._unfetched.pop()
            for row, (changed, non_finite, error) in zip(rows, measured.T.tolist(), strict=True):
                row |= {"elements": int(changed), "non_finite": int(non_finite), "max_error": error}
                row["outcome"] = "hit" if changed else "masked"

    def _close_finished_steps(self) -> None:
        """Complete the rows of all the open steps, and close the steps that cannot change."""
        self._measure_pending()
        self._fetch_counts()
        self._new_draws = 0
        # The latest step stays open. It may get more draws, if the block is entered again.
        for number, step in list(self._open_steps.items())[:-1]:
            if not step.may_change():
                del self._open_steps[number]
                for site in {draw.site for draw in step.draws}:
                    self._summaries[site].add_step(step.draws, site)
                for row in step.rows(is_running=False):
                    self._events.add_row(**row)

    def table(self, steps: range, running_step: int | None) -> pa.Table:
        """Return the events of every mode in some steps, with those of the open draws.

        Args:
            steps: The steps to read.
            running_step: The step that has not ended yet, if any.
        """
        with self._lock:
            self._close_finished_steps()
            provisional = [
                row
                for number, step in self._open_steps.items()
                if number in steps
                for row in step.rows(is_running=number == running_step)
            ]
            return self._events.table(steps, provisional)

    def problems(self, site: int, cause: str, *, no_step_ended: bool) -> Iterator[str]:
        """Yield the text of a warning for each way in which a replayed site did less than asked.

        Args:
            site: The site's position in `Injection.sites`.
            cause: Why it may have changed nothing in the tensors that it reached.
            no_step_ended: The model was called several times, but the optimizer never ended a step.
        """
        with self._lock:
            self._close_finished_steps()
            summary = copy.deepcopy(self._summaries[site])
            for step in self._open_steps.values():
                summary.add_step(step.draws, site)
        return summary.problems(cause, no_step_ended=no_step_ended)
