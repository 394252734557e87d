"""Regenerate the bundled database from the built-in units, as `make rtl` does.

The bundled database is the one that is installed with stuckat. Each unit's RTL and netlist must
pass their regression tests before its faults are simulated. All this is slow, so each finished unit
is kept in a work folder, and is reused until its RTL, its input vectors or the extractor's code
changes. `make prove` adds the proofs of which faults are testable, and resumes in the same way.
"""

import dataclasses
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from stuckat import core
from stuckat.cocotb_tb.regression import check_netlist, check_rtl
from stuckat.core.errors import CheckFailedError, unknown_name_error
from stuckat.core.files.atomic import digest
from stuckat.core.workers.parallel import Advance, map_processes
from stuckat.core.workers.progress import print_status, without_bars
from stuckat.extractor.extract import extract
from stuckat.extractor.proofs import prove
from stuckat.extractor.revisions import revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.signatures_db.storage.folder import read_records
from stuckat.signatures_db.storage.record import UnitRecord
from stuckat.signatures_db.storage.schema import PROOFS
from stuckat.signatures_db.storage.writing import write_records

_PACKAGES = ("core", "gates", "cocotb_tb", "signatures_db", "extractor")
# In a large unit, the solver's default limit would double the time, for a handful of faults.
_LARGE_GATES, _CONFLICTS_IF_LARGE = 10_000, 14_000


def _code_digest() -> str:
    """Hash the source of every package that can affect an extraction."""
    root = Path(core.__file__).parent.parent
    files = sorted(file for package in _PACKAGES for file in (root / package).rglob("*.py"))
    return digest(*(file.read_bytes() for file in files))


def _extract_or_reuse(
    design: BuiltInDesign, frozen: list[UnitRecord], work: Path, jobs: int
) -> Path:
    """Verify and extract one design, unless `work` has a result from the same inputs and code.

    Returns:
        The folder within `work` that holds the result, as a database of one unit.
    """
    revision = revision_of(design, frozen)
    stimulus = make_stimulus(revision)
    inputs = (design.source_digest(), revision.netlist.digest, stimulus.digest, stimulus.origin)
    done = work / f"{design.name}-{digest(_code_digest(), str(design.bundled), *inputs)[:16]}"
    if done.exists():
        print_status(f"{design.name}: unchanged; reusing {done}")
    else:
        for check in check_rtl(design, seed=0) + check_netlist(design, revision.netlist, seed=0):
            if check.failure:
                raise CheckFailedError(f"{design.name} fails ({check.check}): {check.failure}")
        write_records(done, [extract(revision, stimulus, sample=design.bundled, jobs=jobs)])
    return done


def _extract_all(
    designs: Sequence[BuiltInDesign], frozen: list[UnitRecord], work: Path, jobs: int
) -> list[UnitRecord]:
    """Return each design's record, working on several designs at once.

    Much of the work on one design can use only one core, so each design gets a core of its own. The
    slowest go first, so that the cores finish together: those with a clock, then the widest.
    """

    def effort(design: BuiltInDesign) -> tuple[bool, int]:
        values = sum(len(bus.columns) for bus in design.inputs)
        return design.clock is not None, design.bundled * values

    def run(design: BuiltInDesign, _: Advance) -> Path:
        return _extract_or_reuse(design, frozen, work, max(1, jobs // len(designs)))

    ordered = sorted(designs, key=effort, reverse=True)
    with without_bars():
        folders = map_processes(run, ordered, lambda _: None, jobs)
    folder_of = {design.name: folder for design, folder in zip(ordered, folders, strict=True)}
    return [read_records(folder_of[design.name])[0] for design in designs]


def _signature_ids(records: Iterable[UnitRecord]) -> set[str]:
    return {identifier for record in records for identifier in record.signatures["id"].to_pylist()}


def regenerate(designs: Iterable[BuiltInDesign], bundle: Path, work: Path, *, jobs: int) -> None:
    """Verify and extract each design, and then replace the database at `bundle`.

    Users cite signature IDs, so none may disappear. If a unit's RTL has changed, its old netlist
    and signatures stay in the database, marked as not current.

    Args:
        designs: The built-in units. Those that are not meant to be bundled are skipped.
        bundle: The database's folder, which need not exist yet.
        work: The folder in which finished units are kept for later runs.
        jobs: How many cores to use.

    Raises:
        CheckFailedError: A unit fails its checks, or an ID would lose its signature. The database
            is then left as it was.
    """
    frozen = read_records(bundle) if bundle.exists() else []
    records = _extract_all([design for design in designs if design.bundled], frozen, work, jobs)
    # Proofs depend only on the netlist, so they last for as long as their revision does.
    proved = {record.name: record for record in frozen if record.is_proved}
    records = [
        record.with_proofs(proved[record.name].proofs) if record.name in proved else record
        for record in records
    ]
    current = {record.name for record in records}
    records += [
        dataclasses.replace(record, info={**record.info, "current": False})
        for record in frozen
        if record.name not in current
    ]
    if lost := sorted(_signature_ids(frozen) - _signature_ids(records)):
        raise CheckFailedError(
            f"{len(lost):,} bundled IDs, such as {lost[0]}, would lose their signatures; keep the "
            "sample at least as large, and the vectors that expose them in the stimulus"
        )
    write_records(bundle, records, smallest=True)
    print_status(f"wrote {len(_signature_ids(records)):,} signatures to {bundle}")


def prove_bundle(bundle: Path, work: Path, *, jobs: int, units: Collection[str] = ()) -> None:
    """Seek a test for every fault of the database at `bundle`, and store the verdicts in it.

    Args:
        bundle: The database's folder.
        work: The folder in which finished revisions are kept for later runs.
        jobs: How many cores to use. Each works on one revision at a time.
        units: The units to prove, in all their revisions. By default, every unit.

    Raises:
        UnknownNameError: The database lacks one of `units`.
        CheckFailedError: A verdict contradicts a signature, or a verdict that is stored.
    """
    records, code = read_records(bundle), _code_digest()
    known = {record.info["unit"] for record in records}
    for unit in set(units) - known:
        raise unknown_name_error("unit", unit, known)

    def run(record: UnitRecord, _: Advance) -> Path:
        done = work / f"{record.name}-{digest(code, record.info['stimulus_digest'])[:16]}"
        if not done.exists():
            start = time.process_time()
            is_large = record.info["gates"] > _LARGE_GATES
            conflicts = _CONFLICTS_IF_LARGE if is_large else DEFAULT_CONFLICTS
            proved = prove(record, unsampled=True, jobs=1, conflicts=conflicts)
            write_records(done, [proved])
            counts = ", ".join(f"{proved.info[proof]:,} {proof}" for proof in PROOFS)
            print_status(f"{record.name}: {counts}, in {time.process_time() - start:.0f} CPU s")
        return done

    chosen = [record for record in records if record.info["unit"] in (units or known)]
    chosen.sort(key=lambda record: record.info["collapsed"], reverse=True)
    with without_bars():
        folders = dict(zip(chosen, map_processes(run, chosen, lambda _: None, jobs), strict=True))
    records = [
        record.with_proofs(read_records(folders[record])[0].proofs) if record in folders else record
        for record in records
    ]
    write_records(bundle, records, smallest=True)
    print_status(f"wrote the proofs of {len(chosen)} revisions to {bundle}")
