"""The report on a design: its fault coverage, and the blocks that cause most silent errors.

A block is a module instance or a line of the source. A silent error is a wrong result without an
alarm. `stuckat extract` prints the whole report for each design. `stuckat db blocks` and
`stuckat db summary` print parts of it. The figures come from `signatures_db/analysis/`.
"""

from collections.abc import Sequence
from typing import Any

import click

from stuckat.cli.output import Row, print_table
from stuckat.core.reports.spelling import percent
from stuckat.gates.netlist.fault_models import STUCK_AT
from stuckat.gates.netlist.graph import PORT_STAGE
from stuckat.signatures_db.analysis.blocks import rank_blocks
from stuckat.signatures_db.analysis.queries import summarise
from stuckat.signatures_db.analysis.safety import safety_metrics
from stuckat.signatures_db.report.safety import METRIC_NAMES, metric_interval, metric_percent
from stuckat.signatures_db.storage.record import USER_FAMILY, UnitRecord

_BLOCKS_SHOWN = 10
_PERCENT_COLUMNS = (
    "coverage",
    "testable_coverage",
    "silent_rate",
    "share",
    "catastrophic",
    "masked_rate",
    "latent_rate",
    "undecided_rate",
    "cut_off_rate",
)
_LEGEND = (
    "silent_rate is the share of {trials}, with\n"
    "no alarm. share is the block's part of all silent errors. For the other columns, see\n"
    "`stuckat db blocks --help`."
)


def print_blocks(rows: Sequence[Row]) -> None:
    """Print rows from `rank_blocks` as a table.

    Columns without any value are left out, and so is `unit` if all rows are of one unit.
    """
    columns = []
    if rows:
        columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    if not any(row.get("undecided_rate") for row in rows):
        columns = [name for name in columns if name != "undecided_rate"]
    if len({row["unit"] for row in rows}) == 1:
        columns.remove("unit")
    print_table(rows, columns, **dict.fromkeys(_PERCENT_COLUMNS, percent))


def design_report(record: UnitRecord) -> dict[str, Any]:
    """Give a unit's summary, with its top ten `instances` and source `lines` by silent errors.

    If the unit has an alarm and stuck-at faults, `safety` holds its safety metrics. Otherwise that
    is None.
    """
    has_metrics = record.netlist.alarms and record.model == STUCK_AT
    safety = safety_metrics(record, "instance", most=0) if has_metrics else None
    return {
        **summarise(record),
        "instances": rank_blocks(record, "instance", most=_BLOCKS_SHOWN).to_pylist(),
        "lines": rank_blocks(record, "line", most=_BLOCKS_SHOWN).to_pylist(),
        "safety": safety.to_pylist()[0] if safety else None,
    }


def print_caveats(summary: Row) -> None:
    """Print, from a unit's summary, whether its netlist was checked and what was assumed."""
    if summary["family"] == USER_FAMILY:
        verdict = summary["rtl_check"] or "not compared with any RTL"
        click.echo(f"Netlist of {summary['unit']}: {verdict}")
    for note in summary["notes"]:
        click.echo(f"Note on {summary['unit']}: {note}")
    if summary["undecided_errors"]:
        end = "a strike's --horizon" if summary.get("horizon") else "the stimulus"
        click.echo(
            f"Note on {summary['unit']}: {summary['undecided_errors']:,} errors count as neither "
            f"silent nor detected, because their alarm window runs past {end} or the "
            "fault-free design raises its alarm too"
        )


def print_safety(design: Row) -> None:
    """Print the three metrics of one row from `safety_metrics`, each in its worst and best case."""

    def figure(metric: str) -> str:
        interval = metric_interval(design, metric)
        return metric_percent(design[metric]) + (f" ({interval})" if interval else "")

    cases = {"worst case": "", "best case": "_best"}
    rows = [
        {"metric": f"{name} ({metric})"}
        | {case: figure(metric + end) for case, end in cases.items()}
        for metric, name in METRIC_NAMES.items()
    ]
    print_table(rows, ["metric", *cases])
    if design["sampled"] < design["faults"]:
        click.echo("The ranges are 95% intervals. Extract with --all to simulate every fault.")


