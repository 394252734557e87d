"""The lines of a matmul's operands that a faulty unit reads, packed in its own formats."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.core.dtypes import DTYPES
from stuckat.core.formats import FORMATS, FP8_SUM_RMS
from stuckat.gates.exact.chains import LINE_BYTES, Patterns
from stuckat.gates.exact.multiplier import Multiplier
from stuckat.gates.exact.tiling import Tiling
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import rounded_to_bf16
from stuckat.injector.exact.memory import indices_of, matrices_of
from stuckat.injector.rounding import converted, fp8_scale, rms_of
from stuckat.intercept.matmuls import Matmul, Operand, as_matrices

_UNUSED = Memory.of(np.zeros(1, np.uint32))
_RUN = 8  # places of a transposed operand that are copied from one line before the next


class _Source(NamedTuple):
    matrices: Any
    lines: Any  # each one's batch, then each one's line in it
    count: Any
    target: Any
    originals: Any  # (lines, length) FP32 values that the matrices were converted from
    restored: Any  # for each converted pattern, the FP32 value that it stands for


class Packed(NamedTuple):
    patterns: tuple[Patterns, Patterns]  # as `Multiplier.sums` takes them
    is_exact: bool  # the lines were compared with the tensors', and no value had changed


def _is_nan(single: Value) -> Value:
    return (single & 0x7FFFFFFF) > 0x7F800000


@Kernel
def _pack(
    flow: Flow,
    a: _Source,
    b: _Source,
    length: Value,
    room: Value,
    tally: Array,
    *,
    rounding: int,
    comparing: int,
) -> None:
    """Bit `i` of `rounding` says that operand `i` is FP32, and is wanted in BF16. Bit `i` of
    `comparing` says that it has been converted already, and has `originals`.

    `tally` counts the tasks that threads have taken, then those in which a value was not kept.
    """
    with flow.each_shared(tally, flow.word(4)) as task:
        lost_bits = flow.variable(0)
        for side in flow.cases(task & 1, (0, 1)):
            source = (a, b)[side]
            matrices, half = source.matrices, (source.count + 1) >> 1
            first = (task >> 1) * half
            run = matrices.places[(length > 1).choose(1, 0)].equals(1).choose(length, _RUN)
            with (
                flow.each((length + run - 1) // run) as turn,
                flow.each((first + half).at_most(source.count), start=first) as at,
            ):
                batch, line = source.lines[at], source.lines[source.count + at]
                memory = matrices.memory + (batch * matrices.batch_stride + matrices.lines[line])
                target = source.target + at * room
                with flow.each(((turn + 1) * run).at_most(length), start=turn * run) as place:
                    pattern = memory[matrices.places[place]]
                    if rounding >> side & 1:
                        lost_bits[0] |= _is_nan(pattern).choose(0, pattern & 0xFFFF)
                        pattern = rounded_to_bf16(pattern)
                    elif comparing >> side & 1:
                        original = source.originals[at * length + place]
                        lost_bits[0] |= _is_nan(original).choose(
                            0, original ^ source.restored[pattern]
                        )
                    target[place] = pattern
        with flow.when(lost_bits[0] > 0):
            (tally + 1).take_a_number()


def scale_of(unit: Multiplier, side: int, operand: Operand) -> float:
    """Give the power of two by which an operand is multiplied. Only FP8 is, as in FP8 training."""
    fmt, tensor = unit.formats[side], operand.source
    if fmt.width > 8 or tensor.dtype == DTYPES[fmt.name]:
        return 1.0
    if unit.result.width > 8:
        largest = tensor.float().abs().nan_to_num(nan=0.0, posinf=math.inf).max()
        return fp8_scale(float(largest), fmt.name)
    return fp8_scale(rms_of(tensor), fmt.name, FP8_SUM_RMS)


@functools.lru_cache(maxsize=256)
def _unscaled_values(name: str, scale: float) -> Memory:
    """Give, for each pattern of a format of up to 16 bits, the FP32 value that converts to it."""
    patterns = np.arange(1 << FORMATS[name].width, dtype=np.uint64)
    with np.errstate(over="ignore", invalid="ignore"):
        return Memory.of((FORMATS[name].decode(patterns) / scale).astype(np.float32))


def _may_round(given: torch.dtype, name: str) -> bool:
    """A wider format holds every value of a narrower one."""
    return given != DTYPES[name] and given.itemsize >= DTYPES[name].itemsize


def _is_unchanged(values: Tensor, narrow: Tensor, scale: float) -> bool:
    """Compare as `_pack` does, for FP64 values or on a GPU. Any NaN stands for any other."""
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32
    values = values.to(wide)
    return bool(((values == narrow.to(wide) / scale) | values.isnan()).all())


def packed(
    unit: Multiplier,
    tiling: Tiling,
    matmul: Matmul,
    scales: tuple[float, float],
    threads: int,
    *,
    compare: bool,
) -> Packed:
    """Convert the lines that the unit reads to its formats. Only those lines leave a GPU.

    With `compare`, also find out whether that changed any of their values.
    """
    size, length = max(fmt.width for fmt in unit.formats) // 8, matmul.a.k
    room = length + -length % unit.products
    room += -room % (LINE_BYTES // size)
    sources, rounding, comparing, is_exact = [], 0, 0, compare
    for side, operand in enumerate((matmul.a, matmul.b)):
        name, lines, view = unit.formats[side].name, tiling.lines[side], operand.view
        originals = restored = _UNUSED
        if view.is_cpu and (view.dtype, name) == (torch.float32, "bf16"):
            rounding |= 1 << side
        elif not view.is_cpu or view.dtype != DTYPES[name]:
            values = view[indices_of(operand, *lines)].flatten(1)
            narrow = converted(values, name, scales[side])
            if is_exact and _may_round(values.dtype, name):
                if values.is_cpu and values.dtype != torch.float64:
                    values, comparing = values.float().contiguous(), comparing | 1 << side
                    originals = Memory(values.data_ptr(), 4, values)
                    restored = _unscaled_values(name, scales[side])
                else:
                    is_exact = _is_unchanged(values, narrow, scales[side])
            operand = as_matrices(narrow.cpu())
            lines = np.stack([np.zeros(len(values), np.int64), np.arange(len(values))])
        target = np.zeros((tiling.padded_lines(side), room), f"u{size}")
        sources.append(
            _Source(matrices_of(operand), lines, lines.shape[1], target, originals, restored)
        )
    tally = np.zeros(2, np.uint64)
    _pack.on_threads(threads, *sources, length, room, tally, rounding=rounding, comparing=comparing)
    return Packed((sources[0].target, sources[1].target), is_exact and not tally[1])
