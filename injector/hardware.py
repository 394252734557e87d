"""A fault's unit, ready to compute, and tensors as the bit patterns that it takes."""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.errors import NetlistError, OptionError
from stuckat.core.formats import Format
from stuckat.gates.exact.chains import LINE_BYTES, Patterns
from stuckat.gates.exact.multiplier import FedBack, Multiplier, Sums, fed_back_chains
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.systolic import systolic_unit
from stuckat.gates.exact.tiling import Tiling
from stuckat.gates.faults import fault_of
from stuckat.injector.rounding import DTYPES, bits_of, saturated
from stuckat.signatures_db.record import STORAGE_FAMILIES, UnitRecord

Floats = NDArray[np.float64]

_FP8_SUM_RMS = 0.5  # of operands whose sums must fit in eight bits too, as in extraction


def obstacle(record: UnitRecord) -> str | None:
    """Say why a matmul cannot run on a unit."""
    if not record.has_netlist:
        return "its database is for replay only, and has no netlist"
    try:
        if record.info["family"] not in ("systolic", *STORAGE_FAMILIES):
            fed_back_chains(record.netlist)
    except NetlistError as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=32)
def unit_of(record: UnitRecord, identifier: str) -> Multiplier | Storage:
    if reason := obstacle(record):
        raise OptionError(f"no matmul can run on {record.name}: {reason}")
    family, fault = record.info["family"], fault_of(identifier)
    if family in STORAGE_FAMILIES:
        return Storage(record.netlist, fault)
    return (systolic_unit if family == "systolic" else FedBack)(record.netlist, fault)


def rms_of(tensor: Tensor) -> float:
    """Give the root mean square of the finite elements, or 0."""
    values = tensor.detach()
    values = values if values.dtype.itemsize >= 4 else values.float()
    size = float(torch.linalg.vector_norm(values))
    if 2.0**-40 < size < math.inf:
        return size / math.sqrt(values.numel())
    values = values[values.isfinite()]  # or its squares left the range
    largest = float(values.abs().max()) if len(values) else 0.0
    return largest and largest * float(torch.linalg.vector_norm(values / largest)) / len(values) ** 0.5


def multiplier_for(unit: Multiplier, side: int, tensor: Tensor) -> float:
    """Give the power of two by which an operand is scaled. Only FP8 is, as in FP8 training."""
    fmt = unit.formats[side]
    if fmt.width > 8 or tensor.dtype == DTYPES[fmt.name]:
        return 1.0
    if unit.result.width > 8:
        size, wanted = float(tensor.float().nan_to_num(0.0, 0.0, 0.0).abs().max()), fmt.largest
    else:
        size, wanted = rms_of(tensor), _FP8_SUM_RMS
    return math.ldexp(1.0, math.frexp(wanted / max(size, 2.0**-100))[1] - 1) if size else 1.0


def patterns_of(values: Tensor, fmt: Format, multiplier: float = 1.0) -> Patterns:
    """Round to nearest even, saturating, and move to the CPU."""
    if values.dtype != DTYPES[fmt.name]:
        wide = values if values.dtype.itemsize >= 4 else values.float()
        values = saturated(wide * multiplier if multiplier != 1 else wide, fmt.name)
    patterns: Patterns = bits_of(values).numpy(force=True).view(f"u{fmt.width // 8}")
    return patterns


def sums_of(unit: Multiplier, tiling: Tiling, a: Patterns, b: Patterns) -> Sums:
    """Take the tiling's lines of each operand, (lines, length)."""
    kind, length = np.promote_types(a.dtype, b.dtype), a.shape[1]
    whole_steps = length + -length % unit.products
    room = whole_steps + -whole_steps % (LINE_BYTES // kind.itemsize)
    padded: list[Any] = [np.zeros((tiling.padded_lines(side), room), kind) for side in (0, 1)]
    for target, lines in zip(padded, (a, b), strict=True):
        target[: len(lines), :length] = lines
    return unit.sums(tiling, (padded[0], padded[1]), length, torch.get_num_threads())


def differences(fmt: Format, sums: NDArray[np.uint32]) -> tuple[NDArray[np.int64], Floats, Floats]:
    """Take (2, outputs). Give those that the fault changes, their faulty values, and their errors.

    Where either result is not finite, the error is not finite. One NaN is as good as another.
    """
    changed = np.flatnonzero(sums[0] != sums[1])
    faulty, right = fmt.decode(sums[:, changed].astype(np.uint64))
    kept = ~(np.isnan(faulty) & np.isnan(right))
    with np.errstate(invalid="ignore"):
        return changed[kept], faulty[kept], (faulty - right)[kept]
