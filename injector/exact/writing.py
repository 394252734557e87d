"""Writes a faulty chip's wrong sums into the tensor that torch computed, in place.

This is the last step of exact mode, after `faulty_chip.py` has computed the sums on faulty gates.
Torch's operation may do more than multiply: it may scale the product, add a bias, or add
overlapping products together. This module does those things to the wrong sums too. A compiled
kernel does the writing, and measures the changes for the event log as it goes.
"""

import dataclasses
import math
import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stuckat.core.dtypes import FORMAT_OF
from stuckat.gates.jit.compiler import Kernel
from stuckat.gates.jit.language import Flow
from stuckat.gates.jit.reals import decoded, encoded
from stuckat.injector.exact.memory import indices_of, matrices_of
from stuckat.injector.exact.results import Results
from stuckat.intercept.matmuls import MatmulOutput, Operand, as_matrices

WRITABLE_FORMATS = ("fp64", "fp32", "bf16", "fp16")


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


class _WriteJob(NamedTuple):
    """The arguments of the `_write` kernel. Floats are passed as their bit patterns."""

    # The first five fields come from `Results`, where `count` is the number of outputs.
    elements: Any
    count: Any
    sums: Any
    factor: Any
    replace: Any
    result: Any  # the `Matrices` to write to
    bias: Any  # `Matrices` of the same shape
    beta: Any  # the factor on the bias, or 0 if there is no bias
    effect: Any  # four 64-bit zeros, which receive the fields of an `Effect`


@Kernel
def _write(
    flow: Flow, job: _WriteJob, *, sums_format: int, result_format: int, bias_format: int
) -> None:
    """Write each wrong sum to its element. The three formats index `WRITABLE_FORMATS`."""
    factor, beta = decoded(job.factor, "fp64"), decoded(job.beta, "fp64")
    fmt = WRITABLE_FORMATS[result_format]
    with flow.each(job.count) as index:
        patterns = job.sums[index], job.sums[job.count + index]
        faulty, healthy = (
            decoded(pattern, WRITABLE_FORMATS[sums_format]) * factor for pattern in patterns
        )
        is_equal = patterns[0].equals(patterns[1]) | faulty.is_nan() & healthy.is_nan()
        with flow.when(~is_equal):
            element = [job.elements[job.count * axis + index] for axis in range(3)]
            target = job.result.memory + job.result.offset(*element)
            old_bits, error = target[0], faulty - healthy
            old = decoded(old_bits, fmt)
            # The new value is the faulty sum plus any bias, or else torch's value plus the error.
            value = flow.variable(encoded(faulty, "fp64"))
            with flow.when(job.beta > 0):
                bias_bits = job.bias.memory[job.bias.offset(*element)]
                bias = decoded(bias_bits, WRITABLE_FORMATS[bias_format])
                value[0] = encoded(faulty + bias * beta, "fp64")
            with flow.when(job.replace.equals(0) & error.is_finite()):
                value[0] = encoded(old + error, "fp64")
            target[0] = new_bits = encoded(decoded(value[0], "fp64"), fmt)

            new, effect = decoded(new_bits, fmt), job.effect
            effect[0] += (new_bits.equals(old_bits) | old.is_nan() & new.is_nan()).choose(0, 1)
            effect[1] += (old.is_finite() & ~new.is_finite()).choose(1, 0)
            finite_change = (new - old).is_finite().choose((new - old).magnitude_bits(), 0)
            # Fields 2 and 3 are `max_error` and `max_sum_error`, held as bit patterns.
            for field, size in ((2, finite_change), (3, error.magnitude_bits())):
                effect[field] = (size > effect[field]).choose(size, effect[field])


def _fp64_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little")


def _format_index(operand: Operand) -> int:
    return WRITABLE_FORMATS.index(FORMAT_OF[operand.view.dtype])


def _write_on_cpu(results: Results, target: Operand, bias: Operand | None, beta: float) -> Effect:
    effect, matrices = np.zeros(4, np.uint64), matrices_of(target)
    job = _WriteJob(
        elements=results.elements,
        count=results.elements.shape[1],
        sums=results.sums,
        factor=_fp64_bits(results.factor),
        replace=results.replace,
        result=matrices,
        bias=matrices_of(bias) if bias else matrices,
        beta=_fp64_bits(beta) if bias else 0,
        effect=effect,
    )
    _write(
        job,
        sums_format=WRITABLE_FORMATS.index("fp32" if results.sums.itemsize == 4 else "fp64"),
        result_format=_format_index(target),
        bias_format=_format_index(bias or target),
    )
    elements, non_finite, max_error, max_sum_error = struct.unpack("QQdd", effect.data)
    if math.isnan(max_sum_error):
        max_sum_error = math.inf
    return Effect(elements, non_finite, max_error, max_sum_error)


def _fetched(operand: Operand, results: Results) -> Tensor:
    """Copy to the CPU the operand's elements at the positions that `results` lists."""
    return operand.view[indices_of(operand, *results.elements)].cpu()


def _fold_errors(output: MatmulOutput, results: Results) -> Results:
    """Add up the errors that fall on the same element, as a convolution's overlapping patches do.

    The returned positions index the tensor as if it were reshaped to (len(tensor), 1, -1).
    """
    tensor = output.tensor
    # Number the elements from 1, so that a patch's padding shows as 0. Its errors are dropped.
    numbers = torch.arange(1, tensor.numel() + 1, device="cpu").view(tensor.shape)
    results = results.only_wrong()
    targets, inverse = np.unique(_fetched(output.matrices(numbers), results), return_inverse=True)
    errors = np.bincount(inverse, results.errors())[targets > 0].astype(np.float64)
    elements = np.unravel_index(targets[targets > 0] - 1, (len(tensor), 1, tensor[0].numel()))
    return Results(
        elements=np.array(elements), sums=np.stack([errors, np.zeros_like(errors)]), replace=False
    )


def _as_single_rows(tensor: Tensor) -> Operand:
    return Operand(source=tensor, view=tensor[:, None])


def write(output: MatmulOutput, results: Results) -> Effect:
    """Change a matmul's output in place wherever `results` has a wrong sum, and say what changed.

    For a tensor on a GPU, only the wrong elements are moved to the CPU and back.
    """
    tensor = output.tensor
    if output.folded:
        results = _fold_errors(output, results)
        output = MatmulOutput(tensor=tensor, matrices=_as_single_rows)
    if output.alpha != 1:
        results = dataclasses.replace(results, factor=results.factor * output.alpha)
    for scale in output.scales:
        factors = _fetched(output.matrices(scale.expand(tensor.shape)), results).double().numpy()
        with np.errstate(invalid="ignore"):
            results = dataclasses.replace(results, sums=results.sums * factors)
    target = output.matrices(tensor)
    bias = None if output.bias is None else output.matrices(output.bias.expand(tensor.shape))
    if tensor.is_cpu:
        return _write_on_cpu(results, target, bias, output.beta)

    # Gather the wrong elements into one column on the CPU, change that, and scatter it back.
    results = results.only_wrong()
    column = _fetched(target, results)
    bias_column = None if bias is None else as_matrices(_fetched(bias, results))
    positions = np.zeros_like(results.elements)
    positions[1] = np.arange(len(column))
    column_results = dataclasses.replace(results, elements=positions)
    effect = _write_on_cpu(column_results, as_matrices(column), bias_column, output.beta)
    target.view[indices_of(target, *results.elements)] = column.to(tensor.device)
    return effect
