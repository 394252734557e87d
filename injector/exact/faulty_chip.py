"""One matmul on a chip with one fault: the outputs that it may change, with it and without."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.chip import Chip, Place, tiles_in
from stuckat.core.dtypes import DTYPES
from stuckat.gates.exact.multiplier import Multiplier
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices, core_of, tiling_of
from stuckat.injector.exact.operands import packed, scale_of
from stuckat.injector.hardware import Unit
from stuckat.injector.rounding import bits_of, converted
from stuckat.intercept.matmuls import Matmul


@dataclass(frozen=True, slots=True, kw_only=True)
class Results:
    elements: Indices  # (3, outputs): each one's batch, row and column
    sums: NDArray[np.floating[Any]]  # (2, outputs), FP32 or FP64: the faulty, then the fault-free
    factor: float = 1.0  # that undoes the operands' scaling
    replace: bool  # the faulty sums stand as they are; or else their errors are added

    def wrong(self) -> NDArray[np.bool_]:
        """Mark the sums that differ. One NaN is as good as another."""
        faulty, right = self.sums.view(f"u{self.sums.itemsize}")
        wrong: NDArray[np.bool_] = (faulty != right) & ~np.isnan(self.sums).all(axis=0)
        return wrong

    def changed(self) -> "Results":
        wrong = self.wrong()
        elements, sums = (each.compress(wrong, axis=1) for each in (self.elements, self.sums))
        return dataclasses.replace(self, elements=elements, sums=sums)

    def errors(self) -> NDArray[np.float64]:
        """Give faulty minus fault-free, which is not finite if they differ and either is not."""
        with np.errstate(invalid="ignore"):
            faulty, right = self.sums.astype(np.float64)
            return np.where(self.wrong(), (faulty - right) * self.factor, 0.0)


def multiplied(unit: Multiplier, matmul: Matmul, chip: Chip, place: Place) -> Results | None:
    tiling = tiling_of(chip, place[0], unit.cells(chip, place), matmul.shape[:3])
    if not len(tiling.sums):
        return None
    scales, threads = (
        (scale_of(unit, 0, matmul.a), scale_of(unit, 1, matmul.b)),
        torch.get_num_threads(),
    )
    # The faulty sum can stand for torch's only if it is as precise. The rounding of a narrow
    # accumulator, or of the operands, would otherwise be counted as the fault's error.
    wide = unit.result.name == "fp32"
    operands = packed(unit, tiling, matmul, scales, threads, compare=wide)
    sums = unit.sums(tiling, operands.patterns, matmul.a.k, threads)
    return Results(
        elements=tiling.elements,
        sums=sums.view(np.float32) if wide else unit.result.decode(sums),
        factor=1 / (scales[0] * scales[1]),
        replace=operands.is_exact,
    )


def _through(unit: Storage, values: Tensor) -> Tensor:
    """Pass values through the storage in their order, a full load at a time. One of another format
    moves by as much as its rounded copy did."""
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % unit.capacity))
    blocks = flat.view(-1, unit.capacity).clone()
    sources, reached = (
        torch.from_numpy(each).to(flat.device) for each in (unit.sources, unit.reached)
    )
    written = bits_of(converted(blocks[:, sources], unit.format.name)).numpy(force=True)
    kept, read = written[:, np.searchsorted(unit.sources, unit.reached)], unit.read_back(written)
    old, new = (
        torch.from_numpy(np.ascontiguousarray(each)).view(DTYPES[unit.format.name]).to(flat)
        for each in (kept, read)
    )
    own = blocks[:, reached]
    moved = torch.where(new.isfinite() & old.isfinite(), new + (own - old), new)
    blocks[:, reached] = torch.where(torch.from_numpy(kept == read).to(flat.device), own, moved)
    return blocks.flatten()[: values.numel()].view(values.shape)


def _stored(unit: Storage, matmul: Matmul, chip: Chip, core: int) -> Results | None:
    """Both operands pass through the faulty core's storage, for the tiles of that core."""
    count, m, n, k = matmul.shape
    if core >= math.prod(tiles_in(chip, matmul.shape)):
        return None
    wide = torch.float64 if matmul.a.view.dtype == torch.float64 else torch.float32
    # Both products must have one layout, or they would be summed in different orders.
    fresh: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
    a, b = (each.view.reshape(count, -1, k).to(wide, **fresh) for each in (matmul.a, matmul.b))
    right = faulty = a @ b.mT
    if len(unit.reached):
        faulty = _through(unit, a) @ _through(unit, b).mT
    wrong = bits_of(faulty) != bits_of(right)
    elements = wrong.nonzero().numpy(force=True).T
    own = core_of(chip, (count, m, n), *elements) == core
    sums = torch.stack([faulty[wrong], right[wrong]]).numpy(force=True)
    elements, sums = (np.ascontiguousarray(each[:, own]) for each in (elements, sums))
    return Results(elements=elements, sums=sums, replace=True)


def results_of(matmul: Matmul, unit: Unit, chip: Chip, place: Place) -> Results | None:
    """Give None if the faulty unit has no part in the matmul."""
    if isinstance(unit, Storage):
        return _stored(unit, matmul, chip, place[0])
    return multiplied(unit, matmul, chip, place)
