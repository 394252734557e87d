"""Keeps a fixed number of tiles from a stream of matmuls, by weighted reservoir sampling.

Every multiply-accumulate (MAC) of the run is equally likely to be drawn, and the *tile* around it
is kept: `TILE` rows of A and `TILE` columns of B, over `DEPTH` positions of the inner dimension.
`recorder.py` offers each matmul to the `Reservoir`, and writes the kept tiles to a trace file.
`stuckat.core.trace` describes a tile's fields.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stuckat.core.seeds import uniform
from stuckat.core.trace import DEPTH, TILE
from stuckat.intercept.matmuls import Matmul, Operand

_CHUNK_ELEMENTS = 1 << 18  # An operand is measured in chunks of this size, to bound memory.


class Reservoir:
    """Slots that each hold the tile of one MAC, drawn uniformly from all the MACs so far.

    The slots are independent. So their order is random and any prefix is a fair sample, but a tile
    may appear twice.

    A slot that was filled when W MACs had been seen must still hold that tile after W' MACs with
    probability W / W'. So it is next refilled once W / u MACs have been seen, where u is drawn
    uniformly from 0 to 1. A matmul in which no slot is refilled is never read.

    Args:
        tiles: The number of slots.
        seed: Decides every draw.

    Attributes:
        macs: The number of MACs seen so far.
    """

    def __init__(self, tiles: int, seed: int) -> None:
        self.macs = 0
        self._seed = seed
        self._numbers_drawn = 0
        self._refill_after = np.zeros(tiles)  # the count of MACs at which each slot is refilled
        self._tiles: list[dict[str, Any]] = [{} for _ in range(tiles)]

    def offer(self, matmul: Matmul, *, step: int, layer: str, phase: str) -> None:
        """Count a matmul's MACs, and refill the slots that are due with tiles from it.

        The step, the layer and the phase are stored with those tiles.
        """
        _, m, n, k = matmul.shape
        self.macs += matmul.macs
        slots = np.flatnonzero(self._refill_after < float(self.macs))
        if not len(slots):
            return
        # Each slot draws five numbers: one for its next refill, and four for a MAC's position.
        draws = uniform(self._seed, "trace", 5 * len(slots), self._numbers_drawn).reshape(-1, 5)
        self._numbers_drawn += draws.size
        self._refill_after[slots] = float(self.macs) / draws[:, 0]
        a_rms, a_max = _rms_and_max(matmul.a)
        b_rms, b_max = _rms_and_max(matmul.b)
        dtypes = (str(side.view.dtype).removeprefix("torch.") for side in (matmul.a, matmul.b))
        shared = {
            "step": step,
            "layer": layer,
            "phase": phase,
            "m": m,
            "n": n,
            "k": k,
            "dtype": ",".join(dict.fromkeys(dtypes)),
            "a_rms": a_rms,
            "b_rms": b_rms,
            "a_max": a_max,
            "b_max": b_max,
        }
        positions = (draws[:, 1:] * matmul.shape).astype(np.int64)
        for slot, position in zip(slots, positions, strict=True):
            self._tiles[slot] = shared | _cut_tile(matmul, *position.tolist())

    def columns(self) -> dict[str, list[Any]]:
        """Return the tiles as one list for each field, which is how `write_trace` takes them."""
        return {name: [tile[name] for tile in self._tiles] for name in self._tiles[0]}


def _chunks(values: Tensor) -> Iterator[Tensor]:
    """Halve a tensor along its outermost axis in memory, until the parts are small enough."""
    if values.numel() <= _CHUNK_ELEMENTS:
        yield values
        return
    axes = (axis for axis in range(values.ndim) if values.shape[axis] > 1)
    for half in values.chunk(2, max(axes, key=values.stride)):
        yield from _chunks(half)


def _rms_and_max(operand: Operand) -> tuple[float, float]:
    """Return the RMS and the largest magnitude of an operand's finite elements, or zeros."""
    wide = torch.float32 if operand.view.device.type == "mps" else torch.float64
    count, parts = 0, []
    for chunk in _chunks(operand.view):
        values = chunk.to(wide).abs()
        count += int(values.isfinite().sum())
        values.nan_to_num_(0.0, 0.0)
        if peak := float(values.max()):  # Dividing by the peak keeps the squares in range.
            parts.append((peak, float(values.div_(peak).square_().sum())))
    if not parts:
        return 0.0, 0.0
    largest = max(peak for peak, _ in parts)
    squares = math.fsum((peak / largest) ** 2 * part for peak, part in parts)
    return largest * math.sqrt(squares / count), largest


def _fetch_rows(
    operand: Operand, batch: int, rows: Sequence[int], stop: int
) -> NDArray[np.float64]:
    """Copy the first `stop` elements of some rows to the CPU, as (rows, stop)."""
    shape = operand.view.shape[1 : 1 + operand.row_axes]
    indices = ((batch, *map(int, np.unravel_index(row, shape))) for row in rows)
    picked = [operand.view[index].reshape(-1)[:stop].cpu().double() for index in indices]
    return torch.stack(picked).numpy(force=True)


def _cut_tile(matmul: Matmul, batch: int, row: int, column: int, inner: int) -> dict[str, Any]:
    """Cut out the tile that holds the MAC at a batch, row, column and inner position.

    The tile's rows and columns wrap round the edges of the matrix. The inner dimension is cut into
    blocks of `DEPTH`, of which the last may be short. Sliding a tile back inside the matrix instead
    would favour the middle over the edges.
    """
    _, m, n, k = matmul.shape
    offset = inner - inner % DEPTH
    stop = min(offset + DEPTH, k)
    rows = _fetch_rows(matmul.a, batch, [(row + down) % m for down in range(TILE)], stop)
    columns = _fetch_rows(matmul.b, batch, [(column + across) % n for across in range(TILE)], stop)
    with np.errstate(all="ignore"):  # A diverging run's NaN and Inf are recorded too.
        sums = np.einsum("ik,jk->ij", rows[:, :offset], columns[:, :offset])
        return {
            "offset": offset,
            "length": stop - offset,
            "a": _padded(rows[:, offset:]),
            "b": _padded(columns[:, offset:]).T,
            "c": sums.astype(np.float32),
        }


def _padded(rows: NDArray[np.float64]) -> NDArray[np.float32]:
    """Fill short rows with zeros, up to (TILE, DEPTH)."""
    block = np.zeros((TILE, DEPTH), np.float32)
    block[:, : rows.shape[1]] = rows
    return block
