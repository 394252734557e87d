"""Turn a budget of multiply-adds into the amount that each check does in a step.

The amounts depend on the options, the model's work and the step's number, and never on the clock.
So a run with the same seed raises the same alarms on a fast machine and on a slow one.
"""

import math
import statistics
from dataclasses import dataclass
from typing import Annotated

from stuckat.core.seeds import uniform_list
from stuckat.core.validation import WholeNumber, validated
from stuckat.detect.checks.probe import DEPTH
from stuckat.detect.checks.reach import Shape, shapes_that_reach

DEFAULT_UNITS = 1 << 18
_MAX_UNITS, _MAX_MACS = 1 << 24, 10**12
_SHARE_OF_WORK = 1 / 2000
# The main probe grows to this many outputs, which gives each multiprocessor of today's GPUs a block
# of 128 x 256. The default budget stops there, and a user's larger one pays for more probes.
_LARGEST_AREA = 1 << 23
# The checksum gets this much of the floor, and this share of any budget above the floor.
_WINDOW_MACS, _WINDOW_SHARE = 1 << 20, 1 / 50
_MACS_PER_WEIGHT = 8  # the price, in the budget, of reading one weight
_MIN_WEIGHTS = 1 << 20  # A model with no more weights than this always has all of them read.
# At a NaN, further probes do this many times the model's own work, within these numbers of rounds.
_STEPS_AT_NAN, _LEAST_ROUNDS_AT_NAN, MOST_ROUNDS_AT_NAN = 16, 16, 4096


@dataclass(frozen=True, slots=True)
class Budget:
    """How much the checks may compute. Get it from `budget_of`.

    A method's `work` is the number of multiply-adds in the model's own step.

    Attributes:
        macs: The multiply-adds for each step and device, or None to follow the model's work.
        main: The shape of the smallest probe, which runs in every round of checks.
        others: The shapes that take turns in every second round, for the sake of unusual chips.
        floor: The mean multiply-adds of the smallest round of checks.
    """

    macs: int | None
    main: Shape
    others: tuple[Shape, ...]
    floor: int

    def round_of(self, step: int, seed: int) -> int | None:
        """Number a step among those that have checks, or return None if it has none.

        A smaller probe would never reach the last cores. So a budget below the floor is kept by
        leaving out steps. Which step of each period has the checks is drawn from the seed, so that
        they do not always fall on the same one of several alternating calls.
        """
        period = math.ceil(self.floor / self.macs) if self.macs else 1
        number, position = divmod(step, period)
        share = uniform_list(seed, "checked step", 1, number)[0] if number and period > 1 else 0
        return number if position == int(share * period) else None

    def probe_shapes(self, round_number: int, work: int) -> list[Shape]:
        """Return the shape of each probe in a round."""
        height, width = self.main
        spare = self._above_floor(work) * (1 - _WINDOW_SHARE)
        copies = 1 + int(spare / (height * width * DEPTH))
        whole, rest = divmod(copies, self._most_copies())
        heights = [height * self._most_copies()] * whole + ([height * rest] if rest else [])
        shapes = [(rows, width) for rows in heights]
        if self.others and round_number % 2:
            shapes.append(self.others[round_number // 2 % len(self.others)])
        return shapes

    def rounds_at_nan(self, work: int) -> int:
        """Return how many more rounds of the probe may run in a step with non-finite gradients."""
        rounds = _STEPS_AT_NAN * work // (self.floor + self._above_floor(work))
        return min(max(rounds, _LEAST_ROUNDS_AT_NAN), MOST_ROUNDS_AT_NAN)

    def window_macs(self, work: int) -> int:
        """Return the multiply-adds for checking one of the model's matmuls."""
        return _WINDOW_MACS + int(self._above_floor(work) * _WINDOW_SHARE)

    def weights_to_read(self, work: int) -> int:
        """Return about how many weights a step may read, to see whether they are finite."""
        return max(_MIN_WEIGHTS, int(self.macs or work * _SHARE_OF_WORK) // _MACS_PER_WEIGHT)

    def _most_copies(self) -> int:
        """Return how many times the smallest probe fits into the largest one."""
        return max(1, _LARGEST_AREA // math.prod(self.main))

    def _above_floor(self, work: int) -> int:
        """Return by how many multiply-adds a round may exceed the smallest one."""
        if self.macs:
            return max(self.macs - self.floor, 0)
        for_largest = (self._most_copies() - 1) * math.prod(self.main) * DEPTH / (1 - _WINDOW_SHARE)
        return max(min(int(work * _SHARE_OF_WORK) - self.floor, int(for_largest) + 1), 0)


def budget_of(macs: object = None, units: object = DEFAULT_UNITS) -> Budget:
    """Check `watch`'s options `budget` and `units`, or raise an `OptionError`."""
    checked_units: int = validated(Annotated[int, WholeNumber(1, _MAX_UNITS)], units, "units")
    limit = Annotated[int, WholeNumber(1, _MAX_MACS)]
    checked_macs: int | None = None if macs is None else validated(limit, macs, "budget")
    main, *others = shapes_that_reach(checked_units)
    area = math.prod(main) + (statistics.fmean(map(math.prod, others)) / 2 if others else 0)
    return Budget(checked_macs, main, tuple(others), math.ceil(area * DEPTH) + _WINDOW_MACS)
