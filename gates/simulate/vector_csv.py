"""Read and write vectors as CSV, with a column for each port and a row for each vector.

A *vector* is one value for every port, and values are bit patterns in hex. This module reads the
file of `--stimulus FILE.csv`, and writes what `stuckat simulate` prints. Spreadsheets often mistake
hex for numbers or dates, so the reader reports such damage instead of passing on wrong values.
"""

import csv
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from stuckat.core.errors import TableError, join_names
from stuckat.core.files.tables import escape_formula, read_columns
from stuckat.core.workers.progress import print_status
from stuckat.gates.netlist.graph import CLOCK_NAMES, Netlist, Port
from stuckat.gates.simulate.bits import BLOCK, Bits, from_ints, hex_digits, split_ports, to_ints

_HEX = re.compile(r"(?:0[xX])?[0-9a-fA-F]+")
# Matches 16 or more decimal digits, unless digits 13 to 15 are zeros, as in a truly round value.
_LONG_DECIMAL = re.compile(r"[1-9]\d{11}(?!000)\d{4,}")
_ADVICE = "write 0x before each value, or format the column as text"
# The forms in which a spreadsheet saves hex that it has misread, each with words for the message.
_DAMAGE = {
    re.compile(r"\d+([.,]\d+)?[eE][+-]\d+|\d+([.,]\d+)+"): "a decimal number, as it does with 3e80",
    re.compile(r"\w+([-/.] ?\w+){1,2}|\d+ [A-Za-z]{3}"): "a date, as it does with 1dec and feb2",
    re.compile(r"#[\w/#]+[!?]?|Err:\d+"): "an error value",
}


def _parse_cell(path: Path, line: int, port: Port, cell: str) -> int:
    """Return a cell's value, or raise a `TableError` that says what is wrong with the cell."""
    cell = cell.removeprefix("'")  # Spreadsheets mark a cell as text with an apostrophe.
    if not cell:
        problem = "is empty; give it a hex value"
    elif not _HEX.fullmatch(cell):
        problem = f"holds {cell[:40]!r}, which is not hex; write a bit pattern such as 0x3f"
        damage = next((text for form, text in _DAMAGE.items() if form.fullmatch(cell[:100])), None)
        if damage:
            problem = (
                f"holds {cell[:40]!r}, which is not a bit pattern in hex. A spreadsheet may have "
                f"turned it into {damage}: {_ADVICE}"
            )
    elif int(cell, 16) >> port.width:
        problem = f"holds {cell[:40]!r}, which is hex for more than its {port.width} bits"
    else:
        return int(cell, 16)
    raise TableError(f"{path}, line {line}: column {port.name} {problem}")


def _check_long_numbers(path: Path, port: Port, lines: Sequence[int], cells: Sequence[str]) -> None:
    """Refuse a column whose long values a spreadsheet has rounded to 15 digits.

    A value may end in a few zeros by chance. So the digits past the 15th are collected from all
    long values, and the column is refused only if there are at least six and all are zeros.
    """
    long_cells = [
        (line, cell)
        for line, cell in zip(lines, cells, strict=True)
        if _LONG_DECIMAL.fullmatch(cell)
    ]
    late_digits = "".join(cell[15:] for _, cell in long_cells)
    if len(late_digits) >= 6 and not late_digits.strip("0"):
        line, cell = long_cells[0]
        raise TableError(
            f"{path}, line {line}: column {port.name} holds {cell[:40]!r}. A "
            f"spreadsheet may have turned its digits after the 15th into zeros: {_ADVICE}"
        )


def read_chunks(path: Path, netlist: Netlist, clock: str | None = None) -> Iterator[Bits]:
    """Yield the input vectors of a CSV file, as (vectors, input bits) arrays of up to BLOCK rows.

    Args:
        path: The file.
        netlist: Each of its inputs needs a column. Columns that name its outputs are ignored.
        clock: The name of the design's clock, which must not have a column.

    Raises:
        TableError: The file is malformed, or it seems to be meant for another unit.
    """
    ports = netlist.inputs
    inputs = [port.name for port in ports]
    outputs = [port.name for port in netlist.outputs]

    def on_unknown_column(column: str) -> None:
        # A column for a clock, or for one operand too many (`a8` beside `a0` to `a7`), means that
        # the rows were not written for this unit. Any other column is harmless.
        suspect_names = {name.rstrip(string.digits).lower() for name in inputs} | CLOCK_NAMES
        if column == clock or column.rstrip(string.digits).lower() in suspect_names - {""}:
            raise TableError(
                f"{path} has a column {column!r}, which {netlist.unit} does not take; give it "
                f"one row for each vector or clock cycle, with {join_names(inputs)}"
            )
        if column.lower() == "scan_in":
            raise TableError(
                f"{path} has a column {column!r}, so its rows are scan tests and not clock cycles; "
                "give --scan"
            )
        print_status(f"{path}: ignoring the column {column!r}")

    rows = read_columns(path, inputs, outputs, on_unknown_column)
    while chunk := list(itertools.islice(rows, BLOCK)):
        lines = [line for line, _ in chunk]
        columns = zip(*(cells for _, cells in chunk), strict=True)
        parts = []
        for port, cells in zip(ports, columns, strict=True):
            values = [
                _parse_cell(path, line, port, cell) for line, cell in zip(lines, cells, strict=True)
            ]
            _check_long_numbers(path, port, lines, cells)
            parts.append(from_ints(values, port.width))
        yield np.hstack(parts)


def write_chunks(
    stream: TextIO, ports: Sequence[Port], chunks: Iterable[Bits], *, prefix: str = ""
) -> None:
    """Write chunks of bits to `stream` as CSV, with a column for each of `ports`.

    `read_chunks` reads the same form. `prefix`, such as "0x", goes before each value.
    """
    writer = csv.writer(stream, lineterminator="\n")
    for index, bits in enumerate(chunks):
        # The header waits for the first chunk, so that nothing is printed if the simulator fails
        # to start.
        if index == 0:
            writer.writerow(escape_formula(port.name) for port in ports)
        columns = [
            [f"{prefix}{value:0{hex_digits(port.width)}x}" for value in to_ints(port_bits)]
            for port, port_bits in split_ports(ports, bits)
        ]
        writer.writerows(zip(*columns, strict=True))
