"""The outputs of a matmul that a faulty chip has computed, on their way to `writing.py`."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stuckat.gates.exact.tiling import Indices, Tiling


class Results(NamedTuple):
    """Some outputs of a matmul, computed with the fault and without.

    Attributes:
        elements: (3, outputs): the batch, row and column of each output.
        sums: (2, outputs), in FP32 or FP64: the faulty sums, then the fault-free ones.
        replace: If true, a wrong sum replaces torch's value. If false, only its error (faulty minus
            fault-free) is added to torch's value.
        factor: Multiplying the sums by this undoes the scaling of the operands.
        tiling: The tiling whose `elements` these are, if any. Their addresses are cached under it.
        fetched: For a result on a GPU, copies of `writing.values_needed`, if they have come along
            with the operands.
        healthy_norm: Likewise, a copy of `severity.healthy_norm`.
    """

    elements: Indices
    sums: NDArray[np.floating[Any]]
    replace: bool
    factor: float = 1.0
    tiling: Tiling | None = None
    fetched: list[Tensor] | None = None
    healthy_norm: Tensor | None = None

    def is_any_wrong(self) -> bool:
        """Tell quickly whether any two sums differ in a bit. Two NaNs may."""
        both = self.sums.tobytes()
        return not both.startswith(both[len(both) // 2 :])

    def is_wrong(self) -> NDArray[np.bool_]:
        """Mark the outputs whose two sums differ in any bit. Two NaNs count as equal."""
        bits = self.sums.view(np.uint32 if self.sums.itemsize == 4 else np.uint64)
        is_nan = self.sums != self.sums
        is_wrong: NDArray[np.bool_] = (bits[0] != bits[1]) > (is_nan[0] & is_nan[1])
        return is_wrong

    def only_wrong(self) -> "Results":
        """Drop the outputs that the fault did not change."""
        is_wrong = self.is_wrong()
        return self._replace(
            elements=self.elements.compress(is_wrong, axis=1),
            sums=self.sums.compress(is_wrong, axis=1),
            tiling=None,
            fetched=None,
        )

    def errors(self) -> NDArray[np.float64]:
        """Return faulty minus fault-free, times `factor`. Equal sums give 0, even if infinite."""
        with np.errstate(invalid="ignore"):
            faulty, healthy = self.sums.astype(np.float64)
            return np.where(self.is_wrong(), (faulty - healthy) * self.factor, 0.0)
