"""Picks out the rows of A and the columns of B that a faulty unit reads, in the unit's formats.

`faulty_chip.py` calls `pack_operands` for each matmul, and hands the packed bit patterns to the
unit's gates. An `Operand` holds B transposed, so "row" below means a row of A or a column of B.

Packing also finds out whether the conversion to the unit's formats rounded any value. If it did,
the unit's sums must not replace torch's, and only their errors are added to torch's result.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES
from stuckat.core.formats import FORMATS, FP8_SUM_RMS
from stuckat.gates.exact.chains import CHUNK_BYTES, Patterns
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.exact.tiling import Tiling
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import rounded_to_bf16
from stuckat.injector.exact.memory import indices_of, matrices_of
from stuckat.injector.rounding import cast_operand, fp8_scale, rms_of
from stuckat.intercept.matmuls import Matmul, Operand, as_matrices

_UNUSED = Memory.of(np.zeros(1, np.uint32))  # fills a kernel argument that will not be read
# A row whose elements are not adjacent in memory is copied this many elements at a time, in turn
# with the other rows, so that each fetched cache line serves several rows.
_STRIDED_CHUNK = 8


class _PackJob(NamedTuple):
    """The arguments of the `_pack` kernel for one operand."""

    matrices: Any  # the operand's `Matrices`
    rows: Any  # (2, count): the batch of each row to copy, then its number within that matrix
    count: Any
    target: Any  # (padded count, padded k): receives the bit patterns
    # The next two are used only if torch has converted the operand, to see if that changed a value.
    originals: Any  # (count, k): the FP32 values from before the conversion
    decoded: Any  # a table from each converted bit pattern to its FP32 value


class PackedOperands(NamedTuple):
    """The rows that a unit reads, as bit patterns.

    Attributes:
        patterns: A's rows and B's columns, padded with zeros as `Multiplier.sums` takes them.
        is_lossless: The conversion was checked, and it changed no value.
    """

    patterns: tuple[Patterns, Patterns]
    is_lossless: bool


def _is_nan(fp32_bits: Value) -> Value:
    return (fp32_bits & 0x7FFFFFFF) > 0x7F800000


@Kernel
def _pack(
    flow: Flow,
    a: _PackJob,
    b: _PackJob,
    length: Value,
    padded_length: Value,
    counters: Array,
    *,
    rounding: int,
    comparing: int,
) -> None:
    """Copy both operands' rows to their targets.

    Threads share the work as four tasks: the first and the second half of each operand's rows.

    Args:
        flow: Builds the kernel's loops and branches.
        a: What to copy from A.
        b: What to copy from B.
        length: The inner dimension.
        padded_length: The distance between rows in the targets.
        counters: Two zeros. The first counts the tasks that threads have taken. The second counts
            the tasks in which the conversion changed a value.
        rounding: Bit 0 (for A) or 1 (for B) is set if the kernel must round FP32 to BF16.
        comparing: The same bits mark an operand that is converted already, and is to be compared
            with its `originals`.
    """
    with flow.each_shared(counters, flow.word(4)) as task:
        lost_bits = flow.variable(0)
        for side in flow.cases(task & 1, (0, 1)):
            job = (a, b)[side]
            matrices, half = job.matrices, (job.count + 1) >> 1
            first = (task >> 1) * half
            is_contiguous = matrices.column_offsets[(length > 1).choose(1, 0)].equals(1)
            chunk_size = is_contiguous.choose(length, _STRIDED_CHUNK)
            with (
                flow.each((length + chunk_size - 1) // chunk_size) as chunk,
                flow.each((first + half).at_most(job.count), start=first) as index,
            ):
                batch, row = job.rows[index], job.rows[job.count + index]
                row_offset = batch * matrices.batch_stride + matrices.row_offsets[row]
                source = matrices.memory + row_offset
                target = job.target + index * padded_length
                chunk_end = ((chunk + 1) * chunk_size).at_most(length)
                with flow.each(chunk_end, start=chunk * chunk_size) as k:
                    pattern = source[matrices.column_offsets[k]]
                    if rounding >> side & 1:
                        lost_bits[0] |= _is_nan(pattern).choose(0, pattern & 0xFFFF)
                        pattern = rounded_to_bf16(pattern)
                    elif comparing >> side & 1:
                        original = job.originals[index * length + k]
                        lost_bits[0] |= _is_nan(original).choose(0, original ^ job.decoded[pattern])
                    target[k] = pattern
        with flow.when(lost_bits[0] > 0):
            (counters + 1).atomic_fetch_increment()


def operand_scale(unit: MultiplyAddUnit, side: int, operand: Operand) -> float:
    """Return the power of two by which an operand is multiplied before it is converted.

    As in FP8 training, only a tensor that is cast to FP8 is scaled. If the unit's accumulator is
    wider than FP8, the scale takes the operand's largest magnitude to the top of the range. With an
    FP8 accumulator the sums must fit too, so the scale is set by the operand's RMS.

    Args:
        unit: The unit that will read the operand.
        side: 0 for A, or 1 for B.
        operand: The whole operand, not only the rows that the unit reads.
    """
    fmt, tensor = unit.formats[side], operand.source
    if fmt.width > 8 or tensor.dtype == DTYPES[fmt.name]:
        return 1.0
    if unit.result.width > 8:
        largest = tensor.float().abs().nan_to_num(nan=0.0, posinf=math.inf).max()
        return fp8_scale(float(largest), fmt.name)
    return fp8_scale(rms_of(tensor), fmt.name, FP8_SUM_RMS)


@functools.lru_cache(maxsize=256)
def _decoding_table(fmt: str, scale: float) -> Memory:
    """List the FP32 value, with `scale` undone, of every pattern of a format of up to 16 bits."""
    patterns = np.arange(1 << FORMATS[fmt].width, dtype=np.uint64)
    with np.errstate(over="ignore", invalid="ignore"):
        return Memory.of((FORMATS[fmt].decode(patterns) / scale).astype(np.float32))


def _may_round(dtype: torch.dtype, fmt: str) -> bool:
    """Tell whether converting to `fmt` can change a value. Converting to a wider format cannot."""
    return dtype != DTYPES[fmt] and dtype.itemsize >= DTYPES[fmt].itemsize


def _is_unchanged(values: Tensor, narrow: Tensor, scale: float) -> bool:
    """Tell whether `narrow / scale` equals `values`, apart from NaNs.

    `_pack` makes the same check faster, but it cannot read FP64 values or those on a GPU.
    """
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32
    values = values.to(wide)
    return bool(((values == narrow.to(wide) / scale) | values.isnan()).all())


def pack_operands(
    unit: MultiplyAddUnit,
    tiling: Tiling,
    matmul: Matmul,
    scales: tuple[float, float],
    threads: int,
    *,
    compare: bool,
) -> PackedOperands:
    """Convert the rows that a unit reads to its formats. Only those rows are moved off a GPU.

    Args:
        unit: The faulty unit.
        tiling: Which rows of the operands it reads.
        matmul: Holds the operands.
        scales: The `operand_scale` of A and of B.
        threads: How many threads may share the copying.
        compare: Whether to check if the conversion changes any value.
    """
    itemsize, length = max(fmt.width for fmt in unit.formats) // 8, matmul.a.k
    # Pad each row with zeros: first to a multiple of the number of products that the unit takes at
    # once, and then to whole cache lines.
    padded_length = length + -length % unit.products
    padded_length += -padded_length % (CHUNK_BYTES // itemsize)
    jobs = []
    rounding = comparing = 0
    is_lossless = compare
    for side, operand in enumerate((matmul.a, matmul.b)):
        fmt, rows, view = unit.formats[side].name, tiling.operand_rows[side], operand.view
        originals = decoded = _UNUSED
        if view.is_cpu and (view.dtype, fmt) == (torch.float32, "bf16"):
            rounding |= 1 << side  # The kernel rounds this common case itself, while it copies.
        elif not view.is_cpu or view.dtype != DTYPES[fmt]:
            # Torch gathers and converts the rows, and the kernel copies from the result.
            values = view[indices_of(operand, *rows)].flatten(1)
            narrow = cast_operand(values, fmt, scales[side])
            if is_lossless and _may_round(values.dtype, fmt):
                if values.is_cpu and values.dtype != torch.float64:
                    comparing |= 1 << side
                    values = values.float().contiguous()
                    originals = Memory(values.data_ptr(), 4, values)
                    decoded = _decoding_table(fmt, scales[side])
                else:
                    is_lossless = _is_unchanged(values, narrow, scales[side])
            operand = as_matrices(narrow.cpu())
            rows = np.stack([np.zeros(len(values), np.int64), np.arange(len(values))])
        target = np.zeros((tiling.padded_rows(side), padded_length), f"u{itemsize}")
        jobs.append(_PackJob(matrices_of(operand), rows, rows.shape[1], target, originals, decoded))
    counters = np.zeros(2, np.uint64)
    _pack.on_threads(
        threads, *jobs, length, padded_length, counters, rounding=rounding, comparing=comparing
    )
    return PackedOperands((jobs[0].target, jobs[1].target), is_lossless and not counters[1])
