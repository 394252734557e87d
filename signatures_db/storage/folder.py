"""Read a database's folder, and replace it atomically.

`units.arrow` is the root file. Its metadata gives the format's version and every other file's size
and SHA-256, so a truncated, altered or mixed folder is refused rather than misread.
`read_records` turns a folder into the records from which a `Database` is made. `write_database`
builds a new folder beside the old one and then swaps them, so a reader never sees half of each.

Each record is for one revision (netlist) of one hardware unit, and is named `unit.revision`. It has
a file for its netlist and one for its stimulus (the input vectors), and may have one that says
which of its faults are testable. A database that was exported for sharing has none of those, and
holds a sample of each fault's bit flips (masks) instead.
"""

import functools
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import DatabaseError
from stuckat.core.files.atomic import (
    check_folder,
    check_replaceable,
    check_writable,
    copy_permissions,
    digest,
    link_or_copy,
    locked,
    new_folder,
)
from stuckat.core.files.outputs import require_force
from stuckat.core.workers.parallel import available_cores, map_threads, prefetch
from stuckat.core.workers.progress import print_status
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage import encoding, schema
from stuckat.signatures_db.storage.record import UnitRecord

BUNDLED = Path(__file__).resolve().parents[1] / "bundled"

_REPAIR = "copy the database again, or extract it again into a new folder"
# Every database has these files, which hold rows for all its units.
SHARED_FILES = schema.UNITS_FILE, schema.SIGNATURES_FILE, schema.MASKED_FILE


def _fingerprint(path: Path) -> dict[str, Any]:
    """Return a file's size and SHA-256, as the root file lists them."""
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": path.stat().st_size, "sha256": content}


def _rows_digest(units: pa.Table) -> str:
    """Hash the units table itself, since the root file cannot list its own checksum."""
    return digest(json.dumps(units.to_pylist()))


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


