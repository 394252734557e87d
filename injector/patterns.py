"""Drawing where a signature strikes a tensor, and flipping the bits there."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from stuckat.core.errors import OptionError
from stuckat.core.formats import FORMATS
from stuckat.core.seeds import uniform
from stuckat.signatures_db.masks import all_masks
from stuckat.signatures_db.shape import Span
from stuckat.signatures_db.signature import Signature, record_of

TILE_SIDE = 16

_FLOATS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
_INTEGERS = {8: torch.int8, 16: torch.int16, 32: torch.int32}


@dataclass(frozen=True, slots=True, kw_only=True)
class Strike:
    """Elements of a tensor seen as (rows, last dimension), with a mask for each."""

    corner: tuple[int, int]  # of the tile
    rows: NDArray[np.int64]
    columns: NDArray[np.int64]
    masks: NDArray[np.uint64]


class Pattern:
    """A signature's errors, ready to be drawn from."""

    def __init__(self, signature: Signature, density: float | None) -> None:
        if signature["result_format"] not in FORMATS:
            raise OptionError(
                f"{signature.id} has no floating-point result, so it cannot meet a tensor; "
                "extract its design again, with a --format for its result"
            )
        if signature["wrong"] == 0:
            raise OptionError(
                f"{signature.id} is {signature['outcome']}: it never changed a result, so there "
                "is nothing to replay; `Database.sample` draws faults that do"
            )
        self.format = FORMATS[signature["result_format"]]
        self._density = signature["density"] if density is None else density
        self._masks, counts = all_masks(signature)
        self._cumulative = np.cumsum(counts) / counts.sum()
        info = record_of(signature).info
        grid = info["grid_rows"], info["grid_columns"]
        sides = [max(TILE_SIDE, size) for size in grid]
        if grid[0] == 1:  # its lanes compute the tile's elements one after another
            lanes = Span(**signature["shape_columns"]).cover(grid[1])
            self._cover = np.tile(np.resize(lanes, sides[1]), (sides[0], 1))
        else:
            spans = (Span(**signature[f"shape_{axis}"]) for axis in ("rows", "columns"))
            self._cover = np.outer(*map(Span.cover, spans, sides))

    def draw(self, rows: int, columns: int, seed: int, purpose: str) -> Strike:
        """Choose a tile of a (rows, columns) tensor, and the elements in it that go wrong."""
        height, width = self._cover.shape
        draws = uniform(seed, purpose, 2 + 2 * self._cover.size)
        top = int(draws[0] * rows) // height * height  # so a partial tile is as likely as its size
        left = int(draws[1] * columns) // width * width
        chances, picks = draws[2:].reshape(2, height, width)[:, : rows - top, : columns - left]
        hit = self._cover[: rows - top, : columns - left] & (chances < self._density)
        down, across = np.nonzero(hit)
        masks = self._masks[np.searchsorted(self._cumulative, picks[hit])]
        return Strike(corner=(top, left), rows=top + down, columns=left + across, masks=masks)

    def flip(self, values: torch.Tensor, masks: NDArray[np.uint64]) -> torch.Tensor:
        """Apply a mask to each value.

        A value of another type is rounded to the signature's format (saturating), flipped there,
        and moved by the difference, so that the rounding is not blamed on the fault. A result that
        is not finite replaces it.
        """
        fmt, dtype = self.format, _FLOATS[self.format.name]
        patterns = torch.from_numpy(masks.astype(f"u{fmt.width // 8}").view(f"i{fmt.width // 8}"))

        def flipped(numbers: torch.Tensor) -> torch.Tensor:
            return (numbers.view(_INTEGERS[fmt.width]) ^ patterns.to(values.device)).view(dtype)

        if values.dtype == dtype:
            return flipped(values)
        wide = values.cpu().double()  # exact, and not every device has doubles
        rounded = wide.clamp(-fmt.largest, fmt.largest).float().to(dtype).to(values.device)
        before, after = rounded.cpu().double(), flipped(rounded).cpu().double()
        moved = torch.where(after.isfinite(), after + (wide - before), after)
        return moved.to(values.dtype).to(values.device)
