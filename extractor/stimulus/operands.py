"""Matmul operands, recorded or random, scaled and rounded as a unit's format would hold them."""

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

_BATCH = 64  # tiles
_FP16_GRADIENT_RMS = 2.0**-8  # a tensor below this is taken for a gradient
_FP16_SCALED_RMS, _FP16_SCALED_LARGEST = 0.25, 2.0**12


@dataclass(frozen=True, slots=True, kw_only=True)
class Operands:
    """A batch of tiles, after scaling."""

    a: Floats  # (tiles, TILE, DEPTH): rows of A
    b: Floats  # (tiles, TILE, DEPTH): columns of B
    c: Floats  # (tiles, TILE, TILE): the sums before the first place
    length: NDArray[np.int64]  # (tiles,): how many places are real
    turn: int  # how many times these tiles have been used before


def batches_of(tiles: Tiles) -> Iterator[Tiles]:
    for start in range(0, len(tiles), _BATCH):
        fields = (field.name for field in dataclasses.fields(tiles))
        yield Tiles(**{name: getattr(tiles, name)[start : start + _BATCH] for name in fields})


def gaussian_tiles(seed: int, side: int) -> Iterator[Tiles]:
    """Endless tiles of normal operands, `side` rows by `side` columns, from dot products of 768.

    Each operand's deviation is log-uniform from 1/64 (weights) to 2 (activations).
    """
    size = _BATCH * (TILE // side) ** 2
    for batch in itertools.count():

        def draw(name: str, *shape: int, batch: int = batch) -> Floats:
            count = size * int(np.prod(shape))
            return normal(seed, name, count, batch * count).reshape(size, *shape)

        spread = uniform(seed, "scales", 3 * size, 3 * size * batch).reshape(3, size, 1, 1)
        a_rms, b_rms = 2.0 ** (7 * spread[:2] - 6)
        earlier = np.floor(spread[2] * 768 / DEPTH) * DEPTH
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
    """Give the power of two by which training in a format would multiply each tensor."""
    rms, largest = (np.where(each > 0, each, 1.0) for each in (rms, largest))
    if operand.name == "fp16":  # as loss scaling lifts gradients out of the subnormals
        lifted = np.minimum(_FP16_SCALED_RMS / rms, _FP16_SCALED_LARGEST / largest)
        wanted = np.where(rms < _FP16_GRADIENT_RMS, lifted, 1.0)
    elif operand.width > 8:
        wanted = np.ones_like(rms)
    elif accumulator.width > 8:  # per-tensor scaling fills the range
        wanted = operand.largest / largest
    else:  # the sums must fit in eight bits too
        wanted = FP8_SUM_RMS / rms
    powers: Floats = np.ldexp(1.0, np.frexp(wanted)[1] - 1)
    return powers.reshape(-1, 1, 1)


def scaled(tiles: Tiles, operand: Format, accumulator: Format, turn: int) -> Operands:
    a_scale = _scale(tiles.a_rms, tiles.a_max, operand, accumulator)
    b_scale = _scale(tiles.b_rms, tiles.b_max, operand, accumulator)
    return Operands(
        a=tiles.a * a_scale,
        b=tiles.b.swapaxes(1, 2) * b_scale,
        c=tiles.c * a_scale * b_scale,
        length=tiles.length,
        turn=turn,
    )
