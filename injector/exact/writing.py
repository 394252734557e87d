"""Putting what a faulty chip computed into the result of the operation that it was part of."""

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
from stuckat.injector.exact.faulty_chip import Results
from stuckat.injector.exact.memory import indices_of, matrices_of
from stuckat.intercept.matmuls import Operand, Output, as_matrices

FORMATS_WRITTEN = ("fp64", "fp32", "bf16", "fp16")


class Effect(NamedTuple):
    elements: int = 0  # that changed in the result
    non_finite: int = 0
    max_error: float = 0.0
    worst: float = 0.0  # the largest of faulty minus fault-free, which may be Inf


class _Job(NamedTuple):
    elements: Any
    count: Any
    sums: Any  # the faulty ones, then the fault-free
    factor: Any
    replace: Any
    result: Any
    bias: Any
    beta: Any  # 0 without a bias
    effect: Any


@Kernel
def _write(flow: Flow, job: _Job, *, sums: int, result: int, bias: int) -> None:
    """The constants index `FORMATS_WRITTEN`."""
    factor, beta, own = (
        decoded(job.factor, "fp64"),
        decoded(job.beta, "fp64"),
        FORMATS_WRITTEN[result],
    )
    with flow.each(job.count) as at:
        patterns = job.sums[at], job.sums[job.count + at]
        faulty, right = (decoded(each, FORMATS_WRITTEN[sums]) * factor for each in patterns)
        with flow.when(~(patterns[0].equals(patterns[1]) | faulty.is_nan() & right.is_nan())):
            element = [job.elements[job.count * axis + at] for axis in range(3)]
            target = job.result.memory + job.result.offset(*element)
            before, error = target[0], faulty - right
            old, value = decoded(before, own), flow.variable(encoded(faulty, "fp64"))
            with flow.when(job.beta > 0):
                added = decoded(job.bias.memory[job.bias.offset(*element)], FORMATS_WRITTEN[bias])
                value[0] = encoded(faulty + added * beta, "fp64")
            with flow.when(job.replace.equals(0) & error.is_finite()):
                value[0] = encoded(old + error, "fp64")
            target[0] = after = encoded(decoded(value[0], "fp64"), own)
            new, effect = decoded(after, own), job.effect
            effect[0] += (after.equals(before) | old.is_nan() & new.is_nan()).choose(0, 1)
            effect[1] += (old.is_finite() & ~new.is_finite()).choose(1, 0)
            moved = (new - old).is_finite().choose((new - old).size(), 0)
            for place, size in ((2, moved), (3, error.size())):
                effect[place] = (size > effect[place]).choose(size, effect[place])


def _pattern(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little")


def _on_the_cpu(results: Results, target: Operand, bias: Operand | None, beta: float) -> Effect:
    effect, matrices = np.zeros(4, np.uint64), matrices_of(target)
    job = _Job(
        elements=results.elements,
        count=results.elements.shape[1],
        sums=results.sums,
        factor=_pattern(results.factor),
        replace=results.replace,
        result=matrices,
        bias=matrices_of(bias) if bias else matrices,
        beta=_pattern(beta) if bias else 0,
        effect=effect,
    )
    own, added = (
        FORMATS_WRITTEN.index(FORMAT_OF[each.view.dtype]) for each in (target, bias or target)
    )
    _write(job, sums=results.sums.itemsize == 4, result=own, bias=added)
    elements, non_finite, largest, worst = struct.unpack("QQdd", effect.data)
    return Effect(elements, non_finite, largest, math.inf if math.isnan(worst) else worst)


def _fetched(operand: Operand, results: Results) -> Tensor:
    return operand.view[indices_of(operand, *results.elements)].cpu()


def _folded(output: Output, results: Results) -> Results:
    """Add up the errors that fall on each element, numbered as in one row. Padding takes some."""
    result = output.tensor
    numbers = torch.arange(1, result.numel() + 1, device="cpu").view(result.shape)
    results = results.changed()
    targets, inverse = np.unique(_fetched(output.matrices(numbers), results), return_inverse=True)
    errors = np.bincount(inverse, results.errors())[targets > 0].astype(np.float64)
    elements = np.unravel_index(targets[targets > 0] - 1, (len(result), 1, result[0].numel()))
    return Results(
        elements=np.array(elements), sums=np.stack([errors, np.zeros_like(errors)]), replace=False
    )


def write(output: Output, results: Results) -> Effect:
    """Change the result where it lies. On a GPU, only the changed elements are moved."""
    result = output.tensor
    if output.folded:
        results = _folded(output, results)
        output = Output(tensor=result, matrices=lambda own: Operand(source=own, view=own[:, None]))
    if output.alpha != 1:
        results = dataclasses.replace(results, factor=results.factor * output.alpha)
    for scale in output.scales:
        factors = _fetched(output.matrices(scale.expand(result.shape)), results).double().numpy()
        with np.errstate(invalid="ignore"):
            results = dataclasses.replace(results, sums=results.sums * factors)
    target = output.matrices(result)
    bias = None if output.bias is None else output.matrices(output.bias.expand(result.shape))
    if result.is_cpu:
        return _on_the_cpu(results, target, bias, output.beta)
    results = results.changed()
    values, elements = _fetched(target, results), np.zeros_like(results.elements)
    elements[1] = np.arange(len(values))
    staged = dataclasses.replace(results, elements=elements)
    effect = _on_the_cpu(
        staged, as_matrices(values), bias and as_matrices(_fetched(bias, results)), output.beta
    )
    target.view[indices_of(target, *results.elements)] = values.to(result.device)
    return effect
