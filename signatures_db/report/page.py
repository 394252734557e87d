"""Fill the HTML template of `stuckat db report` from a signature database.

The tables and heat maps are plain HTML. The list of signatures, each of which records what one
fault did, can have hundreds of thousands of rows, so it goes into the page as JSON, and `filter.js`
shows the rows that match the reader's filters.
"""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from stuckat.core.files.outputs import OutputFile
from stuckat.core.formats import FORMATS
from stuckat.core.reports.pages import Report, write_page
from stuckat.gates.netlist.fault_models import STUCK_AT
from stuckat.gates.netlist.graph import PORT_STAGE
from stuckat.signatures_db.analysis.paths import is_near_critical
from stuckat.signatures_db.analysis.queries import summarise
from stuckat.signatures_db.analysis.safety import safety_metrics
from stuckat.signatures_db.report import safety
from stuckat.signatures_db.report.stages import field_of_bit, flip_rates, rank_stages
from stuckat.signatures_db.signature import severity_class
from stuckat.signatures_db.storage.record import USER_FAMILY, UnitRecord

REPORT = Report(
    package="stuckat.signatures_db.report", command="stuckat db report", script="filter.js"
)

# Limits for one unit, which keep the page of a large design quick to open. The page says when one
# of them has cut something off.
MAX_SIGNATURES = 50_000
MAX_STAGES = 40
MAX_HEAT_MAP_COLUMNS = 64

NEAR_CRITICAL = 0.9  # the share of the longest path from which the page calls a path near-critical
FEW_FAULTS = 10  # the page marks a stage with a smaller sample as uncertain


@dataclass(frozen=True, slots=True)
class ReportedUnit:
    """A unit, with the folder of its database, or None if that is the bundled database."""

    record: UnitRecord
    folder: Path | None


def _heat_map(record: UnitRecord, stages: Sequence[str]) -> dict[str, Any] | None:
    """Lay out a row for each stage and a column for each bit, the most significant first.

    If the result has too many bits, each column shows the mean of several neighbouring bits.
    """
    rates = {stage: by_bit for stage in stages if (by_bit := flip_rates(record, stage))}
    if not rates:
        return None
    width = max(map(len, rates.values()))
    bits_per_column = math.ceil(width / MAX_HEAT_MAP_COLUMNS)
    columns = [
        range(low, min(low + bits_per_column, width))
        for low in reversed(range(0, width, bits_per_column))
    ]
    fields = itertools.groupby(field_of_bit(record, bits[0]) for bits in columns)
    return {
        "columns": columns,
        "bits_per_column": bits_per_column,
        "fields": [(field, len(list(members))) for field, members in fields],
        "rows": {
            stage: [sum(by_bit.get(bit, 0) for bit in bits) / len(bits) for bits in columns]
            for stage, by_bit in rates.items()
        },
    }


def _inject_arguments(unit: ReportedUnit, *, changed_a_result: bool) -> str | None:
    """Return the arguments after the ID in a `stuckat.inject` call, or None if no call can work."""
    record = unit.record
    if record.info["result_format"] not in FORMATS:
        return None
    arguments = ""
    if unit.folder is not None:
        arguments += f", db=stuckat.open_db({str(unit.folder)!r})"
    if changed_a_result:
        return arguments if record.has_netlist else f'{arguments}, profile="mask"'
    # A fault with no wrong result has no recorded error to copy into a tensor. But for a built-in
    # unit, exact mode can still send the model's operands through the faulty gates.
    if record.has_netlist and record.info["family"] != USER_FAMILY:
        return f'{arguments}, mode="exact"'
    return None


