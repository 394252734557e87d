"""The lines of a matmul's operands that a faulty unit reads, packed in its own formats."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from stuckat.core.dtypes import DTYPES
from stuckat.core.formats import FP8_SUM_RMS
from stuckat.gates.compiler import Kernel
from stuckat.gates.exact.chains import LINE_BYTES, Patterns
from stuckat.gates.exact.multiplier import Multiplier
from stuckat.gates.exact.tiling import Tiling
from stuckat.gates.jit import Array, Flow, Value
from stuckat.gates.reals import rounded_to_bf16
from stuckat.injector.exact.memory import indices_of, matrices_of
from stuckat.injector.rounding import converted, fp8_scale, rms_of
from stuckat.intercept.matmuls import Matmul, Operand, as_matrices

_RUN = 8  # places of a transposed operand that are copied from one line before the next


class _Source(NamedTuple):
    matrices: Any
    lines: Any  # each one's batch, then each one's line in it
    count: Any
    target: Any


@Kernel
def _pack(
    flow: Flow, a: _Source, b: _Source, length: Value, room: Value, counter: Array, *, rounding: int
) -> None:
    """Bit `i` of `rounding` says that operand `i` is FP32, and is wanted in BF16."""
    with flow.each_shared(counter, flow.word(4)) as task:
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
                    target[place] = rounded_to_bf16(pattern) if rounding >> side & 1 else pattern


def scale_of(unit: Multiplier, side: int, operand: Operand) -> float:
    """Give the power of two by which an operand is multiplied. Only FP8 is, as in FP8 training."""
    fmt, tensor = unit.formats[side], operand.source
    if fmt.width > 8 or tensor.dtype == DTYPES[fmt.name]:
        return 1.0
    if unit.result.width > 8:
        largest = tensor.float().abs().nan_to_num(nan=0.0, posinf=math.inf).max()
        return fp8_scale(float(largest), fmt.name)
    return fp8_scale(rms_of(tensor), fmt.name, FP8_SUM_RMS)


def packed(
    unit: Multiplier, tiling: Tiling, matmul: Matmul, scales: tuple[float, float], threads: int
) -> tuple[Patterns, Patterns]:
    """Give the operands as `Multiplier.sums` takes them. Only their lines leave a GPU."""
    size, length = max(fmt.width for fmt in unit.formats) // 8, matmul.a.k
    room = length + -length % unit.products
    room += -room % (LINE_BYTES // size)
    sources, rounding = [], 0
    for side, operand in enumerate((matmul.a, matmul.b)):
        name, lines, view = unit.formats[side].name, tiling.lines[side], operand.view
        if view.is_cpu and (view.dtype, name) == (torch.float32, "bf16"):
            rounding |= 1 << side
        elif not view.is_cpu or view.dtype != DTYPES[name]:
            values = view[indices_of(operand, *lines)].flatten(1)
            operand = as_matrices(converted(values, name, scales[side]).cpu())
            lines = np.stack([np.zeros(len(values), np.int64), np.arange(len(values))])
        target = np.zeros((tiling.padded_lines(side), room), f"u{size}")
        sources.append(_Source(matrices_of(operand), lines, lines.shape[1], target))
    _pack.on_threads(threads, *sources, length, room, np.zeros(1, np.uint64), rounding=rounding)
    return sources[0].target, sources[1].target
