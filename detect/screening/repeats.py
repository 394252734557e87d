"""Put several runs of the same vectors together, and say whether their errors repeat.

A stuck-at or a transition fault gives the same errors in every run. A marginal defect acts in only
a share of its unit's operations, its *duty*, so its errors vary, and a run may have none at all.
`duty_limits` says how rare a defect some runs without an error can have missed.
"""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stuckat.core.chip import Chip, chip_name
from stuckat.detect.screening.device import Readings
from stuckat.detect.screening.dictionary import FaultDictionary
from stuckat.detect.screening.vectors import Marks, Values, differ

REPEAT, MOVE, VARY = "repeat", "move", "vary"
_MISS_CHANCE = 0.05


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Runs:
    """What a device returned in all the runs of one unit's vectors.

    Attributes:
        readings: The run with the worst position. Its `counts` are the most of any run, and its
            `known_wrong` and `judged` cover all runs.
        errors: `REPEAT` if every run had the same wrong values at the same positions, `MOVE` if it
            had them at other positions, and otherwise `VARY`. It is None if nothing was wrong, or
            if there was only one run.
        pooled: Each vector's commonest wrong value at any position, or else its usual result.
        unsteady: Marks the vectors whose majority changed from run to run.
    """

    readings: Readings
    errors: str | None
    pooled: Values
    unsteady: Marks


def _distinct_values(readings: Readings) -> dict[int, bytes]:
    return {vector: np.unique(errors.bits).tobytes() for vector, errors in readings.errors.items()}


def _placed_values(readings: Readings) -> dict[int, bytes]:
    return {
        vector: errors.positions.tobytes() + errors.bits.tobytes()
        for vector, errors in readings.errors.items()
    }


def combined(runs: Iterable[Readings]) -> Runs:
    """Combine the readings of one or more runs, holding only a few of them at a time."""
    tallies: dict[int, Counter[int]] = defaultdict(Counter)
    for number, run in enumerate(runs):
        if number == 0:
            first, total, unsteady = run, run, np.zeros_like(run.judged)
            same_values = same_places = True
        else:
            unsteady |= differ(run.usual, first.usual) & run.judged & first.judged
            same_values &= _distinct_values(run) == _distinct_values(first)
            same_places &= _placed_values(run) == _placed_values(first)
            total = dataclasses.replace(
                run if run.counts.max() > total.counts.max() else total,
                counts=np.maximum(run.counts, total.counts),
                known_wrong=run.known_wrong | total.known_wrong,
                judged=run.judged & total.judged,
            )
        for vector, errors in run.errors.items():
            tallies[vector].update(errors.bits.tolist())
    pooled = total.usual.copy()
    for vector, tally in tallies.items():
        pooled[vector] = np.int32(tally.most_common(1)[0][0]).view(np.float32)
    if unsteady.any() or not same_values:
        kind: str | None = VARY
    elif number == 0 or not tallies:
        kind = None
    else:
        kind = REPEAT if same_places else MOVE
    return Runs(readings=total, errors=kind, pooled=pooled, unsteady=unsteady)


def _duty_seen_in(trials: int) -> float:
    """Return the chance at which an event comes at least once in so many trials, 19 times in 20."""
    return -math.expm1(math.log(_MISS_CHANCE) / trials)


def duty_limits(dictionary: FaultDictionary, chip: Chip, size: int, runs: int) -> dict[str, Any]:
    """Say how rare a marginal defect some runs would catch, as data that JSON can hold.

    Args:
        dictionary: The vectors.
        chip: The layout that the device is taken to have.
        size: The rows and columns of each matmul's output.
        runs: How many times each vector ran.

    Returns:
        The `chip`, the `operations` that each of its units did, and two duties at which a defect is
        caught 19 times in 20: `worst_case` if only one step of one vector exposes it, and
        `best_case` if every step does. Both are None if some unit did nothing.
    """
    unit = dictionary.arithmetic
    dot_products = (size // chip.rows) * (size // chip.cols) // chip.cores * runs
    operations = dot_products * len(dictionary.vectors) * (unit.length // unit.products)
    return {
        "chip": chip_name(chip),
        "operations": operations,
        "worst_case": _duty_seen_in(dot_products) if operations else None,
        "best_case": _duty_seen_in(operations) if operations else None,
    }
