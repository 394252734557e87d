"""Write generated tables into the pages of the manual.

A page marks a generated table with `<!-- table NAME -->` above it and `<!-- end -->` below it. The
other `*_tables.py` scripts in this folder compute the rows, and call `with_tables` to put them
between those marks.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from stuckat.core.study_tables import ADDED_COLUMNS

Rows = Iterator[Sequence[object]]  # The rows of a table, beginning with its header.

# A cell that begins like this holds words, and not a figure.
_WORDS = re.compile(r"[`*a-z]|\d+ to |\w+'s ")


def rows_of(path: Path, schema: pa.Schema) -> list[Mapping[str, Any]]:
    """Read a published CSV file, and return a mapping for each row. An empty cell becomes None.

    Args:
        path: The file.
        schema: The types of its columns. A column that is newer than the file gets its default.
    """
    options = pyarrow.csv.ConvertOptions(
        column_types=schema, null_values=[""], strings_can_be_null=True
    )
    added = {name: value for name, value in ADDED_COLUMNS.items() if name in schema.names}
    return [added | row for row in pyarrow.csv.read_csv(path, convert_options=options).to_pylist()]


def _markdown(rows: Iterable[Sequence[object]]) -> str:
    """Format rows as a Markdown table.

    The first column is aligned left, as is any column that holds only words. The others are aligned
    right.
    """
    header, *body = rows
    columns = list(zip(*body, strict=True))[1:]
    alignments = [
        "---" if all(_WORDS.match(str(cell)) for cell in column) else "--:" for column in columns
    ]
    lines = [header, ["---", *alignments], *body]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def with_tables(page: str, tables: Mapping[str, Callable[[], Rows]]) -> str:
    """Return a page with each of its marked tables computed afresh.

    Args:
        page: The page's Markdown.
        tables: For each NAME in a `<!-- table NAME -->`, a function that yields the table's rows.
    """
    return re.sub(
        r"(<!-- table (\w+) -->\n).*?(<!-- end -->)",
        lambda match: match[1] + _markdown(tables[match[2]]()) + match[3],
        page,
        flags=re.DOTALL,
    )
