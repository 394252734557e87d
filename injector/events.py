"""The log of what faults did. Counts stay on the device until they are read."""

from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor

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
    changed, broken = bits_of(before) != bits_of(after), old.isfinite() & ~new.isfinite()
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
