"""The "chain" profile: a fault's errors in whole dot products like those of the corrupted matmul.

They come from the stored netlist, on random operands of that matmul's length and scales.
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
from stuckat.intercept.matmuls import Matmul, Output, operands_of
from stuckat.signatures_db.shape import Span, spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import UnitRecord

MAX_LENGTH = 8192

_TILES = 32  # down and across: 1,024 dot products for each element that the fault reaches
# Real tensors have heavier tails than a Gaussian, and some zeros. These deviations are of the
# logarithm of a factor on each element, and of one on each line.
_ELEMENT_SPREAD, _LINE_SPREAD, _ZEROS = 0.65, 0.35, 0.02
_SCALES_IN_A_BINADE = 2


class Product(NamedTuple):
    """What a matmul's errors depend on: its inner dimension, and its operands' RMS."""

    length: int
    a: float
    b: float


def product_of(matmul: Matmul) -> Product:
    """Measure a matmul. A convolution's overlapping outputs each add up several products."""
    a, b = rms_of(matmul.a.source), rms_of(matmul.b.source)
    if scales := matmul.out.scales:
        a, b = a * rms_of(scales[0]), b * rms_of(scales[1])
    return Product(max(matmul.macs // matmul.out.tensor.numel(), 1), a, b)


def guessed_product(tensor: Tensor) -> Product:
    """Take a tensor that no matmul gave for the product of two operands of one scale, with an
    inner dimension as long as its rows."""
    length = tensor.shape[-1] if tensor.dim() else 1
    scale = math.sqrt(rms_of(tensor) / math.sqrt(length))
    return Product(length, scale, scale)


class Source(NamedTuple):
    """What chains need of a signature."""

    record: UnitRecord
    identifier: str
    shape: tuple[Span, Span]

    @classmethod
    def of(cls, signature: Signature) -> "Source":
        """Compile its unit too, so that no step pays for that."""
        unit_of(record_of(signature), signature.id)
        return cls(record_of(signature), signature.id, spans_of(signature))


class ChainErrors(NamedTuple):
    errors: NDArray[np.float64]  # of the dot products that came out wrong
    share: float  # of all
    factor: float = 1.0  # for the errors


@functools.lru_cache(maxsize=16)
def _operand(side: str, lines: int, length: int) -> Tensor:
    """Give (lines, length) values whose RMS is 1."""
    count = lines * length
    spread = _ELEMENT_SPREAD * normal(0, f"{side} elements", count).reshape(lines, -1)
    spread += _LINE_SPREAD * normal(0, f"{side} lines", lines)[:, np.newaxis]
    values = normal(0, side, count) * np.exp(spread.ravel())
    values[uniform(0, f"{side} zeros", count) < _ZEROS] = 0
    values /= np.sqrt(np.mean(values**2))
    return torch.from_numpy(values.astype(np.float32).reshape(lines, length))


@functools.lru_cache(maxsize=4096)
def _simulated(source: Source, product: Product) -> ChainErrors:
    record, identifier, shape = source
    unit, grid, (rows, columns) = unit_of(record, identifier), record.netlist.grid, shape
    assert not isinstance(unit, Storage)
    a = _operand("a", _TILES * grid[0], product.length) * product.a
    b = _operand("b", _TILES * grid[1], product.length) * product.b
    matmul = Matmul(*operands_of(a, b.T), Output(tensor=a.new_empty(0)))  # nothing is written
    results = multiplied(unit, matmul, Chip(1, *grid), (0, rows.start, columns.start))
    assert results is not None
    _, down, across = results.elements
    within = rows.cover(grid[0])[down % grid[0]] & columns.cover(grid[1])[across % grid[1]]
    errors = results.errors()[within & np.isfinite(results.sums[1])]
    return ChainErrors(errors[errors != 0], np.count_nonzero(errors) / max(len(errors), 1))


def _nearest_scale(rms: float) -> float:
    steps = round(_SCALES_IN_A_BINADE * math.log2(min(max(rms, 2.0**-120), 2.0**120)))
    return rms and float(2.0 ** (steps / _SCALES_IN_A_BINADE))


def chain_errors(source: Source, product: Product) -> ChainErrors:
    """Simulate the nearest of a grid of products, so that a run soon has all that it needs."""
    step = 1 << max(product.length.bit_length() - 3, 0)
    length = min(max(round(product.length / step) * step, 1), MAX_LENGTH)
    a, b = _nearest_scale(product.a), _nearest_scale(product.b)
    errors, share, _ = _simulated(source, Product(length, a, b))
    ratio = product.a * product.b / (a * b) if a and b else 1.0
    return ChainErrors(errors, share, ratio * math.sqrt(product.length / length))
