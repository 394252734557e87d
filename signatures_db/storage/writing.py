"""Replace a database's folder atomically.

`write_database` builds a new folder beside the old one and then swaps them, so a reader never sees
half of each. `folder.py` describes the folder, and reads it.
"""

import functools
import json
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pyarrow as pa

from stuckat.core.errors import DatabaseError
from stuckat.core.files.atomic import (
    check_folder,
    check_replaceable,
    check_writable,
    copy_permissions,
    link_or_copy,
    locked,
    new_folder,
)
from stuckat.core.files.outputs import require_force
from stuckat.core.workers.parallel import available_cores, map_threads, prefetch
from stuckat.core.workers.progress import print_status
from stuckat.signatures_db.storage import encoding, schema
from stuckat.signatures_db.storage.folder import StoredDatabase, fingerprint, rows_digest
from stuckat.signatures_db.storage.layout import (
    MASKED_FILE,
    SHARED_FILES,
    SIGNATURES_FILE,
    UNITS_FILE,
    RecordFiles,
    files_by_key,
)
from stuckat.signatures_db.storage.record import UnitRecord

_Writer = Callable[[Path], None]


def cause_of(error: DatabaseError) -> str:
    """Return an error's message without the advice after its semicolon.

    That advice is for someone who wants to read the database, and would mislead a writer.
    """
    return str(error).split(";")[0]


def check_destination(path: Path) -> None:
    """Refuse a path at which no database can be written, even with `--force`."""
    if Path.cwd().is_relative_to(path.resolve()):
        raise DatabaseError(
            f"{path} holds the working folder, which will not be overwritten; name a folder in it"
        )
    check_folder(path)
    check_writable(path)


def exclusive(path: Path) -> AbstractContextManager[None]:
    """Return a context manager that locks other writers out of the database at `path`."""
    return locked(path, lambda: print_status(f"waiting for another process that is writing {path}"))


def database_to_replace(path: Path) -> StoredDatabase | None:
    """Open the database that writing to `path` would replace, or return None if there is none.

    If the folder holds files but no readable database, writing to it needs `--force`.
    """
    if not path.exists() or not any(path.iterdir()):
        return None
    try:
        return StoredDatabase(path)
    except DatabaseError as error:
        require_force(cause_of(error), "write a new database there, beside the other files")
        return None


def check_in_the_way(path: Path, old: StoredDatabase | None, names: Iterable[str]) -> None:
    """Require `--force` if writing would overwrite a file that is not part of the old database.

    Args:
        path: The database's folder.
        old: The database that is there now, if any.
        names: The files that will be written, besides `SHARED_FILES`.
    """
    old_files = {UNITS_FILE, *old.files} if old else set()
    for name in {*SHARED_FILES, *names}:
        file = path / name
        if not file.is_symlink():
            check_replaceable(file)
        if name not in old_files and os.path.lexists(file):
            require_force(f"{file} is not part of a database there")


def _write_arrow(path: Path, layout: pa.Schema, parts: Iterable[Any], level: int) -> None:
    """Write tables or record batches to one Arrow file, compressed with zstd at `level`."""
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", compression_level=level))
    with path.open("wb") as file, pa.ipc.new_file(file, layout, options=options) as writer:
        for part in parts:
            writer.write(part)


def _write_table(path: Path, table: pa.Table, level: int) -> None:
    table = table.combine_chunks()
    for index, name in enumerate(table.column_names):
        if name in schema.CATEGORIES and table.num_rows:
            table = table.set_column(index, name, table[name].dictionary_encode())
    _write_arrow(path, table.schema, [table], level)


def _write_stimulus(path: Path, record: UnitRecord, level: int) -> None:
    ports = record.netlist.inputs
    batches = prefetch(encoding.stimulus_batches(ports, record.load_stimulus()))
    _write_arrow(path, encoding.stimulus_schema(ports), batches, level)


def _writers(record: UnitRecord, files: RecordFiles, level: int) -> dict[str, _Writer]:
    """Return a function that writes each of a record's files, by the file's name."""

    def of_table(load: Callable[[], pa.Table]) -> _Writer:
        return lambda path: _write_table(path, load(), level)

    writers = {
        files.gates: of_table(lambda: encoding.gates_table(record.netlist)),
        files.stimulus: lambda path: _write_stimulus(path, record, level),
        files.proofs: of_table(lambda: pa.table([record.proofs], schema=schema.VERDICTS)),
        files.masks: of_table(record.load_masks),
    }
    present = files.present(has_netlist=record.has_netlist, has_proofs=bool(record.load_proofs))
    return {name: writers[name] for name in present}


