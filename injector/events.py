"""The log of what faults did. Counts stay on the device until they are read."""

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

from stuckat.core.errors import listed
from stuckat.core.trace import FORWARD
from stuckat.injector.rounding import bits_of, widened

EVENTS = pa.schema(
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
NEVER_ACTIVE = "REACHED NOTHING: it was active in no step; check start, stop, rate and optimizer"
STALLED = "acted again and again in one step, since its optimizer never stepped"

_MOST_ROWS = 4096  # that wait to be packed into a table
_MOST_WAITING = 1024  # batches of counts on the device
_MOST_HELD = 1 << 16  # elements that wait to be counted with others

Details = dict[str, Any]
Floats = NDArray[np.float64]


def unreachable_message(calls: Counter[str]) -> str:
    """Take the number of calls of each "name (reason)"."""
    named = listed([f"{count:,} x {what}" for what, count in calls.items()], 5)
    return f"could not reach these operations, which ran on healthy hardware: {named}"


def _measure(befores: Sequence[Tensor], afters: Sequence[Tensor]) -> Tensor:
    """Give (3, pairs): the elements that changed, those that stopped being finite, and the largest
    finite error. Small pairs are measured together, since each operation has a fixed cost."""
    before, after = (torch.cat([each.flatten() for each in side]) for side in (befores, afters))
    old, new, sizes = widened(before), widened(after), [each.numel() for each in befores]
    if before.is_cpu and all(sizes):  # NumPy needs far fewer operations, and each costs less
        return torch.from_numpy(
            _measure_arrays(old.numpy(force=True), new.numpy(force=True), sizes)
        )
    changed = (bits_of(before) != bits_of(after)) & ~(old.isnan() & new.isnan())
    counted = torch.stack([changed, old.isfinite() & ~new.isfinite()]).to(old.dtype)
    errors = (new - old).abs().nan_to_num(0.0, 0.0, 0.0)
    totals = torch.stack([part.sum(1) for part in torch.split(counted, sizes, 1)], 1)
    largest = [part.max() if len(part) else part.sum() for part in torch.split(errors, sizes)]
    return torch.cat([totals, torch.stack(largest)[None]])


def _measure_arrays(old: Floats, new: Floats, sizes: Sequence[int]) -> Floats:
    starts = [0, *itertools.accumulate(sizes[:-1])]
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(new - old)
    changed, broken = old.view(np.int64) != new.view(np.int64), ~np.isfinite(errors)
    if broken.any():
        errors[broken] = 0
        changed &= ~(np.isnan(old) & np.isnan(new))
        broken = np.isfinite(old) & ~np.isfinite(new)
    counts = (np.add.reduceat(each, starts) for each in (changed, broken))
    return np.array([*counts, np.maximum.reduceat(errors, starts)])


@dataclass(slots=True, kw_only=True)
class Draw:
    """One fault site's choice of one layer and phase, for one step."""

    step: int
    site: int
    fault: str
    rank: int
    layer: str
    phase: str
    ran: bool = False  # the layer was called
    corruptions: list[dict[str, Any]] = field(default_factory=list)
    # The operations or layers that it could not reach, each as a name and a reason.
    unreachable: list[tuple[str, str]] = field(default_factory=list)


class Log:
    def __init__(self) -> None:
        self.draws: list[Draw] = []
        self._held: dict[object, list[tuple[Details, Tensor, Tensor]]] = defaultdict(list)
        self._waiting: list[tuple[Sequence[Details], Tensor]] = []
        self._rows: list[Details] = []
        self._packed: list[pa.Table] = []

    def add_row(self, **row: Any) -> None:
        """Log an event that is already complete. Exact mode has hundreds in each step."""
        self._rows.append(row)
        if len(self._rows) >= _MOST_ROWS:
            self._packed.append(pa.Table.from_pylist(self._rows, EVENTS))
            self._rows = []

    def add(self, draw: Draw, before: Tensor, after: Tensor, **details: Any) -> None:
        """Log a corrupted tensor. The tensors must not change before the next `count`."""
        draw.corruptions.append(details)
        self._held[before.device, before.dtype].append((details, before, after))
        if (
            sum(each[1].numel() + 64 for each in self._held[before.device, before.dtype])
            > _MOST_HELD
        ):
            self.count()

    def count(self) -> None:
        """Reduce the held tensors to counts, on their device."""
        while self._held:
            details, befores, afters = zip(*self._held.popitem()[1], strict=True)
            with torch.no_grad():
                self._waiting.append((details, _measure(befores, afters)))
        if len(self._waiting) > _MOST_WAITING:
            self._fetch()

    def _fetch(self) -> None:
        while self._waiting:
            batch, measured = self._waiting.pop()
            for details, (changed, broken, error) in zip(batch, measured.T.tolist(), strict=True):
                details |= {"elements": int(changed), "non_finite": int(broken), "max_error": error}
                details["outcome"] = "hit" if changed else "masked"

    def settle(self) -> None:
        """Complete every corruption's details, which waits for the device."""
        self.count()
        self._fetch()

    def problems(self, site: int, *, stalled: bool) -> Iterator[str]:
        """Say how a replayed site did less than was asked. `stalled` means that no step ended."""
        self.settle()
        draws = [draw for draw in self.draws if draw.site == site]
        unreachable = Counter(f"{name} ({why})" for draw in draws for name, why in draw.unreachable)
        if unreachable:
            yield unreachable_message(unreachable)
        reachable = [draw for draw in draws if draw.corruptions or not draw.unreachable]
        if not draws:
            yield NEVER_ACTIVE
        elif reachable and (problem := _shortfall(reachable, stalled=stalled)):
            yield problem

    def table(self, open_step: int | None) -> pa.Table:
        """What `open_step` has not reached may still come, and is left out."""
        self.settle()
        nothing = {"elements": 0, "non_finite": 0, "max_error": 0.0}
        rows: list[Details] = []
        for draw in self.draws:
            own = draw.corruptions + [
                nothing | {"outcome": "unreachable", "operation": name}
                for name, _ in draw.unreachable
            ]
            if not own and draw.step != open_step:
                own = [nothing | {"outcome": "not_reached"}]
            where = {name: getattr(draw, name) for name in EVENTS.names[:6]} | {"mode": "replay"}
            rows += (where | details for details in own)
        tables = [*self._packed, pa.Table.from_pylist(self._rows + rows, EVENTS)]
        return pa.concat_tables(tables).sort_by("step")


def _shortfall(draws: Sequence[Draw], *, stalled: bool) -> str | None:
    corruptions = [details for draw in draws for details in draw.corruptions]
    missed = [draw for draw in draws if not draw.corruptions]
    if not corruptions:
        return (
            f"REACHED NOTHING in {len({draw.step for draw in draws}):,} active steps: its layers "
            "did not run, or did not compute that phase; check layer and phase, and call this "
            "very model"
        )
    if not any(details["elements"] for details in corruptions):
        return (
            f"changed nothing in {len(corruptions):,} tensors: its density is too low, or its "
            "errors were masked or rounded away"
        )
    if stalled and len(corruptions) > len(draws):
        return STALLED
    reached = {draw.layer for draw in draws if draw.corruptions}
    lost = [draw for draw in missed if not draw.ran or draw.phase == FORWARD]
    if idle := next((draw.layer for draw in lost if draw.layer not in reached), None):
        return f"lost some steps to layers that it never reached, such as {idle!r}; narrow `layer`"
    if len(missed) > max(10, len(draws) / 5):
        return (
            f"reached nothing in {len(missed):,} of its {len(draws):,} turns, such as "
            f"{missed[0].phase} of {missed[0].layer!r}, so it acted below its rate; narrow "
            "`layer` or `phase`"
        )
    return None
