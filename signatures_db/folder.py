"""Reading and writing a database's folder.

`units.arrow` is the root: its metadata gives the format's version, and each other file's size and
SHA-256, so that a truncated, altered or mixed folder is refused rather than misread.
"""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import DatabaseError
from stuckat.core.files import check_writable, digest, new_folder
from stuckat.core.parallel import cores, map_threads
from stuckat.gates.netlist import Netlist
from stuckat.gates.stimulus import Stimulus
from stuckat.signatures_db import encoding, schema
from stuckat.signatures_db.record import UnitRecord

BUNDLED = Path(__file__).resolve().parent / "bundled"

_REPAIR = "copy the database again, or extract it again into a new folder"


def _fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": path.stat().st_size, "sha256": content}


def _rows_digest(units: pa.Table) -> str:
    return digest(json.dumps(units.to_pylist()))


def _write(path: Path, layout: pa.Schema, parts: Iterable[Any], level: int) -> None:
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", compression_level=level))
    with path.open("wb") as file, pa.ipc.new_file(file, layout, options=options) as writer:
        for part in parts:
            writer.write(part)


def _write_table(path: Path, table: pa.Table, level: int) -> None:
    table = table.combine_chunks()
    for index, name in enumerate(table.column_names):
        if name in schema.CATEGORIES and table.num_rows:
            table = table.set_column(index, name, table[name].dictionary_encode())
    _write(path, table.schema, [table], level)


class _Folder:
    """An existing database, checked as far as that is cheap."""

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
            notes = {key.decode(): value for key, value in (reader.schema.metadata or {}).items()}
            if notes.get("stuckat.kind") != schema.KIND.encode():
                raise DatabaseError(f"{path} is not a stuckat database: {root.name} is not ours")
            if (version := int(notes["stuckat.version"])) > schema.VERSION:
                raise DatabaseError(
                    f"{path} has database format {version}, and this release reads up to "
                    f"{schema.VERSION}; upgrade stuckat"
                )
            self.files: dict[str, Any] = json.loads(notes["stuckat.files"])
            units = reader.read_all()
            units.validate(full=True)
            if _rows_digest(units) != notes["stuckat.rows"].decode():
                raise ValueError("its content does not match its checksum")
            if any(Path(name).name != name for name in self.files):
                raise ValueError("it lists a file outside the folder")
            self.units = schema.conform(units, schema.UNITS)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except PermissionError:
            raise
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError) as error:
            cause = "it is missing" if isinstance(error, FileNotFoundError) else error
            raise DatabaseError(
                f"{self.path / name} is truncated or damaged ({cause}); {_REPAIR}"
            ) from None

    def check_sizes(self) -> None:
        for name, recorded in self.files.items():
            with self._reading(name):
                if (size := (self.path / name).stat().st_size) != recorded["size"]:
                    raise ValueError(f"it has {size:,} bytes, not {recorded['size']:,}")

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        with self._reading(name):
            recorded = self.files[name]
            if _fingerprint(self.path / name) != recorded:
                raise ValueError("it is not the file that the database listed when it was opened")
            with (self.path / name).open("rb") as file:
                yield pa.ipc.open_file(file)

    def table(self, name: str, layout: pa.Schema) -> pa.Table:
        with self._open(name) as reader:
            table = reader.read_all()
            table.validate(full=True)
            return schema.conform(table, layout)

    def has_netlist(self, name: str) -> bool:
        return schema.gates_file(name) in self.files

    def _need_netlist(self, name: str) -> None:
        if not self.has_netlist(name):
            raise DatabaseError(
                f"{self.path} was exported for replay only, and this needs the netlist of {name}; "
                "use the database that it was exported from"
            )

    def netlist(self, info: Mapping[str, Any], name: str) -> Netlist:
        self._need_netlist(name)
        file = schema.gates_file(name)
        gates = self.table(file, schema.GATES)
        with self._reading(file):
            netlist = encoding.read_netlist(info, gates)
            if (netlist.digest, netlist.name) != (info["netlist_digest"], name):
                raise ValueError("it is not the netlist that the IDs name")
        return netlist

    def stimulus(self, info: Mapping[str, Any], name: str) -> Stimulus:
        self._need_netlist(name)
        ports = encoding.read_ports(info["inputs"])
        with self._open(schema.stimulus_file(name)) as reader:
            batches = map(reader.get_batch, range(reader.num_record_batches))
            chunks = encoding.stimulus_chunks(ports, batches)
            width = sum(port.width for port in ports)
            stimulus = Stimulus(chunks, width=width, origin=info["stimulus"])
            if stimulus.digest != info["stimulus_digest"]:
                raise ValueError("it is not the stimulus that the signatures came from")
        return stimulus


