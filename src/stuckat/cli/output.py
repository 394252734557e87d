"""Printing rows on stdout, as aligned text or as JSON."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

Row = Mapping[str, Any]


def spell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def print_json(value: Any) -> None:
    from stuckat.signatures_db.export.tables import as_json

    click.echo(as_json(value, indent=2))


def print_table(
    rows: Sequence[Row], columns: Sequence[str], **spellings: Callable[[Any], str]
) -> None:
    """Align the columns, numbers to the right. Nothing is cut, so that IDs can be copied."""
    table = []
    for column in columns:
        values = [row[column] for row in rows]
        cells = [column, *map(spellings.get(column, spell), values)]
        numeric = any(type(value) in (int, float) for value in values)
        width = max(map(len, cells))
        table.append([cell.rjust(width) if numeric else cell.ljust(width) for cell in cells])
    click.echo("\n".join("  ".join(line).rstrip() for line in zip(*table, strict=True)))
