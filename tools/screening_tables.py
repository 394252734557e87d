"""Rewrite the tables of docs/results/screening.md: the faults that screening exposes and locates.

Screening tests a device with a few dot products, its *vectors*, which were chosen from many random
*candidates*. This script runs those vectors through each unit's gates, with two kinds of fault: all
those that have a signature in the database, and a sample of those that were never simulated. A few
of each kind are also injected into a simulated chip, and screened as `stuckat screen` does it.

Healthy results come from `reference_kernel` and not from torch's matmul, so that the tables are the
same on every host.

`evidence_trials.py` computes the page's tables about an alarm's evidence, and
`defect_trials.py` those about transition, marginal and transient faults.
"""

import argparse
import functools
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import defect_trials
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import evidence_trials
import stuckat
from page_tables import Rows, with_tables
from stuckat.core.seeds import choose
from stuckat.core.workers.progress import progress
from stuckat.detect.screening.candidates import candidates
from stuckat.detect.screening.circuits import Circuit, circuit_of, why_not_screenable
from stuckat.detect.screening.device import Matmul, run_vectors
from stuckat.detect.screening.diagnosis import Diagnoser
from stuckat.detect.screening.dictionary import dictionary_of
from stuckat.detect.screening.proofs import settle
from stuckat.detect.screening.reference import reference_kernel
from stuckat.detect.screening.selection import exposure
from stuckat.detect.screening.vectors import Marks
from stuckat.detect.screening.verdict import PASSED, screened
from stuckat.gates.netlist.faults import Fault, fault_of
from stuckat.signatures_db.database import current_units
from stuckat.signatures_db.storage.record import UnitRecord

PAGE = Path(__file__).resolve().parent.parent / "docs" / "results" / "screening.md"
EVIDENCE_HEADING = "\n## From an alarm's evidence\n"
MODELS_HEADING = "\n## Transition, marginal and transient faults\n"
FAULTS_OUTSIDE = 1000  # For each unit, the most faults to draw from outside the database.
FAULTS_ON_A_CHIP = 20  # For each unit and kind of fault, how many to screen on a simulated chip.
FRESH_SEED, FRESH_BLOCKS = 1, 48  # For fresh candidates, which played no part in the choice.
CPU, SIZE = torch.device("cpu"), 32  # Each matmul's output has SIZE rows and SIZE columns.


def _visible_on_fresh_candidates(circuit: Circuit, faults: Sequence[Fault]) -> Marks:
    """Mark the faults that change a matmul's result on at least one fresh candidate."""
    visible = np.zeros(len(faults), np.bool_)
    for block in range(FRESH_BLOCKS):
        if len(remaining := np.flatnonzero(~visible)):
            vectors = candidates(circuit, FRESH_SEED, block)
            remaining_faults = [faults[index] for index in remaining.tolist()]
            visible[remaining] = exposure(circuit, remaining_faults, vectors).any(1)
    return visible


def _screen_on_chips(record: UnitRecord, rows: pa.Table, exposed: Marks) -> Counter[str]:
    """Screen a few of the faults in `rows` on a simulated chip.

    Returns:
        Four counts: the faults `tried`; those `found`; the verdicts that `agreed` with `exposed`,
        which is the prediction from the gates alone; and the faults `located`, whose RTL stage was
        among the three likeliest.
    """
    dictionary, matmul, counts = dictionary_of(record), Matmul(), Counter[str]()
    for row in choose(0, "end to end", len(rows), FAULTS_ON_A_CHIP).tolist():
        with (
            reference_kernel(matmul),
            stuckat.inject(matmul, rows["id"][row].as_py(), mode="exact", place=(0, row % 16, 5)),
        ):
            verdict = screened(dictionary, matmul, CPU, SIZE, most=3)
        found = verdict["result"] != PASSED
        located = rows["stage"][row].as_py() in [suspect["stage"] for suspect in verdict["stages"]]
        counts.update(tried=1, found=found, agreed=int(found == exposed[row]), located=located)
    return counts


