"""Open a signature database, look signatures up by ID, and draw them at random.

A signature is the record of what one fault did to the outputs of a unit, which is a hardware design
such as `fma_bf16`. A revision is one netlist of a unit.

`open_db` and `Database` are the public way to read a database. `storage/folder.py` reads the files
into one `UnitRecord` for each fault model of each revision, and a `Database` joins those records.
The other functions here give the rest of the package direct access to the records.
"""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import OptionError, UnknownNameError, unknown_name_error
from stuckat.core.seeds import check_seed, uniform
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel, fault_model_named
from stuckat.gates.netlist.faults import Fault, split_id
from stuckat.signatures_db.analysis.area import area_of, gpu_shares, sites_of
from stuckat.signatures_db.analysis.paths import is_near_critical
from stuckat.signatures_db.signature import Signature
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.folder import BUNDLED, read_records
from stuckat.signatures_db.storage.record import UnitRecord
from stuckat.signatures_db.suggestions import suggest_ids, suggest_neighbours

_VERDICTS = {
    "testable": ", although it is testable",
    "untestable": ", and it is proved untestable",
    "aborted": ", and the search for a test was aborted",
}


class Database:
    """Fault signatures, with the netlists and input vectors (stimuli) on which they were measured.

    Get one from `open_db`. Its three tables are `pyarrow.Table`s, whose columns are described in
    docs/reference/database.md. They hold every revision (frozen netlist) of each unit, so keep only
    the revisions that `units` marks as `current` before you count or weight rows.

    The tables and `sample` keep to the one fault model that `open_db` was given, so that no figure
    mixes two models. `signature` finds an ID of any model.

    For example::

        db = stuckat.open_db()
        fault = db.sample(unit="fma_bf16", seed=7)
        print(fault.id, fault["stage"], fault["activation"])
    """

    def __init__(self, records: Iterable[UnitRecord], model: FaultModel = STUCK_AT) -> None:
        # If two records have the same unit, revision and model, the later one wins.
        self._all_records = list({record.key: record for record in records}.values())
        self._model = model
        self._records = records_of(self)

    def __repr__(self) -> str:
        count, units = len(self.signatures), len(self._records)
        return f"<Database of {count:,} {self._model} signatures in {units} units>"

    @functools.cached_property
    def units(self) -> pa.Table:
        """A table with one row for each revision of each unit.

        A row gives the unit's formats, its counts of gates, faults and vectors, its stages and
        ports, and how it was extracted.
        """
        rows = [dict(record.info) for record in self._records.values()]
        return pa.Table.from_pylist(rows, schema.UNITS)

    @functools.cached_property
    def signatures(self) -> pa.Table:
        """A table with one row for each sampled fault that some input vector exposed.

        A row gives the fault's ID and stage, how often it makes an output wrong, which bits it
        flips, and how large its errors are.
        """
        tables = [record.signatures for record in self._records.values()]
        return pa.concat_tables(tables or [schema.SIGNATURES.empty_table()])

    @functools.cached_property
    def faults(self) -> pa.Table:
        """A table with one row for each class of equivalent faults, sampled or not.

        `weight` is the number of faults in the class, and `probability` is its chance of being
        sampled. To estimate a share of all the faults in a unit, give each sampled row the weight
        `weight / probability`.

        `status` is `"silent"` (a wrong result with no alarm), `"detected"` or `"corrected"` (by the
        unit itself), `"undecided"` (the stimulus cannot tell whether an alarm came), `"masked"` (no
        input vector exposed the fault) or `"unsampled"` (not simulated).

        `proof` is `"testable"` (some input exposes the fault), `"untestable"` (it is proved that
        none does), `"aborted"` (the search gave up) or null (no test was sought).

        Raises:
            StuckatError: The database was written by `stuckat db export --replay-only`. It then
                lacks the netlists from which this table is derived. Or it has no faults of this
                model.
        """
        return pa.concat_tables(record.faults for record in required_records(self))

    def signature(self, identifier: str) -> Signature:
        """Look up a fault's signature in this database, and then in the bundled one.

        The bundled database is tried only for a fault that this one did not sample. A fault that
        was sampled here and found to be masked (no input vector exposed it) has no signature.

        Args:
            identifier: The fault's ID, `unit.revision.site.type`, such as
                `"fma_bf16.9ee4f1.n1246.sa1"`. The site is a net or a gate's pin. The type is `sa0`
                or `sa1` (stuck at 0 or 1), `str` or `stf` (slow to rise or fall), or `flip` (a
                transient). Equivalent faults share one signature, and the ID of any finds it.

        Returns:
            The signature. Its `id` is that of the fault which represents the equivalence class, and
            so may differ from `identifier`.

        Raises:
            StuckatError: `identifier` is not a string, names no fault, or names a fault that is
                masked or was not sampled. For any string the error is also a `LookupError`, and
                its message suggests the nearest IDs.
        """
        if not isinstance(identifier, str):
            raise OptionError(f"an ID is text, not {type(identifier).__name__}")
        # Try the ID as it stands first, because finding its class means reading a netlist.
        for record in records_of(self, _model_of(identifier)).values():
            if not identifier.startswith(record.name):
                continue
            if signature := _stored_signature(record, identifier):
                return signature
            if not record.has_netlist:
                raise UnknownNameError(
                    f"unknown signature {identifier!r}{suggest_ids(identifier, [record])}"
                )
        record, fault = find_fault(self, identifier)
        class_id = record.class_id(fault) or identifier
        reason = "it was not sampled (`stuckat extract --all` takes every fault)"
        if record.model != fault.model:
            reason = (
                f"no {fault.model} faults of its unit were simulated "
                f"(`stuckat extract --fault-model {fault.model}` does that)"
            )
        bundled = [other for other in bundled_records(fault.model) if other.name == record.name]
        for source in [record, *bundled]:
            if signature := _stored_signature(source, class_id):
                return signature
            if class_id in source.masked["id"].to_pylist():
                reason = "no vector of the stimulus exposed it"
                (proof,) = source.masked.filter(pc.field("id") == class_id)["proof"].to_pylist()
                reason += _VERDICTS.get(proof, "")
                break
        suggestion = suggest_neighbours(record, fault) if record.model == fault.model else ""
        raise UnknownNameError(f"the fault {identifier} has no signature: {reason}{suggestion}")

    def sample(
        self,
        unit: str | None = None,
        *,
        stage: str | None = None,
        area: bool | Mapping[str, float] = False,
        seed: int = 0,
        fault_model: str | None = None,
        near_critical: float | None = None,
    ) -> Signature:
        """Draw at random a fault that silently corrupts results.

        By default every such fault in the units' current revisions is equally likely. The draw
        allows for the size of each equivalence class, and for each unit's sampling rate.

        Args:
            unit: Draw only from this unit, such as `"fma_bf16"`. By default, from every unit.
            stage: Draw only from this RTL stage, such as `"multiply"`.
            area: Make each signature's chance proportional to the chip area of the faults that it
                represents. `True` uses the units' areas in an H100-like GPU. A mapping gives your
                own share for each unit by name, and units that it leaves out are never drawn.
            seed: Chooses the fault. The same seed and database always give the same one.
            fault_model: "stuck-at", "transition" or "transient". By default, the database's model.
            near_critical: Draw only from sites on a path that is at least this share of its unit's
                longest, such as 0.9. A small extra delay matters only on such a path.

        Returns:
            The fault's signature, which `inject` accepts.

        Raises:
            StuckatError: An argument is invalid, a unit or stage is unknown, or no silent
                fault meets the conditions. In the last two cases it is also a `LookupError`.
        """
        check_seed(seed)
        if not isinstance(area, bool | Mapping):
            raise OptionError(f"area must be True, False or a share for each unit, not {area!r}")
        model = None if fault_model is None else fault_model_named(fault_model)
        records = [record for record in required_records(self, model) if record.info["current"]]
        known_units = [record.info["unit"] for record in records]
        units_with_area = list(area) if isinstance(area, Mapping) else []
        for name in [unit, *units_with_area]:
            if name is not None and name not in known_units:
                raise unknown_unit_error(self, name, records[0].model)
        records = [record for record in records if unit in (None, record.info["unit"])]
        table = pa.concat_tables(record.signatures for record in records)
        weights = np.concatenate([_sampling_weights(record, area) for record in records])
        eligible = np.concatenate([record.corrupting for record in records])
        if near_critical is not None:
            eligible &= np.concatenate([is_near_critical(one, near_critical) for one in records])
        if stage is not None:
            stages = table["stage"].unique().to_pylist()
            if stage not in stages:
                raise unknown_name_error("stage", stage, stages)
            eligible = eligible & pc.equal(table["stage"], stage).to_numpy()
        cumulative = np.cumsum(weights * eligible)
        if not cumulative.any():
            raise UnknownNameError(
                "no silent fault fits, or none that has an area; choose another unit or stage"
            )
        index = np.searchsorted(cumulative, uniform(seed, "sample", 1)[0] * cumulative[-1])
        return self.signature(table["id"][int(index)].as_py())


