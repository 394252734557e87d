"""Draws which elements of a matrix a fault corrupts in replay, and which error each one gets.

Replay is the mode that copies a fault's errors into tensors. A *tile*, usually 16 x 16, is drawn
first. Elements are then drawn within the signature's *shape*, which is the part of a tile that the
fault can reach, such as one row. Each element also gets a *pick*: 32 random bits that select its
error from the fault's list of errors. That list holds bit masks or, with `profile="chain"`, the
errors of whole simulated dot products (*chains*).

Two of `inject`'s options matter here. `density` is the chance that an element within the shape is
corrupted. `spread` corrupts that share of all tiles, instead of a single one. A `duty` below 1
lowers the default density. This module works on indices alone, and `corruption.py` applies the
result to a tensor.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.dtypes import DTYPES
from stuckat.core.errors import OptionError
from stuckat.core.seeds import random_words, uniform, uniform_list
from stuckat.gates.simulate.bits import Words
from stuckat.injector.baselines import BitFlip
from stuckat.injector.faults import is_transient
from stuckat.injector.replay.chain_profile import (
    ChainErrors,
    ChainFault,
    MatmulStats,
    chain_errors,
    strike_errors,
)
from stuckat.injector.replay.strikes import TILE_SIDE, strike_tile, struck_cells
from stuckat.injector.site import FaultSite
from stuckat.signatures_db.masks import errors_of
from stuckat.signatures_db.shape import spans_of
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES

_LOW_32_BITS = np.uint64(2**32 - 1)
# `_bernoulli_indices` takes a smaller chance as 0, since the gaps that it adds up could overflow.
_MIN_CHANCE = 1e-15

Indices = NDArray[np.int64]
_cached_errors_of = functools.lru_cache(maxsize=32)(errors_of)


@dataclass(frozen=True, slots=True, kw_only=True)
class DrawnElements:
    """The elements of one matrix that a fault corrupts.

    Attributes:
        corner: The top row and left column of the tile. It is None if `spread` was given.
        elements: Each element's position, as row * columns + column.
        picks: For each element, the 32 random bits that select its error.
    """

    corner: tuple[int, int] | None
    elements: Indices
    picks: Words


@dataclass(frozen=True, slots=True)
class Flips:
    """The bit flips that a fault can cause in one value.

    Attributes:
        masks: The XOR masks to draw from. A more frequent mask is listed more often.
        one_way: The bits that flip only from 0 to 1, and those that flip only from 1 to 0.
    """

    masks: Words
    one_way: tuple[int, int]


def _split_word_flips(flips: Flips, width: int) -> Flips:
    """Split the flips of a memory word among the `width`-bit values that are packed into it.

    Several bits of the word map to the same bit of a value. That bit counts as one-way only if all
    of them that ever flip do so in the same one direction.
    """
    shifts, ones = np.arange(0, 64, width, dtype=np.uint64), np.uint64(2**width - 1)
    value_masks = flips.masks[:, np.newaxis] >> shifts & ones
    ever_flipped = np.bitwise_or.reduce(flips.masks)

    def in_any_value(word_bits: np.uint64) -> int:
        return int(np.bitwise_or.reduce(word_bits >> shifts & ones))

    only_rise, only_fall = (
        in_any_value(ever_flipped) & ~in_any_value(ever_flipped & ~np.uint64(one_way_bits))
        for one_way_bits in flips.one_way
    )
    return Flips(value_masks[value_masks != 0], (only_rise, only_fall))


def draw_picks(seed: int, purpose: str, count: int) -> Words:
    """Draw `count` picks, which depend only on `seed` and `purpose`."""
    return random_words(seed, purpose, count) & _LOW_32_BITS


def select_by_picks(picks: Words, choices: NDArray[Any]) -> NDArray[Any]:
    """Return one of the `choices` for each pick. All choices are equally likely."""
    indices = (picks * np.uint64(len(choices))) >> np.uint64(32)
    selected: NDArray[Any] = choices[indices.view(np.int64)]
    return selected


def _bernoulli_indices(count: int, chance: float, seed: int, purpose: str) -> tuple[Indices, Words]:
    """Choose each index below `count` with a given chance, and return those with a pick for each.

    It draws the geometric gaps between chosen indices, so the cost depends on the number chosen and
    not on `count`. The upper half of a random 64-bit number gives a gap, and the lower half a pick.
    """
    if chance < _MIN_CHANCE or chance == 1:
        chosen_count = count if chance == 1 else 0
        return np.arange(chosen_count), draw_picks(seed, purpose, chosen_count)
    expected = count * chance
    draws = int(expected + 4 * expected**0.5) + 8  # nearly always enough to get past `count`
    while True:
        words = random_words(seed, purpose, draws)
        gaps = np.log(((words >> np.uint64(32)) + 0.5) / 2**32) / math.log1p(-chance)
        chosen = (gaps.astype(np.int64) + 1).cumsum() - 1
        if (end := int(chosen.searchsorted(count))) < draws:
            return chosen[:end], words[:end] & _LOW_32_BITS
        draws *= 2


def _shape_mask(signature: Signature) -> NDArray[np.bool_]:
    """Mark the elements of a tile that a signature's shape covers."""
    info = record_of(signature).info
    grid = info["grid_rows"], info["grid_columns"]
    height, width = (max(TILE_SIDE, size) for size in grid)
    rows, columns = spans_of(signature)
    if grid[0] == 1:  # A unit with a single row computes the whole tile, so its shape repeats.
        return np.tile(np.resize(columns.cover(grid[1]), width), (height, 1))
    return np.outer(rows.cover(height), columns.cover(width))


