"""Computes the errors that a fault causes in whole dot products, for `profile="chain"`.

A *chain* is the run of multiply-adds that makes one dot product. This module runs many chains on
the faulty unit's gates. Their operands are random, but have the length and the scales (the RMS) of
the matmul that is being corrupted. `corruption.py` then adds those errors to elements of the real
tensor. Results are cached, so a training run soon stops simulating.

A marginal fault's chains are run with its duty. Where that would leave too few of them wrong, they
are run with a higher one, at which a wrong chain still has mostly a single error, and the share of
wrong chains is scaled down. A transient fault gets a chain of its own for each strike.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.chip import Chip, Place
from stuckat.core.seeds import normal, stream_key, uniform, uniform_list
from stuckat.gates.exact.acting import Acting, Duty, Once
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Indices
from stuckat.gates.netlist.faults import fault_of
from stuckat.injector.exact.faulty_chip import count_operations, multiplied
from stuckat.injector.exact.results import Results
from stuckat.injector.hardware import unit_of
from stuckat.injector.replay.strikes import strike_tile
from stuckat.injector.rounding import rms_of
from stuckat.intercept.matmuls import Matmul, MatmulOutput, operands_of
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import UnitRecord

MAX_LENGTH = 8192  # the longest simulated chain; for a longer one, these errors are scaled up

# The simulated matmul has 32 x 32 tiles, each as large as the unit's grid of multiply-adds. So each
# position of the grid computes 1,024 chains.
_TILES_PER_SIDE = 32
# Real tensors have heavier tails than a Gaussian, and some zeros. So each element and each row is
# multiplied by a log-normal factor, whose logarithm has this standard deviation.
_ELEMENT_SIGMA, _ROW_SIGMA = 0.65, 0.35
_SHARE_OF_ZEROS = 0.02
_SCALES_PER_BINADE = 2  # the number of simulated scales for each factor of two
# A lower duty is extrapolated from one at which at most this share of the chains is wrong. Errors
# in neighbouring operations interact, so that duty is at most _DUTY_STEP, and falls by that factor.
_MOST_WRONG, _DUTY_STEP = 1 / 4, 1 / 4
# For a marginal fault, the chains are run again with other draws until this many were wrong.
_ENOUGH_WRONG, _MOST_RUNS = 256, 8
_MOST_STRIKES = 256  # A transient fault's list of errors, for matched mode, comes from this many.


class MatmulStats(NamedTuple):
    """What a fault's errors in a matmul depend on.

    Attributes:
        length: The number of products in each output, which is normally the inner dimension.
        a_rms: The root mean square of the left operand.
        b_rms: The same for the right operand.
    """

    length: int
    a_rms: float
    b_rms: float


def measure_matmul(matmul: Matmul) -> MatmulStats:
    """Measure the length and the scales of a matmul, including any FP8 scale factors."""
    a_rms, b_rms = rms_of(matmul.a.source), rms_of(matmul.b.source)
    if scales := matmul.out.scales:
        a_rms, b_rms = a_rms * rms_of(scales[0]), b_rms * rms_of(scales[1])
    # This exceeds the inner dimension where a convolution adds overlapping outputs together.
    length = max(matmul.macs // matmul.out.tensor.numel(), 1)
    return MatmulStats(length, a_rms, b_rms)


def guess_matmul_stats(tensor: Tensor) -> MatmulStats:
    """Invent a matmul that could have produced a tensor, such as a norm's output.

    Its inner dimension is the length of the tensor's rows, and both operands have the same scale.
    """
    length = tensor.shape[-1] if tensor.dim() else 1
    rms = math.sqrt(rms_of(tensor) / math.sqrt(length))
    return MatmulStats(length, rms, rms)


class ChainFault(NamedTuple):
    """What is needed to simulate a fault's chains. It also serves as a key for the cache.

    Attributes:
        record: The unit.
        identifier: The fault's ID.
        shape: The rows and the columns of the unit's grid that the fault reaches.
        duty: The chance that the fault acts in an operation.
    """

    record: UnitRecord
    identifier: str
    shape: tuple[Span, Span]
    duty: float

    @classmethod
    def of(cls, signature: Signature, duty: float) -> "ChainFault":
        """Build one from a signature, and compile the unit now, so that no step has to wait."""
        unit_of(record_of(signature), signature.id)
        return cls(record_of(signature), signature.id, spans_of(signature), duty)

    @property
    def unit(self) -> MultiplyAddUnit:
        """The faulty unit."""
        unit = unit_of(self.record, self.identifier)
        assert not isinstance(unit, Storage)
        return unit

    @property
    def place(self) -> Place:
        """The fault's place on a chip that is just the faulty unit."""
        return 0, self.shape[0].start, self.shape[1].start


