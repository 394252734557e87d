"""What a check found, kept until the monitor asks for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of running one check once.

    Attributes:
        check: The check's name.
        layer: The name of the layer whose matmul was checked. The probe has none.
        score: The largest error divided by its tolerance, so above 1 is an alarm. This scalar is
            left on its device, so that the model need not wait for it.
        phase: The phase of the matmul that was checked. The probe has none.
        computed: The check's `Outcome.computed`, if an alarm is to save its evidence.
    """

    check: str
    layer: str | None
    score: Tensor
    phase: str | None = None
    computed: Sequence[Any] = ()


def snapshot(window: Any) -> Any:
    """Copy the tensors of a checked window, since the model may overwrite them before an alarm."""
    return window._make(part.clone() if isinstance(part, Tensor) else part for part in window)
