"""Vectors as CSV: a column per port, a row per vector, values in hex."""

import csv
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from stuckat.core.errors import TableError, listed
from stuckat.core.files.tables import as_text, read_columns
from stuckat.core.workers.progress import say
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.gates.simulate.bits import BLOCK, Bits, from_ints, hex_digits, split_ports, to_ints

CLOCK_NAMES = {"clk", "clk_i", "clock"}
_HEX = re.compile(r"(?:0[xX])?[0-9a-fA-F]+")
_LONG = re.compile(r"[1-9]\d{11}(?!000)\d{4,}")
_ADVICE = "write 0x before each value, or format the column as text"
# What a spreadsheet makes of hex that it takes for something else.
_DAMAGE = {
    re.compile(r"\d+([.,]\d+)?[eE][+-]\d+|\d+([.,]\d+)+"): "a decimal number, as it does with 3e80",
    re.compile(r"\w+([-/.] ?\w+){1,2}|\d+ [A-Za-z]{3}"): "a date, as it does with 1dec and feb2",
    re.compile(r"#[\w/#]+[!?]?|Err:\d+"): "an error value",
}


def _value(path: Path, line: int, port: Port, cell: str) -> int:
    cell = cell.removeprefix("'")  # a spreadsheet's mark for text
    if not cell:
        problem = "is empty; give it a hex value"
    elif not _HEX.fullmatch(cell):
        problem = f"holds {cell[:40]!r}, which is not hex; write a bit pattern such as 0x3f"
        for damage in (text for form, text in _DAMAGE.items() if form.fullmatch(cell[:100])):
            problem = (
                f"holds {cell[:40]!r}, which is not a bit pattern in hex. A spreadsheet may have "
                f"turned it into {damage}: {_ADVICE}"
            )
            break
    elif int(cell, 16) >> port.width:
        problem = f"holds {cell[:40]!r}, which is hex for more than its {port.width} bits"
    else:
        return int(cell, 16)
    raise TableError(f"{path}, line {line}: column {port.name} {problem}")


def _check_long_numbers(path: Path, port: Port, lines: Sequence[int], cells: Sequence[str]) -> None:
    """A spreadsheet keeps 15 digits of a number. One value that ends in zeros proves nothing."""
    long = [(line, cell) for line, cell in zip(lines, cells, strict=True) if _LONG.fullmatch(cell)]
    rest = "".join(cell[15:] for _, cell in long)
    if len(rest) >= 6 and not rest.strip("0"):
        raise TableError(
            f"{path}, line {long[0][0]}: column {port.name} holds {long[0][1][:40]!r}. A "
            f"spreadsheet may have turned its digits after the 15th into zeros: {_ADVICE}"
        )


def read_chunks(path: Path, netlist: Netlist, clock: str | None = None) -> Iterator[Bits]:
    """Read vectors for a netlist's inputs. Columns that name its outputs are ignored."""
    ports = netlist.inputs
    inputs, outputs = ([port.name for port in side] for side in (ports, netlist.outputs))

    def on_other(column: str) -> None:
        # A ninth operand or a clock means that the rows are not what this unit takes.
        stems = {name.rstrip(string.digits).lower() for name in inputs} | CLOCK_NAMES
        if column == clock or column.rstrip(string.digits).lower() in stems - {""}:
            raise TableError(
                f"{path} has a column {column!r}, which {netlist.unit} does not take; give it "
                f"one row for each vector or clock cycle, with {listed(inputs)}"
            )
        say(f"{path}: ignoring the column {column!r}")

    rows = read_columns(path, inputs, outputs, on_other)
    while chunk := list(itertools.islice(rows, BLOCK)):
        lines, parts = [line for line, _ in chunk], []
        for port, cells in zip(
            ports, zip(*(cells for _, cells in chunk), strict=True), strict=True
        ):
            values = [
                _value(path, line, port, cell) for line, cell in zip(lines, cells, strict=True)
            ]
            _check_long_numbers(path, port, lines, cells)
            parts.append(from_ints(values, port.width))
        yield np.hstack(parts)


def write_chunks(stream: TextIO, ports: Sequence[Port], chunks: Iterable[Bits]) -> None:
    """Write vectors in the form that `read_chunks` reads."""
    writer = csv.writer(stream, lineterminator="\n")
    for index, bits in enumerate(chunks):
        if index == 0:  # not sooner, so that a simulator that cannot start prints nothing
            writer.writerow(as_text(port.name) for port in ports)
        columns = [
            [f"{value:0{hex_digits(port.width)}x}" for value in to_ints(own)]
            for port, own in split_ports(ports, bits)
        ]
        writer.writerows(zip(*columns, strict=True))
