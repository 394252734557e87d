"""The probe: an extra matmul, wide and shallow, whose right answer is known.

Its A repeats a few rows and its B a few columns. So however large the output is, it holds only a
small table of different dot products, and the CPU computes that table in FP64. `reach.py` chooses
the output's shape, and `budget.py` how many probes a step runs.
"""

import functools
import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.seeds import uniform
from stuckat.detect.checks.precision import full_precision_sums
from stuckat.detect.checks.products import Outcome, Product
from stuckat.detect.checks.reach import COLUMN_PERIOD, Shape
from stuckat.detect.checks.tolerance import Rounding
from stuckat.intercept.devices import sent_to

# The terms of each dot product. A tensor core takes 16 at a time, and its adder is tested only if
# the second block starts from the sum of a first one.
DEPTH = 32
# The different rows of A and columns of B. Both counts are primes, so that a unit which computes
# several outputs gets different dot products, whatever power of two its tiles' side is.
_ROWS, _COLUMNS = 13, 11
_SPREADS = np.array([1, 3, 8, 16, 32])  # A vector's magnitudes span this many powers of two.
_ZERO_SHARES = np.array([0, 1 / 16, 1 / 4])
# The second half of a vector may repeat the first in this order, times or divided by these factors.
_HALF = DEPTH // 2
_ORDER, _FACTORS = np.roll(np.arange(_HALF), 5), np.exp2(np.arange(_HALF) // 2 - 3)
_DRAWN_AT_ONCE = 16


def _draw_vectors(dtype: torch.dtype, seed: int, purpose: str) -> NDArray[np.float64]:
    """Draw the different rows of A and then the columns of B, as (probes, vectors, DEPTH).

    A fault acts only on some operands. So each vector has its own scale, spread of magnitudes and
    share of zeros. With every second row, the terms cancel in pairs. The result is then near zero,
    and rounding it to 16 bits cannot hide an error in the low bits of the sum.
    """
    shape = 3, _DRAWN_AT_ONCE, _ROWS + _COLUMNS, DEPTH + 1
    draws = uniform(seed, purpose, math.prod(shape)).reshape(shape)
    (scale, spread, zeros), (sign, size, presence) = draws[..., :1], draws[..., 1:]
    lowest, highest = (-4, 4) if dtype == torch.float16 else (-16, 8)  # No sum may overflow.
    exponents = lowest + (highest - lowest) * scale
    exponents = exponents - size * _SPREADS[(spread * len(_SPREADS)).astype(np.intp)]
    values: NDArray[np.float64] = np.copysign(np.exp2(exponents), sign - 0.5)
    values[presence < _ZERO_SHARES[(zeros * len(_ZERO_SHARES)).astype(np.intp)]] = 0
    cancelling, columns = values[:, :_ROWS:2], values[:, _ROWS:]
    cancelling[..., _HALF:] = -cancelling[..., _ORDER] / _FACTORS
    columns[..., _HALF:] = columns[..., _ORDER] * _FACTORS
    # Some devices flush subnormal operands, and some round FP32 operands to TF32 or BF16. Neither
    # changes these values.
    values[np.abs(values) < torch.finfo(dtype).tiny] = 0
    bits = 11 if dtype == torch.float16 else 8
    fractions, powers = np.frexp(values)
    np.ldexp(np.rint(fractions * 2**bits), powers - bits, out=values)
    return values


class _Problem(NamedTuple):
    """One probe's operands and right answers. Along the last axis, each holds whole periods."""

    a_transposed: Tensor  # (DEPTH, _ROWS)
    b: Tensor  # (DEPTH, COLUMN_PERIOD)
    bounds: Tensor  # (2, _ROWS, COLUMN_PERIOD): the right answers, and their tolerances


@functools.lru_cache(maxsize=8)
def _problems(dtype: torch.dtype, device: torch.device, seed: int, purpose: str) -> list[_Problem]:
    """Draw and solve several probes at once, which takes a fraction of the time for each."""
    rounding, vectors = _rounding(dtype), _draw_vectors(dtype, seed, purpose)
    rows, columns = vectors[:, :_ROWS], vectors[:, _ROWS:]
    answers = np.einsum("pik,pjk->pij", rows, columns)
    sizes = np.einsum("pik,pjk->pij", np.abs(rows), np.abs(columns))
    # One more step is allowed, for rounding the answers to the accumulator's type.
    tolerances = (DEPTH + 1) * (rounding.per_step * sizes + rounding.underflow)
    tolerances += rounding.of_result * np.abs(answers)

    def sent(values: NDArray[np.float64], kind: torch.dtype, repeats: int) -> Tensor:
        return sent_to(device, torch.from_numpy(values).to(kind).contiguous().tile(repeats))

    repeats = COLUMN_PERIOD // _COLUMNS
    a_transposed, b = sent(rows.mT, dtype, 1), sent(columns.mT, dtype, repeats)
    bounds = sent(np.stack([answers, tolerances], 1), rounding.accumulator, repeats)
    return list(map(_Problem, a_transposed, b, bounds))


@functools.cache
def _rounding(dtype: torch.dtype) -> Rounding:
    """Return the probe's bound on rounding, which is the same on every device."""
    accumulator = torch.float64 if dtype == torch.float64 else torch.float32
    limits = torch.finfo(dtype)
    return Rounding(
        accumulator=accumulator,
        per_step=torch.finfo(accumulator).eps,
        once=0.0,
        of_result=limits.eps,
        underflow=limits.tiny,
        overflow_limit=limits.max / 2,
    )


def _repeated(periods: Tensor, length: int) -> Tensor:
    """Repeat a tensor along its last axis, and cut it off at this length."""
    count = math.ceil(length / periods.shape[-1])
    return periods.tile(count)[..., :length] if count > 1 else periods[..., :length]


class ResultMemory(threading.local):
    """Memory for a thread's probes on the CPU, where fresh pages cost more than the matmul."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, device="cpu")

    def empty(self, height: int, width: int, like: Tensor) -> Tensor:
        """Return an uninitialised matrix. On the CPU, it takes the place of the previous one."""
        if not like.is_cpu:
            return like.new_empty(height, width)
        if self._memory.dtype != like.dtype or len(self._memory) < height * width:
            with torch.inference_mode(False):  # The next probe may be outside inference mode.
                self._memory = torch.empty(height * width, dtype=like.dtype, device="cpu")
        return self._memory[: height * width].view(height, width)


def probe(
    dtype: torch.dtype,
    device: torch.device,
    shape: Shape,
    seed: int,
    number: tuple[int, int],
    memory: ResultMemory,
) -> Outcome:
    """Run one matmul with a known answer, and compare every output with that answer.

    Args:
        dtype: The type in which to multiply.
        device: The device to test.
        shape: The least size of the output.
        seed: Draws the operands, together with `number`.
        number: The probe's round, and its index within that round.
        memory: Holds the result, until the next probe.
    """
    block, position = divmod(number[0], _DRAWN_AT_ONCE)
    problem = _problems(dtype, device, seed, f"probe {number[1]} of block {block}")[position]
    height, width = shape[0] + -shape[0] % _ROWS, shape[1]
    a, b = _repeated(problem.a_transposed, height).T, _repeated(problem.b, width)
    if not a.is_cpu:
        # A tensor core wants the aligned rows of a linear layer. On a CPU that has no hardware for
        # 16-bit matmuls, that layout would be seven times as slow.
        a, b = a.contiguous(), b.T.contiguous().T
    with full_precision_sums(device):
        result = torch.mm(a, b, out=memory.empty(height, width, a))
    # The worst of the outputs that should be equal is the least or the greatest. Both keep a NaN.
    repeats = result.view(-1, _ROWS, width)
    least, greatest = repeats.amin(0), repeats.amax(0)
    if width % COLUMN_PERIOD == 0:
        least = least.view(_ROWS, -1, COLUMN_PERIOD).amin(1)
        greatest = greatest.view(_ROWS, -1, COLUMN_PERIOD).amax(1)
    answers, tolerances = _repeated(problem.bounds, least.shape[1])
    errors = torch.maximum(greatest - answers, answers - least)
    score = errors.div_(tolerances).max().nan_to_num(torch.inf, torch.inf)
    return Outcome(score, [Product(a, b, None, result, _rounding(dtype), (1, height, width))])