class StoredDatabase:
    """A database's folder, opened for reading.

    Opening it reads and checks only the root file. Every other file is compared with its checksum
    when it is read. Any damage raises `DatabaseError`.

    Attributes:
        path: The folder.
        files: The recorded size and SHA-256 of each file but the root, by name.
        units: The units table.
        unknown_columns: The columns, in the tables read so far, that this release does not know.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        root = path / schema.UNITS_FILE
        if not path.is_dir():
            problem = "is a file; a database is a folder" if path.exists() else "does not exist"
            raise DatabaseError(f"{path} {problem}; `stuckat extract --out` makes a database")
        if not root.is_file():
            raise DatabaseError(f"{path} is not a stuckat database: it has no {root.name}")
        with self._reading(root.name), root.open("rb") as file:
            reader = pa.ipc.open_file(file)
            metadata = {
                key.decode(): value for key, value in (reader.schema.metadata or {}).items()
            }
            if metadata.get("stuckat.kind") != schema.KIND.encode():
                raise DatabaseError(f"{path} is not a stuckat database: {root.name} is not ours")
            if (version := int(metadata["stuckat.version"])) > schema.VERSION:
                raise DatabaseError(
                    f"{path} has database format {version}, and this release reads up to "
                    f"{schema.VERSION}; upgrade stuckat"
                )
            self.files: dict[str, Any] = json.loads(metadata["stuckat.files"])
            units = reader.read_all()
            units.validate(full=True)
            if _rows_digest(units) != metadata["stuckat.rows"].decode():
                raise ValueError("its content does not match its checksum")
            if any(Path(name).name != name for name in self.files):
                raise ValueError("it lists a file outside the folder")
            self.unknown_columns = set(units.column_names) - set(schema.UNITS.names)
            self.units = schema.conform(units, schema.UNITS)

    @property
    def names(self) -> list[str]:
        """The `unit.revision` of each row of the units table."""
        rows = self.units.select(["unit", "revision"]).to_pylist()
        return [f"{row['unit']}.{row['revision']}" for row in rows]

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """Report any failure to read the file `name` as damage, unless access was denied."""
        try:
            yield
        except PermissionError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise DatabaseError(
                f"{self.path / name} is truncated or damaged ({cause}); {_REPAIR}"
            ) from None

    def check_sizes(self, names: Iterable[str]) -> None:
        """Check that the files with these names exist and have their recorded sizes."""
        for name in names:
            with self._reading(name):
                recorded = self.files[name]
                if (size := (self.path / name).stat().st_size) != recorded["size"]:
                    raise ValueError(f"it has {size:,} bytes, not {recorded['size']:,}")

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        """Check the file `name` against its checksum, and yield an Arrow reader for it."""
        with self._reading(name):
            recorded = self.files[name]
            if _fingerprint(self.path / name) != recorded:
                raise ValueError("it is not the file that the database listed when it was opened")
            with (self.path / name).open("rb") as file:
                yield pa.ipc.open_file(file)

    def table(self, name: str, layout: pa.Schema) -> pa.Table:
        """Read the file `name` as a table with exactly the columns of `layout`."""
        with self._open(name) as reader:
            table = reader.read_all()
            table.validate(full=True)
            self.unknown_columns |= set(table.column_names) - set(layout.names)
            return schema.conform(table, layout)

    def has_netlist(self, name: str) -> bool:
        """Tell whether a `unit.revision` has its netlist. In an export for sharing, none has."""
        return schema.gates_file(name) in self.files

    def _require_netlist(self, name: str) -> None:
        if not self.has_netlist(name):
            raise DatabaseError(
                f"{self.path} was exported for replay only, and this needs the netlist of {name}; "
                "use the database that it was exported from"
            )

    def netlist(self, info: Mapping[str, Any], name: str) -> Netlist:
        """Read the netlist of the `unit.revision` called `name`, whose units row is `info`."""
        self._require_netlist(name)
        file = schema.gates_file(name)
        gates = self.table(file, schema.GATES)
        with self._reading(file):
            netlist = encoding.read_netlist(info, gates)
            if (netlist.digest, netlist.name) != (info["netlist_digest"], name):
                raise ValueError("it is not the netlist that the IDs name")
        return netlist

    def stimulus(self, info: Mapping[str, Any], name: str) -> Stimulus:
        """Read the stimulus of the `unit.revision` called `name`, whose units row is `info`."""
        self._require_netlist(name)
        ports = encoding.read_ports(info["inputs"])
        with self._open(schema.stimulus_file(name)) as reader:
            batches = map(reader.get_batch, range(reader.num_record_batches))
            chunks = encoding.stimulus_chunks(ports, batches)
            width = sum(port.width for port in ports)
            stimulus = Stimulus(chunks, width=width, origin=info["stimulus"])
            if stimulus.digest != info["stimulus_digest"]:
                raise ValueError("it is not the stimulus that the signatures came from")
        return stimulus

    def proofs(self, name: str) -> pa.Array:
        """Read the verdict on each collapsed fault of the `unit.revision` called `name`."""
        return self.table(schema.proofs_file(name), schema.VERDICTS)["proof"].combine_chunks()

    def files_of(self, name: str) -> list[str]:
        """Name the files that the `unit.revision` called `name` has in a full database."""
        has_proofs = schema.proofs_file(name) in self.files
        return unit_files(name, has_netlist=True, has_proofs=has_proofs)

    def records(self) -> list[UnitRecord]:
        """Return a record for each revision. Its netlist and stimulus are read when needed."""
        signatures = self.table(schema.SIGNATURES_FILE, schema.SIGNATURES)
        masked = self.table(schema.MASKED_FILE, schema.MASKED)
        return [
            UnitRecord(
                info=info,
                signatures=_rows_of_unit(name, signatures),
                masked=_rows_of_unit(name, masked),
                has_netlist=self.has_netlist(name),
                load_masks=functools.partial(self.table, schema.masks_file(name), schema.MASKS),
                load_proofs=(
                    functools.partial(self.proofs, name)
                    if schema.proofs_file(name) in self.files
                    else None
                ),
                load_netlist=functools.partial(self.netlist, info, name),
                load_stimulus=functools.partial(self.stimulus, info, name),
            )
            for name, info in zip(self.names, self.units.to_pylist(), strict=True)
        ]


@dataclass(frozen=True, slots=True)
class StoredNetlist:
    """A revision's row of the units table, `info`, and the way to its netlist."""

    database: StoredDatabase
    name: str
    info: Mapping[str, Any]

    @property
    def netlist(self) -> Netlist:
        """The netlist, which is read and checked each time."""
        return self.database.netlist(self.info, self.name)


def _rows_of_unit(name: str, table: pa.Table) -> pa.Table:
    """Return the rows of one `unit.revision`. If they are adjacent, as usual, nothing is copied."""
    rows = np.flatnonzero(pc.starts_with(table["id"], f"{name}."))
    are_adjacent = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows)
    return table.slice(rows[0], len(rows)) if are_adjacent else table.take(rows)


