"""Adding extracted units to a database, which keeps its other units."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import DatabaseError, listed
from stuckat.core.files.outputs import require_force
from stuckat.signatures_db.storage import folder, schema
from stuckat.signatures_db.storage.folder import StoredDatabase
from stuckat.signatures_db.storage.record import UnitRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class Changes:
    """What became of a database's units. Each is named as `unit.revision`."""

    added: list[str]
    replaced: list[str]  # those that were there, and were extracted again
    kept: list[str]
    removed: list[str]  # only with `--force`: they were damaged, or exported for replay only


def _unit_of(name: str) -> str:
    return name.rpartition(".")[0]


def _is_export(old: StoredDatabase) -> bool:
    """Tell whether a database is for replay only, in which case replacing it needs `--force`."""
    if all(map(old.has_netlist, old.names)):
        return False
    require_force(
        f"{old.path} was exported for replay only, and must not gain netlists",
        "replace the whole export with a full database",
    )
    return True


def _records_to_keep(old: StoredDatabase | None, units: Collection[str]) -> list[UnitRecord]:
    """Give the stored records of all units but these. Refuse to lose one without `--force`."""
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
    known = [file for name in old.names for file in folder.unit_files(name, has_netlist=True)]
    if unknown := old.unknown_columns | {*old.files} - {*known, *folder.SHARED_FILES}:
        require_force(
            f"{old.path} holds {listed(sorted(unknown))}, which only a later release knows",
            "drop what this release does not know",
        )
    kept = []
    for record in others:
        try:
            old.check_sizes(folder.unit_files(record.name, has_netlist=True))
            kept.append(record)
        except DatabaseError as error:
            require_force(folder.cause_of(error), f"drop {record.name}")
    return kept


def check_addition(path: Path, names: Sequence[str] | None = None) -> None:
    """Refuse now what `add_records` would refuse after the work.

    Args:
        path: The database's folder.
        names: Each `unit.revision` to be added. Before the designs are read they are unknown, and
            only the kind of folder is checked.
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
            _is_export(old)


def add_records(path: Path, records: Sequence[UnitRecord]) -> Changes:
    """Write records into the database at `path`, in place of every revision of the same units.

    The database is read again under a lock, so processes that add at once lose nothing.
    """
    folder.check_destination(path)
    units = {record.info["unit"] for record in records}
    with folder.exclusive(path):
        old = folder.database_to_replace(path)
        kept = _records_to_keep(old, units)
        before, kept_names = old.names if old else [], [record.name for record in kept]
        # A unit keeps its place, so that running a command again gives the same bytes.
        order = [*map(_unit_of, before), *(record.info["unit"] for record in records)]
        merged = sorted([*kept, *records], key=lambda record: order.index(record.info["unit"]))
        folder.write_database(path, merged, old, unchanged=kept_names)
    return Changes(
        added=[record.name for record in records if order.count(record.info["unit"]) == 1],
        replaced=[name for name in before if _unit_of(name) in units],
        kept=kept_names,
        removed=[name for name in before if _unit_of(name) not in units and name not in kept_names],
    )
