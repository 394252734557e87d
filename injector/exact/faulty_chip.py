"""Simulates one matmul on a chip with one fault.

It computes only the outputs that the fault can reach, each with the fault and without. For an
arithmetic unit, those are the dot products that the unit computes. `storage.py` does the same for a
cache or a register file. `ExactHandler` hands the `Results` on to `writing.py`.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.core.chip import Chip, Place, count_tiles
from stuckat.gates.exact.acting import Acting
from stuckat.gates.exact.multiplier import Carry, MultiplyAddUnit
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices, Tiling, tiling_of
from stuckat.injector.exact import transfer
from stuckat.injector.exact.operands import Packer
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.scaling import is_scaled, scale_of, size_of
from stuckat.injector.exact.severity import healthy_norm
from stuckat.injector.exact.storage import capacity_of, simulate_storage, storage_operations
from stuckat.injector.exact.writing import values_needed
from stuckat.injector.hardware import Unit
from stuckat.intercept.handler import AttentionNeeds
from stuckat.intercept.matmuls import Layout, Matmul, Operand, Part, sizes_of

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


def first_tile_of(chip: Chip, part: Part | None) -> int:
    """Return the number that a part's first tile has in the whole matmul."""
    if part is None:
        return 0
    _, down, across = count_tiles(chip, part.whole.shape)
    return (part.batch * down + part.row // chip.rows) * across


def _tiling_for(
    unit: MultiplyAddUnit, chip: Chip, place: Place, shape: tuple[int, int, int], first_tile: int
) -> Tiling:
    """Lay out a unit's outputs. A part is like a matmul whose tiles start at a later core."""
    return tiling_of(chip, (place[0] - first_tile) % chip.cores, unit.cells(chip, place), shape)


def _rows_of_a(
    unit: MultiplyAddUnit, chip: Chip, place: Place, shape: tuple[int, int, int], part: Part | None
) -> Indices:
    return _tiling_for(unit, chip, place, shape, first_tile_of(chip, part)).operand_rows[0]


@functools.lru_cache(maxsize=4096)
def _arithmetic_operations(
    unit: MultiplyAddUnit, chip: Chip, place: Place, shape: tuple[int, ...], first_tile: int
) -> int:
    """Count without the matmul's `Tiling`, which is large: its tiles have at most four shapes."""
    _, m, n, k = shape
    grid = _, down, across = count_tiles(chip, shape)
    tiles = np.arange((place[0] - first_tile) % chip.cores, math.prod(grid), chip.cores)
    if not len(tiles):
        return 0
    is_at_bottom, is_at_right = tiles // across % down == down - 1, tiles % across == across - 1
    heights = chip.rows, m - (down - 1) * chip.rows
    widths = chip.cols, n - (across - 1) * chip.cols
    cells, total = unit.cells(chip, place), 0
    for edges, count in enumerate(np.bincount(2 * is_at_bottom + is_at_right).tolist()):
        tile = tiling_of(chip, 0, cells, (1, heights[edges // 2], widths[edges % 2]))
        total += count * unit.operations(tile, k)
    return total


def count_operations(
    unit: Unit,
    chip: Chip,
    place: Place,
    shape: tuple[int, int, int, int],
    first_tile: int = 0,
    key: str = "",
) -> int:
    """Count a faulty unit's operations in a matmul of this shape, as `simulate_matmul` runs it."""
    if isinstance(unit, Storage):
        return storage_operations(unit, shape, chip, place, first_tile, key=key)
    return _arithmetic_operations(unit, chip, place, shape, first_tile % chip.cores)


def attention_needs_of(unit: Unit, chip: Chip, place: Place) -> AttentionNeeds:
    """Say how much of a fused attention kernel's matmuls a faulty unit must be shown at a time."""
    if isinstance(unit, Storage):
        # A score is spoiled only if its query or its key overlaps the faulty array. With up to 768
        # features in each, at most 2,048 of the storage's addresses lead to that.
        scores_per_output = chip.cores * max(capacity_of(unit, chip) // 2048, 1)
        return AttentionNeeds(min(_MOST_SCORES, _MOST_OUTPUTS * scores_per_output), chip.rows)
    cells = unit.cells(chip, place)
    scores_per_output = chip.cores * chip.rows * chip.cols // (len(cells.rows) * len(cells.columns))
    # The scale of an FP8 operand depends on all its rows.
    reads_all_rows = any(fmt.width <= 8 for fmt in unit.formats)
    return AttentionNeeds(
        max_scores=min(_MOST_SCORES, _MOST_OUTPUTS * max(scores_per_output, 1)),
        row_multiple=chip.rows,
        row_finders=None if reads_all_rows else (functools.partial(_rows_of_a, unit, chip, place),),
    )


class _Plan(NamedTuple):
    """All that a unit's share of a matmul has in common with any other of the same layout.

    Attributes:
        tiling: The unit's outputs.
        has_outputs: Whether any of them lies within the matrix's edges.
        k: The inner dimension.
        scaled_sides: The operands that are scaled: 0 for A, and 1 for B.
        packer: Packs the unit's rows, or is None if the unit's core has no tile.
    """

    tiling: Tiling
    has_outputs: bool
    k: int
    scaled_sides: list[int]
    packer: Packer | None


@functools.lru_cache(maxsize=128)
def _plan_for(
    unit: MultiplyAddUnit,
    chip: Chip,
    place: Place,
    first_tile: int,
    layouts: tuple[Layout, Layout],
    is_local: bool,
) -> _Plan:
    (batch, m, k), (_, n, _) = map(sizes_of, layouts)
    tiling = _tiling_for(unit, chip, place, (batch, m, n), first_tile)
    scaled_sides = [side for side in (0, 1) if is_scaled(unit, side, layouts[side][2])]
    packer = Packer(unit, tiling, layouts, are_gathered=not is_local) if len(tiling.lanes) else None
    return _Plan(tiling, len(tiling.output_lanes) > 0, k, scaled_sides, packer)


def _scales_of(
    unit: MultiplyAddUnit, matmul: Matmul, sizes: dict[int, Tensor], kept: Continuation | None
) -> list[float]:
    """Return the scales of A and of B, given the `size_of` each operand that is scaled."""
    scales = [1.0, 1.0]
    for side, size in sizes.items():
        if matmul.part and kept:  # The scale is that of the whole operand, and is found once.
            if side not in kept.scales:
                pieces = matmul.part.whole.pieces[side]()
                kept.scales[side] = scale_of(unit, side, ((at, size_of(unit, at)) for at in pieces))
            scales[side] = kept.scales[side]
        else:
            scales[side] = scale_of(unit, side, [((matmul.a, matmul.b)[side].source, size)])
    return scales


def multiplied(
    unit: MultiplyAddUnit,
    matmul: Matmul,
    chip: Chip,
    place: Place,
    kept: Continuation | None = None,
    acting: Acting = None,
) -> Results | None:
    """Run a faulty arithmetic unit on its share of a matmul's dot products.

    Args:
        unit: An FMA, a systolic element or a tensor core, with its fault.
        matmul: The matmul. On the CPU, only its operands are read.
        chip: Decides which outputs each unit computes.
        place: The faulty unit's core, row and column.
        kept: For a part of a matmul, what the earlier parts have left.
        acting: The operations in which the fault acts.

    Returns:
        Every output that the fault can reach, wrong or not, or None if there is none.
    """
    a, b, out, part = matmul
    is_local, first_tile = transfer.is_local(a.stored), first_tile_of(chip, part) % chip.cores
    plan = _plan_for(unit, chip, place, first_tile, (a.layout, b.layout), is_local)
    tiling, has_outputs, k, scaled_sides, packer = plan
    # A tile whose faulty cells lie beyond the matrix's edge can still change what they carry.
    if packer is None or not (has_outputs or kept):
        return None
    sizes = {side: size_of(unit, (a, b)[side].source) for side in scaled_sides}
    norm, fetched = None, None
    if not is_local:  # One transfer brings all that the CPU needs, for writing too.
        rows = [
            at.gathered(side.view).flatten(1) for at, side in zip(packer.rows, (a, b), strict=True)
        ]
        values = values_needed(out, tiling.elements, tiling)
        a_rows, b_rows, norm, *rest = transfer.fetch(
            [*rows, healthy_norm(matmul), *sizes.values(), *values]
        )
        a, b = Operand(a_rows, a_rows), Operand(b_rows, b_rows)
        sizes, fetched = dict(zip(sizes, rest, strict=False)), rest[len(sizes) :]
    scales = _scales_of(unit, matmul, sizes, kept) if sizes else (1.0, 1.0)
    threads = torch.get_num_threads()
    packed = packer.pack(a, b, scales, threads)
    carry = kept.carry if kept else None
    patterns = unit.sums(tiling, packed.buffers.patterns, k, threads, carry, acting)
    if part is None:  # Each part may have a plan of its own, and their buffers would pile up.
        packer.release(packed)
    if not has_outputs:
        return None
    sums = patterns.view(np.float32) if unit.result.name == "fp32" else unit.result.decode(patterns)
    factor = 1 / (scales[0] * scales[1])
    return Results(tiling.elements, sums, packed.is_lossless, factor, tiling, fetched, norm)


def simulate_matmul(
    matmul: Matmul,
    unit: Unit,
    chip: Chip,
    place: Place,
    kept: Continuation | None = None,
    key: str = "",
    acting: Acting = None,
) -> Results | None:
    """Simulate a matmul on a chip that has a faulty unit, of any family, at `place`.

    If the matmul comes in parts, all of them must share one `kept`. For a fault in storage, they
    must also share one `key`, which `simulate_storage` describes. `acting` says in which of this
    call's operations the fault acts.

    Returns:
        The outputs that may be wrong, or None if the faulty unit has no part in the matmul.
    """
    if isinstance(unit, Storage):
        first_tile = first_tile_of(chip, matmul.part)
        return simulate_storage(unit, matmul, chip, place, first_tile, key=key, acting=acting)
    return multiplied(unit, matmul, chip, place, kept, acting)
