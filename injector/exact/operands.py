"""Picks out the rows of A and the columns of B that a faulty unit reads, in the unit's formats.

`faulty_chip.py` calls a `Packer` for each matmul, and hands the packed bit patterns to the
unit's gates. An `Operand` holds B transposed, so "row" below means a row of A or a column of B.

Packing also finds out whether the conversion to the unit's formats rounded any value. If it did,
the unit's sums must not replace torch's, and only their errors are added to torch's result.
"""

import ctypes
import functools
import math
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
from stuckat.gates.exact.tiling import Indices, Tiling
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import rounded_to_bf16
from stuckat.injector.exact.memory import Selection, memory_of
from stuckat.injector.rounding import cast_operand
from stuckat.intercept.matmuls import Layout, Operand, sizes_of

# A row whose elements are not adjacent in memory is copied this many elements at a time, in turn
# with the other rows, so that each fetched cache line serves several rows.
_STRIDED_CHUNK = 8
_VECTOR = 16  # A row whose elements are adjacent is copied this many at a time.
_LEAST_SHARED = 1 << 15  # Copying fewer elements than this takes less time than waking threads.
_MOST_KEPT_BYTES = 1 << 18  # Larger buffers are made anew for each matmul, to save memory.


class PackedOperands(NamedTuple):
    """The rows that a unit reads, as bit patterns.

    Attributes:
        buffers: Their `patterns` are A's rows and B's columns, padded as the unit takes them.
        is_lossless: The conversion was checked, and it changed no value.
    """

    buffers: "_Buffers"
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


def _table(row_offsets: Indices, column_offsets: Indices) -> Memory:
    """List the numbers of rows, columns and whole vectors in a row, and then the offsets."""
    length = len(column_offsets)
    is_contiguous = np.array_equal(column_offsets, np.arange(length))
    sizes = [len(row_offsets), length, length // _VECTOR if is_contiguous else 0]
    return Memory.of(np.concatenate([sizes, row_offsets, column_offsets]))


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


class _Buffers:
    """The arrays that the kernel writes to, with their addresses."""

    def __init__(self, shapes: Sequence[tuple[int, int]], itemsize: int) -> None:
        a, b = (np.zeros(shape, f"u{itemsize}") for shape in shapes)
        self.patterns: tuple[Patterns, Patterns] = a, b
        self.a, self.b = Memory.of(a), Memory.of(b)
        self.counters = (ctypes.c_uint64 * 2)()
        self.counters_address = ctypes.addressof(self.counters)


class Packer:
    """Converts the rows that a unit reads to its formats, in every matmul of one layout.

    Args:
        unit: The faulty unit.
        tiling: Which rows of the operands it reads.
        layouts: The layouts of A and of B.
        are_gathered: `pack` will be given just those rows, and not the whole operands.

    Attributes:
        rows: Where the rows lie in A and in B.
    """

    def __init__(
        self,
        unit: MultiplyAddUnit,
        tiling: Tiling,
        layouts: Sequence[Layout],
        *,
        are_gathered: bool,
    ) -> None:
        self._formats, self._are_gathered = [fmt.name for fmt in unit.formats], are_gathered
        # The faulty sum can replace torch's only if it is as precise. Otherwise the rounding of a
        # narrow accumulator, or of the operands, would be counted as the fault's error.
        self._may_be_lossless = unit.result.name == "fp32"
        self.rows = list(map(Selection, layouts, tiling.operand_rows))
        self._itemsize = max(fmt.width for fmt in unit.formats) // 8
        # Pad each row with zeros: first to a multiple of the number of products that the unit takes
        # at once, and then to whole cache lines.
        length = sizes_of(layouts[0])[2]
        self._padded_length = length + -length % unit.products
        self._padded_length += -self._padded_length % (CHUNK_BYTES // self._itemsize)
        self._shapes = [(tiling.padded_rows(side), self._padded_length) for side in (0, 1)]
        self._is_small = (self._shapes[0][0] + self._shapes[1][0]) * length < _LEAST_SHARED
        self._keeps_buffers = sum(map(math.prod, self._shapes)) * self._itemsize <= _MOST_KEPT_BYTES
        self._spare_buffers: list[_Buffers] = []

        # The kernel itself rounds the common case, FP32 to BF16. Torch converts all others first.
        self._converted_sides: list[int] = []
        self._tables: list[Memory] = []
        arguments: list[Memory] = []
        rounding = 0
        for side, (fmt, rows) in enumerate(zip(self._formats, self.rows, strict=True)):
            dtype = layouts[side][2]
            if (dtype, fmt) == (torch.float32, "bf16"):
                rounding |= 1 << side
            elif dtype != DTYPES[fmt]:
                self._converted_sides.append(side)
                dtype = DTYPES[fmt]
            if are_gathered or side in self._converted_sides:
                table = _table(np.arange(len(rows.offsets)) * length, np.arange(length))
            else:
                table = _table(rows.offsets, rows.column_offsets())
            self._tables.append(table)
            arguments += Memory(0, dtype.itemsize, None), table, Memory(0, self._itemsize, None)
        self._kernel = _pack.prepared(*arguments, 0, Memory(0, 8, None), rounding=rounding)

    def pack(self, a: Operand, b: Operand, scales: Sequence[float], threads: int) -> PackedOperands:
        """Pack two operands on the CPU. Pass the result to `release` once it has been used.

        Args:
            a: A, or its gathered rows as a contiguous (rows, k) matrix.
            b: The same for B.
            scales: The factor on each, before it is converted.
            threads: How many threads may share the copying.
        """
        sources, is_lossless = [a.stored, b.stored], self._may_be_lossless
        for side in self._converted_sides:
            rows, fmt = sources[side], self._formats[side]
            if not self._are_gathered:
                rows = self.rows[side].gathered((a, b)[side].view).flatten(1).contiguous()
            sources[side] = cast_operand(rows, fmt, scales[side])
            is_lossless = is_lossless and _is_unchanged(rows, sources[side], fmt, scales[side])
        try:  # Unlike testing for a spare and then taking it, this is safe among threads.
            buffers = self._spare_buffers.pop()
        except IndexError:
            buffers = _Buffers(self._shapes, self._itemsize)
        counters = buffers.counters
        counters[0] = counters[1] = 0
        self._kernel(
            1 if self._is_small else threads,
            sources[0].data_ptr(),
            self._tables[0].address,
            buffers.a.address,
            sources[1].data_ptr(),
            self._tables[1].address,
            buffers.b.address,
            self._padded_length,
            buffers.counters_address,
        )
        return PackedOperands(buffers, is_lossless and not counters[1])

    def release(self, packed: PackedOperands) -> None:
        """Keep small buffers for the next matmul, which will overwrite all but their padding."""
        if self._keeps_buffers:
            self._spare_buffers.append(packed.buffers)