def _signature_list(unit: ReportedUnit) -> dict[str, Any]:
    """Give a unit's signatures as columns for `filter.js`. Faults that err most often are first."""
    record = unit.record
    table = record.signatures.sort_by([("activation", "descending")]).slice(0, MAX_SIGNATURES)
    prefix = f"{record.name}."
    return {
        "unit": record.info["unit"],
        "prefix": prefix,
        "inject": [_inject_arguments(unit, changed_a_result=changed) for changed in (False, True)],
        "fault": [identifier.removeprefix(prefix) for identifier in table["id"].to_pylist()],
        "changed": pc.greater(table["wrong"], 0).cast("int8").to_pylist(),
        "activation": [float(f"{share:.6g}") for share in table["activation"].to_pylist()],
        "stage": _indexed(table["stage"].to_pylist()),
        "source": _indexed(table["source"].to_pylist()),
        "outcome": _indexed(table["outcome"].to_pylist()),
        "shape": _indexed(table["shape"].to_pylist()),
        "severity": _indexed([severity_class(value) for value in table["severity"].to_pylist()]),
    }


def _indexed(values: Sequence[str | None]) -> dict[str, Any]:
    """Store a column that has few distinct values as those values and an index for each row."""
    index_of = {value: index for index, value in enumerate(dict.fromkeys(values))}
    return {"values": [value or "" for value in index_of], "rows": [index_of[v] for v in values]}


def _safety_section(record: UnitRecord) -> dict[str, Any] | None:
    """Give a unit's safety metrics, which need stuck-at faults, a netlist and no scan view."""
    if record.model != STUCK_AT or not record.has_netlist or record.is_scan_view:
        return None
    table, place = safety_metrics(record, "instance"), "instance"
    # A design with one module is better divided by its source lines.
    blocks = set(table["instance"].drop_null().to_pylist()) - {PORT_STAGE}
    if len(blocks) == 1 and record.info["family"] == USER_FAMILY:
        table, place = safety_metrics(record, "line"), "source"
    design, *shown = table.slice(0, 1 + MAX_STAGES).to_pylist()
    return {
        "conditions": safety.conditions(record),
        "has_alarm": bool(safety.alarm_names(record)),
        "groups": safety.groups_shown(design),
        "design": design,
        "place": place,
        "blocks": shown,
        "other_blocks": len(table) - 1 - len(shown),
    }


def _near_critical(record: UnitRecord) -> dict[str, Any] | None:
    """Say how many of a unit's delay faults lie on near-critical paths. Other models get None."""
    if not record.model.has_memory:
        return None
    return {
        "depth": record.info["depth"],
        "share": NEAR_CRITICAL,
        "signatures": int(is_near_critical(record, NEAR_CRITICAL).sum()),
    }


def _unit_section(record: UnitRecord) -> dict[str, Any]:
    stages = rank_stages(record)
    shown = stages[:MAX_STAGES]
    return {
        **summarise(record),
        "is_user_design": record.info["family"] == USER_FAMILY,
        "result_format": record.info["result_format"],
        "near_critical": _near_critical(record),
        "stages": shown,
        "other_stages": stages[MAX_STAGES:],
        "heat_map": _heat_map(record, [stage.name for stage in shown]),
        "safety": _safety_section(record),
    }


def write_report(units: Sequence[ReportedUnit], output: OutputFile) -> None:
    """Write the page for some units.

    Args:
        units: The units, in the order in which the page lists them. They have one fault model.
        output: The HTML file.
    """
    lists = json.dumps([_signature_list(unit) for unit in units], separators=(",", ":"))
    model = units[0].record.model
    contents = {
        "model": model,
        "has_safety": model == STUCK_AT,
        "units": [_unit_section(unit.record) for unit in units],
        "folders": list(dict.fromkeys(unit.folder for unit in units if unit.folder is not None)),
        # The JSON stands inside a <script> element, which a "</script>" in a user's name would end.
        "signatures_json": lists.replace("<", "\\u003c"),
        "max_signatures": MAX_SIGNATURES,
        "few_faults": FEW_FAULTS,
        "metric_names": safety.METRIC_NAMES,
        "assumptions": safety.ASSUMPTIONS,
    }
    filters: dict[str, Callable[..., str]] = {
        "metric": safety.metric_percent,
        "interval": safety.metric_interval,
    }
    write_page(output, REPORT, filters, contents)
