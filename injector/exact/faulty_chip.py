"""Simulates one matmul on a chip with one fault.

It computes only the outputs that the fault can reach, each with the fault and without. For an
arithmetic unit, those are the dot products that the unit computes. For a cache or a register file,
they are all the outputs of one core. `ExactHandler` hands the `Results` on to `writing.py`.
"""

import numpy as np
import torch

from stuckat.core.chip import Chip, Place
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import tiling_of
from stuckat.injector.exact.operands import operand_scale, pack_operands
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.storage import simulate_storage
from stuckat.injector.hardware import Unit
from stuckat.intercept.matmuls import Matmul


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


def simulate_matmul(matmul: Matmul, unit: Unit, chip: Chip, place: Place) -> Results | None:
    """Simulate a matmul on a chip that has a faulty unit, of any family, at `place`.

    Returns:
        The outputs that may be wrong, or None if the faulty unit has no part in the matmul.
    """
    if isinstance(unit, Storage):
        return simulate_storage(unit, matmul, chip, place)
    return multiplied(unit, matmul, chip, place)