def read_records(path: Path) -> list[UnitRecord]:
    """Read the database at `path`, or raise `DatabaseError`.

    Netlists and stimuli are read later, when they are needed.
    """
    database = StoredDatabase(path.absolute())
    database.check_sizes(database.files)
    return database.records()


def read_netlists(path: Path) -> list[StoredNetlist]:
    """List the netlists of the database at `path`, without the time that its signatures take."""
    database = StoredDatabase(path.absolute())
    database.check_sizes(database.files)
    rows = zip(database.names, database.units.to_pylist(), strict=True)
    return [StoredNetlist(database, name, info) for name, info in rows]


def unit_files(name: str, *, has_netlist: bool, has_proofs: bool = False) -> list[str]:
    """Name the files of the `unit.revision` called `name`.

    If it `has_netlist`, they are its netlist, its stimulus and any proofs. Otherwise it has only a
    file of sampled masks.
    """
    if not has_netlist:
        return [schema.masks_file(name)]
    proofs = [schema.proofs_file(name)] if has_proofs else []
    return [schema.gates_file(name), schema.stimulus_file(name), *proofs]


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
    old_files = {schema.UNITS_FILE, *old.files} if old else set()
    for name in {*SHARED_FILES, *names}:
        file = path / name
        if not file.is_symlink():
            check_replaceable(file)
        if name not in old_files and os.path.lexists(file):
            require_force(f"{file} is not part of a database there")


def _write_unit(folder: Path, record: UnitRecord, level: int) -> None:
    """Write the files that `unit_files` names for one record."""
    if not record.has_netlist:
        _write_table(folder / schema.masks_file(record.name), record.load_masks(), level)
        return
    if record.load_proofs:
        verdicts = pa.table([record.proofs], schema=schema.VERDICTS)
        _write_table(folder / schema.proofs_file(record.name), verdicts, level)
    ports = record.netlist.inputs
    _write_table(
        folder / schema.gates_file(record.name), encoding.gates_table(record.netlist), level
    )
    _write_arrow(
        folder / schema.stimulus_file(record.name),
        encoding.stimulus_schema(ports),
        prefetch(encoding.stimulus_batches(ports, record.load_stimulus())),
        level,
    )


def _write_tables(
    folder: Path, records: Sequence[UnitRecord], new: Iterable[UnitRecord], level: int
) -> None:
    """Write the signatures and masked faults of all `records`, and the files of the `new` ones."""
    signatures = pa.concat_tables(record.signatures for record in records)
    masked = pa.concat_tables(record.masked for record in records)
    writes = [
        functools.partial(_write_table, folder / schema.SIGNATURES_FILE, signatures, level),
        functools.partial(_write_table, folder / schema.MASKED_FILE, masked, level),
        *(functools.partial(_write_unit, folder, record, level) for record in new),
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
        "stuckat.rows": _rows_digest(units),
    }
    units = units.replace_schema_metadata(metadata)
    _write_arrow(folder / schema.UNITS_FILE, units.schema, [units], level)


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
        unchanged: The names of the records that come from `old`. Their files are carried over
            unread and keep their old checksums, so that any damage to them can still be found.
        level: The zstd compression level.

    Raises:
        DatabaseError: Another process changed the database meanwhile. Nothing is written.
    """
    old_files = old.files if old else {}
    carried = {file: old_files[file] for name in unchanged if old for file in old.files_of(name)}
    with new_folder(path, dropped=old_files) as draft:
        new_records = [record for record in records if record.name not in unchanged]
        _write_tables(draft, records, new_records, level)
        written = {file.name: _fingerprint(file) for file in draft.iterdir()}
        _write_root(draft, records, written | carried, level)
        for file in draft.iterdir():
            # A file keeps the permissions of the one that it replaces. A new unit's files take
            # those of the root file, so that they are as private as the rest of the database.
            templates = [path / file.name, path / schema.UNITS_FILE]
            if template := next(filter(Path.is_file, templates), None):
                copy_permissions(template, file)
        for name in carried:
            link_or_copy(path / name, draft / name)
        # Look again before the swap: other programs ignore our lock, and some file systems have
        # no locks at all.
        current = database_to_replace(path)
        if (current.files if current else {}) != old_files:
            raise DatabaseError(
                f"another process changed {path} while this one was writing, so nothing was "
                "written; run the command again"
            )
        check_in_the_way(path, old, written)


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
