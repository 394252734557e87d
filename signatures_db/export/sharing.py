"""Export a signature database for sharing, without its netlists, input vectors or settings.

The export still serves for replay, the mode of injection that copies a fault's recorded errors into
tensors. For that it holds a sample of each fault's masks, which are the XORs of wrong results and
right ones.

`stuckat db export --replay-only` calls `export_for_replay`. Only the columns that are listed here
are copied, so a column that is added to the schema stays private until someone lists it.
docs/reference/database.md says what an export holds, and what it can still reveal about a design.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import OptionError
from stuckat.core.files.atomic import digest
from stuckat.core.files.outputs import require_force
from stuckat.core.formats import FORMATS
from stuckat.core.workers.progress import print_status
from stuckat.gates.netlist.fault_models import STUCK_AT, FaultModel
from stuckat.signatures_db.analysis.queries import select
from stuckat.signatures_db.database import check_has_model, open_all, records_of
from stuckat.signatures_db.masks import sample_masks
from stuckat.signatures_db.storage import folder, schema, writing
from stuckat.signatures_db.storage.folder import StoredDatabase
from stuckat.signatures_db.storage.layout import RecordFiles
from stuckat.signatures_db.storage.record import USER_FAMILY, UnitRecord

_UNIT_COLUMNS = (
    "unit", "revision", "current", "family", "format", "result_format",
    "gates", "flip_flops", "faults", "collapsed", "sampled", *schema.PROOFS, "vectors",
    "alarm_window", "grid_rows", "grid_columns", "stages", "extracted_by", "confirmed_by",
    "rtl_check", "fault_model", "depth", "horizon", "strikes",
)  # fmt: skip
_SIGNATURE_COLUMNS = (
    "id", "unit", "revision", "format", "result_format", "stage", "instance", "source", "site",
    "stuck_at", "weight", "probability", "confirmed", "outcome", "activation", *schema.OUTCOMES,
    "undecided", "wrong_valid", "wrong", "zeroed", "nans", "infs", "bits", "rises", "falls",
    "multiplicity", "footprint", "shape", "shape_rows", "shape_columns", "density", "subsample",
    "error_median", "error_max", "severity", "fault_model", "depth", *schema.STRIKE_COLUMNS,
    "strikes_wrong",
)  # fmt: skip
_MASKED_COLUMNS = ("id", "stage", "weight", "proof", *schema.STRIKE_COLUMNS)


def _shared_signatures(record: UnitRecord) -> pa.Table:
    """Return a record's signatures without the values that would give its design away."""
    signatures = record.signatures
    # `behaviour` is a hash of what the fault did to the outputs. Someone could test a guess at the
    # design against it, so each distinct hash is replaced by a number.
    behaviours = signatures["behaviour"]
    numbers = pc.index_in(behaviours, behaviours.unique()).cast(pa.string())
    shared = signatures.select(_SIGNATURE_COLUMNS).append_column("behaviour", numbers)
    # A witness (a vector that exposes the fault) is stored with the unit's outputs. The mask of a
    # fault that clears an output equals that output. So both columns are emptied, except for the
    # masks of floating-point results, which replay needs.
    for name in ("witnesses", "masks"):
        is_needed = name == "masks" and record.info["result_format"] in FORMATS
        empty = pa.array([[]] * len(signatures), schema.SIGNATURES.field(name).type)
        shared = shared.append_column(name, signatures[name] if is_needed else empty)
    return schema.conform(shared, schema.SIGNATURES)


def _shared_ports(ports: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Number each port's nets from 0, because the nets of a constant output spell out its bits."""
    return [
        {key: port[key] for key in ("name", "role", "format")}
        | {"nets": list(range(len(port["nets"])))}
        for port in ports
    ]


def _shared_info(info: Mapping[str, Any], signatures: pa.Table) -> dict[str, Any]:
    """Return the export's row of the units table, in which the columns not shared are null."""
    shared = dict.fromkeys(schema.UNITS.names) | {name: info[name] for name in _UNIT_COLUMNS}
    counts = signatures.select(["id", "behaviour", *schema.OUTCOMES, "wrong", "rises", "falls"])
    return shared | {
        "inputs": _shared_ports(info["inputs"]),
        "outputs": _shared_ports(info["outputs"]),
        # A built-in unit's parameters are published with the package, and `dse` needs them.
        "parameters": [] if info["family"] == USER_FAMILY else info["parameters"],
        "stimulus": "left out of this export",
        # Saved `FaultSite`s, studies and design searches tell one stimulus from another by this
        # column. Someone could test a guess at the stimulus against the real digest, so we hash
        # only shared data.
        "stimulus_digest": digest(
            str(info["vectors"]), *(json.dumps(column.to_pylist()) for column in counts.columns)
        ),
    }


def _shared_record(record: UnitRecord) -> UnitRecord:
    masks, signatures = sample_masks(record), _shared_signatures(record)
    return dataclasses.replace(
        record,
        info=_shared_info(record.info, signatures),
        signatures=signatures,
        masked=schema.conform(record.masked.select(_MASKED_COLUMNS), schema.MASKED),
        has_netlist=False,
        load_masks=lambda: masks,
        load_proofs=None,
    )


def _export_to_replace(path: Path, model: FaultModel) -> StoredDatabase | None:
    """Return the database at `path`, if any. Only an export of `model` needs no `--force`."""
    old = writing.database_to_replace(path)
    if old and any(map(old.has_netlist, old.infos)):
        require_force(f"{path} is a full database, and would lose its netlists")
    elif old and (others := {info["fault_model"] for info in old.infos.values()} - {model.name}):
        require_force(f"{path} is an export of {min(others)} faults, and can hold only one model")
    return old


def export_for_replay(
    databases: Sequence[Path], units: Sequence[str], path: Path, model: FaultModel = STUCK_AT
) -> None:
    """Write a database in which a sample of each signature's masks takes the place of the netlist.

    Args:
        databases: The folders to export from. If there are none, the bundled database is used.
        units: The names of the units to export. If there are none, all are exported.
        path: The folder to write. An earlier export there is replaced.
        model: The fault model to export.

    Raises:
        StuckatError: `path` is one of the sources, or holds files that need `--force` to replace.
    """
    if path.resolve() in {source.resolve() for source in (*databases, folder.BUNDLED)}:
        raise OptionError(f"{path} would lose its netlists; export into another folder")
    writing.check_destination(path)
    old = _export_to_replace(path, model)
    database = open_all(databases, model)
    check_has_model(database, model, units)
    chosen = select(database.units, unit=units)["unit"].to_pylist()
    records = [record for record in records_of(database).values() if record.info["unit"] in chosen]
    files = [RecordFiles.named(record.key).masks for record in records]
    writing.check_in_the_way(path, old, files)
    shared = [_shared_record(record) for record in records]
    with writing.exclusive(path):
        writing.write_database(path, shared, _export_to_replace(path, model))
    if any(
        record.info["family"] == USER_FAMILY
        and len(record.info["parameters"]) > record.is_scan_view
        for record in records
    ):
        print_status(
            "The values of -G and --tie are left out, but signatures describe the gates that those "
            "values shaped. If one is a secret, extract with a stand-in value before you share."
        )