class ChainErrors(NamedTuple):
    """A fault's errors in the simulated dot products.

    Attributes:
        errors: Faulty minus fault-free, for each dot product that came out wrong.
        wrong_share: The share of the dot products that came out wrong.
        factor: Multiplying the errors by this takes them from the simulated scale to the real one.
    """

    errors: NDArray[np.float64]
    wrong_share: float
    factor: float = 1.0


@functools.lru_cache(maxsize=16)
def _random_operand(side: str, rows: int, length: int) -> Tensor:
    """Draw (rows, length) heavy-tailed values whose RMS is 1. `side` is "a" or "b"."""
    count = rows * length
    log_factors = _ELEMENT_SIGMA * normal(0, f"{side} elements", count).reshape(rows, -1)
    log_factors += _ROW_SIGMA * normal(0, f"{side} lines", rows)[:, np.newaxis]
    values = normal(0, side, count) * np.exp(log_factors.ravel())
    values[uniform(0, f"{side} zeros", count) < _SHARE_OF_ZEROS] = 0
    values /= np.sqrt(np.mean(values**2))
    return torch.from_numpy(values.astype(np.float32).reshape(rows, length))


def _random_operands(fault: ChainFault, length: int) -> tuple[Tensor, Tensor]:
    height, width = fault.record.netlist.grid
    return (
        _random_operand("a", _TILES_PER_SIDE * height, length),
        _random_operand("b", _TILES_PER_SIDE * width, length),
    )


def _multiply(fault: ChainFault, chip: Chip, a: Tensor, b: Tensor, acting: Acting) -> Results:
    """Multiply `a` by `b.T` on a chip that is just the faulty unit."""
    # `multiplied` reads only the operands, so the output is left empty.
    matmul = Matmul(*operands_of(a, b.T), MatmulOutput(tensor=a.new_empty(0)))
    results = multiplied(fault.unit, matmul, chip, fault.place, acting=acting)
    assert results is not None
    return results


def _run_chains(fault: ChainFault, a: Tensor, b: Tensor, acting: Acting) -> NDArray[np.float64]:
    """Return the error, which may be 0, of each dot product within the fault's shape."""
    (height, width), (row_span, column_span) = fault.record.netlist.grid, fault.shape
    results = _multiply(fault, Chip(1, height, width), a, b, acting)
    _, row, column = results.elements
    in_shape = row_span.cover(height)[row % height] & column_span.cover(width)[column % width]
    errors: NDArray[np.float64] = results.errors()[in_shape & np.isfinite(results.sums[1])]
    return errors


def _collected(errors: NDArray[np.float64]) -> ChainErrors:
    return ChainErrors(errors[errors != 0], np.count_nonzero(errors) / max(len(errors), 1))


def _with_more_chances(wrong_share: float, factor: float) -> float:
    """Give the share of wrong chains if each has `factor` times as many chances to go wrong."""
    return -math.expm1(factor * math.log1p(-wrong_share)) if wrong_share < 1 else 1.0


def _marginal_chains(fault: ChainFault, a: Tensor, b: Tensor) -> ChainErrors:
    def run(duty: float, number: int) -> NDArray[np.float64]:
        return _run_chains(fault, a, b, Duty(duty, stream_key(number, "chains")))

    duty = max(_DUTY_STEP, fault.duty)
    errors = run(duty, 0)
    while duty > fault.duty and np.count_nonzero(errors) > _MOST_WRONG * len(errors):
        duty = max(duty * _DUTY_STEP, fault.duty)
        errors = run(duty, 0)
    for number in range(1, _MOST_RUNS):
        if np.count_nonzero(errors) < _ENOUGH_WRONG:
            errors = np.append(errors, run(duty, number))
    errors, wrong_share, _ = _collected(errors)
    return ChainErrors(errors, _with_more_chances(wrong_share, fault.duty / duty))


