"""Reading CSV files as people and spreadsheets save them.

Python's `csv.reader` parses the rows as a stream, so a quoted cell may hold separators and line
breaks. This module adds what that parser leaves to its caller: it finds the separator and the
header row, skips titles and comments, and reports a quote that was left open. A caller that knows
the columns' names, as for a simulation's inputs, uses `read_columns`. One that does not, as for a
training log, calls `guess_header` first.
"""

import contextlib
import csv
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import TableError, join_names
from stuckat.core.files.text import MAX_LINE_CHARS, text_lines

_HEADER_SEARCH_LINES = 100
_SEPARATORS = ",;\t| "  # a space stands for any run of white space, and has no quoting
_BLANK_CHARS = _SEPARATORS + '"\r\n'
# A column's name has a letter before any digit, and is not a word for a value, such as "nan".
_NAME = re.compile(r"(?!(?:nan|inf|infinity|true|false|null|none|n/?a)$)[\W_]*[^\W\d_]", re.I)
_NUMBER = re.compile(r"\s*[+-]?(0x)?[\da-f.,]+(e[+-]\d+)?\s*", re.I)  # decimal or hex

# The number of a row's first line, the lines that it spans, and its cells.
_Row = tuple[int, list[str], list[str]]


class Header(NamedTuple):
    """A table's header row."""

    line: int  # the line on which it ends, counting from 1; the data begins on the next
    names: list[str]  # one for each column, and empty for a column without a name
    separator: str