def _rows_of(name: str, table: pa.Table) -> pa.Table:
    """Give a unit's rows, without a copy if they stand together, as we write them."""
    rows = np.flatnonzero(pc.starts_with(table["id"], f"{name}."))
    together = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows)
    return table.slice(rows[0], len(rows)) if together else table.take(rows)


def read_records(path: Path) -> list[UnitRecord]:
    """Open a database, or raise `DatabaseError`. Netlists and stimuli are read when needed."""
    folder = _Folder(path.absolute())
    folder.check_sizes()
    signatures = folder.table(schema.SIGNATURES_FILE, schema.SIGNATURES)
    masked = folder.table(schema.MASKED_FILE, schema.MASKED)

    def record(info: Mapping[str, Any]) -> UnitRecord:
        name = f"{info['unit']}.{info['revision']}"
        return UnitRecord(
            info=info,
            signatures=_rows_of(name, signatures),
            masked=_rows_of(name, masked),
            has_netlist=folder.has_netlist(name),
            load_masks=functools.partial(folder.table, schema.masks_file(name), schema.MASKS),
            load_netlist=functools.partial(folder.netlist, info, name),
            load_stimulus=functools.partial(folder.stimulus, info, name),
        )

    return [record(info) for info in folder.units.to_pylist()]


def check_destination(path: Path) -> list[Path]:
    """Refuse a path that holds anything but a database. Give the user's own files in that one."""
    if Path.cwd().is_relative_to(path.resolve()):
        raise DatabaseError(
            f"{path} holds the working folder, which will not be overwritten; name a folder in it"
        )
    check_writable(path)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return []
    try:
        ours = {schema.UNITS_FILE, *_Folder(path).files}
    except DatabaseError as error:
        reason = str(error).split(";")[0]
        raise DatabaseError(
            f"{reason}; it will not be overwritten, so choose a new folder"
        ) from None
    return [entry for entry in path.iterdir() if entry.name not in ours]


def _keep(source: str | Path, target: str | Path) -> None:
    """Carry a file over as a hard link where possible, so that a program may go on writing it."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(source, target, follow_symlinks=False)


def _write_unit(folder: Path, record: UnitRecord, level: int) -> None:
    if not record.has_netlist:
        _write_table(folder / schema.masks_file(record.name), record.load_masks(), level)
        return
    ports = record.netlist.inputs
    _write_table(
        folder / schema.gates_file(record.name), encoding.gates_table(record.netlist), level
    )
    _write(
        folder / schema.stimulus_file(record.name),
        encoding.stimulus_schema(ports),
        encoding.stimulus_batches(ports, record.load_stimulus()),
        level,
    )


def write_records(path: Path, records: Sequence[UnitRecord], *, smallest: bool = False) -> None:
    """Replace the database at `path` in one step. Other files in its folder are kept.

    The `smallest` files take far longer to compress.
    """
    theirs, level = check_destination(path), 19 if smallest else 1
    with new_folder(path) as draft:
        signatures = pa.concat_tables(record.signatures for record in records)
        masked = pa.concat_tables(record.masked for record in records)
        writes = [
            functools.partial(_write_table, draft / schema.SIGNATURES_FILE, signatures, level),
            functools.partial(_write_table, draft / schema.MASKED_FILE, masked, level),
            *(functools.partial(_write_unit, draft, record, level) for record in records),
        ]
        map_threads(lambda write, _: write(), writes, lambda _: None, min(cores(), 2))
        units = pa.Table.from_pylist([dict(record.info) for record in records], schema.UNITS)
        files = {file.name: _fingerprint(file) for file in sorted(draft.iterdir())}
        notes = {
            "stuckat.kind": schema.KIND,
            "stuckat.version": str(schema.VERSION),
            "stuckat.files": json.dumps(files),
            "stuckat.rows": _rows_digest(units),
        }
        units = units.replace_schema_metadata(notes)
        _write(draft / schema.UNITS_FILE, units.schema, [units], level)
        for entry in theirs:
            if entry.name in files:
                raise DatabaseError(f"{entry} is not part of the database there; move it away")
            if entry.is_dir() and not entry.is_symlink():
                shutil.copytree(entry, draft / entry.name, symlinks=True, copy_function=_keep)
            else:
                _keep(entry, draft / entry.name)
