"""Print the verdicts of `stuckat screen` as text."""

from collections.abc import Sequence
from typing import Any

import click

from stuckat.cli.output import print_table, spell
from stuckat.core.terminal import printable

_POSITIONS_SHOWN = 8
# What each value of a verdict's `errors` means. `detect/screening/repeats.py` defines them.
_REPEATS = {
    None: "One run cannot tell whether the errors repeat; give --runs 2 or more.",
    "repeat": "The errors were the same in each of {runs} runs, as those of a permanent fault are.",
    "move": "The {runs} runs had the same wrong values, but at other positions. This fits a "
    "marginal or transient fault, or a device that deals its work out anew each time.",
    "vary": "The errors varied over {runs} runs, which fits a marginal or transient fault.",
}


def _print_errors(verdict: dict[str, Any]) -> None:
    """Print one unit's wrong positions, and the stages and faults that best explain them."""
    positions = [
        f"({position['row']}, {position['column']})"
        for position in verdict["positions"][:_POSITIONS_SHOWN]
    ]
    more = verdict["wrong_positions"] - len(positions)
    listing = ", ".join(positions)
    if more:
        listing += f" and {more:,} more"
    click.echo(f"\n{verdict['unit']}: wrong at {listing}")
    click.echo(_REPEATS[verdict["errors"]].format(runs=verdict["runs"]))
    click.echo(f"Stage: {verdict['confidence']}. {verdict['confidence_note']}")
    if verdict["signatures"]:
        position = verdict["diagnosed"]
        source = f"the values at {tuple(position)}" if position else "the wrong values alone"
        click.echo(f"\nThe likeliest stages, from {source}:")
        print_table(verdict["stages"], ["stage", "match"])
        click.echo("\nThe likeliest faults:")
        print_table(verdict["signatures"], ["id", "stage", "match"])
    else:
        click.echo(f"No sampled {verdict['fault_model']} fault gets the same vectors wrong.")
    if verdict["exact_matches"]:
        click.echo("\nOf all stuck-at and transition faults, these give exactly the same values:")
        print_table(verdict["exact_matches"], ["fault_model", "stage", "faults", "id"])


def _print_limits(passed: Sequence[dict[str, Any]]) -> None:
    """Print what the passes do and do not rule out."""
    model, chip = passed[0]["fault_model"], passed[0]["duty"]["chip"]
    click.echo(f"\nWhat a pass rules out, if the chip's layout is {chip}:")
    rows = [
        {
            "unit": verdict["unit"],
            "exposed": "{exposed:,} of {faults:,}".format_map(verdict["coverage"]),
            "operations": verdict["duty"]["operations"],
            "worst_case_duty": verdict["duty"]["worst_case"],
            "best_case_duty": verdict["duty"]["best_case"],
        }
        for verdict in passed
    ]
    print_table(rows, list(rows[0]))
    click.echo(f"`exposed` counts the sampled {model} faults that the vectors show.")
    if not rows[0]["operations"]:
        click.echo("The matmuls did not reach every unit of that chip; give a larger --size.")
        return
    click.echo(
        "A marginal defect is caught 19 times in 20 at the worst-case duty if one step of one "
        "vector shows it,\nand at the best-case duty only if every step does. Rarer ones need "
        "more --runs.\nA pass says nothing about transient faults."
    )


def print_screening(verdicts: Sequence[dict[str, Any]]) -> None:
    """Print the verdict on each unit with whose vectors a device was tested."""
    print_table(verdicts, ["unit", "result", "vectors", "wrong_positions", "note"])
    if "proofs" in verdicts[0]:
        click.echo(f"\nWhat the vectors do with the sampled {verdicts[0]['fault_model']} faults:")
        rows = [{"unit": verdict["unit"], **verdict["proofs"]} for verdict in verdicts]
        print_table(rows, list(rows[0]))
    if passed := [verdict for verdict in verdicts if verdict["duty"]]:
        _print_limits(passed)
    for verdict in verdicts:
        if verdict["positions"]:
            _print_errors(verdict)


def _print_ranking(ranking: dict[str, Any]) -> None:
    if ranking["confidence"] != "not ranked":
        click.echo(
            f"\nTried the {ranking['fault_model']} faults of {', '.join(ranking['units'])} on "
            f"{ranking['wrong_dot_products']} wrong and {ranking['right_dot_products']} right dot "
            "products."
        )
    click.echo(f"Stage: {ranking['confidence']}. {ranking['note']}".rstrip())
    if ranking["stages"]:
        click.echo("\nThe likeliest stages:")
        print_table(ranking["stages"], ["stage", "share", "match"], share="{:.0%}".format)
        click.echo("\nThe likeliest faults:")
        print_table(ranking["signatures"], ["id", "stage", "match"])


def print_recorded_device(verdict: dict[str, Any]) -> None:
    """Print the verdict on one device's evidence. All text that came from a file is escaped."""

    def text(value: object) -> str:
        return printable(spell(value))

    heading = "Rank {rank}, {device} ({device_name}) on {host}:\n".format_map(
        {key: text(verdict[key]) for key in ("rank", "device", "device_name", "host")}
    )
    click.echo(heading)
    columns = ["step", "check", "layer", "outputs", "wrong_outputs", "replay", "path"]
    print_table(verdict["files"], columns, check=text, layer=text, path=text)
    click.echo(f"\n{verdict['conclusion']}")
    if unjudged := sum(file["unjudged_outputs"] for file in verdict["files"]):
        click.echo(
            f"Outputs that cannot be judged, since an operand is not finite or a sum may overflow: "
            f"{unjudged:,}"
        )
    notes = (window["note"] for file in verdict["files"] for window in file["windows"])
    for note in filter(None, dict.fromkeys(notes)):
        click.echo(f"Not replayed: {note}")
    if verdict["pattern"]:
        click.echo(f"Wrong outputs: {verdict['pattern']['summary']}.")
    if verdict["ranking"]:
        _print_ranking(verdict["ranking"])
