"""Rank the faults, and the RTL stages, that best explain the wrong values of one unit.

Screening makes every position of a matmul's output compute the same test dot products, which are
called vectors. The fault dictionary (`dictionary.py`) predicts each fault's result on each vector.
A fault matches a position well if both get the same vectors wrong, and with the same values.
`verdict.py` reports the best matches.

An alarm's evidence is ranked in the same way (`evidence/stages.py`). Its vectors are the dot
products that the faulty unit computed for the model or for a check.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stuckat.detect.screening.dictionary import FaultDictionary
from stuckat.detect.screening.vectors import Indices, Marks, Values, differ

Predicted = NDArray[np.floating[Any]]  # Results, of shape (vectors, faults).

_FAULTS_AT_ONCE = 4096


@dataclass(frozen=True, slots=True, kw_only=True)
class Suspect:
    """A fault that may explain a position's wrong values.

    Attributes:
        id: The fault's ID.
        stage: The RTL stage that it lies in.
        match: From 0 to 1, where 1 means exactly the values that were seen. Not a probability.
    """

    id: str
    stage: str
    match: float


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Criteria:
    """When a vector's result counts as wrong, and when two wrong results count as the same.

    Each attribute has the shape (vectors,).

    Attributes:
        usual: The result on a healthy unit.
        judged: Marks the vectors to take into account.
        tolerance: A result is wrong only if it is further than this from `usual`.
        precision: Two results are the same if they are no further apart than this.
    """

    usual: Values
    judged: Marks
    tolerance: Values
    precision: Values


def _apart(left: Predicted, right: Values, distance: Values) -> Marks:
    """Mark the (vectors, faults) results that are further than `distance` from `right`."""
    marks = differ(left, right[:, np.newaxis])
    if distance.any():
        with np.errstate(invalid="ignore"):
            marks &= ~(np.abs(left - right[:, np.newaxis]) <= distance[:, np.newaxis])
    return marks


class Matcher:
    """Compares a unit's results with those that each of many faults would give.

    Args:
        predicted: Each fault's results, of shape (vectors, faults).
        criteria: Says which results are wrong.
    """

    def __init__(self, predicted: Predicted, criteria: Criteria) -> None:
        self._predicted, self._criteria = predicted, criteria
        self._wrong = self._wrong_among(predicted)
        self._wrong_counts = self._wrong.sum(axis=0)

    def _wrong_among(self, results: Predicted) -> Marks:
        criteria = self._criteria
        return _apart(results, criteria.usual, criteria.tolerance) & criteria.judged[:, np.newaxis]

    def matches(self, values: Values) -> Values:
        """Return how well each fault matches one unit's `values`, from 0 to 1.

        Of the vectors that the fault or the unit gets wrong, the match is the share that both get
        wrong. A vector counts only half if the two wrong values differ.
        """
        (wrong,) = self._wrong_among(values[:, np.newaxis])[:, 0].nonzero()
        both = self._wrong[wrong]
        differs = _apart(self._predicted[wrong], values[wrong], self._criteria.precision[wrong])
        shared, same_value = both.sum(axis=0), (both & ~differs).sum(axis=0)
        matches: Values = (
            (shared + same_value) / 2 / np.maximum(self._wrong_counts + len(wrong) - shared, 1)
        )
        return matches


class Diagnoser:
    """Ranks faults by how well they match a unit's results.

    Args:
        faults: Each fault's `id`, `stage` and `weight`.
        spreads: Marks the faults that corrupt neighbouring positions.
        matcher: Holds the results that they would give.
    """

    def __init__(self, faults: pa.Table, spreads: Marks, matcher: Matcher) -> None:
        self._faults, self._spreads, self._matcher = faults, spreads, matcher
        self._weights = faults["weight"].to_numpy()
        self._stages, self._stage_of = np.unique(faults["stage"].to_numpy(), return_inverse=True)

    @classmethod
    def of_dictionary(cls, dictionary: FaultDictionary, usual: Values, judged: Marks) -> Self:
        """Prepare to rank the faults of a dictionary, by results that must agree exactly.

        Args:
            dictionary: Each fault's sums on the vectors.
            usual: Each vector's result at the device's healthy positions.
            judged: Marks the vectors to take into account.
        """
        predicted = np.empty(dictionary.sums.shape[::-1], np.float32)
        for start in range(0, len(dictionary.sums), _FAULTS_AT_ONCE):
            batch = slice(start, start + _FAULTS_AT_ONCE)
            sums = dictionary.sums[batch]
            predicted[:, batch] = dictionary.arithmetic.on_device(sums, dictionary.healthy, usual).T
        zeros = np.zeros(len(usual))
        criteria = Criteria(usual=usual, judged=judged, tolerance=zeros, precision=zeros)
        return cls(dictionary.faults, dictionary.spreads, Matcher(predicted, criteria))

    def stage_shares(self, values: Values, sharpness: float) -> dict[str, float]:
        """Say what share of the faults that explain a unit's `values` lies in each stage.

        If there are few vectors, faults of several stages match equally well, and only their number
        tells the stages apart. A fault counts with its weight, times `exp(sharpness * match)`.
        """
        matches = self._matcher.matches(values)
        support = self._weights * np.exp(sharpness * (matches - matches.max()))
        totals = np.bincount(self._stage_of, support)
        return dict(zip(self._stages.tolist(), (totals / totals.sum()).tolist(), strict=True))

    def ranked(
        self, values: Values, *, spread: bool, most: int
    ) -> tuple[list[Suspect], list[Suspect]]:
        """Rank the faults by how well they match one position.

        A fault that corrupts none of the same vectors is left out.

        Args:
            values: The position's result for each vector.
            spread: Whether neighbouring positions are wrong too. Among faults that match equally,
                True puts first those on a wire that serves several units, and False puts them last.
                Any remaining tie goes to the fault with the larger class of equivalent faults.
            most: The greatest length of each list.

        Returns:
            The likeliest faults, and the likeliest fault of each stage. Both have the best first.
        """
        matches, faults = self._matcher.matches(values), self._faults
        order = np.lexsort((-self._weights, self._spreads != spread, -matches))
        order = order[matches[order] > 0]
        first_of_each_stage = np.sort(np.unique(self._stage_of[order], return_index=True)[1])

        def suspects(rows: Indices) -> list[Suspect]:
            return [
                Suspect(
                    id=faults["id"][row].as_py(),
                    stage=faults["stage"][row].as_py(),
                    match=float(matches[row]),
                )
                for row in rows[:most].tolist()
            ]

        return suspects(order), suspects(order[first_of_each_stage])
