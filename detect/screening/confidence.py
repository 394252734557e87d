"""Decide whether the stage that screening ranks first can be trusted.

The ranking in `diagnosis.py` knows only a sample of one model's faults, and always has a best one.
But a real defect has no label. So this module simulates every fault of every permanent model, and
keeps those that give exactly the values that were seen. The first stage is *clear* only if all of
them lie in it.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from stuckat.detect.screening.circuits import Circuit, circuit_of
from stuckat.detect.screening.device import Readings
from stuckat.detect.screening.dictionary import FaultDictionary
from stuckat.detect.screening.subcircuit import lanes_per_fault
from stuckat.detect.screening.vectors import Indices, Marks, Values, differ
from stuckat.gates.netlist.fault_models import FAULT_MODELS, FaultModel
from stuckat.gates.netlist.faults import Fault, FaultList
from stuckat.gates.simulate.bits import BLOCK
from stuckat.signatures_db.storage.record import UnitRecord, fault_labels

CLEAR, UNCLEAR, NO_MATCH = "clear", "unclear", "no match"
PERMANENT_MODELS = tuple(model for model in FAULT_MODELS.values() if model.is_permanent)

_EARLY_ROUNDS = (8, 32)  # Most faults are ruled out on this many vectors, before all are run.
_FAULTS_AT_ONCE = 8192
_MOST_GATES = 2_000_000_000  # A round that would evaluate more gates than this is not begun.


class _TooManyFaultsError(Exception):
    """A round of the search would take too long."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ExactMatch:
    """The faults of one model and one stage that give exactly a position's values.

    Attributes:
        fault_model: The model's name.
        stage: The stage.
        faults: How many classes of equivalent faults they are.
        id: The ID of one of them.
    """

    fault_model: str
    stage: str
    faults: int
    id: str


@functools.lru_cache(maxsize=32)
def all_faults(
    record: UnitRecord, model: FaultModel
) -> tuple[Circuit, FaultList, Indices, Indices]:
    """Return a unit's simulator, its list of a model's faults, and their `unlike_faults`."""
    circuit, fault_list = circuit_of(record), FaultList(record.netlist, model)
    return circuit, fault_list, *circuit.unlike_faults(fault_list)


@dataclass(frozen=True, slots=True, eq=False)
class _Search:
    """Rules out the faults that do not give one position's `values`."""

    dictionary: FaultDictionary
    readings: Readings
    values: Values

    def _telling_order(self) -> Indices:
        """Order the vectors outside rotations so that the first few rule out the most faults."""
        usable = self.readings.judged & (np.ptp(self.dictionary.vectors.below, axis=1) == 0)
        (rows,) = usable.nonzero()
        values = self.values[rows]
        # Most faults leave a given vector right, and many give an infinity or a NaN.
        keys = ~np.isfinite(values), ~differ(values, self.readings.usual[rows])
        order: Indices = rows[np.lexsort(keys)]
        return order

    def _agree(
        self, circuit: Circuit, faults: list[Fault], rows: Indices | None, *, first_tile: bool
    ) -> Marks:
        """Mark the faults that give the values on the vectors `rows`, or on all if that is None."""
        dictionary, at = self.dictionary, slice(None) if rows is None else rows
        vectors = dictionary.vectors if rows is None else dictionary.vectors.take(rows)
        lane_gates = lanes_per_fault(len(vectors)) * circuit.cost(circuit.arithmetic.length)
        if len(faults) * lane_gates > _MOST_GATES * BLOCK:
            raise _TooManyFaultsError
        usual, judged = self.readings.usual[at], self.readings.judged[at]
        marks = np.zeros(len(faults), np.bool_)
        for start in range(0, len(faults), _FAULTS_AT_ONCE):
            batch = slice(start, start + _FAULTS_AT_ONCE)
            sums = circuit.sums(faults[batch], vectors, first_tile=first_tile)
            results = circuit.arithmetic.on_device(sums, dictionary.healthy[at], usual)
            marks[batch] = ~(differ(results, self.values[at]) & judged).any(axis=1)
        return marks

    def survivors(self, model: FaultModel) -> Indices:
        """Return the numbers of a model's faults that give the values, in any tile of a matmul."""
        circuit, fault_list, numbers, _ = all_faults(self.dictionary.record, model)
        order = self._telling_order()

        def agreeing(numbers: Indices, rows: Indices | None, *, first_tile: bool) -> Indices:
            faults = fault_list.faults(numbers)
            return numbers[self._agree(circuit, faults, rows, first_tile=first_tile)]

        # What a fault in an array's readout is predicted to give depends on all the vectors.
        in_readout = np.array(list(map(circuit.in_readout, fault_list.faults(numbers))))
        found = [agreeing(numbers[in_readout], None, first_tile=True)]
        for first_tile in (True, False) if circuit.keeps_sum and model.has_memory else (True,):
            left = numbers[~in_readout]
            for rows in (*(order[:count] for count in _EARLY_ROUNDS), None):
                left = agreeing(left, rows, first_tile=first_tile)
            found.append(left)
        return np.unique(np.concatenate(found))


def exact_matches(
    dictionary: FaultDictionary, readings: Readings, values: Values
) -> list[ExactMatch] | None:
    """Find all the permanent faults of a unit that give one position's `values`.

    Returns:
        Those faults, by model and stage, or None if the unit is too large to try them all.
    """
    record, search, matches = dictionary.record, _Search(dictionary, readings, values), []
    for model in PERMANENT_MODELS:
        try:
            fault_list, numbers = all_faults(record, model)[1], search.survivors(model)
        except _TooManyFaultsError:
            return None
        labels = fault_labels(record.netlist, fault_list, numbers)
        stages = np.unique(labels["stage"].to_pylist(), return_index=True, return_counts=True)
        matches += [
            ExactMatch(
                fault_model=model.name, stage=stage, faults=count, id=labels["id"][first].as_py()
            )
            for stage, first, count in zip(*(column.tolist() for column in stages), strict=True)
        ]
    return matches


def confidence_in(stage: str | None, matches: list[ExactMatch] | None) -> dict[str, Any]:
    """Judge the `stage` that was ranked first, if any was, and return entries for the verdict."""
    stages, confidence = {match.stage for match in matches or ()}, UNCLEAR
    if matches is None:
        note = "The unit has too many faults to try them all."
    elif not matches:
        confidence = UNCLEAR if stage else NO_MATCH
        note = "No stuck-at or transition fault of this unit gives exactly these values."
    elif stages == {stage}:
        confidence, note = CLEAR, "Every fault that gives exactly these values lies in that stage."
    elif len(stages) > 1:
        note = "Faults in several stages give exactly these values."
    else:
        note = (
            f"The ranking's sample lacks the faults in {matches[0].stage} that give these values."
        )
    return {
        "confidence": confidence,
        "confidence_note": note,
        "exact_matches": list(map(dataclasses.asdict, matches or ())),
    }