def _model_of(identifier: str) -> FaultModel:
    """Return the model of an ID's fault. A malformed ID is taken for a stuck-at one."""
    parts = split_id(identifier)
    return parts[1].model if parts else STUCK_AT


def _stored_signature(record: UnitRecord, identifier: str) -> Signature | None:
    """Return the record's signature with exactly this ID, or None."""
    index = pc.index(record.signatures["id"], identifier).as_py()
    if index < 0:
        return None
    return Signature(identifier, record.signatures.slice(index, 1).to_pylist()[0], record)


def _sampling_weights(record: UnitRecord, area: bool | Mapping[str, float]) -> NDArray[np.float64]:
    """Return the relative chance that `Database.sample` draws each of a record's signatures."""
    if area is False:
        return sites_of(record)
    shares = gpu_shares(bundled_records()) if area is True else area
    share = shares.get(record.info["unit"], 0)
    if not 0 <= share < np.inf:
        raise OptionError(f"the area of {record.info['unit']} must be 0 or more, not {share}")
    return area_of(record) * float(share) if share else np.zeros(len(record.signatures))


def all_records(database: Database) -> Sequence[UnitRecord]:
    """Return a database's records of every fault model."""
    return database._all_records


def records_of(database: Database, model: FaultModel | None = None) -> Mapping[str, UnitRecord]:
    """Return the records of `model`, or of the database's own model, keyed by `unit.revision`."""
    model = model or database._model
    return {record.name: record for record in database._all_records if record.model == model}


