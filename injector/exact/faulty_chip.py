"""Simulates one matmul on a chip with one fault.

It computes only the outputs that the fault can reach, each with the fault and without. For an
arithmetic unit, those are the dot products that the unit computes. `storage.py` does the same for a
cache or a register file. `ExactHandler` hands the `Results` on to `writing.py`.
"""

import functools
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from stuckat.core.chip import Chip, Place, count_tiles
from stuckat.gates.exact.multiplier import Carry, MultiplyAddUnit
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices, Tiling, tiling_of
from stuckat.injector.exact import transfer
from stuckat.injector.exact.memory import layout_of, rows_read
from stuckat.injector.exact.operands import Rows, pack_operands
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.scaling import is_scaled, scale_of, size_of
from stuckat.injector.exact.severity import healthy_norm
from stuckat.injector.exact.storage import simulate_storage
from stuckat.injector.exact.writing import values_needed
from stuckat.injector.hardware import Unit
from stuckat.intercept.handler import AttentionNeeds
from stuckat.intercept.matmuls import Matmul, Part

# These bound the memory of one block of fused attention. A score takes about 20 bytes in all, and
# an output of the faulty unit about 200.
_MOST_SCORES, _MOST_OUTPUTS = 1 << 22, 1 << 17


@dataclass(slots=True)
class Continuation:
    """What a faulty unit keeps from one part of a matmul to the next.

    Attributes:
        carry: The state of its cells.
        scales: The scale of each operand that has one, by its side: 0 for A, or 1 for B.
    """

    carry: Carry = field(default_factory=Carry)
    scales: dict[int, float] = field(default_factory=dict)


