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


def _telling_order(dictionary: FaultDictionary, readings: Readings, values: Values) -> Indices:
    """Order the vectors outside rotations so that the first few rule out the most faults."""
    usable = readings.judged & (np.ptp(dictionary.vectors.below, axis=1) == 0)
    wrong = differ(values, readings.usual)
    # Many faults give an infinity or a NaN, and most leave a given vector right.
    (indices,) = usable.nonzero()
    return indices[np.lexsort((~np.isfinite(values[indices]), ~wrong[indices]))]


def _gives_values(
    circuit: Circuit,
    faults: list[Fault],
    dictionary: FaultDictionary,
    readings: Readings,
    values: Values,
    rows: Indices | None,
) -> Marks:
    """Mark the faults that give `values` on the vectors `rows`, or on all if that is None."""
    vectors = dictionary.vectors if rows is None else dictionary.vectors.take(rows)
    at = slice(None) if rows is None else rows
    marks = np.zeros(len(faults), np.bool_)
    for start in range(0, len(faults), _FAULTS_AT_ONCE):
        batch = slice(start, start + _FAULTS_AT_ONCE)
        sums = circuit.sums(faults[batch], vectors)
        results = circuit.arithmetic.on_device(sums, dictionary.healthy[at], readings.usual[at])
        marks[batch] = ~(differ(results, values[at]) & readings.judged[at]).any(axis=1)
    return marks


def exact_matches(
    dictionary: FaultDictionary, readings: Readings, values: Values
) -> list[ExactMatch] | None:
    """Find all the permanent faults of a unit that give one position's `values`.

    Returns:
        Those faults, by model and stage, or None if the unit is too large to try them all.
    """
    record, order, matches = dictionary.record, _telling_order(dictionary, readings, values), []
    for model in PERMANENT_MODELS:
        circuit, fault_list, numbers, _ = all_faults(record, model)
        for rows in (*(order[:count] for count in _EARLY_ROUNDS), None):
            lanes = lanes_per_fault(len(values if rows is None else rows))
            if len(numbers) * lanes * circuit.cost(circuit.arithmetic.length) > _MOST_GATES * BLOCK:
                return None
            faults = fault_list.faults(numbers)
            # What a fault in an array's readout is predicted to give depends on all the vectors.
            kept = np.array([rows is not None and circuit.in_readout(f) for f in faults], np.bool_)
            tried = [faults[index] for index in np.flatnonzero(~kept).tolist()]
            kept[~kept] = _gives_values(circuit, tried, dictionary, readings, values, rows)
            numbers = numbers[kept]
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
