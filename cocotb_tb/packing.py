"""Numbers in packed RTL arrays, element 0 lowest, for the models of the units that have them."""

import math
import struct
from collections.abc import Iterable

import numpy as np

from stuckat.core.formats import Format


def pack(elements: Iterable[int], width: int) -> int:
    return sum(element << index * width for index, element in enumerate(elements))


def unpack_values(fmt: Format, words: list[int], count: int) -> list[list[float]]:
    mask = (1 << fmt.width) - 1
    patterns = [[word >> index * fmt.width & mask for index in range(count)] for word in words]
    values: list[list[float]] = fmt.decode(np.array(patterns, dtype=np.uint64)).tolist()
    return values


def fp32_pattern(value: float) -> int:
    """Give the bits of a value that FP32 holds exactly. Every NaN is the positive quiet one."""
    return 0x7FC00000 if math.isnan(value) else int.from_bytes(struct.pack(">f", value))
