"""Summarise the faults of one hardware unit, and filter a signature database's tables.

`stuckat db summary` prints what `summarise` returns. The options of `stuckat db list` and
`stuckat db export` become calls of `of_units` and `select`.

A signature is the record of what one fault did. A revision is one netlist of a unit, and a
`UnitRecord` holds all the data on one revision. A fault's status is "masked" if no input vector
exposed it, and otherwise "corrected", "detected", "silent" or "undecided".
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stuckat.core.errors import OptionError, unknown_name_error
from stuckat.signatures_db.analysis.blocks import coverage
from stuckat.signatures_db.analysis.statistics import SIGNATURE_OUTCOMES, STATUSES, status_shares
from stuckat.signatures_db.analysis.vulnerability import strike_summary
from stuckat.signatures_db.shape import SHAPES
from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage.record import UnitRecord

# These columns have a fixed set of values, each a valid filter even if no row has it.
_FIXED_VALUES = {"outcome": SIGNATURE_OUTCOMES, "shape": SHAPES, "status": STATUSES}


def summarise(record: UnitRecord) -> dict[str, Any]:
    """Return a record's counts, its fault coverage, and each status's share of its faults.

    For transient faults, it adds the figures of `strike_summary`.
    """
    signatures = record.signatures
    copied_columns = (
        "unit",
        "revision",
        "fault_model",
        "current",
        "family",
        "gates",
        "flip_flops",
        "faults",
        "collapsed",
        "sampled",
        "vectors",
        "stimulus",
        "rtl_check",
    )
    return {
        **{name: record.info[name] for name in copied_columns},
        "notes": record.info["notes"] or [],
        "alarm_window": record.info["alarm_window"] or 0,
        "undecided_errors": pc.sum(signatures["undecided"], min_count=0).as_py(),
        "signatures": len(signatures),
        "confirmed": pc.sum(signatures["confirmed"], min_count=0).as_py(),
        "behaviours": len(signatures["behaviour"].unique()),
        **coverage(record),
        **status_shares(record.sampled),
        **({} if record.model.is_permanent else strike_summary(record)),
    }


def of_units(table: pa.Table, units: pa.Table, names: Sequence[str]) -> pa.Table:
    """Keep the rows that belong to some units, taking one revision for each name.

    Args:
        table: Signatures or faults.
        units: The database's table of units.
        names: A unit's name means its current revision, and `UNIT.REVISION` means that revision.
            If there are no names, the current revision of every unit is kept.

    Raises:
        UnknownNameError: A name is not in `units`.
    """
    revisions = defaultdict(list)  # Maps each valid name to the `unit.revision` that it means.
    for row in units.select(["unit", "revision", "current"]).to_pylist():
        name = f"{row['unit']}.{row['revision']}"
        revisions[name].append(name)
        if row["current"]:
            revisions[row["unit"]].append(name)
    known_units = [name for name, meanings in revisions.items() if name not in meanings]
    for name in names:
        if name not in revisions:
            raise unknown_name_error("unit", name, revisions if "." in name else known_units)
    wanted = [revision for name in names or known_units for revision in revisions[name]]
    row_revisions = pc.binary_join_element_wise(table["unit"], table["revision"], ".")
    return table.filter(pc.is_in(row_revisions, pa.array(wanted, pa.string())))


def select(
    table: pa.Table,
    *,
    severity: Sequence[str] = (),
    min_activation: float | None = None,
    max_activation: float | None = None,
    **choices: Sequence[str],
) -> pa.Table:
    """Keep the rows of a table that pass every filter. An empty filter passes all rows.

    Args:
        table: Any of a database's tables.
        severity: The classes of severity to keep, such as "major".
        min_activation: Keep the faults that make an output wrong on at least this share of vectors.
        max_activation: Keep the faults that do so on at most this share.
        **choices: The values to keep in any other column, as in `stage=["add", "round"]`.

    Raises:
        OptionError: The table lacks a column that is filtered on.
        UnknownNameError: No row of the whole table has a chosen value, so it is likely a typo.
    """
    bounded = min_activation is not None or max_activation is not None
    for column, used in {**choices, "severity": severity, "activation": bounded}.items():
        if used and column not in table.column_names:
            raise OptionError(f"this table has no {column} to filter by")
    selected = table
    for column, values in choices.items():
        if values:
            known = _FIXED_VALUES.get(column) or table[column].drop_null().unique().to_pylist()
            for value in values:
                if value not in known:
                    raise unknown_name_error(column, value, known)
            selected = selected.filter(pc.field(column).isin(values))
    if min_activation is not None:
        selected = selected.filter(pc.field("activation") >= min_activation)
    if max_activation is not None:
        selected = selected.filter(pc.field("activation") <= max_activation)
    if severity:
        fits = [severity_class(value) in severity for value in selected["severity"].to_pylist()]
        selected = selected.filter(pa.array(fits, pa.bool_()))
    return selected
