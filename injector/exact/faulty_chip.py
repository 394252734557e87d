"""One matmul on a chip with one fault: which outputs change, and to what."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stuckat.core.chip import Chip, Place
from stuckat.gates.exact.multiplier import Multiplier
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices, core_of, tiling_of
from stuckat.injector.hardware import Floats, differences, multiplier_for, patterns_of, sums_of
from stuckat.injector.rounding import DTYPES, widened
from stuckat.injector.trace_matmuls import Matmul, Operand


@dataclass(frozen=True, slots=True, kw_only=True)
class Changes:
    """The outputs of a matmul whose faulty result is not the fault-free one."""

    elements: tuple[Indices, ...]  # each one's batch, row and column
    faulty: Floats
    errors: Floats  # faulty minus fault-free
    replace: bool  # the faulty results stand as they are; or else their errors are added


def _lines(operand: Operand, numbers: Indices) -> Tensor:
    """Copy lines, numbered on through the batch, as (lines, places). They stay on their device."""
    view = operand.view
    indices = np.unravel_index(numbers, view.shape[: 1 + operand.line_axes])
    return view[tuple(torch.from_numpy(each).to(view.device) for each in indices)].flatten(1)


def _multiplied(unit: Multiplier, matmul: Matmul, chip: Chip, place: Place) -> Changes | None:
    tiling = tiling_of(chip, place[0], unit.cells(chip, place), matmul.shape[:3])
    if not len(tiling.elements[0]):
        return None
    operands = matmul.a, matmul.b
    scales = [multiplier_for(unit, side, each.source) for side, each in enumerate(operands)]
    a, b = map(patterns_of, map(_lines, operands, tiling.lines), unit.formats, scales)
    changed, faulty, errors = differences(unit.result, sums_of(unit, tiling, a, b)[:, tiling.inside])
    return Changes(
        elements=tuple(each[changed] for each in tiling.elements),
        faulty=faulty / (scales[0] * scales[1]),
        errors=errors / (scales[0] * scales[1]),
        replace=unit.result.name == "fp32",
    )


def _through(unit: Storage, values: Tensor) -> Tensor:
    """Pass values through the storage in their order, a full load at a time. One of another format
    moves by as much as its rounded copy did."""
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % unit.capacity))
    blocks = flat.view(-1, unit.capacity).clone()
    sources, reached = (torch.from_numpy(each).to(flat.device) for each in (unit.sources, unit.reached))
    written = patterns_of(blocks[:, sources], unit.format)
    kept, read = written[:, np.searchsorted(unit.sources, unit.reached)], unit.read_back(written)
    old, new = (
        torch.from_numpy(each.astype(f"i{each.itemsize}")).view(DTYPES[unit.format.name]).to(flat)
        for each in (kept, read)
    )
    own = blocks[:, reached]
    moved = torch.where(new.isfinite() & old.isfinite(), new + (own - old), new)
    blocks[:, reached] = torch.where(torch.from_numpy(kept == read).to(flat.device), own, moved)
    return blocks.flatten()[: values.numel()].view(values.shape)


def _stored(unit: Storage, matmul: Matmul, chip: Chip, core: int) -> Changes | None:
    """Both operands pass through the faulty core's storage, for the tiles of that core."""
    count, m, n, k = matmul.shape
    if core >= count * -(-m // chip.rows) * -(-n // chip.cols):
        return None
    wide = torch.promote_types(torch.float32, matmul.a.view.dtype if matmul.a.view.dtype.itemsize > 1 else torch.float32)
    a, b = (each.view.reshape(count, -1, k).to(wide) for each in (matmul.a, matmul.b))
    right = faulty = a @ b.mT
    if len(unit.reached):
        faulty = _through(unit, a) @ _through(unit, b).mT
    wrong = (faulty != right) & ~(faulty.isnan() & right.isnan())
    elements = tuple(wrong.nonzero().numpy(force=True).T)
    own = core_of(chip, (count, m, n), *elements) == core
    after, before = (widened(each[wrong]).numpy(force=True)[own] for each in (faulty, right))
    with np.errstate(invalid="ignore"):
        errors = after - before
    return Changes(
        elements=tuple(each[own] for each in elements), faulty=after, errors=errors, replace=True
    )


def changes_in(matmul: Matmul, unit: Multiplier | Storage, chip: Chip, place: Place) -> Changes | None:
    """Give None if the faulty unit has no part in the matmul."""
    if isinstance(unit, Storage):
        return _stored(unit, matmul, chip, place[0])
    return _multiplied(unit, matmul, chip, place)