def required_records(database: Database, model: FaultModel | None = None) -> list[UnitRecord]:
    """Return the records that `records_of` does, or raise `UnknownNameError` if there are none."""
    model = model or database._model
    if records := records_of(database, model):
        return list(records.values())
    others = sorted({record.model.name for record in database._all_records})
    raise UnknownNameError(
        f"the database has no {model} faults, only {' and '.join(others)} ones; ask for those "
        "with --fault-model, or fault_model="
    )


def unknown_unit_error(database: Database, unit: str, model: FaultModel) -> UnknownNameError:
    """Return the error for a unit that has no faults of `model` in a database."""
    known = [record.info["unit"] for record in records_of(database, model).values()]
    others = {record.model.name for record in all_records(database) if record.info["unit"] == unit}
    if not others or unit in known:
        return unknown_name_error("unit", unit, known)
    return UnknownNameError(
        f"the database has no {model} faults of {unit}, only {' and '.join(sorted(others))} ones; "
        f"`stuckat extract --fault-model {model}` simulates them"
    )


def check_has_model(database: Database, model: FaultModel, units: Iterable[str] = ()) -> None:
    """Raise `UnknownNameError` if a database, or one of its `units`, has only other models."""
    of_model = {record.info["unit"] for record in required_records(database, model)}
    for unit in set(units) - of_model:
        if any(record.info["unit"] == unit for record in all_records(database)):
            raise unknown_unit_error(database, unit, model)


@functools.cache
def _all_bundled() -> list[UnitRecord]:
    return read_records(BUNDLED) if BUNDLED.exists() else []


def bundled_records(model: FaultModel = STUCK_AT) -> list[UnitRecord]:
    """Return one model's records in the bundled database, which is read only once."""
    return [record for record in _all_bundled() if record.model == model]


def current_units(database: Database, model: FaultModel | None = None) -> dict[str, UnitRecord]:
    """Return the current revision of each unit, keyed by the unit's name.

    The bundled units are included, unless `database` has a unit of the same name. The records are
    those of `model`, which is by default the database's own.
    """
    model = model or database._model
    records = [*bundled_records(model), *records_of(database, model).values()]
    return {record.info["unit"]: record for record in records if record.info["current"]}


def open_db(
    path: str | os.PathLike[str] | None = None, *, fault_model: str = "stuck-at"
) -> Database:
    """Open a signature database.

    Netlists and stimuli are read later, when something needs them. Nothing in a database is
    unpickled or run.

    Args:
        path: The database's folder, as written by `stuckat extract --out` or by
            `stuckat db export --replay-only`. By default, the database bundled with the package.
        fault_model: "stuck-at", "transition" or "transient". The database's tables list only the
            faults of this model, and `sample` draws from them.

    Returns:
        The database.

    Raises:
        StuckatError: The folder is missing or is not a database, its files do not match their
            checksums, or it has a newer format than this release can read.
    """
    model = fault_model_named(fault_model)
    return Database(read_records(BUNDLED if path is None else Path(path).expanduser()), model)


def open_all(paths: Sequence[Path], model: FaultModel = STUCK_AT) -> Database:
    """Open the databases at `paths` as one, or the bundled database if `paths` is empty.

    Where several have the same revision of a unit with the same fault model, the last one wins.
    """
    return Database((record for path in paths or [BUNDLED] for record in read_records(path)), model)


def find_fault(database: Database, identifier: str) -> tuple[UnitRecord, Fault]:
    """Find the fault that an ID names, whether or not it has a signature.

    Args:
        database: Searched first. The bundled database is searched if this lacks the revision.
        identifier: The fault's ID, `unit.revision.site.type`.

    Returns:
        The record of the fault's unit, and the fault in that record's netlist. If no faults of its
        model were simulated in that netlist, the record is of another model.

    Raises:
        UnknownNameError: No netlist has such a fault.
    """
    name, fault = split_id(identifier) or ("", None)
    model = _model_of(identifier)
    if record := records_of(database, model).get(name):
        records = [record]
    else:
        records = [*all_records(database), *_all_bundled()]
        records.sort(key=lambda record: (record.model != model, not record.has_netlist))
    same_netlist = [record for record in records if record.name == name][:1]
    if same_netlist and fault and same_netlist[0].class_id(fault):
        return same_netlist[0], fault
    of_model = [record for record in records if record.model == model]
    suggestion = suggest_ids(identifier, same_netlist or {r.name: r for r in of_model}.values())
    absent = name and not same_netlist
    hint = f" (no open database has {name}; for your own, give --db, or db=)" if absent else ""
    raise UnknownNameError(f"unknown signature {identifier!r}{hint}{suggestion}")
