"""A sample of tiles, of fixed size, in which every multiply-accumulate is equally likely."""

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

_CHUNK_ELEMENTS = 1 << 18


class Reservoir:
    """Independent slots, each holding the tile of one multiply-accumulate (MAC) drawn from all.

    Independence makes their order random and any prefix fair; it also lets a tile come twice.
    A slot filled when `macs` stood at W must survive until W' with probability W / W', so it is
    next due at W / u for a uniform u, and matmuls between those times cost nothing.
    """

    def __init__(self, tiles: int, seed: int) -> None:
        self.macs = 0
        self._seed = seed
        self._drawn = 0
        self._due = np.zeros(tiles)
        self._tiles: list[dict[str, Any]] = [{} for _ in range(tiles)]

    def offer(self, matmul: Matmul, *, step: int, layer: str, phase: str) -> None:
        """Count a matmul's MACs, and give it its share of the slots."""
        _, m, n, k = matmul.shape
        self.macs += matmul.macs
        slots = np.flatnonzero(self._due < float(self.macs))
        if not len(slots):
            return
        draws = uniform(self._seed, "trace", 5 * len(slots), self._drawn).reshape(-1, 5)
        self._drawn += draws.size
        self._due[slots] = float(self.macs) / draws[:, 0]
        (a_rms, a_max), (b_rms, b_max) = _scale(matmul.a), _scale(matmul.b)
        dtypes = (str(x.view.dtype).removeprefix("torch.") for x in (matmul.a, matmul.b))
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
        for slot, mac in zip(slots, (draws[:, 1:] * matmul.shape).astype(np.int64), strict=True):
            self._tiles[slot] = shared | _tile(matmul, *mac.tolist())

    def columns(self) -> dict[str, list[Any]]:
        """Give the tiles as `write_trace` takes them."""
        return {name: [tile[name] for tile in self._tiles] for name in self._tiles[0]}


def _chunks(values: Tensor) -> Iterator[Tensor]:
    if values.numel() <= _CHUNK_ELEMENTS:
        yield values
        return
    axes = (axis for axis in range(values.ndim) if values.shape[axis] > 1)
    for half in values.chunk(2, max(axes, key=values.stride)):
        yield from _chunks(half)


def _scale(operand: Operand) -> tuple[float, float]:
    """Give the RMS and largest magnitude of the whole batch's finite elements, or zeros."""
    wide = torch.float32 if operand.view.device.type == "mps" else torch.float64
    count, parts = 0, []
    for chunk in _chunks(operand.view):
        values = chunk.to(wide).abs()
        count += int(values.isfinite().sum())
        values.nan_to_num_(0.0, 0.0)
        if peak := float(values.max()):  # dividing by it keeps the squares in range
            parts.append((peak, float(values.div_(peak).square_().sum())))
    if not parts:
        return 0.0, 0.0
    largest = max(peak for peak, _ in parts)
    squares = math.fsum((peak / largest) ** 2 * part for peak, part in parts)
    return largest * math.sqrt(squares / count), largest


def _fetch(operand: Operand, batch: int, rows: Sequence[int], stop: int) -> NDArray[np.float64]:
    """Copy the first `stop` elements of some rows to the CPU, as (rows, stop)."""
    shape = operand.view.shape[1 : 1 + operand.row_axes]
    indices = ((batch, *map(int, np.unravel_index(row, shape))) for row in rows)
    picked = [operand.view[index].reshape(-1)[:stop].cpu().double() for index in indices]
    return torch.stack(picked).numpy(force=True)


def _tile(matmul: Matmul, batch: int, row: int, column: int, place: int) -> dict[str, Any]:
    """Cut out the tile that holds one MAC.

    Rows and columns wrap round, and places fall into blocks of DEPTH of which the last may be
    short. Sliding a tile back inside the matrix instead would favour the middle over the edges.
    """
    _, m, n, k = matmul.shape
    offset = place - place % DEPTH
    stop = min(offset + DEPTH, k)
    rows = _fetch(matmul.a, batch, [(row + down) % m for down in range(TILE)], stop)
    columns = _fetch(matmul.b, batch, [(column + across) % n for across in range(TILE)], stop)
    with np.errstate(all="ignore"):  # a diverging run's NaN and Inf are data too
        sums = np.einsum("ik,jk->ij", rows[:, :offset], columns[:, :offset])
        return {
            "offset": offset,
            "length": stop - offset,
            "a": _padded(rows[:, offset:]),
            "b": _padded(columns[:, offset:]).T,
            "c": sums.astype(np.float32),
        }


def _padded(lines: NDArray[np.float64]) -> NDArray[np.float32]:
    block = np.zeros((TILE, DEPTH), np.float32)
    block[:, : lines.shape[1]] = lines
    return block
