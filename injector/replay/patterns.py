"""Drawing where a fault corrupts a matrix, and with which errors."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.dtypes import DTYPES
from stuckat.core.errors import OptionError
from stuckat.core.seeds import few_uniform, random_words, uniform
from stuckat.gates.simulate.bits import Words
from stuckat.injector.baselines import BitFlip
from stuckat.injector.replay.chain_profile import ChainErrors, Product, Source, chain_errors
from stuckat.injector.site import FaultSite
from stuckat.signatures_db.masks import errors_of
from stuckat.signatures_db.shape import spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES

TILE_SIDE = 16
_HALF = np.uint64(2**32 - 1)
_LEAST_CHANCE = 1e-15  # below this, a sum of gaps could overflow

Indices = NDArray[np.int64]
_remembered_errors = functools.lru_cache(maxsize=32)(errors_of)


@dataclass(frozen=True, slots=True, kw_only=True)
class Places:
    corner: tuple[int, int] | None  # of the tile, if there is only one
    elements: Indices  # row * columns + column
    picks: Words  # 32 random bits for each, which choose its error


@dataclass(frozen=True, slots=True)
class Flips:
    masks: Words  # to choose among
    one_way: tuple[int, int]  # the bits that only rise, and that only fall


def _packed(flips: Flips, width: int) -> Flips:
    """Cut a stored word's flips into those of the narrower values that lie side by side in it."""
    shifts, ones = np.arange(0, 64, width, dtype=np.uint64), np.uint64(2**width - 1)
    parts, seen = flips.masks[:, np.newaxis] >> shifts & ones, np.bitwise_or.reduce(flips.masks)

    def folded(bits: np.uint64) -> int:
        return int(np.bitwise_or.reduce(bits >> shifts & ones))

    rise, fall = (folded(seen) & ~folded(seen & ~np.uint64(each)) for each in flips.one_way)
    return Flips(parts[parts != 0], (rise, fall))


def picks_for(seed: int, purpose: str, count: int) -> Words:
    return random_words(seed, purpose, count) & _HALF


def _each_with_chance(count: int, chance: float, seed: int, purpose: str) -> tuple[Indices, Words]:
    """Choose indices below `count` by drawing the gaps between them, so that few cost little.

    A random word's upper half gives a gap, and its lower half is returned.
    """
    if chance < _LEAST_CHANCE or chance == 1:
        count *= chance == 1
        return np.arange(count), picks_for(seed, purpose, count)
    expected = count * chance
    draws = int(expected + 4 * expected**0.5) + 8
    while True:
        words = random_words(seed, purpose, draws)
        gaps = np.log(((words >> np.uint64(32)) + 0.5) / 2**32) / math.log1p(-chance)
        chosen = (gaps.astype(np.int64) + 1).cumsum() - 1
        if (end := int(chosen.searchsorted(count))) < draws:
            return chosen[:end], words[:end] & _HALF
        draws *= 2


def chosen_by(picks: Words, choices: NDArray[Any]) -> NDArray[Any]:
    chosen: NDArray[Any] = choices[
        (picks * np.uint64(len(choices)) >> np.uint64(32)).view(np.int64)
    ]
    return chosen


def _cover(signature: Signature) -> NDArray[np.bool_]:
    """Mark the elements of a tile that a signature's shape covers."""
    info = record_of(signature).info
    grid = info["grid_rows"], info["grid_columns"]
    height, width = (max(TILE_SIDE, size) for size in grid)
    rows, columns = spans_of(signature)
    if grid[0] == 1:  # its lanes compute the tile's elements one after another
        return np.tile(np.resize(columns.cover(grid[1]), width), (height, 1))
    return np.outer(rows.cover(height), columns.cover(width))