def _write_tables(
    folder: Path, records: Sequence[UnitRecord], writers: Mapping[str, _Writer], level: int
) -> None:
    """Write the signatures and masked faults of all `records`, and the files of `writers`."""
    signatures = pa.concat_tables(record.signatures for record in records)
    masked = pa.concat_tables(record.masked for record in records)
    writes = [
        functools.partial(_write_table, folder / SIGNATURES_FILE, signatures, level),
        functools.partial(_write_table, folder / MASKED_FILE, masked, level),
        *(functools.partial(write, folder / name) for name, write in writers.items()),
    ]
    map_threads(lambda write, _: write(), writes, lambda _: None, min(available_cores(), 2))


def _write_root(
    folder: Path, records: Sequence[UnitRecord], files: Mapping[str, Any], level: int
) -> None:
    """Write the units table, with the format's version and the checksums of `files` as metadata."""
    units = pa.Table.from_pylist([dict(record.info) for record in records], schema.UNITS)
    metadata = {
        "stuckat.kind": schema.KIND,
        "stuckat.version": str(schema.VERSION),
        "stuckat.files": json.dumps(dict(sorted(files.items()))),
        "stuckat.rows": rows_digest(units),
    }
    units = units.replace_schema_metadata(metadata)
    _write_arrow(folder / UNITS_FILE, units.schema, [units], level)


def write_database(
    path: Path,
    records: Sequence[UnitRecord],
    old: StoredDatabase | None,
    *,
    unchanged: Collection[str] = (),
    level: int = 1,
) -> None:
    """Replace the database `old` in one atomic step, and keep any other files in its folder.

    Args:
        path: The folder, which the caller must have locked with `exclusive`.
        records: Every record of the new database.
        old: What `database_to_replace` returned for `path`.
        unchanged: The keys of the records that come from `old`. Their files are carried over
            unread and keep their old checksums, so that any damage to them can still be found.
        level: The zstd compression level.

    Raises:
        DatabaseError: Another process changed the database meanwhile. Nothing is written.
    """
    old_files = old.files if old else {}
    files = files_by_key([record.info for record in records])
    writers: dict[str, _Writer] = {}
    for record in records:
        if record.key not in unchanged:
            writers |= _writers(record, files[record.key], level)
    # A file that two records shared gets a new name if the first of them is gone.
    old_names = {
        name: old_name
        for key in unchanged
        if old
        for name, old_name in zip(files[key], old.record_files[key], strict=True)
        if old_name in old.files_of(key) and name not in writers
    }
    carried = {name: old_files[old_name] for name, old_name in old_names.items()}
    with new_folder(path, dropped=old_files) as draft:
        _write_tables(draft, records, writers, level)
        written = {file.name: fingerprint(file) for file in draft.iterdir()}
        _write_root(draft, records, written | carried, level)
        for file in draft.iterdir():
            # A file keeps the permissions of the one that it replaces. A new unit's files take
            # those of the root file, so that they are as private as the rest of the database.
            templates = [path / file.name, path / UNITS_FILE]
            if template := next(filter(Path.is_file, templates), None):
                copy_permissions(template, file)
        for name, old_name in old_names.items():
            link_or_copy(path / old_name, draft / name)
        # Look again before the swap: other programs ignore our lock, and some file systems have
        # no locks at all.
        current = database_to_replace(path)
        if (current.files if current else {}) != old_files:
            raise DatabaseError(
                f"another process changed {path} while this one was writing, so nothing was "
                "written; run the command again"
            )
        check_in_the_way(path, old, [*written, *carried])


def write_records(path: Path, records: Sequence[UnitRecord], *, smallest: bool = False) -> None:
    """Replace a whole database in one atomic step, and keep any other files in its folder.

    Args:
        path: The database's folder, which need not exist yet.
        records: Every record of the new database.
        smallest: Compress as tightly as possible, which takes far longer.
    """
    check_destination(path)
    with exclusive(path):
        write_database(path, records, database_to_replace(path), level=19 if smallest else 1)