def _first_tile(chip: Chip, part: Part | None) -> int:
    """Return the number that a part's first tile has in the whole matmul."""
    if part is None:
        return 0
    _, down, across = count_tiles(chip, part.whole.shape)
    return (part.batch * down + part.row // chip.rows) * across


def _tiling_for(
    unit: MultiplyAddUnit, chip: Chip, place: Place, shape: tuple[int, int, int], part: Part | None
) -> Tiling:
    """Lay out a unit's outputs. A part is like a matmul whose tiles start at a later core."""
    core = (place[0] - _first_tile(chip, part)) % chip.cores
    return tiling_of(chip, core, unit.cells(chip, place), shape)


def _rows_of_a(
    unit: MultiplyAddUnit, chip: Chip, place: Place, shape: tuple[int, int, int], part: Part | None
) -> Indices:
    return _tiling_for(unit, chip, place, shape, part).operand_rows[0]


def attention_needs_of(unit: Unit, chip: Chip, place: Place) -> AttentionNeeds:
    """Say how much of a fused attention kernel's matmuls a faulty unit must be shown at a time."""
    if isinstance(unit, Storage):
        return AttentionNeeds(min(_MOST_SCORES, _MOST_OUTPUTS * chip.cores), chip.rows)
    cells = unit.cells(chip, place)
    scores_per_output = chip.cores * chip.rows * chip.cols // (len(cells.rows) * len(cells.columns))
    # The scale of an FP8 operand depends on all its rows.
    reads_all_rows = any(fmt.width <= 8 for fmt in unit.formats)
    return AttentionNeeds(
        max_scores=min(_MOST_SCORES, _MOST_OUTPUTS * max(scores_per_output, 1)),
        row_multiple=chip.rows,
        row_finders=None if reads_all_rows else [functools.partial(_rows_of_a, unit, chip, place)],
    )


def _whole_scale(unit: MultiplyAddUnit, side: int, part: Part, kept: Continuation) -> float:
    """Return the scale of an operand of a matmul that comes in parts."""
    if side not in kept.scales:
        pieces = ((piece, size_of(unit, piece)) for piece in part.whole.pieces[side]())
        kept.scales[side] = scale_of(unit, side, pieces)
    return kept.scales[side]


def _rows_for(
    unit: MultiplyAddUnit, tiling: Tiling, matmul: Matmul, kept: Continuation | None
) -> tuple[list[Rows], list[Tensor]]:
    """Find the rows that a unit reads, and their scales.

    Returns:
        The rows of A and of B, on the CPU. For a matmul on a GPU, the same transfer also brings its
        `healthy_norm` and then its `values_needed`, which are returned too.
    """
    operands, sizes = [], {}
    for side, operand in enumerate((matmul.a, matmul.b)):
        scale = 1.0
        if is_scaled(unit, side, operand.view.dtype):
            if matmul.part and kept:
                scale = _whole_scale(unit, side, matmul.part, kept)
            else:
                sizes[side] = size_of(unit, operand.source)
        operands.append(Rows(operand.view, rows_read(tiling, side, layout_of(operand)), scale))
    extras: list[Tensor] = []
    if not transfer.is_local(matmul.a.view):
        gathered = [at.gathered(view).flatten(1) for view, at, _ in operands if at]
        extras = [healthy_norm(matmul), *values_needed(matmul.out, tiling.elements, tiling)]
        copies = iter(transfer.fetch([*gathered, *sizes.values(), *extras]))
        operands = [Rows(next(copies), None, rows.scale) for rows in operands]
        sizes = {side: next(copies) for side in sizes}
        extras = list(copies)
    for side, size in sizes.items():
        scale = scale_of(unit, side, [((matmul.a, matmul.b)[side].source, size)])
        operands[side] = operands[side]._replace(scale=scale)
    return operands, extras


def multiplied(
    unit: MultiplyAddUnit,
    matmul: Matmul,
    chip: Chip,
    place: Place,
    kept: Continuation | None = None,
) -> Results | None:
    """Run a faulty arithmetic unit on its share of a matmul's dot products.

    Args:
        unit: An FMA, a systolic element or a tensor core, with its fault.
        matmul: The matmul. On the CPU, only its operands are read.
        chip: Decides which outputs each unit computes.
        place: The faulty unit's core, row and column.
        kept: For a part of a matmul, what the earlier parts have left.

    Returns:
        Every output that the fault can reach, wrong or not, or None if there is none.
    """
    batch, m, n, k = matmul.shape
    tiling = _tiling_for(unit, chip, place, (batch, m, n), matmul.part)
    has_outputs = len(tiling.output_lanes) > 0
    # A tile whose faulty cells lie beyond the matrix's edge can still change what they carry.
    if not (has_outputs or (kept and len(tiling.lanes))):
        return None
    operands, extras = _rows_for(unit, tiling, matmul, kept)
    threads, padded_rows = torch.get_num_threads(), (tiling.padded_rows(0), tiling.padded_rows(1))
    # The faulty sum can replace torch's only if it is as precise. Otherwise the rounding of a
    # narrow accumulator, or of the operands, would be counted as the fault's error.
    sums_in_fp32 = unit.result.name == "fp32"
    packed = pack_operands(unit, operands, padded_rows, k, threads, compare=sums_in_fp32)
    sums = unit.sums(tiling, packed.patterns, k, threads, kept and kept.carry)
    if not has_outputs:
        return None
    return Results(
        elements=tiling.elements,
        sums=sums.view(np.float32) if sums_in_fp32 else unit.result.decode(sums),
        replace=packed.is_lossless,
        factor=1 / (operands[0].scale * operands[1].scale),
        tiling=tiling,
        fetched=extras[1:],
        healthy_norm=extras[0] if extras else None,
    )


def simulate_matmul(
    matmul: Matmul, unit: Unit, chip: Chip, place: Place, kept: Continuation | None = None
) -> Results | None:
    """Simulate a matmul on a chip that has a faulty unit, of any family, at `place`.

    If the matmul comes in parts, all of them must share one `kept`.

    Returns:
        The outputs that may be wrong, or None if the faulty unit has no part in the matmul.
    """
    if isinstance(unit, Storage):
        return simulate_storage(unit, matmul, chip, place, _first_tile(chip, matmul.part))
    return multiplied(unit, matmul, chip, place, kept)
