"""Rank the faults, and the RTL stages, that best explain the wrong values at one position.

Screening makes every position of a matmul's output compute the same test dot products, which are
called vectors. The fault dictionary (`dictionary.py`) predicts each fault's result on each vector.
A fault matches a position well if both get the same vectors wrong, and with the same values.
`verdict.py` reports the best matches.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stuckat.detect.screening.dictionary import FaultDictionary
from stuckat.detect.screening.vectors import Indices, Marks, Values, differ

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


class Diagnoser:
    """Compares a device's wrong values with those that each fault of a dictionary would give.

    Args:
        dictionary: Each fault's sums on the vectors.
        usual: Each vector's result at the device's healthy positions.
        judged: Marks the vectors to take into account.
    """

    def __init__(self, dictionary: FaultDictionary, usual: Values, judged: Marks) -> None:
        self._dictionary, self._usual, self._judged = dictionary, usual, judged
        shape = dictionary.sums.shape[::-1]  # (vectors, faults)
        self._predicted: NDArray[np.float32] = np.empty(shape, np.float32)
        for start in range(0, len(dictionary.sums), _FAULTS_AT_ONCE):
            batch = slice(start, start + _FAULTS_AT_ONCE)
            sums = dictionary.sums[batch]
            self._predicted[:, batch] = dictionary.arithmetic.on_device(
                sums, dictionary.healthy, usual
            ).T
        self._wrong = differ(self._predicted, usual[:, np.newaxis]) & judged[:, np.newaxis]
        self._wrong_counts = self._wrong.sum(axis=0)
        self._weights = dictionary.faults["weight"].to_numpy()
        stages = dictionary.faults["stage"].to_numpy()
        self._stage_of = np.unique(stages, return_inverse=True)[1]

    def _matches(self, values: Values) -> NDArray[np.float64]:
        """Return how well each fault matches one position's `values`, from 0 to 1.

        Of the vectors that the fault or the position gets wrong, the match is the share that both
        get wrong. A vector counts only half if the two wrong values differ.
        """
        (wrong_vectors,) = (differ(values, self._usual) & self._judged).nonzero()
        both = self._wrong[wrong_vectors].sum(axis=0)
        same_value = (
            ~differ(self._predicted[wrong_vectors], values[wrong_vectors, np.newaxis])
        ).sum(axis=0)
        matches: NDArray[np.float64] = (
            (both + same_value) / 2 / np.maximum(self._wrong_counts + len(wrong_vectors) - both, 1)
        )
        return matches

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
        matches, faults = self._matches(values), self._dictionary.faults
        order = np.lexsort((-self._weights, self._dictionary.spreads != spread, -matches))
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
