"""Regenerate the bundled database from the built-in units, as `make rtl` does.

The bundled database is the one that is installed with stuckat. Each unit's RTL and netlist must
pass their regression tests before its faults are simulated. All this is slow, so each fault model
of a unit is kept in a work folder once it is finished, and is reused until its RTL, its input
vectors or the extractor's code changes. `make prove` adds the proofs of which faults are testable,
and resumes in the same way.
"""

import dataclasses
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from stuckat import core
from stuckat.cocotb_tb.regression import check_netlist, check_rtl
from stuckat.core.errors import CheckFailedError, OptionError, unknown_name_error
from stuckat.core.files.atomic import digest
from stuckat.core.workers.parallel import Advance, map_processes
from stuckat.core.workers.progress import print_status, without_bars
from stuckat.extractor.extract import extract
from stuckat.extractor.proofs import prove
from stuckat.extractor.revisions import revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.hdl.built_in_units import BuiltInDesign
from stuckat.gates.netlist.fault_models import FAULT_MODELS, STUCK_AT, FaultModel
from stuckat.gates.netlist.graph import Netlist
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


def _verify(design: BuiltInDesign, netlist: Netlist) -> None:
    for check in check_rtl(design, seed=0) + check_netlist(design, netlist, seed=0):
        if check.failure:
            raise CheckFailedError(f"{design.name} fails ({check.check}): {check.failure}")


def _extract_or_reuse(
    design: BuiltInDesign,
    models: Collection[FaultModel],
    frozen: list[UnitRecord],
    work: Path,
    jobs: int,
) -> list[Path]:
    """Verify and extract one design, unless `work` has the results from the same inputs and code.

    Returns:
        For each of `models` that the design bundles, a database of one record within `work`.
    """
    revision = revision_of(design, frozen)
    stimulus = make_stimulus(revision)
    inputs = (design.source_digest(), revision.netlist.digest, stimulus.digest, stimulus.origin)
    # A record that stays vouches for the RTL and the netlist, which passed their tests back then.
    is_verified = any(
        record.name == revision.netlist.name and record.model not in models for record in frozen
    )
    folders = []
    for model in (model for model in models if model.name in design.bundled):
        sample = design.bundled[model.name]
        done = work / f"{design.name}-{model}-{digest(_code_digest(), str(sample), *inputs)[:16]}"
        if done.exists():
            print_status(f"{design.name}, {model}: unchanged; reusing {done}")
        else:
            if not is_verified:
                _verify(design, revision.netlist)
                is_verified = True
            record = extract(revision, stimulus, sample=sample, jobs=jobs, model=model)
            write_records(done, [record])
            print_status(f"{design.name}, {model}: {len(record.signatures):,} signatures")
        folders.append(done)
    return folders


