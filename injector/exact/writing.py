"""Writes a faulty chip's wrong sums into the tensor that torch computed, in place.

This is the last step of exact mode, after `faulty_chip.py` has computed the sums on faulty gates.
Torch's operation may do more than multiply: it may scale the product, add a bias, or add
overlapping products together. This module does those things to the wrong sums too. A compiled
kernel does the writing, and measures the changes for the event log as it goes.
"""

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.core.dtypes import FORMAT_OF
from stuckat.gates.exact.tiling import Indices, Tiling
from stuckat.gates.jit.compiler import Kernel, Memory
from stuckat.gates.jit.language import Array, Flow, Value
from stuckat.gates.jit.reals import REAL_FORMATS, decoded, encoded
from stuckat.injector.exact import transfer
from stuckat.injector.exact.memory import Selection, outputs_computed
from stuckat.injector.exact.results import Results
from stuckat.intercept.devices import sent_to
from stuckat.intercept.matmuls import MatmulOutput, Operand


class Effect(NamedTuple):
    """What a fault did to one matmul's result.

    Attributes:
        elements: How many elements changed.
        non_finite: How many stopped being finite.
        max_error: The largest finite change of an element.
        max_sum_error: The largest magnitude of faulty minus fault-free among the unit's sums,
            before any rounding to the tensor's type. It may be Inf.
    """

    elements: int = 0
    non_finite: int = 0
    max_error: float = 0.0
    max_sum_error: float = 0.0

    def joined(self, other: "Effect") -> "Effect":
        """Combine the effects on two parts of one matmul."""
        return Effect(
            self.elements + other.elements,
            self.non_finite + other.non_finite,
            max(self.max_error, other.max_error),
            max(self.max_sum_error, other.max_sum_error),
        )


_EFFECT = struct.Struct("QQdd")  # the fields of an `Effect`, as the kernel writes them
_EffectWords = ctypes.c_uint64 * 4
WRITABLE_DTYPES = {  # each type's index in `REAL_FORMATS`
    dtype: REAL_FORMATS.index(fmt) for dtype, fmt in FORMAT_OF.items() if fmt in REAL_FORMATS
}


@Kernel
def _write(
    flow: Flow,
    count: Value,
    sums: Array,
    factor_bits: Value,
    replace: Value,
    result: Array,
    result_offsets: Array,
    biases: Array,
    bias_offsets: Array,
    beta_bits: Value,
    effect: Array,
    *,
    sums_format: int,
    result_format: int,
    bias_format: int,
) -> None:
    """Write each wrong sum to its element.

    Args:
        flow: Builds the kernel's loops and branches.
        count: The number of outputs.
        sums: `Results.sums`.
        factor_bits: `Results.factor`, as an FP64 pattern.
        replace: `Results.replace`.
        result: The tensor to write to.
        result_offsets: Where each output lies in it.
        biases: The bias.
        bias_offsets: Where each output's bias lies in it.
        beta_bits: The factor on the bias, as an FP64 pattern, or 0 if there is no bias.
        effect: Four 64-bit zeros, which receive the fields of an `Effect`.
        sums_format: The index of the sums' format in `REAL_FORMATS`.
        result_format: The same for the result.
        bias_format: The same for the bias.
    """
    factor, beta = decoded(factor_bits, "fp64"), decoded(beta_bits, "fp64")
    fmt = REAL_FORMATS[result_format]
    with flow.each(count) as index:
        patterns = sums[index], sums[count + index]
        faulty, healthy = (
            decoded(pattern, REAL_FORMATS[sums_format]) * factor for pattern in patterns
        )
        is_equal = patterns[0].equals(patterns[1]) | faulty.is_nan() & healthy.is_nan()
        with flow.when(~is_equal):
            target = result + result_offsets[index]
            old_bits, error = target[0], faulty - healthy
            old = decoded(old_bits, fmt)
            # The new value is the faulty sum plus any bias, or else torch's value plus the error.
            value = flow.variable(encoded(faulty, "fp64"))
            with flow.when(beta_bits > 0):
                bias = decoded(biases[bias_offsets[index]], REAL_FORMATS[bias_format])
                value[0] = encoded(faulty + bias * beta, "fp64")
            with flow.when(replace.equals(0) & error.is_finite()):
                value[0] = encoded(old + error, "fp64")
            target[0] = new_bits = encoded(decoded(value[0], "fp64"), fmt)

            new = decoded(new_bits, fmt)
            effect[0] += (new_bits.equals(old_bits) | old.is_nan() & new.is_nan()).choose(0, 1)
            effect[1] += (old.is_finite() & ~new.is_finite()).choose(1, 0)
            finite_change = (new - old).is_finite().choose((new - old).magnitude_bits(), 0)
            # Fields 2 and 3 are `max_error` and `max_sum_error`, held as bit patterns.
            for field, size in ((2, finite_change), (3, error.magnitude_bits())):
                effect[field] = (size > effect[field]).choose(size, effect[field])


@functools.lru_cache(maxsize=64)
def _fp64_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little")


