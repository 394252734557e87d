"""In which of a matmul's operations a fault acts.

An *operation* is one step of one dot product: a multiply-add, or a tensor core's block of them. A
permanent fault acts in all of its unit's operations, unless it is marginal. A transient fault acts
in one.
"""

from typing import NamedTuple


class Duty(NamedTuple):
    """A marginal defect, which acts in each operation independently with the same chance.

    Attributes:
        chance: That chance, above 0 and at most 1.
        key: 64 random bits, which decide the operations. The number of threads, the width of the
            CPU's registers and the choice of kernel do not.
    """

    chance: float
    key: int


class Once(NamedTuple):
    """A fault that acts in one operation, whose number is below the unit's count of them."""

    operation: int


Acting = Duty | Once | None  # None stands for every operation.
