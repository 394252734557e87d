"""Running vectors on a torch device, so that every position of a matmul's output computes each."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from stuckat.core.dtypes import DTYPES, INTEGERS
from stuckat.core.errors import OptionError
from stuckat.core.workers.parallel import Advance
from stuckat.detect.screening.dictionary import Dictionary
from stuckat.detect.screening.vectors import ROTA, Marks, Patterns, Values
from stuckat.intercept.torch_internals import scaled_mm

Position = tuple[int, int]  # row and column

_MOST_KEPT = 1024  # wrong positions whose values are kept
_VOTERS = 1021  # a prime number of positions, so that they keep to no tile's pattern


class Matmul(nn.Module):
    """A module, so that `stuckat.inject` can put it on a faulty chip."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dtype.itemsize > 1:
            return a @ b
        one = torch.ones((), device=a.device)
        return scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Readings:
    usual: Values  # (vectors,): the known result, or else the majority's
    judged: Marks  # (vectors,): it has either
    known_wrong: Marks  # (vectors,): it has a known result, and some position gave another
    counts: NDArray[np.int16]  # (size, size): wrong vectors
    values: dict[Position, Values]  # all results of the first wrong positions


def device_named(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.ones(1, device=(device := torch.device(name))).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise OptionError(f"torch cannot use the device {name!r}: {reason}") from None
    return device


def use_full_precision() -> None:
    """For the rest of the process, keep kernels from shortening operands or partial sums."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def _operands(patterns: Patterns, fmt: str, device: torch.device) -> Tensor:
    """Keep the bits as integers, which every device can copy and index."""
    dtype = DTYPES[fmt]
    bits = torch.from_numpy(patterns.astype(np.int64)).to(INTEGERS[dtype.itemsize])
    return bits.to(device)


def _outputs(
    dictionary: Dictionary, matmul: nn.Module, device: torch.device, size: int
) -> Iterator[tuple[int, Tensor]]:
    """Yield each vector's number, and its result at each of (size, size) positions."""
    vectors, fmt = dictionary.vectors, dictionary.arithmetic.operand.name
    a, b = (_operands(each, fmt, device) for each in (vectors.a, vectors.b))

    def product(vector: int) -> Tensor:
        rows = a[vectors.below[vector].tolist()].repeat(size // ROTA, 1).view(DTYPES[fmt])
        columns = b[vector].repeat(size, 1).view(DTYPES[fmt])
        result: Tensor = matmul(rows, columns.T)
        return result

    for group in sorted({tuple(sorted(set(each))) for each in vectors.below.tolist()}):
        results = {vector: product(vector) for vector in group}
        for vector in group:
            gathered = results[vector] if len(group) == 1 else torch.empty_like(results[vector])
            for other, row in np.argwhere(vectors.below == vector).tolist() * (len(group) > 1):
                gathered[row::ROTA] = results[other][row::ROTA]
            yield vector, gathered


def _commonest(outputs: Tensor) -> float:
    flat = outputs.flatten()
    places = torch.arange(_VOTERS, device=flat.device) * (len(flat) // _VOTERS | 1) % len(flat)
    values, counts = np.unique(flat[places].cpu().double().numpy(), return_counts=True)
    return float(values[counts.argmax()])


def run_vectors(
    dictionary: Dictionary, matmul: nn.Module, device: torch.device, size: int, advance: Advance
) -> Readings:
    """`size` is a multiple of ROTA."""
    known, usual = dictionary.known, dictionary.expected
    judged, known_wrong = known.copy(), np.zeros_like(known)
    counts = torch.zeros(size * size, dtype=torch.int16, device=device)
    kept = torch.zeros(0, dtype=torch.int64, device=device)
    seen: dict[int, Values] = {}  # by vector: the results of the positions that were kept by then
    for vector, outputs in _outputs(dictionary, matmul, device, size):
        if not known[vector]:
            usual[vector] = _commonest(outputs)
        flat, right = outputs.flatten(), float(usual[vector])
        wrong = ~flat.isnan() if np.isnan(right) else flat != right
        spoilt = int(wrong.sum())
        judged[vector] |= 2 * spoilt < len(flat)
        if spoilt and judged[vector]:
            known_wrong[vector] = known[vector]
            if len(kept) < _MOST_KEPT:
                kept = torch.cat([kept, (wrong & (counts == 0)).nonzero()[:, 0]])[:_MOST_KEPT]
            counts += wrong
            seen[vector] = flat[kept].cpu().double().numpy()
        advance(1)
    values = np.tile(usual, (len(kept), 1))
    for vector, results in seen.items():
        values[: len(results), vector] = results
    return Readings(
        usual=usual,
        judged=judged,
        known_wrong=known_wrong,
        counts=counts.view(size, size).cpu().numpy(),
        values={divmod(at, size): own for at, own in zip(kept.tolist(), values, strict=True)},
    )