def escape_formula(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would otherwise run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _is_blank_or_comment(line: str) -> bool:
    if line.strip(_BLANK_CHARS):
        return line.lstrip().startswith("# ")
    return line.count('"') % 2 == 0  # An odd quote opens a cell that begins with a line break.


def _reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Iterator[list[str]]:
    if separator == " ":
        return map(str.split, lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=separator != "\t", strict=strict)


def _unclosed_quote(path: Path, line_number: int) -> TableError:
    return TableError(
        f'{path}, line {line_number}: a quote (") opens a cell and is not closed at the end of '
        "that cell; close it or remove it"
    )


def _parse_rows(
    path: Path, lines: Iterable[str], separator: str, line_number: int
) -> Iterator[_Row]:
    """Parse lines into rows, counting from `line_number`. Blanks and comments give no cells."""
    row_lines: list[str] = []  # the lines that the parser has taken for its current row

    def feed() -> Iterator[str]:
        extra_chars = 0
        for line in lines:
            row_lines.append(line)
            if len(row_lines) == 1:
                extra_chars = 0
                # The parser never sees a comment, so a quote in one cannot open a cell.
                yield "" if _is_blank_or_comment(line) else line
                continue
            extra_chars += len(line)
            if extra_chars > MAX_LINE_CHARS:
                break
            yield line
        if row_lines:
            raise _unclosed_quote(path, line_number)

    try:
        for cells in _reader(feed(), separator):
            if len(row_lines) > 1:
                # A lenient parser lets any later quote end an open cell, and loses the rows
                # between. Rows of one line stay lenient, since people pad quoted cells with spaces.
                next(_reader(row_lines, separator, strict=True))
            yield line_number, row_lines, cells
            line_number += len(row_lines)
            row_lines = []
    except csv.Error as error:
        if len(row_lines) > 1:
            raise _unclosed_quote(path, line_number) from None
        raise TableError(f"{path}, line {line_number}: {error}") from None


def _first_lines(path: Path) -> list[str]:
    """Read the lines that may begin the header, and enough more to finish a quoted cell."""
    lines = text_lines(path, TableError)
    first_lines = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    spare_chars = csv.field_size_limit() if any('"' in line for line in first_lines) else 0
    while spare_chars > 0 and (line := next(lines, "")):
        first_lines.append(line)
        spare_chars -= len(line)
    return first_lines


def _candidate_at(
    path: Path, lines: Sequence[str], index: int, separator: str, rows_above: Sequence[Header] = ()
) -> Header:
    """Read the row that begins at `lines[index]` as a possible header.

    A stray quote in a title must not hide the header and the first rows. So a quoted cell may
    continue into later lines in only two cases: those lines hold no numbers, or a header comes
    before this row, which makes the row data.

    Args:
        path: The file, for messages.
        lines: Its first lines.
        index: The line to start from, counting from 0.
        separator: The separator to try.
        rows_above: The rows that come before it.
    """
    line_count = 1
    try:
        cells = next(_reader([lines[index]], separator))
    except csv.Error as error:
        raise TableError(f"{path}, line {index + 1}: {error}") from None
    if cells and cells[-1].endswith("\n"):  # The line ends within quotes.
        with contextlib.suppress(TableError):  # If they never close, the line is read alone.
            _, row_lines, whole_row = next(_parse_rows(path, lines[index:], separator, index + 1))
            later_cells = (cell for line in row_lines[1:] for cell in line.split(separator))
            is_data = any(2 * _count_names(row.names) > len(whole_row) for row in rows_above)
            if len(whole_row) > 1 and (is_data or not any(map(_NUMBER.fullmatch, later_cells))):
                line_count, cells = len(row_lines), whole_row
    names = [cell.strip().replace("\n", " ") for cell in cells]
    return Header(index + line_count, names, separator)


def _respell(cells: list[str], names: Sequence[str]) -> list[str]:
    """Replace each cell by the name that it matches. Case is ignored if no name matches exactly."""
    exact = {escape_formula(name): name for name in names} | {name: name for name in names}
    folded = {name.casefold(): name for name in names}
    return [exact.get(cell) or folded.get(cell.casefold(), cell) for cell in cells]


def _find_header(path: Path, wanted: Sequence[str], known: Sequence[str]) -> Header:
    """Find the first row that names every wanted column, trying each separator."""
    lines = _first_lines(path)
    fewest_missing = list(wanted)
    for index in range(min(len(lines), _HEADER_SEARCH_LINES)):
        for separator in _SEPARATORS:
            candidate = _candidate_at(path, lines, index, separator)
            names = _respell(candidate.names, known)
            present = set(names)
            # A title may mention every column. So a line that is split at spaces is the header only
            # if each of its words is a known column.
            if separator == " " and not present <= set(known):
                continue
            missing = [name for name in wanted if name not in present]
            if not missing:
                return candidate._replace(names=names)
            fewest_missing = min(fewest_missing, missing, key=len)
    raise TableError(
        f"{path} has no column {join_names(fewest_missing)}; "
        f"it needs a header row that names {join_names(wanted)}"
    )


def _candidates(path: Path, lines: Sequence[str], separator: str) -> list[Header]:
    """Read each of the first rows as a possible header, leaving out blank lines and comments."""
    candidates: list[Header] = []
    index = 0
    while index < min(len(lines), _HEADER_SEARCH_LINES):
        if _is_blank_or_comment(lines[index]):
            index += 1
        else:
            candidates.append(_candidate_at(path, lines, index, separator, candidates))
            index = candidates[-1].line
    return candidates


def _count_names(cells: Iterable[str]) -> int:
    return sum(map(bool, map(_NAME.match, cells)))


def guess_header(path: Path) -> Header:
    """Find the header of a table of numbers, whose column names are not known in advance.

    Every separator is tried. The header is the row that has the table's usual number of cells, and
    the most cells that look like names.

    Raises:
        TableError: No row in the file's first 100 lines is mostly names.
    """
    lines = _first_lines(path)
    # A rating is (number of names up to 2, has the usual width, has quoted cells, tie-breaker).
    best_rating, header = (1, False, False, 0), None
    text = "".join(lines)
    # A separator that never occurs leaves one column. Trying one such separator is enough.
    absent = [separator for separator in _SEPARATORS.rstrip() if separator not in text]
    for separator in _SEPARATORS:
        candidates = [] if separator in absent[1:] else _candidates(path, lines, separator)
        if not candidates:
            continue
        # The commonest width is the table's. In a tie the later rows win, since titles come first.
        width = statistics.mode(len(candidate.names) for candidate in reversed(candidates))
        # Prose in a quoted cell can look like a row of names under another separator. Quotes that
        # stand at the ends of cells show which separator is the real one.
        has_quoted_cells = separator != " " and (f'{separator}"' in text or f'"{separator}' in text)
        for candidate in candidates:
            cells = candidate.names
            if len(cells) < width or (len(cells) > width and separator == " "):
                continue
            name_count = _count_names(cells)
            fits = len(cells) == width
            if name_count > 1:
                rating = (2, fits, fits and has_quoted_cells, name_count)
            else:  # Of several rows with a single name, the last is the header and the rest titles.
                rating = (name_count, fits, False, candidate.line)
            if rating > best_rating and 2 * name_count > sum(map(bool, cells)):
                best_rating, header = rating, candidate
    if header is None:
        raise TableError(f"{path} has no header row that names its columns")
    return header


def _check_no_rows_are_swallowed(path: Path, row: _Row, separator: str) -> None:
    """Refuse a row that spans several lines, if each line also looks like a whole row of data.

    Two stray quotes make a valid cell out of all the rows between them.
    """
    line_number, lines, cells = row
    rows = [line.split(separator) for line in lines if not _is_blank_or_comment(line)]
    widths = set(map(len, rows))
    if len(rows) < 2 or len(widths) > 1 or min(widths) < len(cells):
        return
    if any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True)):
        raise TableError(
            f'{path}, line {line_number}: a quote (") opens a cell that runs to line '
            f"{line_number + len(lines) - 1}, and those lines look like rows of their own; remove "
            "the quotes if they are rows, or the line breaks if they are one cell"
        )


