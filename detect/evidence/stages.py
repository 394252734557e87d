"""Rank the RTL stages by how well their faults reproduce the wrong values in some evidence.

The candidates are all the faults of a unit's netlist, and not only those that its database sampled.
That is affordable in two rounds. The first tries every fault on a few dot products, and the second
tries the best of them on all. `screening/diagnosis.py` does the matching.

A ranking keeps to one fault model, and assumes that the fault acts every time. A real defect need
do neither, so `cross_checked` looks for signs of that before a stage is called clear.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from stuckat.core.seeds import random_words
from stuckat.core.workers.parallel import Advance
from stuckat.detect.evidence.dot_products import DotProduct, predicted
from stuckat.detect.screening.circuits import Circuit
from stuckat.detect.screening.confidence import CLEAR, NO_MATCH, UNCLEAR, all_faults
from stuckat.detect.screening.diagnosis import Criteria, Diagnoser, Matcher
from stuckat.detect.screening.subcircuit import lanes_per_fault
from stuckat.detect.screening.vectors import Indices, Marks, Values
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.gates.netlist.faults import FaultList
from stuckat.gates.simulate.bits import BLOCK
from stuckat.signatures_db.storage.record import UnitRecord, fault_labels

ROUNDS = 2

Groups = Sequence[Sequence[DotProduct]]  # The dot products of one group have one length.

_FIRST_ROUND_DOT_PRODUCTS = 8
_MOST_FAULTS = (1 << 17, 2047)  # of one unit, in the first round and in the second
_MOST_GATES = 150_000_000  # The gates that a round may evaluate for one unit, in about a second.
# Summing in another order typically moves an FP32 sum by less than this share of `sum(|a * b|)`.
_SUM_PRECISION = 2.0**-22
# The constants below were chosen on other faults than those of docs/results/screening.md.
_SHARPNESS = 16  # It grows with the square root of the wrong dot products, which are correlated.
_UNEXPLAINED_SPREAD = 1e-3  # multiplies a fault's weight if it cannot reach the wrong neighbours
_UNSEEN_SPREAD = 0.1  # does so if it should have reached neighbours, but none is wrong
_CHANCE_VALUES = 4  # One of so many faults may give this many of the wrong values by chance.
_CLEAR_MATCH, _CLEAR_SHARE, _CLEAR_WRONG_DOT_PRODUCTS = 0.75, 0.9, 4


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Candidates:
    """The faults that came through the first round, and the results that they would give.

    Attributes:
        faults: Each one's `id`, `stage` and `weight`. All the faults of a unit together weigh 1, so
            that no unit is favoured for its size.
        spreads: Marks those that corrupt neighbouring outputs.
        may_spread: Marks those that can.
        results: Their results, of shape (dot products, faults).
        share_tried: The least share of a unit's faults that the first round had time for.
    """

    faults: pa.Table
    spreads: Marks
    may_spread: Marks
    results: Values
    share_tried: float

    def only(self, kept: Marks) -> Self:
        """Leave out the faults that are not marked."""
        return dataclasses.replace(
            self,
            faults=self.faults.filter(kept),
            spreads=self.spreads[kept],
            may_spread=self.may_spread[kept],
            results=self.results[:, kept],
        )


@functools.lru_cache(maxsize=32)
def _faults_of(record: UnitRecord, model: FaultModel) -> tuple[Circuit, FaultList, Indices, Values]:
    """Return what `all_faults` does, in a random order, and with weights that add up to 1."""
    circuit, fault_list, numbers, weights = all_faults(record, model)
    order = random_words(0, "evidence faults", len(numbers)).argsort()
    return circuit, fault_list, numbers[order], weights[order] / weights.sum()


def _criteria(dot_products: Sequence[DotProduct]) -> Criteria:
    return Criteria(
        usual=np.array([item.exact for item in dot_products]),
        judged=np.ones(len(dot_products), np.bool_),
        tolerance=np.array([item.tolerance for item in dot_products]),
        precision=np.array([np.abs(item.a * item.b).sum() for item in dot_products])
        * _SUM_PRECISION,
    )


def _values(dot_products: Sequence[DotProduct]) -> Values:
    return np.array([item.value for item in dot_products])


def _affordable_faults(circuit: Circuit, groups: Groups) -> int:
    """Count the faults that one round can simulate on these dot products."""
    lane_gates = sum(
        circuit.cost(len(group[0].a)) * lanes_per_fault(len(group)) for group in groups
    )
    return max(1, _MOST_GATES * BLOCK // lane_gates)


def _candidates_in(
    record: UnitRecord, groups: Groups, advance: Advance, model: FaultModel
) -> Candidates:
    circuit, fault_list, numbers, weights = _faults_of(record, model)
    first = groups[0][:_FIRST_ROUND_DOT_PRODUCTS]
    tried = min(len(numbers), _MOST_FAULTS[0], _affordable_faults(circuit, [first]))
    # The faults are sorted by number because those on one gate are then simulated together.
    order = numbers[:tried].argsort()
    results = predicted(circuit, fault_list.faults(numbers[order]), first)
    matches = Matcher(results, _criteria(first)).matches(_values(first))
    advance(1)
    # Ties are broken in the random order, so that they favour no stage.
    best = order[np.lexsort((order, -matches))]
    best = best[: min(_MOST_FAULTS[1], _affordable_faults(circuit, groups))]
    faults = fault_list.faults(numbers[best])
    results = np.vstack([predicted(circuit, faults, group) for group in groups])
    advance(1)
    labels, share = fault_labels(record.netlist, fault_list, numbers[best]), tried / len(numbers)
    return Candidates(
        faults=pa.table(
            {"id": labels["id"], "stage": labels["stage"], "weight": weights[best] / share}
        ),
        spreads=np.array(list(map(circuit.spreads, faults))),
        may_spread=np.array(list(map(circuit.may_spread, faults))),
        results=results,
        share_tried=share,
    )


def candidates_for(
    records: Sequence[UnitRecord], groups: Groups, advance: Advance, model: FaultModel = STUCK_AT
) -> Candidates:
    """Simulate the faults of some units, and keep those that come nearest to the recorded values.

    Args:
        records: The units.
        groups: The dot products, from `dot_products.grouped`.
        advance: Is called with 1 after each of a unit's `ROUNDS`, to show progress.
        model: The model of the faults.
    """
    parts = [_candidates_in(record, groups, advance, model) for record in records]
    return Candidates(
        faults=pa.concat_tables([part.faults for part in parts]),
        spreads=np.concatenate([part.spreads for part in parts]),
        may_spread=np.concatenate([part.may_spread for part in parts]),
        results=np.hstack([part.results for part in parts]),
        share_tried=min(part.share_tried for part in parts),
    )


def _confidence(match: float, share: float, dot_products: Sequence[DotProduct]) -> tuple[str, str]:
    """Say how far a ranking can be trusted and why, from its best match and its first share."""
    # A fault gets a match of one half by being wrong in the same places, with any values.
    if match <= (1 + min(0.5, _CHANCE_VALUES / len(dot_products))) / 2:
        return (
            NO_MATCH,
            "No fault of these units gives such values, so it may lie in other circuits.",
        )
    if sum(item.is_wrong for item in dot_products) < _CLEAR_WRONG_DOT_PRODUCTS:
        return UNCLEAR, "So few wrong values cannot settle the stage."
    if match < _CLEAR_MATCH:
        return UNCLEAR, "Even the best faults give only some of the wrong values."
    if share < _CLEAR_SHARE:
        return UNCLEAR, "Faults in several stages explain the values about equally well."
    return CLEAR, ""


def ranking_of(
    candidates: Candidates, groups: Groups, *, neighbours: bool, most: int = 5
) -> dict[str, Any]:
    """Rank the stages and the faults, and return the ranking as data that JSON can hold.

    Args:
        candidates: The faults, with their results on `groups`.
        groups: The dot products.
        neighbours: Whether the device got neighbouring outputs wrong.
        most: How many stages, and how many faults, to list.

    Returns:
        The `confidence` and a `note` on it, and the lists `stages` and `signatures`, which are
        empty if no fault matches. Stages of the same name in different units count as one.
    """
    dot_products = [item for group in groups for item in group]
    values, wrong = _values(dot_products), sum(item.is_wrong for item in dot_products)
    if neighbours:
        factors = np.where(candidates.may_spread, 1, _UNEXPLAINED_SPREAD)
    else:
        factors = np.where(candidates.spreads, _UNSEEN_SPREAD, 1)
    table = candidates.faults
    table = table.drop_columns("weight").append_column(
        "weight", [table["weight"].to_numpy() * factors]
    )
    diagnoser = Diagnoser(
        table, candidates.spreads, Matcher(candidates.results, _criteria(dot_products))
    )
    faults, stages = diagnoser.ranked(values, spread=neighbours, most=_MOST_FAULTS[1])
    shares = diagnoser.stage_shares(values, _SHARPNESS * math.sqrt(wrong))
    stages.sort(key=lambda suspect: -shares[suspect.stage])
    match = faults[0].match if faults else 0
    confidence, note = _confidence(match, max(shares.values()), dot_products)
    if candidates.share_tried < 1:
        note += f" There was time for only {candidates.share_tried:.0%} of one unit's faults."
    most = 0 if confidence == NO_MATCH else most
    return {
        "confidence": confidence,
        "note": note.strip(),
        "stages": [
            dataclasses.asdict(item) | {"share": shares[item.stage]} for item in stages[:most]
        ],
        "signatures": list(map(dataclasses.asdict, faults[:most])),
    }


def best_match(ranking: Mapping[str, Any]) -> float:
    """Return the match of a ranking's best fault, or 0 if it names none."""
    return float(ranking["signatures"][0]["match"]) if ranking["signatures"] else 0


def cross_checked(
    ranking: Mapping[str, Any], rivals: Mapping[FaultModel, Mapping[str, Any]], groups: Groups
) -> dict[str, Any]:
    """Add to a ranking that leaves values unexplained any signs of another kind of defect.

    Args:
        ranking: What `ranking_of` returned. Its best match is below 1.
        rivals: The rankings among the faults of the other permanent models.
        groups: The dot products.
    """
    notes, is_doubtful = [], False
    for model, rival in rivals.items():
        if best_match(rival) > best_match(ranking):
            notes.append(f"A {model} fault fits better; try --fault-model {model}.")
            first_stages = [
                [row["stage"] for row in side["stages"][:1]] for side in (ranking, rival)
            ]
            is_doubtful |= first_stages[0] != first_stages[1]
    if not notes and any(item.varies for group in groups for item in group):
        notes.append("The same operands gave right and wrong results, as with a marginal defect.")
        is_doubtful = True
    is_lowered = is_doubtful and ranking["confidence"] == CLEAR
    return {
        **ranking,
        "confidence": UNCLEAR if is_lowered else ranking["confidence"],
        "note": " ".join([ranking["note"], *notes]).strip(),
    }
