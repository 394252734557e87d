"""Picks out the rows of A and the columns of B that a faulty unit reads, in the unit's formats.

`faulty_chip.py` calls `pack_operands` for each matmul, and hands the packed bit patterns to the
unit's gates. An `Operand` holds B transposed, so "row" below means a row of A or a column of B.

Packing also finds out whether the conversion to the unit's formats rounded any value. If it did,
the unit's sums must not replace torch's, and only their errors are added to torch's result.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from stuckat.core.dtypes import DTYPES
from stuckat.core.formats import FORMATS
from stuckat.gates.exact.chains import CHUNK_BYTES, Patterns
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import rounded_to_bf16
from stuckat.injector.exact.memory import Selection, memory_of
from stuckat.injector.rounding import cast_operand

# A row whose elements are not adjacent in memory is copied this many elements at a time, in turn
# with the other rows, so that each fetched cache line serves several rows.
_STRIDED_CHUNK = 8
_VECTOR = 16  # A row whose elements are adjacent is copied this many at a time.
_LEAST_SHARED = 1 << 14  # Copying fewer elements than this takes less time than waking threads.


class Rows(NamedTuple):
    """The rows of one operand that a unit reads.

    Attributes:
        values: A tensor on the CPU that holds them.
        selection: Where they lie in `values`, or None if that is just these rows, as (count, k).
        scale: The factor on them, before they are converted.
    """

    values: Tensor
    selection: Selection | None
    scale: float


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


def _vector_at(elements: Array) -> Array:
    """View the next `_VECTOR` elements as one vector."""
    kind = ir.VectorType(elements.pointer.type.pointee, _VECTOR)
    return Array(elements.code, elements.code.bitcast(elements.pointer, kind.as_pointer()))


def _copy_vector(source: Array, target: Array, *, rounds: bool) -> Value | None:
    """Copy `_VECTOR` elements. If they are rounded from FP32 to BF16, return the bits they lose."""
    code, patterns, lost_bits = source.code, _vector_at(source)[0], None
    if rounds:
        is_nan, words = _is_nan(patterns).ir, patterns.ir.type
        lost = Value(code, code.select(is_nan, words(0), (patterns & 0xFFFF).ir))
        lost_bits = Value(code, code.bitcast(lost.ir, ir.VectorType(ir.IntType(64), _VECTOR // 2)))
        rounded = (patterns + 0x7FFF + (patterns >> 16 & 1)) >> 16
        patterns = Value(code, code.select(is_nan, words(0x7FC0), rounded.ir))
    vector = _vector_at(target)
    kind = vector.pointer.type.pointee
    resize = code.trunc if kind.element.width < patterns.ir.type.element.width else code.zext
    vector[0] = Value(code, resize(patterns.ir, kind))
    return lost_bits


@Kernel
def _pack(
    flow: Flow,
    a_source: Array,
    a_table: Array,
    a_target: Array,
    b_source: Array,
    b_table: Array,
    b_target: Array,
    padded_length: Value,
    counters: Array,
    *,
    rounding: int,
) -> None:
    """Copy both operands' rows to their targets.

    Threads share the work as four tasks: the first and the second half of each operand's rows.

    Args:
        flow: Builds the kernel's loops and branches.
        a_source: The tensor that holds A's rows.
        a_table: Where they lie in it, as `_table` lists them.
        a_target: Receives their bit patterns.
        b_source: The same for B.
        b_table: The same for B.
        b_target: The same for B.
        padded_length: The distance between rows in the targets.
        counters: Two zeros. The first counts the tasks that threads have taken. The second counts
            the tasks in which rounding changed a value.
        rounding: Bit 0 (for A) or 1 (for B) is set if the kernel must round FP32 to BF16.
    """
    sides = (a_source, a_table, a_target), (b_source, b_table, b_target)
    with flow.each_shared(counters, flow.word(4)) as task:
        lost_bits, lost_in_vectors = flow.variable(0), flow.variable(0, _VECTOR // 2)
        for side in flow.cases(task & 1, (0, 1)):
            (source, table, target), rounds = sides[side], bool(rounding >> side & 1)
            count, length, vectors = table[0], table[1], table[2]
            row_offsets, column_offsets = table + 3, table + (count + 3)
            half = (count + 1) >> 1
            first = (task >> 1) * half
            stop = (first + half).at_most(count)
            with flow.each(stop, start=first) as row, flow.each(vectors) as vector:
                start = vector * _VECTOR
                row_source, row_target = source + row_offsets[row], target + row * padded_length
                lost = _copy_vector(row_source + start, row_target + start, rounds=rounds)
                if lost is not None:
                    lost_in_vectors[0] |= lost
            chunks = (length + _STRIDED_CHUNK - 1) // _STRIDED_CHUNK
            with (
                flow.each(chunks, start=vectors * (_VECTOR // _STRIDED_CHUNK)) as chunk,
                flow.each(stop, start=first) as row,
            ):
                row_source, row_target = source + row_offsets[row], target + row * padded_length
                chunk_end = ((chunk + 1) * _STRIDED_CHUNK).at_most(length)
                with flow.each(chunk_end, start=chunk * _STRIDED_CHUNK) as k:
                    pattern = row_source[column_offsets[k]]
                    if rounds:
                        lost_bits[0] |= _is_nan(pattern).choose(0, pattern & 0xFFFF)
                        pattern = rounded_to_bf16(pattern)
                    row_target[k] = pattern
        with flow.when((lost_bits[0] > 0) | lost_in_vectors[0].any()):
            (counters + 1).atomic_fetch_increment()


@Kernel
def _find_changes(
    flow: Flow, originals: Array, patterns: Array, decoded: Array, count: Value, changes: Array
) -> None:
    """Set bits in `changes[0]` unless each pattern decodes to its FP32 original, or that is NaN."""
    changed_bits = flow.variable(0)
    with flow.each(count) as index:
        original = originals[index]
        changed_bits[0] |= _is_nan(original).choose(0, original ^ decoded[patterns[index]])
    changes[0] = changed_bits[0]


def _table(row_offsets: Sequence[int], column_offsets: Sequence[int]) -> Memory:
    """List the numbers of rows, columns and whole vectors in a row, and then the offsets."""
    length = len(column_offsets)
    is_contiguous = np.array_equal(column_offsets, np.arange(length))
    sizes = [len(row_offsets), length, length // _VECTOR if is_contiguous else 0]
    return Memory.of(np.concatenate([sizes, row_offsets, column_offsets]))


@functools.lru_cache(maxsize=256)
def _table_of(selection: Selection) -> Memory:
    return _table(selection.offsets.tolist(), selection.column_offsets().tolist())


@functools.lru_cache(maxsize=256)
def _table_of_matrix(count: int, length: int) -> Memory:
    return _table(range(0, count * length, length), range(length))


@functools.lru_cache(maxsize=256)
def _decoding_table(fmt: str, scale: float) -> Memory:
    """List the FP32 value, with `scale` undone, of every pattern of a format of up to 16 bits."""
    patterns = np.arange(1 << FORMATS[fmt].width, dtype=np.uint64)
    with np.errstate(over="ignore", invalid="ignore"):
        return Memory.of((FORMATS[fmt].decode(patterns) / scale).astype(np.float32))


def _is_unchanged(values: Tensor, narrow: Tensor, fmt: str, scale: float) -> bool:
    """Tell whether `narrow / scale` equals `values`, apart from NaNs. Both must be contiguous."""
    if values.dtype == narrow.dtype or values.element_size() < narrow.element_size():
        return True  # Converting to a wider format changes no value.
    if values.dtype == torch.float64:
        return bool(((values == narrow.double() / scale) | values.isnan()).all())
    changes, table = np.zeros(1, np.uint64), _decoding_table(fmt, scale)
    _find_changes(memory_of(values.float()), memory_of(narrow), table, values.numel(), changes)
    return not changes[0]


@functools.lru_cache(maxsize=256)
def _row_format(unit: MultiplyAddUnit, length: int) -> tuple[np.dtype[np.unsignedinteger], int]:
    """Return the type of a unit's packed patterns, and the padded length of a row of them.

    A row is padded with zeros: first to a multiple of the number of products that the unit takes at
    once, and then to whole cache lines.
    """
    itemsize = max(fmt.width for fmt in unit.formats) // 8
    length += -length % unit.products
    return np.dtype(f"u{itemsize}"), length + -length % (CHUNK_BYTES // itemsize)


def pack_operands(
    unit: MultiplyAddUnit,
    operands: Sequence[Rows],
    padded_rows: Sequence[int],
    length: int,
    threads: int,
    *,
    compare: bool,
) -> PackedOperands:
    """Convert the rows that a unit reads to its formats.

    Args:
        unit: The faulty unit.
        operands: Its rows of A and of B.
        padded_rows: How many rows the unit takes of each, with those that are zeros.
        length: The inner dimension.
        threads: How many threads may share the copying.
        compare: Whether to check if the conversion changes any value.
    """
    pattern_type, padded_length = _row_format(unit, length)
    arguments: list[Memory | Patterns] = []
    patterns, rounding, is_lossless = [], 0, compare
    for side, (values, selection, scale) in enumerate(operands):
        fmt, dtype = unit.formats[side].name, values.dtype
        if fmt == "bf16" and dtype == torch.float32:
            rounding |= 1 << side  # The kernel rounds this common case itself, while it copies.
        elif dtype != DTYPES[fmt]:
            # Torch gathers and converts the rows, and the kernel copies from the result.
            rows = selection.gathered(values).flatten(1).contiguous() if selection else values
            values, selection = cast_operand(rows, fmt, scale), None
            is_lossless = is_lossless and _is_unchanged(rows, values, fmt, scale)
        table = _table_of(selection) if selection else _table_of_matrix(*values.shape)
        patterns.append(np.zeros((padded_rows[side], padded_length), pattern_type))
        arguments += memory_of(values), table, patterns[side]
    if (padded_rows[0] + padded_rows[1]) * length < _LEAST_SHARED:
        threads = 1
    counters = np.zeros(2, np.uint64)
    _pack.on_threads(threads, *arguments, padded_length, counters, rounding=rounding)
    return PackedOperands((patterns[0], patterns[1]), is_lossless and not counters[1])
