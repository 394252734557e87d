"""Print a command's results on stdout, as an aligned table or as JSON.

The commands use this for all their tables, and so do the benchmarks.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import click

Row = Mapping[str, Any]


def spell(value: Any) -> str:
    """Format a value for a table.

    None becomes "-", a boolean "yes" or "no", and a float has three significant digits.
    """
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def print_json(value: Any) -> None:
    """Print a value as indented JSON, in which infinity is the string "inf"."""
    from stuckat.signatures_db.export.tables import as_json

    click.echo(as_json(value, indent=2))


def print_table(
    rows: Sequence[Row], columns: Sequence[str], **formatters: Callable[[Any], str]
) -> None:
    """Print rows as a table under a header, with numbers aligned to the right.

    No cell is shortened, so that an ID can be copied from the table.

    Args:
        rows: Each row maps a column's name to its value.
        columns: The columns to print, from left to right.
        **formatters: For a column's name, the function that turns its values into text. Other
            columns use `spell`.
    """
    padded_columns = []
    for column in columns:
        values = [row[column] for row in rows]
        cells = [column, *map(formatters.get(column, spell), values)]
        numeric = any(type(value) in (int, float) for value in values)
        width = max(map(len, cells))
        padded_columns.append(
            [cell.rjust(width) if numeric else cell.ljust(width) for cell in cells]
        )
    click.echo("\n".join("  ".join(line).rstrip() for line in zip(*padded_columns, strict=True)))
