"""Read a database's folder.

`units.arrow` is the root file. Its metadata gives the format's version and every other file's size
and SHA-256, so a truncated, altered or mixed folder is refused rather than misread.
`read_records` turns a folder into the records from which a `Database` is made. `layout.py` says
which files each record has, and `writing.py` writes them.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import DatabaseError
from stuckat.core.files.atomic import (
    digest,
)
from stuckat.gates.netlist.fault_models import FAULT_MODELS, FAULT_TYPES, STUCK_AT
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.storage import encoding, schema
from stuckat.signatures_db.storage.layout import (
    MASKED_FILE,
    SIGNATURES_FILE,
    UNITS_FILE,
    Info,
    files_by_key,
    key_of,
)
from stuckat.signatures_db.storage.record import UnitRecord

BUNDLED = Path(__file__).resolve().parents[1] / "bundled"

_REPAIR = "copy the database again, or extract it again into a new folder"


def fingerprint(path: Path) -> dict[str, Any]:
    """Return a file's size and SHA-256, as the root file lists them."""
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": path.stat().st_size, "sha256": content}


def rows_digest(units: pa.Table) -> str:
    """Hash the units table itself, since the root file cannot list its own checksum."""
    return digest(json.dumps(units.to_pylist()))


def _with_fault_model(table: pa.Table) -> pa.Table:
    """Fill in the column `fault_model`, which version 1 of the format lacks."""
    column = table.schema.get_field_index("fault_model")
    return table.set_column(column, "fault_model", table[column].fill_null(STUCK_AT.name))


class StoredDatabase:
    """A database's folder, opened for reading.

    Opening it reads and checks only the root file. Every other file is compared with its checksum
    when it is read. Any damage raises `DatabaseError`.

    Attributes:
        path: The folder.
        files: The recorded size and SHA-256 of each file but the root, by name.
        infos: The rows of the units table, by the keys of their records.
        record_files: The names that each record's files have, if they exist, by its key.
        unknown_columns: The columns, in the tables read so far, that this release does not know.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        root = path / UNITS_FILE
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
            if rows_digest(units) != metadata["stuckat.rows"].decode():
                raise ValueError("its content does not match its checksum")
            if any(Path(name).name != name for name in self.files):
                raise ValueError("it lists a file outside the folder")
            self.unknown_columns = set(units.column_names) - set(schema.UNITS.names)
            infos = _with_fault_model(schema.conform(units, schema.UNITS)).to_pylist()
        if unknown := {info["fault_model"] for info in infos} - set(FAULT_MODELS):
            raise DatabaseError(
                f"{path} has the fault model {min(unknown)!r}, which only a later release knows; "
                "upgrade stuckat"
            )
        self.infos = {key_of(info): info for info in infos}
        self.record_files = files_by_key(infos, version)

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
            if fingerprint(self.path / name) != recorded:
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

    def has_netlist(self, key: str) -> bool:
        """Tell whether a record has its netlist. In an export for sharing, none has."""
        return self.record_files[key].gates in self.files

    def _require_netlist(self, key: str) -> None:
        if not self.has_netlist(key):
            raise DatabaseError(
                f"{self.path} was exported for replay only, and this needs the netlist of {key}; "
                "use the database that it was exported from"
            )

    def netlist(self, key: str) -> Netlist:
        """Read a record's netlist."""
        self._require_netlist(key)
        info, file = self.infos[key], self.record_files[key].gates
        gates = self.table(file, schema.GATES)
        with self._reading(file):
            netlist = encoding.read_netlist(info, gates)
            if (netlist.digest, netlist.revision) != (info["netlist_digest"], info["revision"]):
                raise ValueError("it is not the netlist that the IDs name")
        return netlist

    def stimulus(self, key: str) -> Stimulus:
        """Read a record's stimulus."""
        self._require_netlist(key)
        info = self.infos[key]
        ports = encoding.read_ports(info["inputs"])
        with self._open(self.record_files[key].stimulus) as reader:
            batches = map(reader.get_batch, range(reader.num_record_batches))
            chunks = encoding.stimulus_chunks(ports, batches)
            width = sum(port.width for port in ports)
            stimulus = Stimulus(chunks, width=width, origin=info["stimulus"])
            if stimulus.digest != info["stimulus_digest"]:
                raise ValueError("it is not the stimulus that the signatures came from")
        return stimulus

    def has_proofs(self, key: str) -> bool:
        """Tell whether a record has a file that says which of its faults are testable."""
        return self.record_files[key].proofs in self.files

    def proofs(self, key: str) -> pa.Array:
        """Read the verdict on each collapsed fault of a record."""
        return self.table(self.record_files[key].proofs, schema.VERDICTS)["proof"].combine_chunks()

    def files_of(self, key: str) -> list[str]:
        """Name the files that a record has in a full database."""
        return self.record_files[key].present(has_netlist=True, has_proofs=self.has_proofs(key))

    def records(self) -> list[UnitRecord]:
        """Return every record. Its netlist and stimulus are read when needed."""
        signatures = _with_fault_model(self.table(SIGNATURES_FILE, schema.SIGNATURES))
        masked = self.table(MASKED_FILE, schema.MASKED)
        return [
            UnitRecord(
                info=info,
                signatures=_rows_of_record(info, signatures),
                masked=_rows_of_record(info, masked),
                has_netlist=self.has_netlist(key),
                load_masks=functools.partial(
                    self.table, self.record_files[key].masks, schema.MASKS
                ),
                load_proofs=functools.partial(self.proofs, key) if self.has_proofs(key) else None,
                load_netlist=functools.partial(self.netlist, key),
                load_stimulus=functools.partial(self.stimulus, key),
            )
            for key, info in self.infos.items()
        ]


@dataclass(frozen=True, slots=True)
class StoredNetlist:
    """A record's row of the units table, `info`, and the way to its netlist."""

    database: StoredDatabase
    info: Info

    @property
    def name(self) -> str:
        """The netlist's `unit.revision`."""
        return f"{self.info['unit']}.{self.info['revision']}"

    @property
    def netlist(self) -> Netlist:
        """The netlist, which is read and checked each time."""
        return self.database.netlist(key_of(self.info))


def _rows_of_record(info: Info, table: pa.Table) -> pa.Table:
    """Return the rows of one record. If they are adjacent, as usual, nothing is copied."""
    rows = np.flatnonzero(pc.starts_with(table["id"], f"{info['unit']}.{info['revision']}."))
    ids, types = table["id"].take(rows), FAULT_MODELS[info["fault_model"]].types
    of_type = [pc.ends_with(ids, f".{FAULT_TYPES[kind].suffix}").to_numpy() for kind in types]
    rows = rows[np.any(of_type, axis=0)]
    are_adjacent = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows)
    return table.slice(rows[0], len(rows)) if are_adjacent else table.take(rows)


def read_records(path: Path) -> list[UnitRecord]:
    """Read the records of every fault model at `path`, or raise `DatabaseError`.

    Netlists and stimuli are read later, when they are needed.
    """
    database = StoredDatabase(path.absolute())
    database.check_sizes(database.files)
    return database.records()


def read_netlists(path: Path) -> list[StoredNetlist]:
    """List the netlists of the database at `path`, without the time that its signatures take."""
    database = StoredDatabase(path.absolute())
    database.check_sizes(database.files)
    return [StoredNetlist(database, info) for info in database.infos.values()]
