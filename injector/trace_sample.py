"""A sample of tiles, of fixed size, in which every multiply-accumulate is equally likely."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.seeds import uniform
from stuckat.core.trace import DEPTH, TILE
from stuckat.injector.trace_matmuls import Matmul


@dataclass(frozen=True, slots=True, kw_only=True)
class Label:
    """Where in the run a matmul is."""

    step: int
    layer: str
    phase: str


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

    def offer(self, matmul: Matmul, label: Label) -> None:
        """Count a matmul's MACs, and give it its share of the slots."""
        _, m, n, k = matmul.shape
        self.macs += matmul.macs
        slots = np.flatnonzero(self._due < float(self.macs))
        if not len(slots):
            return
        draws = uniform(self._seed, "trace", 5 * len(slots), self._drawn).reshape(-1, 5)
        self._drawn += draws.size
        self._due[slots] = float(self.macs) / draws[:, 0]
        (a_rms, a_max), (b_rms, b_max) = matmul.a.scale(), matmul.b.scale()
        dtypes = (str(each.view.dtype).removeprefix("torch.") for each in (matmul.a, matmul.b))
        shared = {
            "step": label.step,
            "layer": label.layer,
            "phase": label.phase,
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


def _tile(matmul: Matmul, batch: int, row: int, column: int, place: int) -> dict[str, Any]:
    """Cut out the tile that holds one MAC.

    Rows and columns wrap round, and places fall into blocks of DEPTH of which the last may be
    short. Sliding a tile back inside the matrix instead would favour the middle over the edges.
    """
    _, m, n, k = matmul.shape
    offset = place - place % DEPTH
    stop = min(offset + DEPTH, k)
    rows = matmul.a.fetch(batch, [(row + each) % m for each in range(TILE)], stop)
    columns = matmul.b.fetch(batch, [(column + each) % n for each in range(TILE)], stop)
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
