"""A design's coverage and its ranked blocks, as text."""

from collections.abc import Sequence
from typing import Any

import click

from stuckat.cli.output import Row, print_table
from stuckat.core.reports.spelling import percent
from stuckat.gates.netlist.graph import PORT_STAGE
from stuckat.signatures_db.analysis.blocks import rank_blocks
from stuckat.signatures_db.analysis.queries import summarise
from stuckat.signatures_db.storage.record import USER_FAMILY, UnitRecord

_SHOWN = 10
_SHARES = ("coverage", "silent_rate", "share", "catastrophic")


def print_blocks(rows: Sequence[Row]) -> None:
    """Leave out the columns that say nothing about these designs."""
    columns = (
        [name for name in rows[0] if any(row[name] is not None for row in rows)] if rows else []
    )
    if len({row["unit"] for row in rows}) == 1:
        columns.remove("unit")
    print_table(rows, columns, **dict.fromkeys(_SHARES, percent))


def report_of(record: UnitRecord) -> dict[str, Any]:
    return {
        **summarise(record),
        "instances": rank_blocks(record, "instance").slice(0, _SHOWN).to_pylist(),
        "lines": rank_blocks(record, "line").slice(0, _SHOWN).to_pylist(),
    }


def print_caveats(summary: Row) -> None:
    """Say how far a user's netlist was checked against its RTL, and what was assumed about it."""
    if summary["family"] == USER_FAMILY:
        verdict = summary["rtl_check"] or "not compared with any RTL"
        click.echo(f"Netlist of {summary['unit']}: {verdict}")
    for note in summary["notes"]:
        click.echo(f"Note on {summary['unit']}: {note}")


def print_report(report: Row) -> None:
    sampled, collapsed = report["sampled"], report["collapsed"]
    click.echo(
        f"{report['unit']}.{report['revision']}: {report['gates']:,} gates, {report['faults']:,} "
        f"faults, {collapsed:,} after collapsing, {report['vectors']:,} vectors"
    )
    counted = f"{report['signatures']:,} of {sampled:,}"
    if sampled < collapsed:
        low, high = (percent(report[f"coverage_{end}"], 2) for end in ("low", "high"))
        counted += f" sampled; 95% interval {low} to {high}; --all takes every fault"
    click.echo(f"Fault coverage: {percent(report['coverage'], 2)} ({counted})")
    print_caveats(report)
    several = sum(row["instance"] != PORT_STAGE for row in report["instances"]) > 1
    for blocks, what in (("instances", "instances"), ("lines", "source lines"))[not several :]:
        if blocks == "instances" or report["family"] == USER_FAMILY:
            click.echo(f"\nThe {what} with the largest share of silent errors:")
            print_blocks(report[blocks])
    click.echo()
