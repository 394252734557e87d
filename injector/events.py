"""The log of what faults did, which users read as `Injection.events`.

Each event is one row. Exact mode, which runs matmuls through the faulty gates, adds complete rows.
Replay, which copies recorded errors into tensors, adds the values from before and after each
corruption. Those values are reduced to counts on the tensor's device, and the counts are fetched
much later, so that logging seldom waits for a GPU.

This module also words the warnings about a replayed fault that did less than was asked. A *site* is
a `FaultSite`: one fault with its options.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.errors import join_names
from stuckat.core.trace import FORWARD
from stuckat.injector.rounding import bits_of, widened

# `Injection.events` describes these columns. The first six are also fields of `Draw`.
EVENT_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("site", pa.int64()),
        ("fault", pa.string()),
        ("rank", pa.int64()),
        ("layer", pa.string()),
        ("phase", pa.string()),
        ("outcome", pa.string()),
        ("elements", pa.int64()),
        ("non_finite", pa.int64()),
        ("max_error", pa.float64()),
        ("fault_format", pa.string()),
        ("tensor_format", pa.string()),
        ("tile_row", pa.int64()),
        ("tile_column", pa.int64()),
        ("operation", pa.string()),
        ("severity", pa.float64()),
        ("mode", pa.string()),
        ("chip", pa.string()),
    ]
)
# Each warning in this module continues a sentence that begins "the fault NAME".
NEVER_ACTIVE = "REACHED NOTHING: it was active in no step; check start, stop, rate and optimizer"
STALLED = "acted again and again in one step, since its optimizer never stepped"

# These bound the log's memory. When a limit is passed, the data is packed, reduced or fetched.
_MAX_LOOSE_ROWS = 4096  # dicts that are not yet packed into an Arrow table
_MAX_UNMEASURED_ELEMENTS = 1 << 16  # values that are not yet reduced to counts
_MAX_UNFETCHED_BATCHES = 1024  # batches of counts that are still on the device
_OVERHEAD_ELEMENTS = 64  # added to each tensor's size, so that empty ones cannot pile up

Row = dict[str, Any]  # some or all of an event's columns
Floats = NDArray[np.float64]


def unreachable_message(calls: Counter[str]) -> str:
    """Write the warning about operations that no fault could be injected into.

    `calls` maps each operation, as "name (reason)", to the number of times that it ran.
    """
    operations = join_names([f"{count:,} x {operation}" for operation, count in calls.items()], 5)
    return f"could not reach these operations, which ran on healthy hardware: {operations}"


def _measure(befores: Sequence[Tensor], afters: Sequence[Tensor]) -> Tensor:
    """Compare each healthy tensor with its corrupted version.

    All the pairs are concatenated first, because each torch operation has a fixed cost.

    Returns:
        (3, pairs): the number of elements that changed, the number that stopped being finite, and
        the largest finite error.
    """
    before = torch.cat([tensor.flatten() for tensor in befores])
    after = torch.cat([tensor.flatten() for tensor in afters])
    sizes = [tensor.numel() for tensor in befores]
    old, new = widened(before), widened(after)
    if before.is_cpu and all(sizes):  # NumPy needs far fewer operations, and each costs less.
        return torch.from_numpy(
            _measure_arrays(old.numpy(force=True), new.numpy(force=True), sizes)
        )
    changed = (bits_of(before) != bits_of(after)) & ~(old.isnan() & new.isnan())
    flags = torch.stack([changed, old.isfinite() & ~new.isfinite()]).to(old.dtype)
    errors = (new - old).abs().nan_to_num(0.0, 0.0, 0.0)
    counts = torch.stack([part.sum(1) for part in torch.split(flags, sizes, 1)], 1)
    # An empty part has no maximum, and its sum is the 0 that is wanted.
    largest = [part.max() if len(part) else part.sum() for part in torch.split(errors, sizes)]
    return torch.cat([counts, torch.stack(largest)[None]])


def _measure_arrays(old: Floats, new: Floats, sizes: Sequence[int]) -> Floats:
    """Compute `_measure` in NumPy, on the concatenated pairs. None of the `sizes` may be 0."""
    starts = [0, *itertools.accumulate(sizes[:-1])]
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(new - old)
    changed, non_finite = old.view(np.int64) != new.view(np.int64), ~np.isfinite(errors)
    if non_finite.any():
        errors[non_finite] = 0
        changed &= ~(np.isnan(old) & np.isnan(new))
        non_finite = np.isfinite(old) & ~np.isfinite(new)
    counts = (np.add.reduceat(flags, starts) for flags in (changed, non_finite))
    return np.array([*counts, np.maximum.reduceat(errors, starts)])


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


class EventLog:
    """The events of one `inject` block on this rank.

    Attributes:
        draws: Every draw of every replayed site, in the order in which they were made.
    """

    def __init__(self) -> None:
        self.draws: list[Draw] = []
        # Replay's rows with their values before and after, grouped by device and dtype.
        self._unmeasured: dict[object, list[tuple[Row, Tensor, Tensor]]] = defaultdict(list)
        # Replay's rows in batches, each with its result of `_measure`, still on the device.
        self._unfetched: list[tuple[Sequence[Row], Tensor]] = []
        # Exact mode's rows: the latest as dicts, and the earlier ones as tables.
        self._rows: list[Row] = []
        self._tables: list[pa.Table] = []

    def add_row(self, **row: Any) -> None:
        """Log a complete event, given by its columns. Exact mode has hundreds in each step."""
        self._rows.append(row)
        if len(self._rows) >= _MAX_LOOSE_ROWS:
            self._tables.append(pa.Table.from_pylist(self._rows, EVENT_SCHEMA))
            self._rows = []

    def add_corruption(self, draw: Draw, before: Tensor, after: Tensor, **row: Any) -> None:
        """Log a tensor that replay has corrupted.

        Args:
            draw: The draw that chose the tensor's layer.
            before: The healthy values of the elements that the fault reached.
            after: Their corrupted values. Do not modify either tensor until `measure_pending` has
                run.
            **row: Further columns of the event.
        """
        draw.corruptions.append(row)
        pending = self._unmeasured[before.device, before.dtype]
        pending.append((row, before, after))
        size = sum(values.numel() + _OVERHEAD_ELEMENTS for _, values, _ in pending)
        if size > _MAX_UNMEASURED_ELEMENTS:
            self.measure_pending()

    def measure_pending(self) -> None:
        """Reduce the logged tensors to counts on their device, and release the tensors."""
        while self._unmeasured:
            _, pending = self._unmeasured.popitem()
            rows, befores, afters = zip(*pending, strict=True)
            with torch.no_grad():
                self._unfetched.append((rows, _measure(befores, afters)))
        if len(self._unfetched) > _MAX_UNFETCHED_BATCHES:
            self._fetch_counts()

    def _fetch_counts(self) -> None:
        """Copy the measured counts into their rows. This waits for the device."""
        while self._unfetched:
            rows, measured = self._unfetched.pop()
            for row, (changed, non_finite, error) in zip(rows, measured.T.tolist(), strict=True):
                row |= {"elements": int(changed), "non_finite": int(non_finite), "max_error": error}
                row["outcome"] = "hit" if changed else "masked"

    def _complete_rows(self) -> None:
        self.measure_pending()
        self._fetch_counts()

    def problems(self, site: int, *, no_step_ended: bool) -> Iterator[str]:
        """Yield the text of a warning for each way in which a replayed site did less than asked.

        Args:
            site: The site's position in `Injection.sites`.
            no_step_ended: The model was called several times, but the optimizer never ended a step.
        """
        self._complete_rows()
        draws = [draw for draw in self.draws if draw.site == site]
        unreachable = Counter(f"{name} ({why})" for draw in draws for name, why in draw.unreachable)
        if unreachable:
            yield unreachable_message(unreachable)
        reachable = [draw for draw in draws if draw.corruptions or not draw.unreachable]
        if not draws:
            yield NEVER_ACTIVE
        elif reachable and (problem := _shortfall(reachable, no_step_ended=no_step_ended)):
            yield problem

    def table(self, running_step: int | None) -> pa.Table:
        """Return all events, sorted by step.

        Args:
            running_step: The step that has not ended yet, if any. Its draws are not reported as
                "not_reached", because their layers may still run.
        """
        self._complete_rows()
        no_change = {"elements": 0, "non_finite": 0, "max_error": 0.0}
        replayed: list[Row] = []
        for draw in self.draws:
            rows = draw.corruptions + [
                no_change | {"outcome": "unreachable", "operation": name}
                for name, _ in draw.unreachable
            ]
            if not rows and draw.step != running_step:
                rows = [no_change | {"outcome": "not_reached"}]
            shared = {name: getattr(draw, name) for name in EVENT_SCHEMA.names[:6]}
            shared["mode"] = "replay"
            replayed += (shared | row for row in rows)
        tables = [*self._tables, pa.Table.from_pylist(self._rows + replayed, EVENT_SCHEMA)]
        return pa.concat_tables(tables).sort_by("step")


def _shortfall(draws: Sequence[Draw], *, no_step_ended: bool) -> str | None:
    """Write a warning about the most serious way in which one site did too little, if any."""
    corruptions = [row for draw in draws for row in draw.corruptions]
    missed = [draw for draw in draws if not draw.corruptions]
    if not corruptions:
        return (
            f"REACHED NOTHING in {len({draw.step for draw in draws}):,} active steps: its layers "
            "did not run, or did not compute that phase; check layer and phase, and call this "
            "very model"
        )
    if not any(row["elements"] for row in corruptions):
        return (
            f"changed nothing in {len(corruptions):,} tensors: its density is too low, or its "
            "errors were masked or rounded away"
        )
    if no_step_ended and len(corruptions) > len(draws):
        return STALLED
    reached = {draw.layer for draw in draws if draw.corruptions}
    # It is normal for a layer to run and yet compute no gradient: the first layer computes none for
    # the input data. Such misses are reported only when there are many.
    unexpected = [draw for draw in missed if not draw.layer_ran or draw.phase == FORWARD]
    example = next((draw.layer for draw in unexpected if draw.layer not in reached), None)
    if example:
        return (
            f"lost some steps to layers that it never reached, such as {example!r}; narrow `layer`"
        )
    if len(missed) > max(10, len(draws) / 5):
        return (
            f"reached nothing in {len(missed):,} of its {len(draws):,} turns, such as "
            f"{missed[0].phase} of {missed[0].layer!r}, so it acted below its rate; narrow "
            "`layer` or `phase`"
        )
    return None
