"""Run screening vectors on a torch device, and find the positions whose results are wrong.

A screening vector is the pair of operands of one dot product. One operand is repeated in every row
of A and the other in every column of B, so that every position of the matmul's output computes the
same dot product. The exception is a *rotation*: a few vectors that share a matmul, and take turns
in neighbouring rows.

Some vectors have a *known* result, on which all healthy devices agree. A position is wrong if it
differs from the known result, or from the majority of positions where none is known. `verdict.py`
interprets the `Readings`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stuckat.core.dtypes import DTYPES, INT_DTYPE_OF_SIZE
from stuckat.core.errors import CheckFailedError, OptionError
from stuckat.core.workers.parallel import Advance
from stuckat.detect.screening.dictionary import FaultDictionary
from stuckat.detect.screening.vectors import ROTATION_ROWS, Indices, Marks, Patterns, Values
from stuckat.intercept.torch_internals import scaled_mm

Position = tuple[int, int]  # A row and a column of the matmul's output.

_MAX_RECORDED = 1024  # The values of at most this many wrong positions are kept for diagnosis.
_MAX_COMPARED = 4096  # At most this many errors of one vector are compared between runs.
# The majority is taken from this many positions. The number is prime so that they do not line up
# with a kernel's tiles.
_VOTERS = 1021
# Torch's errors for a format that a device lacks have no common type, so we match their text.
_UNSUPPORTED = re.compile(r"(not|only|un) ?(supported|implemented)|not.support|primitive", re.I)


class Matmul(nn.Module):
    """A plain matmul as a module, so that `stuckat.inject` can run it on a simulated chip."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """Return `a @ b`. FP8 operands go through the scaled matmul, and give a BF16 result."""
        if a.dtype.itemsize > 1:
            return a @ b
        one = torch.ones((), device=a.device)
        return scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)


class Errors(NamedTuple):
    """The first wrong outputs of one vector: their flat positions, and their values' FP32 bits."""

    positions: Indices
    bits: NDArray[np.int32]


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Readings:
    """What a device returned in one run of a unit's vectors.

    Attributes:
        usual: Each vector's known result, or else its commonest result. Shape (vectors,).
        judged: Marks the vectors that have a known result or a majority. The others are ignored.
        known_wrong: Marks the vectors with a known result that some position got wrong.
        counts: How many vectors each position got wrong. Shape (size, size).
        values: For each wrong position, up to `_MAX_RECORDED` of them, its result for every vector.
        errors: The errors of each vector that had any.
    """

    usual: Values
    judged: Marks
    known_wrong: Marks
    counts: NDArray[np.int16]
    values: dict[Position, Values]
    errors: dict[int, Errors]


