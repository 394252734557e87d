"""Opening databases, looking up IDs and drawing faults."""

import difflib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, UnknownNameError, unknown_name
from stuckat.core.seeds import check_seed, uniform
from stuckat.gates.netlist.faults import Fault, split_id
from stuckat.signatures_db.analysis.area import area_of, gpu_shares, sites_of
from stuckat.signatures_db.signature import Signature
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.folder import BUNDLED, read_records
from stuckat.signatures_db.storage.record import UnitRecord


class Database:
    """Signatures, with the netlists and stimuli that they came from. Get one from `open_db`."""

    def __init__(self, records: Iterable[UnitRecord]) -> None:
        self._records = {record.name: record for record in records}  # a later one wins

    def __repr__(self) -> str:
        return f"<Database of {len(self.signatures):,} signatures in {len(self._records)} units>"

    @functools.cached_property
    def units(self) -> pa.Table:
        """A row for each revision of each unit."""
        rows = [dict(record.info) for record in self._records.values()]
        return pa.Table.from_pylist(rows, schema.UNITS)

    @functools.cached_property
    def signatures(self) -> pa.Table:
        """A row for each sampled fault that some vector exposed."""
        return pa.concat_tables(record.signatures for record in self._records.values())

    @functools.cached_property
    def faults(self) -> pa.Table:
        """A row for each collapsed fault, with its weight, sampling probability and status."""
        return pa.concat_tables(record.faults for record in self._records.values())

    def signature(self, identifier: str) -> Signature:
        """Look an ID up here, then in the bundled database.

        The ID of any fault in a signature's equivalence class finds it. A fault that is masked
        here is not taken from the bundle. Raises `LookupError`, with the nearest IDs.
        """
        if not isinstance(identifier, str):
            raise OptionError(f"an ID is text, not {type(identifier).__name__}")
        for record in self._records.values():  # most IDs are found without reading a netlist
            if identifier.startswith(record.name) and (found := _stored(record, identifier)):
                return found
            if identifier.startswith(record.name) and not record.has_netlist:
                raise UnknownNameError(
                    f"unknown signature {identifier!r}{_nearest(identifier, [record])}"
                )
        record, fault = find_fault(self, identifier)
        chosen = record.class_id(fault)
        reason = "it was not sampled (`stuckat extract --all` takes every fault)"
        for source in [record, *(each for each in bundled_records() if each.name == record.name)]:
            if found := _stored(source, chosen):
                return found
            if chosen in source.masked["id"].to_pylist():
                reason = "no vector of the stimulus exposed it"
                break
        near = _nearest(identifier, [record])
        raise UnknownNameError(f"the fault {identifier} has no signature: {reason}{near}")

    def sample(
        self,
        unit: str | None = None,
        *,
        stage: str | None = None,
        area: bool | Mapping[str, float] = False,
        seed: int = 0,
    ) -> Signature:
        """Draw a fault that silently corrupts results; the same seed gives the same one.

        Every such fault site of the current revisions is equally likely, whatever its class's
        size and its unit's sampling rate. With `area`, a site's chance follows the area that it
        stands for instead: pass True for an H100-like GPU, or your own share for each unit.
        """
        check_seed(seed)
        if not isinstance(area, bool | Mapping):
            raise OptionError(f"area must be True, False or a share for each unit, not {area!r}")
        records = [record for record in self._records.values() if record.info["current"]]
        known = [record.info["unit"] for record in records]
        for name in [unit, *(area if isinstance(area, Mapping) else ())]:
            if name is not None and name not in known:
                raise unknown_name("unit", name, known)
        records = [record for record in records if unit in (None, record.info["unit"])]
        table = pa.concat_tables(record.signatures for record in records)
        weights = np.concatenate([_chances(record, area) for record in records])
        eligible = np.concatenate([record.corrupting for record in records])
        if stage is not None:
            if stage not in (stages := table["stage"].unique().to_pylist()):
                raise unknown_name("stage", stage, stages)
            eligible = eligible & pc.equal(table["stage"], stage).to_numpy()
        totals = np.cumsum(weights * eligible)
        if not totals.any():
            raise UnknownNameError(
                "no silent fault fits, or none that has an area; choose another unit or stage"
            )
        index = np.searchsorted(totals, uniform(seed, "sample", 1)[0] * totals[-1])
        return self.signature(table["id"][int(index)].as_py())


def _stored(record: UnitRecord, identifier: str) -> Signature | None:
    index = pc.index(record.signatures["id"], identifier).as_py()
    if index < 0:
        return None
    return Signature(identifier, record.signatures.slice(index, 1).to_pylist()[0], record)


def _chances(record: UnitRecord, area: bool | Mapping[str, float]) -> NDArray[np.float64]:
    if area is False:
        return sites_of(record)
    shares = gpu_shares(bundled_records()) if area is True else area
    share = shares.get(record.info["unit"], 0)
    if not 0 <= share < np.inf:
        raise OptionError(f"the area of {record.info['unit']} must be 0 or more, not {share}")
    return area_of(record) * float(share) if share else np.zeros(len(record.signatures))


def records_of(database: Database) -> Mapping[str, UnitRecord]:
    return database._records


@functools.cache
def bundled_records() -> list[UnitRecord]:
    return read_records(BUNDLED) if BUNDLED.exists() else []


def current_units(database: Database) -> dict[str, UnitRecord]:
    """Give each unit's current revision, by the unit's name: here, or in the bundled database."""
    records = [*bundled_records(), *records_of(database).values()]
    return {each.info["unit"]: each for each in records if each.info["current"]}


def open_db(path: str | os.PathLike[str] | None = None) -> Database:
    """Open the database in a folder, or the bundled one. Raises `StuckatError` if it is not one."""
    return Database(read_records(BUNDLED if path is None else Path(path).expanduser()))


def open_all(paths: Sequence[Path]) -> Database:
    """Open several databases as one, or the bundled one if there are none."""
    return Database(record for path in paths or [BUNDLED] for record in read_records(path))


def _nearest(identifier: str, records: Iterable[UnitRecord]) -> str:
    """Suggest IDs: the nearest by edit distance, among those that share the most fields."""
    ids = [each for record in records for each in record.signatures["id"].to_pylist()]
    typed = identifier.strip().lower()[:100]
    fields = set(typed.split("."))
    ids.sort(key=lambda each: -len(fields.intersection(each.split("."))))
    near = difflib.get_close_matches(typed, ids[:3000], n=3, cutoff=0)
    return f"; the nearest signatures are {', '.join(near)}" if near else ""


def find_fault(database: Database, identifier: str) -> tuple[UnitRecord, Fault]:
    """Resolve any fault's ID, with or without a signature, here or in the bundled database."""
    records = records_of(database)
    name, fault = split_id(identifier) or ("", None)
    if name not in records:
        records = {record.name: record for record in bundled_records()} | dict(records)
    if name in records and fault and records[name].fault_list.representative(fault):
        return records[name], fault
    near = _nearest(identifier, [records[name]] if name in records else records.values())
    absent = name and name not in records
    hint = f" (no open database has {name}; for your own, give --db, or db=)" if absent else ""
    raise UnknownNameError(f"unknown signature {identifier!r}{hint}{near}")
