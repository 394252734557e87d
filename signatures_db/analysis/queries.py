"""Summarising and filtering a database."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import OptionError, unknown_name
from stuckat.signatures_db.analysis.blocks import coverage
from stuckat.signatures_db.analysis.statistics import STATUSES, status_shares
from stuckat.signatures_db.shape import SHAPES
from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage import schema
from stuckat.signatures_db.storage.record import UnitRecord

_CLOSED = {"outcome": schema.OUTCOMES, "shape": SHAPES, "status": STATUSES}


def summarise(record: UnitRecord) -> dict[str, Any]:
    signatures = record.signatures
    copied = (
        "unit",
        "revision",
        "current",
        "family",
        "gates",
        "faults",
        "collapsed",
        "sampled",
        "vectors",
        "stimulus",
        "rtl_check",
    )
    return {
        **{name: record.info[name] for name in copied},
        "notes": record.info["notes"] or [],
        "signatures": len(signatures),
        "confirmed": pc.sum(signatures["confirmed"], min_count=0).as_py(),
        "behaviours": len(signatures["behaviour"].unique()),
        **coverage(record),
        **status_shares(record.sampled),
    }


def of_units(table: pa.Table, units: pa.Table, names: Sequence[str]) -> pa.Table:
    """Keep the rows of the named units, or of all, with one revision standing for each unit.

    Args:
        table: Signatures or faults.
        units: The database's table of units.
        names: A unit's name means its current revision, and `UNIT.REVISION` means that one.
    """
    revisions = defaultdict(list)
    for row in units.select(["unit", "revision", "current"]).to_pylist():
        name = f"{row['unit']}.{row['revision']}"
        revisions[name].append(name)
        if row["current"]:
            revisions[row["unit"]].append(name)
    known_units = [name for name, own in revisions.items() if name not in own]
    for name in names:
        if name not in revisions:
            raise unknown_name("unit", name, revisions if "." in name else known_units)
    wanted = [revision for name in names or known_units for revision in revisions[name]]
    of_rows = pc.binary_join_element_wise(table["unit"], table["revision"], ".")
    return table.filter(pc.is_in(of_rows, pa.array(wanted, pa.string())))


def select(
    table: pa.Table,
    *,
    severity: Sequence[str] = (),
    min_activation: float | None = None,
    max_activation: float | None = None,
    **choices: Sequence[str],
) -> pa.Table:
    """Keep the rows whose columns hold one of the given values.

    A value that no row of the whole table has is taken for a typing error.
    """
    bounded = min_activation is not None or max_activation is not None
    for column, used in {**choices, "severity": severity, "activation": bounded}.items():
        if used and column not in table.column_names:
            raise OptionError(f"this table has no {column} to filter by")
    kept = table
    for column, values in choices.items():
        if values:
            known = _CLOSED.get(column) or table[column].drop_null().unique().to_pylist()
            for value in values:
                if value not in known:
                    raise unknown_name(column, value, known)
            kept = kept.filter(pc.field(column).isin(values))
    if min_activation is not None:
        kept = kept.filter(pc.field("activation") >= min_activation)
    if max_activation is not None:
        kept = kept.filter(pc.field("activation") <= max_activation)
    if severity:
        fits = [severity_class(each) in severity for each in kept["severity"].to_pylist()]
        kept = kept.filter(pa.array(fits, pa.bool_()))
    return kept
