"""The layout of a chip: which arithmetic unit computes which output of a matmul.

A fault sits in one unit, such as a multiply-add, at one place on the chip. The injector uses this
layout to find the outputs that the fault can corrupt. Screening, which tests an idle device for
faults, uses the layout to make sure that every unit is tested. The sizes of a core's register file
and cache decide what share of the operands meets a fault in storage.
"""

import functools
import numbers
import re
from dataclasses import dataclass, replace
from typing import Self

from stuckat.core.errors import OptionError, unknown_name_error

Place = tuple[int, int, int]  # a unit's position on a chip: (core, row, column), each from 0

# The smallest and the largest value of each size. The smallest capacities are those of the register
# file and the cache in `rtl/`.
_RANGES = {
    "cores": (1, 1 << 20),
    "rows": (1, 1024),
    "cols": (1, 1024),
    "register_file_bytes": (128, 1 << 30),
    "cache_bytes": (512, 1 << 30),
}
_CAPACITIES = ("register_file_bytes", "cache_bytes")
_A100, _H100 = (108 * 4, 8, 4), (132 * 4, 8, 4)
# A core is a quarter of a multiprocessor. On both GPUs, a multiprocessor has 256 KiB of registers.
# Its L1 cache and shared memory are one SRAM, of 192 KiB on the A100 and 256 KiB on the H100.
_REGISTER_FILE_BYTES, _A100_CACHE_BYTES, _H100_CACHE_BYTES = 64 << 10, 48 << 10, 64 << 10


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


@dataclass(frozen=True, slots=True, init=False, repr=False)
class Chip:
    """A chip with `cores` arrays of `rows` x `cols` units. A unit computes one output at a time.

    A matmul's output is cut into tiles of `rows` x `cols`. The tiles are dealt to the cores in
    turn: from left to right, then from top to bottom, then through the matrices of a batch. Every
    matmul starts again at the first core. A core loads each tile's operands through its own
    register file and cache. By default, those are as large as the storage that serves one tensor
    core of an H100.

    Args:
        cores: The number of arrays, from 1 to 1,048,576. With more cores, a faulty unit computes a
            smaller share of the outputs.
        rows: The height of each array, and so of a tile, from 1 to 1,024.
        cols: The width of each array, and so of a tile, from 1 to 1,024.
        register_file_bytes: The capacity of each core's register file, from 128 bytes to 1 GiB. In
            a larger one, a faulty cell meets a smaller share of the operands. The default is
            64 KiB.
        cache_bytes: The capacity of each core's cache, from 512 bytes to 1 GiB. The default is
            64 KiB, except that a chip with the A100's cores, rows and columns has its 48 KiB.

    Raises:
        StuckatError: A size is not a whole number within its range.
    """

    cores: int
    rows: int
    cols: int
    register_file_bytes: int
    cache_bytes: int

    def __init__(
        self,
        cores: int = 1,
        rows: int = 16,
        cols: int = 16,
        *,
        register_file_bytes: int = _REGISTER_FILE_BYTES,
        cache_bytes: int | None = None,
    ) -> None:
        self._set("cores", cores)
        self._set("rows", rows)
        self._set("cols", cols)
        self._set("register_file_bytes", register_file_bytes)
        # Logs and older saved sites know an A100 only as 432x8x4, so that layout must be an A100.
        is_a100 = (self.cores, self.rows, self.cols) == _A100
        usual_cache = _A100_CACHE_BYTES if is_a100 else _H100_CACHE_BYTES
        self._set("cache_bytes", usual_cache if cache_bytes is None else cache_bytes)

    def _set(self, name: str, value: int) -> None:
        least, most = _RANGES[name]
        if not _is_integer(value) or not least <= value <= most:
            raise OptionError(
                f"{name} must be a whole number from {least} to {most:,}, not {value!r}"
            )
        object.__setattr__(self, name, int(value))

    def __repr__(self) -> str:
        layout = f"cores={self.cores}, rows={self.rows}, cols={self.cols}"
        return f"Chip({', '.join([layout, *_unusual_capacities(self)])})"

    @classmethod
    def a100(cls) -> Self:
        """Give the layout of an NVIDIA A100: 108 multiprocessors with 4 tensor cores each.

        Returns:
            A chip of 432 cores. Each is modelled as 8 x 4 units that sum 8 products at a time, and
            has 64 KiB of registers and 48 KiB of cache.
        """
        return cls(*_A100)

    @classmethod
    def h100(cls) -> Self:
        """Give the layout of an NVIDIA H100: 132 multiprocessors with 4 tensor cores each.

        Returns:
            A chip of 528 cores. Each is modelled as 8 x 4 units that sum 16 products at a time, and
            has 64 KiB of registers and 64 KiB of cache.
        """
        return cls(*_H100)


def _unusual_capacities(chip: Chip) -> list[str]:
    """List, as "name=bytes", the capacities that differ from the defaults for the chip's layout."""
    usual = Chip(chip.cores, chip.rows, chip.cols)
    sizes = {name: getattr(chip, name) for name in _CAPACITIES}
    return [f"{name}={size}" for name, size in sizes.items() if size != getattr(usual, name)]


@functools.lru_cache(maxsize=64)
def chip_name(chip: Chip) -> str:
    """Name a chip as `parse_chip` reads it. No two different chips have the same name."""
    return ",".join([f"{chip.cores}x{chip.rows}x{chip.cols}", *_unusual_capacities(chip)])


def parse_chip(name: str) -> Chip:
    """Parse a chip's name: "a100", "h100", or CORESxROWSxCOLS such as "1x16x16".

    Capacities may follow, as in "h100,register_file_bytes=4096,cache_bytes=8192".
    """
    layout, *settings = name.split(",")
    if layout in ("a100", "h100"):
        chip = Chip.a100() if layout == "a100" else Chip.h100()
    elif sizes := re.fullmatch(r"(\d{1,9})x(\d{1,9})x(\d{1,9})", layout):
        chip = Chip(*map(int, sizes.groups()))
    else:
        raise unknown_name_error("chip", name, ("a100", "h100", "CORESxROWSxCOLS, such as 1x16x16"))
    capacities: dict[str, int] = {}
    for setting in settings:
        key, _, size = setting.partition("=")
        if key not in _CAPACITIES:
            raise unknown_name_error("capacity", key, _CAPACITIES)
        if key in capacities or not re.fullmatch(r"\d{1,12}", size):
            raise OptionError(f"the chip {name!r} must give {key} once, as in {key}=65536")
        capacities[key] = int(size)
    return replace(chip, **capacities)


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