def _print_coverage(report: Row) -> None:
    coverage, sampled = percent(report["coverage"], 2), report["sampled"]
    counts = f"{report['signatures']:,} of {sampled:,}"
    if sampled < report["collapsed"]:
        low, high = percent(report["coverage_low"], 2), percent(report["coverage_high"], 2)
        click.echo(f"Fault coverage: {coverage} ({counts} sampled faults)")
        click.echo(f"Its 95% interval is {low} to {high}. Use --all to simulate every fault.")
    else:
        click.echo(f"Fault coverage: {coverage} ({counts})")
    if report["testable_coverage"] is not None:
        line = f"Coverage of testable faults: {percent(report['testable_coverage'], 2)}"
        if sampled < report["collapsed"]:
            low, high = (percent(report[f"testable_coverage_{end}"], 2) for end in ("low", "high"))
            line += f" (95% interval: {low} to {high})"
        click.echo(line)
        test = "a scan test" if report["flip_flops"] else "a test"
        click.echo(
            f"Of the {report['undetected']:,} undetected faults, "
            f"{report['undetected_untestable']:,} are proved untestable, "
            f"{report['undetected_testable']:,} have {test}, and the solver gave up on "
            f"{report['undetected_aborted']:,}."
        )


def _print_strikes(report: Row) -> None:
    def vulnerability(name: str) -> str:
        low, high = (percent(report[f"{name}_{end}"]) for end in ("low", "high"))
        return f"{percent(report[name])} (95% interval: {low} to {high})"

    click.echo(
        f"Of {report['strikes']:,} strikes, {percent(report['masked_rate'])} were masked, and "
        f"{vulnerability('silent_rate')} corrupted data with no alarm."
    )
    if report["state_silent_rate"] is not None:
        click.echo(f"Of those on flip-flops and latches, {vulnerability('state_silent_rate')} did.")
    if report["undecided_rate"]:
        click.echo(
            f"Up to {percent(report['undecided_rate'])} more may have done so, and the intervals "
            "allow for them. If their alarm windows ran past the horizon, give a longer --horizon."
        )
    if report["cut_off_rate"]:
        click.echo(
            f"After the {report['horizon']:,} cycles for which they were followed, "
            f"{percent(report['cut_off_rate'])} of the errors were still in the state, and "
            f"{percent(report['latent_rate'])} were there without having shown."
        )


def print_report(report: Row) -> None:
    """Print a report from `design_report`."""
    faults = (
        "faults" if report["fault_model"] == STUCK_AT.name else f"{report['fault_model']} faults"
    )
    click.echo(
        f"{report['unit']}.{report['revision']}: {report['gates']:,} gates, {report['faults']:,} "
        f"{faults}, {report['collapsed']:,} after collapsing, {report['vectors']:,} vectors"
    )
    _print_coverage(report)
    if "strikes" in report:
        _print_strikes(report)
    print_caveats(report)
    if report["safety"]:
        click.echo(
            "\nEstimates of ISO 26262's metrics (`stuckat db safety` has their assumptions):"
        )
        print_safety(report["safety"])
    rankings = {}
    # A ranking of one instance would say nothing.
    if sum(row["instance"] != PORT_STAGE for row in report["instances"]) > 1:
        rankings["instances"] = report["instances"]
    if report["family"] == USER_FAMILY:
        rankings["source lines"] = report["lines"]
    for title, rows in rankings.items():
        click.echo(f"\nThe {title} with the largest share of silent errors:")
        print_blocks(rows)
    if rankings:
        trials = "the vectors that a fault in the block corrupts, on average"
        if "strikes" in report:
            trials = "the block's strikes that corrupt data"
        click.echo(f"\n{_LEGEND.format(trials=trials)}")
    click.echo()