def _data_rows(
    path: Path, header: Header, wanted: Sequence[str], *, keep_empty: bool
) -> Iterator[tuple[int, list[str]]]:
    for name in wanted:
        if header.names.count(name) > 1:
            raise TableError(f"{path}, line {header.line}: two columns are named {name!r}")
    columns = [header.names.index(name) for name in wanted]
    width, separator = len(header.names), header.separator
    lines = itertools.islice(text_lines(path, TableError), header.line, None)
    for row in _parse_rows(path, lines, separator, header.line + 1):
        line_number, row_lines, cells = row
        if not cells:
            text = row_lines[0].strip(" \n")
            has_only_empty_cells = text and not text.strip(f'{separator}" ')
            if not (keep_empty and has_only_empty_cells):
                continue
        if len(row_lines) > 1:
            _check_no_rows_are_swallowed(path, row, separator)
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        elif len(cells) > width and any(map(str.strip, cells[width:])):
            raise TableError(f"{path}, line {line_number}: more cells than the header has columns")
        yield line_number, [cells[column].strip() for column in columns]


def rows_under(
    path: Path, header: Header, wanted: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows below a header, skipping blank lines, rows of empty cells and `# ` comments.

    Args:
        path: The CSV file. It is read as a stream, so memory does not grow with its length.
        header: Its header, from `guess_header`.
        wanted: The names of the columns to return.

    Yields:
        The number of the line on which a row begins, and its cells in the order of `wanted`. Cells
        have no white space around them, and those that a short row lacks are empty.

    Raises:
        TableError: A quote is left open, a row has too many cells, or two wanted columns share a
            name.
    """
    return _data_rows(path, header, wanted, keep_empty=False)


def all_rows_under(
    path: Path, header: Header, wanted: Sequence[str]
) -> Iterator[tuple[int, list[str]]]:
    """Do as `rows_under`, but also yield each row of empty cells, such as `,,`.

    In a training log, that is how a step looks when all of its values are NaN.
    """
    return _data_rows(path, header, wanted, keep_empty=True)


def read_columns(
    path: Path, wanted: Sequence[str], ignored: Sequence[str], on_other: Callable[[str], None]
) -> Iterator[tuple[int, list[str]]]:
    """Find the header that names some columns, and give the rows below it as `rows_under` does.

    Args:
        path: The CSV file. It may have any usual separator, and titles above its header.
        wanted: The columns that it must have. The file may spell them in another case.
        ignored: Columns that it may have too, and that are skipped.
        on_other: Called with the name of each column that is neither wanted nor ignored.

    Raises:
        TableError: No row in the file's first 100 lines names all the wanted columns.
    """
    known = [*ignored, *wanted]
    header = _find_header(path, wanted, known)
    for name in filter(None, header.names):
        if name not in known:
            on_other(name)
    return rows_under(path, header, wanted)