def _measure_unit(record: UnitRecord, rows: pa.Table) -> Counter[str]:
    """Simulate the faults in `rows` on one unit's vectors.

    Returns:
        The number of `faults`; how many were `exposed`; how many were `missed` although another
        vector shows them, and how many of those only the SAT solver `solved`; how many were
        `proved` invisible; and how many had their stage ranked `first`, or in the `top_three`. The
        counts of `_screen_on_chips` are added to these.
    """
    circuit, dictionary = circuit_of(record), dictionary_of(record)
    unit, faults = circuit.arithmetic, list(map(fault_of, rows["id"].to_pylist()))
    if run_vectors(dictionary, Matmul(), CPU, SIZE, lambda _: None).counts.any():
        raise SystemExit(f"this CPU does not pass the vectors of {dictionary.unit}")
    with reference_kernel(matmul := Matmul()):
        healthy = run_vectors(dictionary, matmul, CPU, SIZE, lambda _: None)
    sums = circuit.sums(faults, dictionary.vectors)
    exposed = unit.shown(sums, dictionary.healthy, healthy.usual).sum(axis=1) > 0
    unexposed = [faults[row] for row in np.flatnonzero(~exposed).tolist()]
    missed = _visible_on_fresh_candidates(circuit, unexposed)
    settlement = settle(circuit, unexposed, is_ieee=True)
    ids = pa.array(rows["id"].filter(~exposed).to_pylist(), pa.string())
    stored = record.faults["proof"].take(pc.index_in(ids, record.faults["id"].combine_chunks()))
    proved = settlement.proved | (stored.to_numpy() == "untestable")
    if (proved & (missed | settlement.shown)).any():
        raise SystemExit(f"a vector exposes a fault of {dictionary.unit} that was proved invisible")
    counts = Counter(
        faults=len(faults),
        exposed=int(exposed.sum()),
        missed=int((missed | settlement.shown).sum()),
        solved=int((settlement.shown & ~missed).sum()),
        proved=int(proved.sum()),
    )
    diagnoser = Diagnoser.of_dictionary(dictionary, healthy.usual, healthy.judged)
    for row in np.flatnonzero(exposed).tolist():
        values = unit.on_device(sums[row], dictionary.healthy, healthy.usual)
        _, stages = diagnoser.ranked(values, spread=circuit.spreads(faults[row]), most=3)
        is_right = [suspect.stage == rows["stage"][row].as_py() for suspect in stages]
        counts.update(first=any(is_right[:1]), top_three=any(is_right))
    return counts + _screen_on_chips(record, rows, exposed)


@functools.cache
def _counts_by_unit(*, in_database: bool) -> dict[str, Counter[str]]:
    """Measure every unit that can be screened. The key "all" holds the totals."""
    units = current_units(stuckat.open_db())
    records = [record for record in units.values() if not why_not_screenable(record)]
    counts = {}
    with progress("signatures" if in_database else "other faults", len(records)) as advance:
        for record in records:
            rows = record.signatures
            if not in_database:
                rows = record.faults.filter(pc.field("status") == "unsampled")
                rows = rows.take(choose(0, "outside", len(rows), FAULTS_OUTSIDE))
            counts[f"`{record.info['unit']}`"] = _measure_unit(record, rows)
            advance(1)
    return counts | {"all": sum(counts.values(), Counter())}


def _percent(part: int, whole: int) -> str:
    """Write a share as a percentage. It is rounded down, so that 100% means every one."""
    return f"{1000 * part // whole / 10:.1f}%"


def _units_table(*, in_database: bool) -> Rows:
    yield (
        "Unit",
        "Faults",
        "Proved invisible",
        "Undecided",
        "Shown only by the solver",
        "Exposed",
        "Right stage first",
        "Right stage in top three",
    )
    for name, counts in _counts_by_unit(in_database=in_database).items():
        possible = counts["faults"] - counts["proved"]
        yield (
            name,
            f"{counts['faults']:,}",
            f"{counts['proved']:,}",
            f"{possible - counts['exposed'] - counts['missed']:,}",
            f"{counts['solved']:,}",
            _percent(counts["exposed"], possible),
            _percent(counts["first"], counts["exposed"]),
            _percent(counts["top_three"], counts["exposed"]),
        )


def _chips_table() -> Rows:
    yield "Faults", "Screened", "Exposed", "Verdict as predicted", "Right stage in top three"
    for name, in_database in (("in the database", True), ("not in the database", False)):
        totals = _counts_by_unit(in_database=in_database)["all"]
        yield name, *(totals[key] for key in ("tried", "found", "agreed", "located"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"Rewrite the tables of {PAGE.name}.")
    parser.add_argument(
        "part", nargs="?", choices=("vectors", "evidence", "models"), help="default: all"
    )
    part = parser.parse_args().part
    of_vectors, of_evidence = PAGE.read_text(encoding="utf-8").split(EVIDENCE_HEADING)
    of_evidence, of_models = of_evidence.split(MODELS_HEADING)
    if part in (None, "vectors"):
        tables = {
            "inside": lambda: _units_table(in_database=True),
            "outside": lambda: _units_table(in_database=False),
            "chips": _chips_table,
        }
        of_vectors = with_tables(of_vectors, tables)
    if part in (None, "evidence"):
        tables = {
            "default": evidence_trials.default_table,
            "units": evidence_trials.units_table,
            "checksum": evidence_trials.checksum_table,
            "storage": evidence_trials.storage_table,
            "verdicts": evidence_trials.verdicts_table,
        }
        of_evidence = with_tables(of_evidence, tables)
    if part in (None, "models"):
        tables = {
            "transition": defect_trials.transition_table,
            "limits": defect_trials.limits_table,
            "duty": defect_trials.duty_table,
            "defects": defect_trials.verdicts_table,
            "alarms": defect_trials.evidence_table,
        }
        with warnings.catch_warnings(action="ignore"):  # Many faults change nothing, and say so.
            of_models = with_tables(of_models, tables)
    page = of_vectors + EVIDENCE_HEADING + of_evidence + MODELS_HEADING + of_models
    PAGE.write_text(page, encoding="utf-8")
    print(f"rewrote {PAGE}", file=sys.stderr)
