"""Tiles of matmul operands, recorded or random, scaled to suit a unit's number format.

A *tile* is a few rows of A and columns of B over a stretch of the inner dimension `k`, along with
the sums that come before that stretch (see `core/trace.py`). Training in a narrow format scales its
tensors into that format's range, and `scaled` does the same. `workloads.py` then turns the scaled
tiles into values for a unit's ports.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.core.formats import FP8_SUM_RMS, Format
from stuckat.core.seeds import normal, uniform
from stuckat.core.trace import DEPTH, TILE, Tiles

Floats = NDArray[np.float64]

_BATCH = 64  # the tiles in a batch
_FP16_GRADIENT_RMS = 2.0**-8  # a tensor with a smaller RMS is assumed to be a gradient
# A gradient is scaled up until its RMS or its largest magnitude nears these limits.
_FP16_SCALED_RMS, _FP16_SCALED_LARGEST = 0.25, 2.0**12


@dataclass(frozen=True, slots=True, kw_only=True)
class Operands:
    """A batch of tiles, after scaling."""

    a: Floats  # (tiles, TILE, DEPTH): rows of A
    b: Floats  # (tiles, TILE, DEPTH): columns of B
    c: Floats  # (tiles, TILE, TILE): the sums of all products that come before the tile
    length: NDArray[np.int64]  # (tiles,): how much of DEPTH holds operands and not padding
    turn: int  # how many times these tiles have been used before


def batches_of(tiles: Tiles) -> Iterator[Tiles]:
    """Split recorded tiles into batches, in order."""
    for start in range(0, len(tiles), _BATCH):
        fields = (field.name for field in dataclasses.fields(tiles))
        yield Tiles(**{name: getattr(tiles, name)[start : start + _BATCH] for name in fields})


def gaussian_tiles(seed: int, side: int) -> Iterator[Tiles]:
    """Yield endless batches of tiles with Gaussian operands, `side` rows by `side` columns.

    Each tile is a random stretch of a dot product of length 768. Each operand's standard deviation
    is log-uniform, from 1/64 (typical of weights) to 2 (typical of activations).
    """
    size = _BATCH * (TILE // side) ** 2
    for batch in itertools.count():

        def draw(name: str, *shape: int, batch: int = batch) -> Floats:
            count = size * int(np.prod(shape))
            return normal(seed, name, count, batch * count).reshape(size, *shape)

        spread = uniform(seed, "scales", 3 * size, 3 * size * batch).reshape(3, size, 1, 1)
        a_rms, b_rms = 2.0 ** (7 * spread[:2] - 6)
        earlier = np.floor(spread[2] * 768 / DEPTH) * DEPTH  # the products before the tile
        yield Tiles(
            a=(draw("a", side, DEPTH) * a_rms).astype(np.float32),
            b=(draw("b", DEPTH, side) * b_rms).astype(np.float32),
            c=(draw("c", side, side) * a_rms * b_rms * np.sqrt(earlier) + 0.0).astype(np.float32),
            length=np.full(size, DEPTH),
            a_rms=a_rms.ravel(),
            b_rms=b_rms.ravel(),
            a_max=5 * a_rms.ravel(),
            b_max=5 * b_rms.ravel(),
        )


def _scale(rms: Floats, largest: Floats, operand: Format, accumulator: Format) -> Floats:
    """For each tile, return the power of two by which training would scale its whole tensor."""
    rms, largest = (np.where(size > 0, size, 1.0) for size in (rms, largest))
    if operand.name == "fp16":  # Loss scaling lifts gradients out of the subnormal range.
        lifted = np.minimum(_FP16_SCALED_RMS / rms, _FP16_SCALED_LARGEST / largest)
        wanted = np.where(rms < _FP16_GRADIENT_RMS, lifted, 1.0)
    elif operand.width > 8:
        wanted = np.ones_like(rms)
    elif accumulator.width > 8:  # Per-tensor scaling fills FP8's range.
        wanted = operand.largest / largest
    else:  # The sums must fit in FP8 too.
        wanted = FP8_SUM_RMS / rms
    powers: Floats = np.ldexp(1.0, np.frexp(wanted)[1] - 1)
    return powers.reshape(-1, 1, 1)


def scaled(tiles: Tiles, operand: Format, accumulator: Format, turn: int) -> Operands:
    """Scale a batch of tiles as training would. Nothing is rounded yet.

    Args:
        tiles: The batch.
        operand: The format of the unit's operands.
        accumulator: The format of its sums.
        turn: How many times these tiles have been used before.
    """
    a_scale = _scale(tiles.a_rms, tiles.a_max, operand, accumulator)
    b_scale = _scale(tiles.b_rms, tiles.b_max, operand, accumulator)
    return Operands(
        a=tiles.a * a_scale,
        b=tiles.b.swapaxes(1, 2) * b_scale,
        c=tiles.c * a_scale * b_scale,
        length=tiles.length,
        turn=turn,
    )