def _strike(
    fault: ChainFault, stats: MatmulStats, seed: int, purpose: str
) -> tuple[Indices, NDArray[np.float64]]:
    """Strike a drawn operation of a random tile.

    Returns:
        The (2, count) cells of the tile that the fault can reach, and the error of each.
    """
    (height, width), (a, b) = strike_tile(fault.record), _random_operands(fault, stats.length)
    rows = height if height * width == 1 else 2 * height  # An array may carry a total onward.
    down, across, when = uniform_list(seed, f"{purpose} chain", 3)
    top, left = int(down * (len(a) - rows + 1)), int(across * (len(b) - width + 1))
    a, b = a[top : top + rows] * stats.a_rms, b[left : left + width] * stats.b_rms
    chip = Chip(1, height, width)
    operations = count_operations(fault.unit, chip, fault.place, (1, rows, width, stats.length))
    results = _multiply(fault, chip, a, b, Once(int(when * operations)))
    is_finite = np.isfinite(results.sums[1])
    cells = results.elements[1:, is_finite] % np.array([[height], [width]])
    return cells, results.errors()[is_finite]


@functools.lru_cache(maxsize=4096)
def _simulate_chains(fault: ChainFault, stats: MatmulStats) -> ChainErrors:
    """Run a random matmul on a chip that is just the faulty unit, and collect the errors."""
    if not fault_of(fault.identifier).model.is_permanent:
        strikes = [_strike(fault, stats, number, "list")[1] for number in range(_MOST_STRIKES)]
        return _collected(np.concatenate(strikes))
    a, b = _random_operands(fault, stats.length)
    a, b = a * stats.a_rms, b * stats.b_rms
    if fault.duty < 1:
        return _marginal_chains(fault, a, b)
    return _collected(_run_chains(fault, a, b, None))


def _nearest_scale(rms: float) -> float:
    """Round an RMS to the nearest of the scales that are simulated. Zero stays zero."""
    steps = round(_SCALES_PER_BINADE * math.log2(min(max(rms, 2.0**-120), 2.0**120)))
    return float(2.0 ** (steps / _SCALES_PER_BINADE)) if rms else 0.0


def _nearest_length(length: int) -> int:
    """Round a length to three significant bits, and to at most `MAX_LENGTH`."""
    step = 1 << max(length.bit_length() - 3, 0)
    return min(max(round(length / step) * step, 1), MAX_LENGTH)


def strike_errors(
    fault: ChainFault, stats: MatmulStats, seed: int, purpose: str
) -> tuple[Indices, ChainErrors]:
    """Simulate one strike of a transient fault, in dot products like those that `stats` describes.

    Returns:
        The (2, count) cells of `strike_tile` that came out wrong, and the error of each.
    """
    length = _nearest_length(stats.length)
    cells, errors = _strike(fault, stats._replace(length=length), seed, purpose)
    return cells[:, errors != 0], _collected(errors)


def chain_errors(fault: ChainFault, stats: MatmulStats) -> ChainErrors:
    """Return a fault's errors in dot products like those that `stats` describes.

    The length is rounded to three significant bits and the scales to powers of sqrt(2), so that few
    cases need simulating. The result's `factor` makes up for that rounding.
    """
    length = _nearest_length(stats.length)
    a_rms, b_rms = _nearest_scale(stats.a_rms), _nearest_scale(stats.b_rms)
    errors, wrong_share, _ = _simulate_chains(fault, MatmulStats(length, a_rms, b_rms))
    if fault.duty < 1:
        wrong_share = _with_more_chances(wrong_share, stats.length / length)
    scale_ratio = stats.a_rms * stats.b_rms / (a_rms * b_rms) if a_rms and b_rms else 1.0
    return ChainErrors(errors, wrong_share, scale_ratio * math.sqrt(stats.length / length))
