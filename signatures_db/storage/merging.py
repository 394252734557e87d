"""Add newly extracted units to a database, and keep the units that it already has.

A unit is a hardware design, and a revision is one netlist of it. A `UnitRecord` holds the simulated
faults of one revision.

`stuckat extract` calls `check_addition` before it simulates, so that a refusal comes before the
slow work, and `add_records` afterwards. A unit that was extracted again replaces its old revisions.
If its netlist is unchanged, it keeps its proofs, which do not depend on the stimulus. Losing any
other data needs `--force`.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import DatabaseError, join_names
from stuckat.core.files.outputs import require_force
from stuckat.signatures_db.storage import folder, schema
from stuckat.signatures_db.storage.folder import StoredDatabase
from stuckat.signatures_db.storage.record import UnitRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class Changes:
    """What `add_records` did to a database's units, each of which is named as `unit.revision`.

    Attributes:
        added: The units that are new to the database.
        replaced: The old revisions of the units that were extracted again.
        kept: The units that stay as they were.
        removed: The units that `--force` dropped, because they were damaged or were part of an
            export for sharing.
    """

    added: list[str]
    replaced: list[str]
    kept: list[str]
    removed: list[str]


def _unit_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_export(old: StoredDatabase) -> bool:
    """Tell whether `old` is an export, without netlists. If so, raise unless `--force` is set."""
    if all(map(old.has_netlist, old.names)):
        return False
    require_force(
        f"{old.path} was exported for replay only, and must not gain netlists",
        "replace the whole export with a full database",
    )
    return True


def _records_to_keep(old: StoredDatabase | None, units: Collection[str]) -> list[UnitRecord]:
    """Return the records of `old` that stay when these `units` are replaced.

    If one of them cannot be kept whole, this raises, unless `--force` allows the loss.
    """
    if old is None or _is_export(old):
        return []
    if all(_unit_of(name) in units for name in old.names):
        return []
    try:
        old.check_sizes([schema.SIGNATURES_FILE, schema.MASKED_FILE])
        others = [record for record in old.records() if record.info["unit"] not in units]
    except DatabaseError as error:
        require_force(folder.cause_of(error), "drop all the units that are there")
        return []
    known = [file for name in old.names for file in old.files_of(name)]
    unknown_files = set(old.files) - {*known, *folder.SHARED_FILES}
    if unknown := old.unknown_columns | unknown_files:
        require_force(
            f"{old.path} holds {join_names(sorted(unknown))}, which only a later release knows",
            "drop what this release does not know",
        )
    intact = []
    for record in others:
        try:
            old.check_sizes(old.files_of(record.name))
            intact.append(record)
        except DatabaseError as error:
            require_force(folder.cause_of(error), f"drop {record.name}")
    return intact


def _with_old_proofs(record: UnitRecord, old: StoredDatabase | None) -> UnitRecord:
    """Add to a new record the proofs that `old` has for the very same netlist."""
    if old and record.info["netlist_digest"] in old.units["netlist_digest"].to_pylist():
        # The unit is being replaced, which is also how a damaged one is repaired.
        with contextlib.suppress(DatabaseError):
            if schema.proofs_file(record.name) in old.files:
                return record.with_proofs(old.proofs(record.name))
    return record


def check_addition(path: Path, names: Sequence[str] | None = None) -> None:
    """Raise now any error that `add_records` would raise after the extraction has run.

    Args:
        path: The database's folder.
        names: The `unit.revision` of each record to be added. Pass None if the designs have not
            been read yet; then only the folder itself is checked.
    """
    folder.check_destination(path)
    if not path.exists():
        return
    with folder.exclusive(path):
        old = folder.database_to_replace(path)
        if names is not None:
            _records_to_keep(old, {_unit_of(name) for name in names})
            files = [file for name in names for file in folder.unit_files(name, has_netlist=True)]
            folder.check_in_the_way(path, old, files)
        elif old:
            _is_export(old)  # This raises for an export, unless `--force` was given.


def add_records(path: Path, records: Sequence[UnitRecord]) -> Changes:
    """Write `records` into the database at `path`, replacing every revision of the same units.

    The database is read again under a lock, so processes that add units at once lose nothing.
    """
    folder.check_destination(path)
    units = {record.info["unit"] for record in records}
    with folder.exclusive(path):
        old = folder.database_to_replace(path)
        kept = _records_to_keep(old, units)
        old_names = old.names if old else []
        kept_names = [record.name for record in kept]
        # Units keep their order, so that running a command again writes the same bytes.
        order = [*map(_unit_of, old_names), *(record.info["unit"] for record in records)]
        records = [_with_old_proofs(record, old) for record in records]
        merged = sorted([*kept, *records], key=lambda record: order.index(record.info["unit"]))
        folder.write_database(path, merged, old, unchanged=kept_names)
    return Changes(
        added=[record.name for record in records if order.count(record.info["unit"]) == 1],
        replaced=[name for name in old_names if _unit_of(name) in units],
        kept=kept_names,
        removed=[
            name for name in old_names if _unit_of(name) not in units and name not in kept_names
        ],
    )