class ErrorPattern:
    """Which elements of a tile a fault can corrupt, how often it does, and with which errors.

    Attributes:
        has_chains: If true, the errors come from `chain_errors`. If false, they come from `flips`.
        is_transient: Its elements come from `draw_strike`, and not from `draw_elements`.
    """

    def __init__(self, site: FaultSite) -> None:
        fault = site.fault
        assert isinstance(fault, Signature | BitFlip)
        self._fault, self._density, self._spread = fault, site.density, site.spread
        self._result_format: str | None = None  # A `BitFlip` has none, and uses the tensor's.
        self._one_way, self._is_storage = (0, 0), False
        self._flips_by_width: dict[int, Flips] = {}
        self.has_chains, self.is_transient = site.profile == "chain", is_transient(fault)
        covered = np.ones((TILE_SIDE, TILE_SIDE), np.bool_)
        if isinstance(fault, Signature):
            self._result_format, covered = fault["result_format"], _shape_mask(fault)
            self._is_storage = record_of(fault).info["family"] in STORAGE_FAMILIES
            if self.has_chains:
                self._chain_fault = ChainFault.of(fault, site.duty)
            else:
                errors = _cached_errors_of(fault)
                self._one_way = errors.only_rise, errors.only_fall
                exposure = errors.exposure * site.duty
                self._density = exposure if site.density is None else site.density
                self._masks = np.repeat(errors.masks, errors.counts)
        self._tile_shape = covered.shape
        self._covered_rows, self._covered_columns = np.nonzero(covered)
        self._covers_whole_matrix = site.spread == 1 and covered.all()

    def chain_errors(self, stats: MatmulStats) -> ChainErrors:
        """Return the fault's errors in dot products like those that `stats` describes."""
        return chain_errors(self._chain_fault, stats)

    def _draw_tiles(
        self, rows: int, columns: int, seed: int, purpose: str
    ) -> tuple[Indices, Indices]:
        """Return the top row and the left column of each tile to corrupt."""
        height, width = self._tile_shape
        if self._spread is None:
            # Draw an element and take its tile, so that a partial tile at an edge is less likely.
            row_pick, column_pick = uniform_list(seed, purpose, 2)
            top = int(row_pick * rows) // height * height
            left = int(column_pick * columns) // width * width
            return np.array([top]), np.array([left])
        tiles_down, tiles_across = -(-rows // height), -(-columns // width)
        tiles, _ = _bernoulli_indices(tiles_down * tiles_across, self._spread, seed, purpose)
        return tiles // tiles_across * height, tiles % tiles_across * width

    def draw_elements(
        self,
        rows: int,
        columns: int,
        seed: int,
        purpose: str,
        chains: ChainErrors | None = None,
        execution: str = "",
    ) -> DrawnElements:
        """Draw the tiles of a matrix, and the elements within them that the fault corrupts.

        Args:
            rows: The matrix's height.
            columns: Its width.
            seed: The `seed` option that the user gave with the fault.
            purpose: A name for this tensor in this step. Together with `seed`, it selects the
                stream of random numbers.
            chains: The errors of the simulated dot products, if there are any. The share of them
                that came out wrong is the default density. If none was wrong, nothing is drawn,
                whatever the density.
            execution: Is added to `purpose` for the elements, but not for the tiles.
        """
        density = self._density
        if chains is not None and (density is None or not chains.wrong_share):
            density = chains.wrong_share
        if self._covers_whole_matrix and density is not None:  # Tiles make no difference then.
            chosen, picks = _bernoulli_indices(rows * columns, density, seed, purpose + execution)
            return DrawnElements(corner=None, elements=chosen, picks=picks)
        tops, lefts = self._draw_tiles(rows, columns, seed, f"{purpose} tiles")
        corner = (int(tops[0]), int(lefts[0])) if self._spread is None else None
        if density is None:  # A `BitFlip` without a density hits one element of each tile.
            sides = np.minimum(self._tile_shape, np.column_stack([rows - tops, columns - lefts]))
            offsets = uniform(seed, f"{purpose} elements", sides.size).reshape(sides.shape) * sides
            row, column = offsets.astype(np.int64).T + np.stack([tops, lefts])
            picks = draw_picks(seed, purpose, len(tops))
        else:
            per_tile = len(self._covered_rows)
            count = len(tops) * per_tile
            chosen, picks = _bernoulli_indices(count, density, seed, purpose + execution)
            tile, cell = np.divmod(chosen, per_tile)
            row = tops[tile] + self._covered_rows[cell]
            column = lefts[tile] + self._covered_columns[cell]
        inside = (row < rows) & (column < columns)
        return DrawnElements(
            corner=corner, elements=(row * columns + column)[inside], picks=picks[inside]
        )

    def draw_strike(
        self,
        rows: int,
        columns: int,
        seed: int,
        purpose: str,
        execution: str,
        stats: MatmulStats | None,
    ) -> tuple[DrawnElements, ChainErrors | None]:
        """Draw the elements that one strike corrupts, within a tile of the size `strike_tile`.

        `stats` describes the matmul if the pattern has chains, and the other arguments are as for
        `draw_elements`. With chains, the strike's own errors are returned too.
        """
        assert isinstance(self._fault, Signature)
        chains, strike = None, purpose + execution
        if stats:
            cells, chains = strike_errors(self._chain_fault, stats, seed, strike)
            count = len(chains.errors)  # Each element's pick selects the error in the same place.
            picks = ((np.arange(count) + 0.5) * 2**32 / max(count, 1)).astype(np.uint64)
        else:
            cells = struck_cells(self._fault, seed, strike)
            picks = draw_picks(seed, strike, cells.shape[1])
        height, width = strike_tile(record_of(self._fault))
        row_pick, column_pick = uniform_list(seed, f"{purpose} tiles", 2)
        top, left = int(row_pick * rows), int(column_pick * columns)
        if not self._is_storage:
            top, left = top // height * height, left // width * width
        elif cells.size:  # Any value may be stored in the struck word.
            cells = cells - cells[:, :1]
        row, column = top + cells[0], left + cells[1]
        inside = (row < rows) & (column >= 0) & (column < columns)
        elements = (row * columns + column)[inside]
        return DrawnElements(corner=(top, left), elements=elements, picks=picks[inside]), chains

    def format_for(self, tensor_format: str) -> str:
        """Return the format in which the values of a tensor in `tensor_format` are corrupted.

        That is normally the format of the signature's results. A cache or a register file only
        holds bits, so it uses the tensor's own format, provided that a value fits in one of its
        words.
        """
        if self._result_format is None:
            return tensor_format
        fits = DTYPES[tensor_format].itemsize <= DTYPES[self._result_format].itemsize
        return tensor_format if self._is_storage and fits else self._result_format

    def flips(self, width: int) -> Flips:
        """Return the fault's flips in a value of `width` bits."""
        if width not in self._flips_by_width:
            self._flips_by_width[width] = self._compute_flips(width)
        return self._flips_by_width[width]

    def _compute_flips(self, width: int) -> Flips:
        if isinstance(self._fault, Signature):
            word_flips = Flips(self._masks, self._one_way)
            word_width = 8 * DTYPES[str(self._result_format)].itemsize
            return _split_word_flips(word_flips, width) if width < word_width else word_flips
        bits = self._fault.bits or range(width)
        if bits[-1] >= width:
            raise OptionError(
                f"{self._fault} names bit {bits[-1]}, and the tensor has {width} bits"
            )
        return Flips(np.uint64(1) << np.array(bits, np.uint64), (0, 0))