class Pattern:
    """A fault site's errors, ready to be drawn from."""

    def __init__(self, site: FaultSite) -> None:
        fault = site.fault
        assert isinstance(fault, Signature | BitFlip)
        self._fault, self._density, self._spread = fault, site.density, site.spread
        self._format: str | None = None  # that of its results; None for any tensor's own
        self._one_way, self._stores = (0, 0), False
        self._by_width: dict[int, Flips] = {}
        self.has_chains = site.profile == "chain"
        cover = np.ones((TILE_SIDE, TILE_SIDE), np.bool_)
        if isinstance(fault, Signature):
            self._format, cover = fault["result_format"], _cover(fault)
            self._stores = record_of(fault).info["family"] in STORAGE_FAMILIES
            if self.has_chains:
                self._source = Source.of(fault)
            else:
                errors = _remembered_errors(fault)
                self._one_way = errors.only_rise, errors.only_fall
                self._density = errors.exposure if site.density is None else site.density
                self._masks = np.repeat(errors.masks, errors.counts)
        self._tile, self._cells = cover.shape, np.nonzero(cover)
        self._anywhere = site.spread == 1 and cover.all()  # then tiles make no difference

    def chain_errors(self, product: Product) -> ChainErrors:
        return chain_errors(self._source, product)

    def _corners(self, rows: int, columns: int, seed: int, purpose: str) -> tuple[Indices, Indices]:
        height, width = self._tile
        if self._spread is None:  # by an element, so that a partial tile is as likely as its size
            down, across = few_uniform(seed, purpose, 2)
            top, left = int(down * rows) // height * height, int(across * columns) // width * width
            return np.array([top]), np.array([left])
        in_a_row = -(-columns // width)
        tiles, _ = _each_with_chance(-(-rows // height) * in_a_row, self._spread, seed, purpose)
        return tiles // in_a_row * height, tiles % in_a_row * width

    def places(
        self, rows: int, columns: int, seed: int, purpose: str, chains: ChainErrors | None = None
    ) -> Places:
        """Choose tiles of a matrix, and the elements in them that the fault reaches."""
        density = self._density
        if chains is not None and (density is None or not chains.share):
            density = chains.share
        if self._anywhere and density is not None:
            chosen, picks = _each_with_chance(rows * columns, density, seed, purpose)
            return Places(corner=None, elements=chosen, picks=picks)
        tops, lefts = self._corners(rows, columns, seed, f"{purpose} tiles")
        corner = (int(tops[0]), int(lefts[0])) if self._spread is None else None
        if density is None:
            sides = np.minimum(self._tile, np.column_stack([rows - tops, columns - lefts]))
            offsets = uniform(seed, f"{purpose} elements", sides.size).reshape(sides.shape) * sides
            down, across = offsets.astype(np.int64).T + np.stack([tops, lefts])
            picks = picks_for(seed, purpose, len(tops))
        else:
            size = len(self._cells[0])
            chosen, picks = _each_with_chance(len(tops) * size, density, seed, purpose)
            tile, cell = np.divmod(chosen, size)
            down, across = tops[tile] + self._cells[0][cell], lefts[tile] + self._cells[1][cell]
        inside = (down < rows) & (across < columns)
        return Places(
            corner=corner, elements=(down * columns + across)[inside], picks=picks[inside]
        )

    def format_for(self, held: str) -> str:
        """Give the format in which a tensor's values are corrupted. Storage knows no format, so it
        holds their own bits, if they fit its word."""
        fits = self._format and DTYPES[held].itemsize <= DTYPES[self._format].itemsize
        return held if self._format is None or (self._stores and fits) else self._format

    def flips(self, width: int) -> Flips:
        if width not in self._by_width:
            self._by_width[width] = self._flips(width)
        return self._by_width[width]

    def _flips(self, width: int) -> Flips:
        if isinstance(self._fault, Signature):
            own, word = Flips(self._masks, self._one_way), DTYPES[str(self._format)].itemsize
            return _packed(own, width) if width < 8 * word else own
        bits = self._fault.bits or range(width)
        if bits[-1] >= width:
            raise OptionError(
                f"{self._fault} names bit {bits[-1]}, and the tensor has {width} bits"
            )
        return Flips(np.uint64(1) << np.array(bits, np.uint64), (0, 0))
