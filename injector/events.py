"""The log of what faults did. Counts stay on the device until they are read."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

from stuckat.core.trace import PHASES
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
    ]
)
_MOST_WAITING = 256


def measure(before: Tensor, after: Tensor) -> Tensor:
    """Count the elements that changed and that stopped being finite, and find the largest error."""
    old, new = widened(before).flatten(), widened(after).flatten()
    errors = torch.cat([(new - old).abs().nan_to_num(0.0, 0.0, 0.0), old.new_zeros(1)])
    changed = (bits_of(before) != bits_of(after)).flatten() & ~(old.isnan() & new.isnan())
    broken = old.isfinite() & ~new.isfinite()
    return torch.stack([changed.sum().to(old.dtype), broken.sum().to(old.dtype), errors.max()])


@dataclass(slots=True, kw_only=True)
class Activation:
    """One fault site's turn at one layer, in one step."""

    step: int
    site: int
    fault: str
    rank: int
    layer: str
    phase: str
    ran: bool = False  # the layer was called
    strikes: list[dict[str, Any]] = field(default_factory=list)


class Log:
    def __init__(self) -> None:
        self.activations: list[Activation] = []
        self._waiting: list[tuple[dict[str, Any], Tensor]] = []

    def add(self, activation: Activation, measured: Tensor, **details: Any) -> None:
        activation.strikes.append(details)
        self._waiting.append((details, measured))
        if len(self._waiting) > _MOST_WAITING:
            self.settle()

    def settle(self) -> None:
        """Fetch the counts from the device."""
        while self._waiting:
            details, measured = self._waiting.pop()
            changed, broken, error = measured.tolist()
            details |= {"elements": int(changed), "non_finite": int(broken), "max_error": error}
            details["outcome"] = "hit" if changed else "masked"

    def problem(self, site: int, *, stalled: bool) -> str | None:
        """Say how a site did less than was asked. `stalled` means that no step ever ended."""
        self.settle()
        own = [each for each in self.activations if each.site == site]
        strikes = [strike for each in own for strike in each.strikes]
        missed = [each for each in own if not each.strikes]
        struck = {each.layer for each in own if each.strikes}
        if not own:
            return (
                "REACHED NOTHING: it was active in no step; check start, stop, rate and optimizer"
            )
        if not strikes:
            return (
                f"REACHED NOTHING in {len({each.step for each in own}):,} active steps: its layers "
                "did not run, or did not compute that phase; check layer and phase, and call this "
                "very model, without torch.compile"
            )
        if not any(strike["elements"] for strike in strikes):
            return (
                f"changed nothing: it struck {len(strikes):,} times, but its density is too low, "
                "or its errors were masked or rounded away"
            )
        if stalled and len(strikes) > len(own):
            return "struck again and again in one step, since its optimizer never stepped"
        lost = [each for each in missed if not each.ran or each.phase == PHASES[0]]
        if idle := next((each.layer for each in lost if each.layer not in struck), None):
            return (
                f"lost some steps to layers that it never reached, such as {idle!r}; narrow `layer`"
            )
        if len(missed) > max(10, len(own) / 5):
            return (
                f"reached nothing in {len(missed):,} of its {len(own):,} turns, such as "
                f"{missed[0].phase} of {missed[0].layer!r}, so it acted below its rate; narrow "
                "`layer` or `phase`"
            )
        return None

    def table(self, open_step: int | None) -> pa.Table:
        """What `open_step` has not reached may still come, and is left out."""
        self.settle()
        missed = [{"outcome": "not_reached", "elements": 0, "non_finite": 0, "max_error": 0.0}]
        rows = [
            {name: getattr(activation, name) for name in EVENTS.names[:6]} | strike
            for activation in self.activations
            for strike in activation.strikes or (missed if activation.step != open_step else [])
        ]
        return pa.Table.from_pylist(rows, EVENTS)