def device_named(name: str) -> torch.device:
    """Return the torch device called `name`, after checking that it works.

    "auto" means CUDA if it is available, and the CPU otherwise.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise OptionError(f"torch cannot use the device {name!r}: {reason}") from None
    return device


def why_unsupported(error: Exception, device: torch.device, fmt: str) -> str:
    """Explain an error which means that a device has no matmul for the format `fmt`.

    Raises:
        CheckFailedError: The error means anything else, which a healthy device would not raise.
    """
    reason = str(error).partition("\n")[0][:160]
    if isinstance(error, NotImplementedError) or _UNSUPPORTED.search(reason):
        return f"{device} has no {fmt} matmul: {reason}"
    raise CheckFailedError(f"{device} raised an error in a {fmt} matmul: {reason}") from None


def _operands(patterns: Patterns, fmt: str, device: torch.device) -> Tensor:
    """Move bit patterns to a device as integers, since not every device can index FP8 tensors."""
    dtype = DTYPES[fmt]
    bits = torch.from_numpy(patterns.astype(np.int64)).to(INT_DTYPE_OF_SIZE[dtype.itemsize])
    return bits.to(device)


def _results_by_vector(
    dictionary: FaultDictionary, matmul: nn.Module, device: torch.device, size: int
) -> Iterator[tuple[int, Tensor]]:
    """Yield each vector's index, and its result at every position of a (size, size) output."""
    vectors, fmt = dictionary.vectors, dictionary.arithmetic.operand.name
    a, b = (_operands(side, fmt, device) for side in (vectors.a, vectors.b))

    def product(vector: int) -> Tensor:
        rows = a[vectors.below[vector].tolist()].repeat(size // ROTATION_ROWS, 1).view(DTYPES[fmt])
        columns = b[vector].repeat(size, 1).view(DTYPES[fmt])
        result: Tensor = matmul(rows, columns.T)
        return result

    # A group is one vector, or the vectors of one rotation.
    for group in sorted({tuple(sorted(set(sharing))) for sharing in vectors.below.tolist()}):
        results = {vector: product(vector) for vector in group}
        if len(group) == 1:
            yield from results.items()
            continue
        # Each matmul of a rotation computes a given vector in different rows. Gather those rows, so
        # that the vector has a result at every position.
        for vector in group:
            gathered = torch.empty_like(results[vector])
            for other, row in np.argwhere(vectors.below == vector).tolist():
                gathered[row::ROTATION_ROWS] = results[other][row::ROTATION_ROWS]
            yield vector, gathered


def _majority_value(outputs: Tensor) -> float:
    """Return the commonest value in an evenly spaced sample of the outputs."""
    flat = outputs.flatten()
    voters = torch.arange(_VOTERS, device=flat.device) * (len(flat) // _VOTERS | 1) % len(flat)
    values, counts = np.unique(flat[voters].cpu().double().numpy(), return_counts=True)
    return float(values[counts.argmax()])


def run_vectors(
    dictionary: FaultDictionary,
    matmul: nn.Module,
    device: torch.device,
    size: int,
    advance: Advance,
) -> Readings:
    """Run all of a unit's vectors on a device, and record which positions are wrong.

    Args:
        dictionary: The vectors, and their known results.
        matmul: A `Matmul`, which may have a fault injected.
        device: Where to run it.
        size: The rows and columns of each matmul's output, a multiple of `ROTATION_ROWS`.
        advance: Is called with 1 after each vector, to show progress.
    """
    known, usual = dictionary.known, dictionary.expected
    judged, known_wrong = known.copy(), np.zeros_like(known)
    counts = torch.zeros(size * size, dtype=torch.int16, device=device)
    recorded = torch.zeros(0, dtype=torch.int64, device=device)  # The wrong positions so far.
    # For each vector with an error, its results at the positions that were recorded by then.
    recorded_results: dict[int, Values] = {}
    errors: dict[int, Errors] = {}
    for vector, outputs in _results_by_vector(dictionary, matmul, device, size):
        if not known[vector]:
            usual[vector] = _majority_value(outputs)
        flat, expected = outputs.flatten(), float(usual[vector])
        wrong = ~flat.isnan() if np.isnan(expected) else flat != expected
        wrong_count = int(wrong.sum())
        judged[vector] |= 2 * wrong_count < len(flat)
        if wrong_count and judged[vector]:
            known_wrong[vector] = known[vector]
            if len(recorded) < _MAX_RECORDED:
                recorded = torch.cat([recorded, (wrong & (counts == 0)).nonzero()[:, 0]])[
                    :_MAX_RECORDED
                ]
            counts += wrong
            recorded_results[vector] = flat[recorded].cpu().double().numpy()
            positions = wrong.nonzero()[:_MAX_COMPARED, 0]
            bits = flat[positions].float().view(torch.int32)
            errors[vector] = Errors(positions.cpu().numpy().copy(), bits.cpu().numpy())
        advance(1)
    # A position gave the usual result for every vector that ran before it was first wrong.
    values = np.tile(usual, (len(recorded), 1))
    for vector, results in recorded_results.items():
        values[: len(results), vector] = results
    return Readings(
        usual=usual,
        judged=judged,
        known_wrong=known_wrong,
        counts=counts.view(size, size).cpu().numpy(),
        values={
            divmod(index, size): position_values
            for index, position_values in zip(recorded.tolist(), values, strict=True)
        },
        errors=errors,
    )