@functools.cache
def _kernel_for(sum_bytes: int, result: torch.dtype, bias: torch.dtype) -> Callable[..., None]:
    sums, words = Memory(0, sum_bytes, None), Memory(0, 8, None)
    tensors = Memory(0, result.itemsize, None), words, Memory(0, bias.itemsize, None), words
    return _write.prepared(
        *(0, sums, 0, 0, *tensors, 0, words),
        sums_format=WRITABLE_DTYPES[torch.float32 if sum_bytes == 4 else torch.float64],
        result_format=WRITABLE_DTYPES[result],
        bias_format=WRITABLE_DTYPES[bias],
    )


def _write_on_cpu(
    results: Results, target: tuple[Tensor, Memory], bias: tuple[Tensor, Memory] | None, beta: float
) -> Effect:
    """Run the kernel. `target` and `bias` are each a tensor and the outputs' offsets in it."""
    (result, result_offsets), (biases, bias_offsets) = target, bias or target
    effect, sums = _EffectWords(), results.sums
    _kernel_for(sums.itemsize, result.dtype, biases.dtype)(
        1,
        sums.size // 2,
        Memory.of(sums).address,
        _fp64_bits(results.factor),
        results.replace,
        result.data_ptr(),
        result_offsets.address,
        biases.data_ptr(),
        bias_offsets.address,
        _fp64_bits(beta) if bias else 0,
        ctypes.addressof(effect),
    )
    elements, non_finite, max_error, max_sum_error = _EFFECT.unpack(effect)
    if math.isnan(max_sum_error):
        max_sum_error = math.inf
    return Effect(elements, non_finite, max_error, max_sum_error)


# A matmul's result, bias or scales, and where some outputs lie in it.
_Located = tuple[Operand, Selection]


def _located(operand: Operand, elements: Indices, tiling: Tiling | None) -> _Located:
    layout = operand.layout
    return operand, outputs_computed(tiling, layout) if tiling else Selection(layout, elements)


def _gathered(located: list[_Located]) -> list[Tensor]:
    return [outputs.gathered(operand.view) for operand, outputs in located]


def _fold(output: MatmulOutput, elements: Indices) -> tuple[_Located, Indices]:
    """Find where outputs fall if several may fall on one element, as a convolution's patches do.

    Returns:
        The distinct elements, and each output's number among them. The numbers start at 1, and 0
        stands for an output in a patch's padding, which is dropped.
    """
    tensor = output.tensor
    numbers = torch.arange(1, tensor.numel() + 1, device="cpu").view(tensor.shape)
    (numbers_hit,) = _gathered([_located(output.matrices(numbers), elements, None)])
    targets, inverse = np.unique(np.append(numbers_hit.numpy(), 0), return_inverse=True)
    positions = np.unravel_index(targets[1:] - 1, (len(tensor), 1, tensor[0].numel()))
    return _located(Operand(tensor, tensor[:, None]), np.array(positions), None), inverse[:-1]


def _inputs_of(output: MatmulOutput, elements: Indices, tiling: Tiling | None) -> list[_Located]:
    """Locate some outputs in a matmul's result, then in its bias if it has one, then its scales."""
    if output.folded:
        return [_fold(output, elements)[0]]
    located = [_located(output.matrices(output.tensor), elements, tiling)]
    for other in output.scales if output.bias is None else (output.bias, *output.scales):
        operand = output.matrices(other.expand(output.tensor.shape))
        located.append(_located(operand, elements, tiling))
    return located


def values_needed(output: MatmulOutput, elements: Indices, tiling: Tiling | None) -> list[Tensor]:
    """Gather, on a GPU, the values that `write` needs on the CPU to change some outputs."""
    return _gathered(_inputs_of(output, elements, tiling))


def write(output: MatmulOutput, results: Results) -> Effect:
    """Change a matmul's output in place wherever `results` has a wrong sum, and say what changed.

    For a tensor on a GPU, only the elements that `results` lists are moved to the CPU and back.
    """
    if output.folded:
        folded, numbers = _fold(output, results.elements)
        errors = np.bincount(numbers, results.errors())[1:].astype(np.float64)
        sums = np.stack([errors, np.zeros_like(errors)])
        results, inputs = results._replace(sums=sums, factor=1.0, replace=False), [folded]
    else:
        inputs = _inputs_of(output, results.elements, results.tiling)
    if output.alpha != 1:
        results = results._replace(factor=results.factor * output.alpha)
    first_scale = 1 if output.bias is None or output.folded else 2
    (operand, outputs), bias = inputs[0], None
    if is_local := transfer.is_local(output.tensor):
        target = operand.stored, outputs.offsets_memory
        if first_scale > 1:
            bias = inputs[1][0].stored, inputs[1][1].offsets_memory
        scales = _gathered(inputs[first_scale:]) if output.scales else []
    else:
        copies = results.fetched or transfer.fetch(_gathered(inputs))
        target, scales = (copies[0], Memory.of(np.arange(len(copies[0])))), copies[first_scale:]
        if first_scale > 1:
            bias = copies[1], target[1]
    for factors in scales:
        with np.errstate(invalid="ignore"):
            results = results._replace(sums=results.sums * factors.double().numpy(force=True))
    effect = _write_on_cpu(results, target, bias, output.beta)
    if not is_local:
        device = output.tensor.device
        operand.view[outputs.index_on(device)] = sent_to(device, target[0])
    return effect