def _extract_all(
    designs: Sequence[BuiltInDesign],
    models: Collection[FaultModel],
    frozen: list[UnitRecord],
    work: Path,
    jobs: int,
) -> list[UnitRecord]:
    """Return each design's records, working on several designs at once.

    Much of the work on one design can use only one core, so each design gets a core of its own. The
    slowest go first, so that the cores finish together: those with a clock, then the widest.
    """

    def effort(design: BuiltInDesign) -> tuple[bool, int]:
        values = sum(len(bus.columns) for bus in design.inputs)
        return design.clock is not None, sum(design.bundled.values()) * values

    def run(design: BuiltInDesign, _: Advance) -> list[Path]:
        return _extract_or_reuse(design, models, frozen, work, max(1, jobs // len(designs)))

    ordered = sorted(designs, key=effort, reverse=True)
    with without_bars():
        folders = map_processes(run, ordered, lambda _: None, jobs)
    folders_of = {design.name: done for design, done in zip(ordered, folders, strict=True)}
    return [read_records(done)[0] for design in designs for done in folders_of[design.name]]


def _check_unchanged(designs: Iterable[BuiltInDesign], kept: Iterable[UnitRecord]) -> None:
    """Refuse to keep a current record of a unit whose RTL has changed since."""
    digests = {design.name: design.source_digest() for design in designs}
    for record in kept:
        unit, stored = record.info["unit"], record.info["source_digest"]
        if record.info["current"] and digests.get(unit, stored) != stored:
            raise OptionError(
                f"the RTL of {unit} has changed, so its {record.model} faults must be extracted "
                "again too; leave out --fault-model"
            )


def _signature_ids(records: Iterable[UnitRecord]) -> set[str]:
    return {identifier for record in records for identifier in record.signatures["id"].to_pylist()}


def regenerate(
    designs: Iterable[BuiltInDesign],
    bundle: Path,
    work: Path,
    *,
    jobs: int,
    models: Collection[FaultModel] = (),
) -> None:
    """Verify and extract each design, and then replace the database at `bundle`.

    Users cite signature IDs, so none may disappear. If a unit's RTL has changed, its old netlist
    and signatures stay in the database, marked as not current.

    Args:
        designs: The built-in units. Those that are not meant to be bundled are skipped.
        bundle: The database's folder, which need not exist yet.
        work: The folder in which finished units are kept for later runs.
        jobs: How many cores to use.
        models: The fault models to extract, by default all. The others' records stay as they are.

    Raises:
        OptionError: A unit's RTL has changed, but not all of its models are to be extracted.
        CheckFailedError: A unit fails its checks, or an ID would lose its signature. The database
            is then left as it was.
    """
    frozen = read_records(bundle) if bundle.exists() else []
    models = [model for model in FAULT_MODELS.values() if not models or model in models]
    designs = [design for design in designs if any(m.name in design.bundled for m in models)]
    kept = [record for record in frozen if record.model not in models]
    _check_unchanged(designs, kept)
    # Proofs depend only on the netlist, so they last for as long as their revision does.
    proved = {record.key: record for record in frozen if record.is_proved}
    records = kept + [
        record.with_proofs(proved[record.key].proofs) if record.key in proved else record
        for record in _extract_all(designs, models, frozen, work, jobs)
    ]
    present = {record.key for record in records}
    records += [
        dataclasses.replace(record, info={**record.info, "current": False})
        for record in frozen
        if record.key not in present
    ]
    # In this order, the files do not depend on which models were extracted last.
    records.sort(key=lambda record: list(FAULT_MODELS).index(record.model.name))
    if lost := sorted(_signature_ids(frozen) - _signature_ids(records)):
        raise CheckFailedError(
            f"{len(lost):,} bundled IDs, such as {lost[0]}, would lose their signatures; keep the "
            "sample at least as large, and the vectors that expose them in the stimulus"
        )
    write_records(bundle, records, smallest=True)
    print_status(f"wrote {len(_signature_ids(records)):,} signatures to {bundle}")


def _prove_all(
    chosen: list[UnitRecord], known: Iterable[UnitRecord], work: Path, jobs: int
) -> dict[str, UnitRecord]:
    """Prove some records, with the help of the `known` stuck-at ones. Return them by their keys."""
    code = _code_digest()
    twins = {twin.name: twin for twin in known if twin.model is STUCK_AT and twin.is_proved}

    def run(record: UnitRecord, _: Advance) -> Path:
        done = work / f"{record.key}-{digest(code, record.info['stimulus_digest'])[:16]}"
        if not done.exists():
            start = time.process_time()
            is_large = record.info["gates"] > _LARGE_GATES
            conflicts = _CONFLICTS_IF_LARGE if is_large else DEFAULT_CONFLICTS
            twin = None if record.model is STUCK_AT else twins.get(record.name)
            proved = prove(record, unsampled=True, jobs=1, conflicts=conflicts, stuck_at=twin)
            write_records(done, [proved])
            counts = ", ".join(f"{proved.info[proof]:,} {proof}" for proof in PROOFS)
            print_status(f"{record.key}: {counts}, in {time.process_time() - start:.0f} CPU s")
        return done

    chosen = sorted(chosen, key=lambda record: record.info["collapsed"], reverse=True)
    with without_bars():
        folders = map_processes(run, chosen, lambda _: None, jobs)
    return {
        record.key: record.with_proofs(read_records(done)[0].proofs)
        for record, done in zip(chosen, folders, strict=True)
    }


def prove_bundle(
    bundle: Path,
    work: Path,
    *,
    jobs: int,
    units: Collection[str] = (),
    models: Collection[FaultModel] = (),
) -> None:
    """Seek a test for every fault of the database at `bundle`, and store the verdicts in it.

    The stuck-at faults go first, because their verdicts settle nearly all those of other models.

    Args:
        bundle: The database's folder.
        work: The folder in which finished revisions are kept for later runs.
        jobs: How many cores to use. Each works on one revision at a time.
        units: The units to prove, in all their revisions. By default, every unit.
        models: The fault models to prove, by default all.

    Raises:
        UnknownNameError: The database lacks one of `units`.
        CheckFailedError: A verdict contradicts a signature, or a verdict that is stored.
    """
    records = {record.key: record for record in read_records(bundle)}
    known = {record.info["unit"] for record in records.values()}
    for unit in set(units) - known:
        raise unknown_name_error("unit", unit, known)
    chosen = [
        record
        for record in records.values()
        if record.info["unit"] in (units or known) and (not models or record.model in models)
    ]
    for is_stuck_at in (True, False):
        if group := [record for record in chosen if (record.model is STUCK_AT) == is_stuck_at]:
            records |= _prove_all(group, records.values(), work, jobs)
    write_records(bundle, list(records.values()), smallest=True)
    print_status(f"wrote the proofs of {len(chosen)} records to {bundle}")
