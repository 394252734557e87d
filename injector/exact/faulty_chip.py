"""Simulates one matmul on a chip with one fault.

It computes only the outputs that the fault can reach, each with the fault and without. For an
arithmetic unit, those are the dot products that the unit computes. For a cache or a register file,
they are all the outputs of one core. `ExactHandler` hands the `Results` on to `writing.py`.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.chip import Chip, Place, count_tiles
from stuckat.core.dtypes import DTYPES
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices, core_of, tiling_of
from stuckat.injector.exact.operands import operand_scale, pack_operands
from stuckat.injector.hardware import Unit
from stuckat.injector.rounding import bits_of, cast_operand
from stuckat.intercept.matmuls import Matmul


@dataclass(frozen=True, slots=True, kw_only=True)
class Results:
    """Some outputs of a matmul, computed with the fault and without.

    Attributes:
        elements: (3, outputs): the batch, row and column of each output.
        sums: (2, outputs), in FP32 or FP64: the faulty sums, then the fault-free ones.
        factor: Multiplying the sums by this undoes the scaling of the operands.
        replace: If true, a wrong sum replaces torch's value. If false, only its error (faulty minus
            fault-free) is added to torch's value.
    """

    elements: Indices
    sums: NDArray[np.floating[Any]]
    factor: float = 1.0
    replace: bool

    def is_wrong(self) -> NDArray[np.bool_]:
        """Mark the outputs whose two sums differ in any bit. Two NaNs count as equal."""
        faulty, healthy = self.sums.view(f"u{self.sums.itemsize}")
        is_wrong: NDArray[np.bool_] = (faulty != healthy) & ~np.isnan(self.sums).all(axis=0)
        return is_wrong

    def only_wrong(self) -> "Results":
        """Drop the outputs that the fault did not change."""
        is_wrong = self.is_wrong()
        return dataclasses.replace(
            self,
            elements=self.elements.compress(is_wrong, axis=1),
            sums=self.sums.compress(is_wrong, axis=1),
        )

    def errors(self) -> NDArray[np.float64]:
        """Return faulty minus fault-free, times `factor`. Equal sums give 0, even if infinite."""
        with np.errstate(invalid="ignore"):
            faulty, healthy = self.sums.astype(np.float64)
            return np.where(self.is_wrong(), (faulty - healthy) * self.factor, 0.0)


def multiplied(unit: MultiplyAddUnit, matmul: Matmul, chip: Chip, place: Place) -> Results | None:
    """Run a faulty arithmetic unit on its share of a matmul's dot products.

    Args:
        unit: An FMA, a systolic element or a tensor core, with its fault.
        matmul: The matmul. Only its operands are read.
        chip: Decides which outputs each unit computes.
        place: The faulty unit's core, row and column.

    Returns:
        Every output that the fault can reach, wrong or not, or None if there is none.
    """
    tiling = tiling_of(chip, place[0], unit.cells(chip, place), matmul.shape[:3])
    if not len(tiling.output_lanes):
        return None
    scales = operand_scale(unit, 0, matmul.a), operand_scale(unit, 1, matmul.b)
    threads = torch.get_num_threads()
    # The faulty sum can replace torch's only if it is as precise. Otherwise the rounding of a
    # narrow accumulator, or of the operands, would be counted as the fault's error.
    sums_in_fp32 = unit.result.name == "fp32"
    operands = pack_operands(unit, tiling, matmul, scales, threads, compare=sums_in_fp32)
    sums = unit.sums(tiling, operands.patterns, matmul.a.k, threads)
    return Results(
        elements=tiling.elements,
        sums=sums.view(np.float32) if sums_in_fp32 else unit.result.decode(sums),
        factor=1 / (scales[0] * scales[1]),
        replace=operands.is_lossless,
    )


def _store_and_read_back(unit: Storage, values: Tensor) -> Tensor:
    """Write values to a faulty cache or register file, and read them back.

    The values go through in order, one *load* at a time. A load is as many as the storage holds.

    If the values have another format than the storage, a rounded copy of each is stored. The change
    to that copy is then added to the value, so that the rounding does not count as the fault's
    error.
    """
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % unit.capacity))
    loads = flat.view(-1, unit.capacity).clone()
    # Only the values at `reached` can change, and they depend only on those at `sources`.
    sources = torch.from_numpy(unit.sources).to(flat.device)
    reached = torch.from_numpy(unit.reached).to(flat.device)
    written = bits_of(cast_operand(loads[:, sources], unit.format.name)).numpy(force=True)
    healthy_bits = written[:, np.searchsorted(unit.sources, unit.reached)]
    faulty_bits = unit.read_back(written)
    old, new = (
        torch.from_numpy(np.ascontiguousarray(bits)).view(DTYPES[unit.format.name]).to(flat)
        for bits in (healthy_bits, faulty_bits)
    )
    unrounded = loads[:, reached]
    corrupted = torch.where(new.isfinite() & old.isfinite(), new + (unrounded - old), new)
    is_intact = torch.from_numpy(healthy_bits == faulty_bits).to(flat.device)
    loads[:, reached] = torch.where(is_intact, unrounded, corrupted)
    return loads.flatten()[: values.numel()].view(values.shape)


def _simulate_storage(unit: Storage, matmul: Matmul, chip: Chip, core: int) -> Results | None:
    """Pass both operands through a core's faulty storage, and return that core's wrong outputs."""
    batch, m, n, k = matmul.shape
    if core >= math.prod(count_tiles(chip, matmul.shape)):
        return None
    wide = torch.float64 if matmul.a.view.dtype == torch.float64 else torch.float32
    # The faulty and the fault-free product need operands of the same layout, or torch would sum
    # them in different orders.
    a, b = (
        view.reshape(batch, -1, k).to(wide, copy=True, memory_format=torch.contiguous_format)
        for view in (matmul.a.view, matmul.b.view)
    )
    healthy = faulty = a @ b.mT
    if len(unit.reached):
        faulty = _store_and_read_back(unit, a) @ _store_and_read_back(unit, b).mT
    is_wrong = bits_of(faulty) != bits_of(healthy)
    elements = is_wrong.nonzero().numpy(force=True).T
    on_core = core_of(chip, (batch, m, n), *elements) == core
    sums = torch.stack([faulty[is_wrong], healthy[is_wrong]]).numpy(force=True)
    return Results(
        elements=np.ascontiguousarray(elements[:, on_core]),
        sums=np.ascontiguousarray(sums[:, on_core]),
        replace=True,
    )


def simulate_matmul(matmul: Matmul, unit: Unit, chip: Chip, place: Place) -> Results | None:
    """Simulate a matmul on a chip that has a faulty unit, of any family, at `place`.

    Returns:
        The outputs that may be wrong, or None if the faulty unit has no part in the matmul.
    """
    if isinstance(unit, Storage):
        return _simulate_storage(unit, matmul, chip, place[0])
    return multiplied(unit, matmul, chip, place)
