"""Add newly extracted units to a database, and keep the units that it already has.

A unit is a hardware design, and a revision is one netlist of it. A `UnitRecord` holds the simulated
faults of one model in one revision.

`stuckat extract` calls `check_addition` before it simulates, so that a refusal comes before the
slow work, and `add_records` afterwards. A unit that was extracted again replaces its old revisions
of the same fault model, and leaves those of other models. If its netlist is unchanged, it keeps its
proofs, which do not depend on the stimulus. Losing any other data needs `--force`.
"""

import contextlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import DatabaseError, join_names
from stuckat.core.files.outputs import require_force
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.signatures_db.storage import writing
from stuckat.signatures_db.storage.folder import StoredDatabase
from stuckat.signatures_db.storage.layout import (
    MASKED_FILE,
    SHARED_FILES,
    SIGNATURES_FILE,
    Info,
    RecordFiles,
    record_key,
)
from stuckat.signatures_db.storage.record import UnitRecord


@dataclass(frozen=True, slots=True, kw_only=True)
class Changes:
    """What `add_records` did to a database's records, each of which is named by its key.

    Attributes:
        added: The units that are new to the database.
        replaced: The old revisions of the units that were extracted again.
        kept: The units that stay as they were.
        removed: The units that `--force` dropped, because they were damaged or were part of an
            export for sharing.
        outdated: Those of `kept` that are of an extracted unit, but of another netlist of it.
    """

    added: list[str]
    replaced: list[str]
    kept: list[str]
    removed: list[str]
    outdated: list[str]


_Slot = tuple[str, str]  # A unit and a fault model. A new record replaces all that have its slot.


def _slot_of(info: Info) -> _Slot:
    return info["unit"], info["fault_model"]


def _is_export(old: StoredDatabase) -> bool:
    """Tell whether `old` is an export, without netlists. If so, raise unless `--force` is set."""
    if all(map(old.has_netlist, old.infos)):
        return False
    require_force(
        f"{old.path} was exported for replay only, and must not gain netlists",
        "replace the whole export with a full database",
    )
    return True


def _records_to_keep(old: StoredDatabase | None, slots: Collection[_Slot]) -> list[UnitRecord]:
    """Return the records of `old` that stay when these `slots` are replaced.

    If one of them cannot be kept whole, this raises, unless `--force` allows the loss.
    """
    if old is None or _is_export(old):
        return []
    if all(_slot_of(info) in slots for info in old.infos.values()):
        return []
    try:
        old.check_sizes([SIGNATURES_FILE, MASKED_FILE])
        others = [record for record in old.records() if _slot_of(record.info) not in slots]
    except DatabaseError as error:
        require_force(writing.cause_of(error), "drop all the units that are there")
        return []
    known = [file for key in old.infos for file in old.files_of(key)]
    unknown_files = set(old.files) - {*known, *SHARED_FILES}
    if unknown := old.unknown_columns | unknown_files:
        require_force(
            f"{old.path} holds {join_names(sorted(unknown))}, which only a later release knows",
            "drop what this release does not know",
        )
    intact = []
    for record in others:
        try:
            old.check_sizes(old.files_of(record.key))
            intact.append(record)
        except DatabaseError as error:
            require_force(writing.cause_of(error), f"drop {record.key}")
    return intact


def _with_old_proofs(record: UnitRecord, old: StoredDatabase | None) -> UnitRecord:
    """Add to a new record the proofs that `old` has for the very same netlist."""
    info = old.infos.get(record.key) if old else None
    if old and info and info["netlist_digest"] == record.info["netlist_digest"]:
        # The unit is being replaced, which is also how a damaged one is repaired.
        with contextlib.suppress(DatabaseError):
            if old.has_proofs(record.key):
                return record.with_proofs(old.proofs(record.key))
    return record


def check_addition(
    path: Path, names: Sequence[str] | None = None, model: FaultModel = STUCK_AT
) -> None:
    """Raise now any error that `add_records` would raise after the extraction has run.

    Args:
        path: The database's folder.
        names: The `unit.revision` of each record to be added. Pass None if the designs have not
            been read yet; then only the folder itself is checked.
        model: The fault model of those records.
    """
    writing.check_destination(path)
    if not path.exists():
        return
    with writing.exclusive(path):
        old = writing.database_to_replace(path)
        if names is not None:
            _records_to_keep(old, {(name.rpartition(".")[0], model.name) for name in names})
            own = [RecordFiles.named(record_key(name, model.name)) for name in names]
            files = [file for named in own for file in named.present(has_netlist=True)]
            writing.check_in_the_way(path, old, files)
        elif old:
            _is_export(old)  # This raises for an export, unless `--force` was given.


def add_records(path: Path, records: Sequence[UnitRecord]) -> Changes:
    """Write `records` into the database at `path`, replacing those of the same units and models.

    The database is read again under a lock, so processes that add units at once lose nothing.
    """
    writing.check_destination(path)
    slots = {_slot_of(record.info) for record in records}
    with writing.exclusive(path):
        old = writing.database_to_replace(path)
        kept = _records_to_keep(old, slots)
        old_slots = {key: _slot_of(info) for key, info in old.infos.items()} if old else {}
        kept_keys = [record.key for record in kept]
        # Records keep their order, so that running a command again writes the same bytes.
        order = [*old_slots.values(), *(_slot_of(record.info) for record in records)]
        records = [_with_old_proofs(record, old) for record in records]
        merged = sorted([*kept, *records], key=lambda record: order.index(_slot_of(record.info)))
        writing.write_database(path, merged, old, unchanged=kept_keys)
    names = {record.info["unit"]: record.name for record in records}
    return Changes(
        added=[record.key for record in records if order.count(_slot_of(record.info)) == 1],
        replaced=[key for key, slot in old_slots.items() if slot in slots],
        kept=kept_keys,
        removed=[
            key for key, slot in old_slots.items() if slot not in slots and key not in kept_keys
        ],
        outdated=[
            record.key
            for record in kept
            if names.get(record.info["unit"], record.name) != record.name
        ],
    )
