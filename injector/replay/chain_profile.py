"""Computes the errors that a fault causes in whole dot products, for `profile="chain"`.

A *chain* is the run of multiply-adds that makes one dot product. This module runs many chains on
the faulty unit's gates. Their operands are random, but have the length and the scales (the RMS) of
the matmul that is being corrupted. `corruption.py` then adds those errors to elements of the real
tensor. Results are cached, so a training run soon stops simulating.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.chip import Chip
from stuckat.core.seeds import normal, uniform
from stuckat.gates.exact.storage import Storage
from stuckat.injector.exact.faulty_chip import multiplied
from stuckat.injector.hardware import unit_of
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
    """

    record: UnitRecord
    identifier: str
    shape: tuple[Span, Span]

    @classmethod
    def of(cls, signature: Signature) -> "ChainFault":
        """Build one from a signature, and compile the unit now, so that no step has to wait."""
        unit_of(record_of(signature), signature.id)
        return cls(record_of(signature), signature.id, spans_of(signature))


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


@functools.lru_cache(maxsize=4096)
def _simulate_chains(fault: ChainFault, stats: MatmulStats) -> ChainErrors:
    """Run a random matmul on a chip that is just the faulty unit, and collect the errors."""
    unit = unit_of(fault.record, fault.identifier)
    assert not isinstance(unit, Storage)
    height, width = fault.record.netlist.grid
    row_span, column_span = fault.shape
    a = _random_operand("a", _TILES_PER_SIDE * height, stats.length) * stats.a_rms
    b = _random_operand("b", _TILES_PER_SIDE * width, stats.length) * stats.b_rms
    # `multiplied` reads only the operands, so the output is left empty.
    matmul = Matmul(*operands_of(a, b.T), MatmulOutput(tensor=a.new_empty(0)))
    place = (0, row_span.start, column_span.start)
    results = multiplied(unit, matmul, Chip(1, height, width), place)
    assert results is not None
    _, row, column = results.elements
    in_shape = row_span.cover(height)[row % height] & column_span.cover(width)[column % width]
    errors = results.errors()[in_shape & np.isfinite(results.sums[1])]
    return ChainErrors(errors[errors != 0], np.count_nonzero(errors) / max(len(errors), 1))


def _nearest_scale(rms: float) -> float:
    """Round an RMS to the nearest of the scales that are simulated. Zero stays zero."""
    steps = round(_SCALES_PER_BINADE * math.log2(min(max(rms, 2.0**-120), 2.0**120)))
    return float(2.0 ** (steps / _SCALES_PER_BINADE)) if rms else 0.0


def chain_errors(fault: ChainFault, stats: MatmulStats) -> ChainErrors:
    """Return a fault's errors in dot products like those that `stats` describes.

    The length is rounded to three significant bits and the scales to powers of sqrt(2), so that few
    cases need simulating. The result's `factor` makes up for that rounding.
    """
    step = 1 << max(stats.length.bit_length() - 3, 0)
    length = min(max(round(stats.length / step) * step, 1), MAX_LENGTH)
    a_rms, b_rms = _nearest_scale(stats.a_rms), _nearest_scale(stats.b_rms)
    errors, wrong_share, _ = _simulate_chains(fault, MatmulStats(length, a_rms, b_rms))
    scale_ratio = stats.a_rms * stats.b_rms / (a_rms * b_rms) if a_rms and b_rms else 1.0
    return ChainErrors(errors, wrong_share, scale_ratio * math.sqrt(stats.length / length))
