"""The layout of a chip: which arithmetic unit computes which output of a matmul.

A fault sits in one unit, such as a multiply-add, at one place on the chip. The injector uses this
layout to find the outputs that the fault can corrupt. Screening, which tests an idle device for
faults, uses the layout to make sure that every unit is tested.
"""

import numbers
import re
from dataclasses import dataclass, fields
from typing import Self

from stuckat.core.errors import OptionError, unknown_name_error

Place = tuple[int, int, int]  # a unit's position on a chip: (core, row, column), each from 0

_LIMITS = {"cores": 1 << 20, "rows": 1024, "cols": 1024}  # the largest value of each size


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True, slots=True)
class Chip:
    """A chip with `cores` arrays of `rows` x `cols` units. A unit computes one output at a time.

    A matmul's output is cut into tiles of `rows` x `cols`. The tiles are dealt to the cores in
    turn: from left to right, then from top to bottom, then through the matrices of a batch. Every
    matmul starts again at the first core.

    Args:
        cores: The number of arrays, from 1 to 1,048,576. With more cores, a faulty unit computes a
            smaller share of the outputs.
        rows: The height of each array, and so of a tile, from 1 to 1,024.
        cols: The width of each array, and so of a tile, from 1 to 1,024.

    Raises:
        StuckatError: A size is not a whole number within its range.
    """

    cores: int = 1
    rows: int = 16
    cols: int = 16

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, limit = getattr(self, name), _LIMITS[name]
            if not _is_integer(value) or not 1 <= value <= limit:
                raise OptionError(
                    f"{name} must be a whole number from 1 to {limit:,}, not {value!r}"
                )
            object.__setattr__(self, name, int(value))

    @classmethod
    def a100(cls) -> Self:
        """Give the layout of an NVIDIA A100: 108 multiprocessors with 4 tensor cores each.

        Returns:
            A chip of 432 cores. Each is modelled as 8 x 4 units that sum 8 products at a time.
        """
        return cls(cores=108 * 4, rows=8, cols=4)

    @classmethod
    def h100(cls) -> Self:
        """Give the layout of an NVIDIA H100: 132 multiprocessors with 4 tensor cores each.

        Returns:
            A chip of 528 cores. Each is modelled as 8 x 4 units that sum 16 products at a time.
        """
        return cls(cores=132 * 4, rows=8, cols=4)


def parse_chip(name: str) -> Chip:
    """Parse a chip's name: "a100", "h100", or CORESxROWSxCOLS such as "1x16x16"."""
    if name in ("a100", "h100"):
        return Chip.a100() if name == "a100" else Chip.h100()
    if not (sizes := re.fullmatch(r"(\d{1,9})x(\d{1,9})x(\d{1,9})", name)):
        raise unknown_name_error("chip", name, ("a100", "h100", "CORESxROWSxCOLS, such as 1x16x16"))
    return Chip(*map(int, sizes.groups()))


def count_tiles(chip: Chip, shape: tuple[int, ...]) -> tuple[int, int, int]:
    """Count the tiles along each axis of a matmul's output, whose shape is (batch, m, n)."""
    return shape[0], -(-shape[1] // chip.rows), -(-shape[2] // chip.cols)


def checked_place(chip: Chip, place: object) -> Place:
    """Give `place` as (core, row, col), or raise `OptionError` if it is not on the chip."""
    if not isinstance(place, list | tuple) or len(place) != 3 or not all(map(_is_integer, place)):
        raise OptionError(f"place must be three whole numbers, (core, row, col), not {place!r}")
    core, row, col = map(int, place)
    if not (0 <= core < chip.cores and 0 <= row < chip.rows and 0 <= col < chip.cols):
        last = (chip.cores - 1, chip.rows - 1, chip.cols - 1)
        raise OptionError(
            f"{chip} has no place {(core, row, col)}; they run from (0, 0, 0) to {last}"
        )
    return core, row, col
