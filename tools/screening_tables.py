"""The tables of docs/screening.md: what each unit's vectors expose, and how well they locate it.

Every signature, and a sample of the faults outside the database, is run on the bit-parallel
machine. Some of each are also screened from end to end, on a chip in exact mode. Healthy results
come from the reference kernel, so that the tables are the same on every host.
"""

import functools
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import stuckat
from page_tables import Rows, with_tables
from stuckat.core.seeds import choose
from stuckat.core.workers.progress import progress
from stuckat.detect.screening.candidates import candidates
from stuckat.detect.screening.circuits import Circuit, circuit_of, obstacle
from stuckat.detect.screening.device import Matmul, run_vectors
from stuckat.detect.screening.diagnosis import Diagnoser
from stuckat.detect.screening.dictionary import dictionary_of
from stuckat.detect.screening.reference import reference_kernel
from stuckat.detect.screening.selection import exposure
from stuckat.detect.screening.vectors import Marks
from stuckat.detect.screening.verdict import PASSED, screened
from stuckat.gates.netlist.faults import Fault, fault_of
from stuckat.signatures_db.database import current_units
from stuckat.signatures_db.storage.record import UnitRecord

PAGE = Path(__file__).resolve().parent.parent / "docs" / "screening.md"
OUTSIDE, END_TO_END = 1000, 20  # faults of a unit
FRESH_SEED, FRESH_BLOCKS = 1, 48  # candidates that the choice of vectors never saw
CPU, SIZE = torch.device("cpu"), 32


def _can_show(circuit: Circuit, faults: Sequence[Fault]) -> Marks:
    shown = np.zeros(len(faults), np.bool_)
    for block in range(FRESH_BLOCKS):
        if len(left := np.flatnonzero(~shown)):
            vectors = candidates(circuit, FRESH_SEED, block)
            shown[left] = exposure(circuit, [faults[at] for at in left.tolist()], vectors).any(1)
    return shown


def _end_to_end(record: UnitRecord, rows: pa.Table, exposed: Marks) -> Counter[str]:
    dictionary, matmul, counts = dictionary_of(record), Matmul(), Counter[str]()
    for at in choose(0, "end to end", len(rows), END_TO_END).tolist():
        with (
            reference_kernel(matmul),
            stuckat.inject(matmul, rows["id"][at].as_py(), mode="exact", place=(0, at % 16, 5)),
        ):
            verdict = screened(dictionary, matmul, CPU, SIZE, most=3)
        found = verdict["result"] != PASSED
        located = rows["stage"][at].as_py() in [each["stage"] for each in verdict["stages"]]
        counts.update(tried=1, found=found, agreed=int(found == exposed[at]), located=located)
    return counts


def _measured(record: UnitRecord, rows: pa.Table) -> Counter[str]:
    circuit, dictionary = circuit_of(record), dictionary_of(record)
    unit, faults = circuit.arithmetic, [fault_of(each) for each in rows["id"].to_pylist()]
    if run_vectors(dictionary, Matmul(), CPU, SIZE, lambda _: None).counts.any():
        raise SystemExit(f"this CPU does not pass the vectors of {dictionary.unit}")
    with reference_kernel(matmul := Matmul()):
        healthy = run_vectors(dictionary, matmul, CPU, SIZE, lambda _: None)
    sums = circuit.sums(faults, dictionary.vectors)
    exposed = unit.shown(sums, dictionary.healthy, healthy.usual).sum(axis=1) > 0
    missed = [faults[at] for at in np.flatnonzero(~exposed).tolist()]
    counts = Counter(
        faults=len(faults), exposed=int(exposed.sum()), missed=int(_can_show(circuit, missed).sum())
    )
    diagnoser = Diagnoser(dictionary, healthy.usual, healthy.judged)
    for at in np.flatnonzero(exposed).tolist():
        values = unit.on_device(sums[at], dictionary.healthy, healthy.usual)
        _, stages = diagnoser.ranked(values, spread=circuit.spreads(faults[at]), most=3)
        right = [each.stage == rows["stage"][at].as_py() for each in stages]
        counts.update(first=any(right[:1]), three=any(right))
    return counts + _end_to_end(record, rows, exposed)


@functools.cache
def _all(inside: bool) -> dict[str, Counter[str]]:
    records = [each for each in current_units(stuckat.open_db()).values() if not obstacle(each)]
    found = {}
    with progress("signatures" if inside else "other faults", len(records)) as advance:
        for record in records:
            rows = record.signatures
            if not inside:
                rows = record.faults.filter(pc.field("status") == "unsampled")
                rows = rows.take(choose(0, "outside", len(rows), OUTSIDE))
            found[f"`{record.info['unit']}`"] = _measured(record, rows)
            advance(1)
    return found | {"all": sum(found.values(), Counter())}


def _share(part: int, whole: int) -> str:
    """Round down, so that 100% means all."""
    return f"{1000 * part // whole / 10:.1f}%"


def _table(inside: bool) -> Rows:
    yield "Unit", "Faults", "Never shown", "Exposed", "Stage first", "In the first three"
    for name, own in _all(inside).items():
        showing = own["exposed"] + own["missed"]
        located = (_share(own[key], own["exposed"]) for key in ("first", "three"))
        yield (
            name,
            f"{own['faults']:,}",
            f"{own['faults'] - showing:,}",
            _share(own["exposed"], showing),
            *located,
        )


def _chips() -> Rows:
    yield "Faults", "Screened", "Exposed", "As predicted", "Stage in the first three"
    for name, inside in (("signatures", True), ("not in the database", False)):
        own = _all(inside)["all"]
        yield name, *(own[key] for key in ("tried", "found", "agreed", "located"))


if __name__ == "__main__":
    tables = {"inside": lambda: _table(True), "outside": lambda: _table(False), "chips": _chips}
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8"), tables), encoding="utf-8")
    print(f"rewrote {PAGE}", file=sys.stderr)
