"""Reading CSV files as people and spreadsheets save them."""

import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import TableError, listed
from stuckat.core.files.text import text_lines

_HEADER_SEARCH_LINES = 100
_SEPARATORS = ",;\t| "
_NAME = re.compile(r"(?!(?:nan|inf|infinity|true|false|null|none|n/?a)$)[\W_]*[^\W\d_]", re.I)


class Header(NamedTuple):
    line: int
    names: list[str]
    separator: str


def as_text(cell: str) -> str:
    """Mark a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    return enumerate(text_lines(path, TableError), start=1)


def _cells(path: Path, number: int, line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t"))
    except csv.Error as error:
        raise TableError(f"{path}, line {number}: {error}") from None
    return [cell.strip() for cell in cells]


def _is_skipped(line: str) -> bool:
    return not line.strip(_SEPARATORS + '"\r\n') or line.lstrip().startswith("# ")


def _match(cells: list[str], names: Sequence[str]) -> list[str]:
    """Spell each cell as the name that it matches; an exact match beats one of another case."""
    exact = {as_text(name): name for name in names} | {name: name for name in names}
    folded = {name.casefold(): name for name in names}
    return [exact.get(cell) or folded.get(cell.casefold(), cell) for cell in cells]


def _find_header(
    path: Path, lines: Iterable[tuple[int, str]], wanted: Sequence[str], known: Sequence[str]
) -> Header:
    nearest: list[str] = list(wanted)
    for number, line in itertools.islice(lines, _HEADER_SEARCH_LINES):
        for separator in _SEPARATORS:
            header = _match(_cells(path, number, line, separator), known)
            named = set(header)
            missing = [name for name in wanted if name not in named]
            # A title may mention every column, so words count only when all are column names.
            if separator == " " and not named <= set(known):
                continue
            if not missing:
                return Header(number, header, separator)
            nearest = min(nearest, missing, key=len)
    raise TableError(
        f"{path} has no column {listed(nearest)}; it needs a header row that names {listed(wanted)}"
    )


def _likeness_to_a_header(rows: Sequence[list[str]], separator: str) -> list[tuple[int, int]]:
    """Rate each row: whether it is as wide as most are, and how many names it has."""
    width = statistics.mode(map(len, reversed(rows)))
    return [
        (len(row) == width, sum(map(bool, map(_NAME.match, row))))
        if len(row) == width or (len(row) > width and separator != " ")
        else (0, 0)
        for row in rows
    ]


def guess_header(path: Path) -> Header:
    """Find the header of a table of numbers, whose columns' names are not known."""
    lines = itertools.islice(_numbered_lines(path), _HEADER_SEARCH_LINES)
    kept = [(number, line) for number, line in lines if not _is_skipped(line)]
    best, found = (1, False, 0), None
    for separator in _SEPARATORS if kept else ():
        rows = [_cells(path, number, line, separator) for number, line in kept]
        for (number, _), row, (fits, names) in zip(
            kept, rows, _likeness_to_a_header(rows, separator), strict=True
        ):
            # Of lone names, the last is the header, and the others are titles.
            rating = (min(names, 2), bool(fits), names if names > 1 else number)
            if rating > best and 2 * names > sum(map(bool, row)):
                best, found = rating, Header(number, row, separator)
    if found is None:
        raise TableError(f"{path} has no header row that names its columns")
    return found


def rows_under(
    path: Path, header: Header, wanted: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield each data row's line number and its cells, in the order of `wanted`."""
    for name in wanted:
        if header.names.count(name) > 1:
            raise TableError(f"{path}, line {header.line}: two columns are named {name!r}")
    places = [header.names.index(name) for name in wanted]
    for number, line in itertools.islice(_numbered_lines(path), header.line, None):
        if _is_skipped(line):
            continue
        cells = _cells(path, number, line, header.separator)
        if any(cells[len(header.names) :]):
            raise TableError(f"{path}, line {number}: more cells than the header has columns")
        yield number, [cells[place] if place < len(cells) else "" for place in places]


def read_columns(
    path: Path, wanted: Sequence[str], ignored: Sequence[str], on_other: Callable[[str], None]
) -> Iterator[tuple[int, list[str]]]:
    """Yield each data row's line number and its cells, in the order of `wanted`.

    The separator and the header row are found; title rows, blank rows and `# ` comments
    are skipped. `on_other` is told of each column that is neither wanted nor ignored.
    """
    known = [*ignored, *wanted]
    header = _find_header(path, _numbered_lines(path), wanted, known)
    for name in filter(None, header.names):
        if name not in known:
            on_other(name)
    return rows_under(path, header, wanted)
