"""Vectors as CSV: a column per port, a row per vector, values in hex."""

import csv
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from stuckat.core.errors import TableError
from stuckat.core.progress import say
from stuckat.core.tables import read_columns
from stuckat.gates.bits import BLOCK, Bits, from_ints, hex_digits, split_ports, to_ints
from stuckat.gates.netlist import Netlist, Port

_CLOCKS = {"clk", "clk_i", "clock"}
_HEX = re.compile(r"(?:0[xX])?[0-9a-fA-F]+")
_RESPELLED_NUMBER = re.compile(r"\d+([.,]\d+)?[eE][+-]\d+|\d+[.,]\d+")


def _value(path: Path, line: int, port: Port, cell: str) -> int:
    if not cell:
        problem = "is empty; give it a hex value"
    elif _RESPELLED_NUMBER.fullmatch(cell):
        problem = (
            f"holds {cell!r}, a decimal number; values are bit patterns in hex. A spreadsheet "
            "does this to hex such as 3e80: write 0x3e80, or format the column as text"
        )
    elif not _HEX.fullmatch(cell):
        problem = f"holds {cell[:40]!r}, which is not hex; write a bit pattern such as 0x3f"
    elif int(cell, 16) >> port.width:
        problem = f"holds {cell[:40]!r}, which is hex for more than its {port.width} bits"
    else:
        return int(cell, 16)
    raise TableError(f"{path}, line {line}: column {port.name} {problem}")


def read_chunks(path: Path, netlist: Netlist) -> Iterator[Bits]:
    """Read vectors for a netlist's inputs. Columns that name its outputs are ignored."""
    ports = netlist.inputs
    inputs, outputs = ([port.name for port in side] for side in (ports, netlist.outputs))

    def on_other(column: str) -> None:
        # A ninth operand or a clock means that the rows are not what this unit takes.
        stems = {name.rstrip(string.digits).lower() for name in inputs} | _CLOCKS
        if column.rstrip(string.digits).lower() in stems:
            raise TableError(
                f"{path} has a column {column!r}, which {netlist.unit} does not take; give it "
                f"one row for each vector or clock cycle, with {', '.join(inputs)}"
            )
        say(f"{path}: ignoring the column {column!r}")

    rows = read_columns(path, inputs, outputs, on_other)
    while chunk := [
        [_value(path, line, port, cell) for port, cell in zip(ports, cells, strict=True)]
        for line, cells in itertools.islice(rows, BLOCK)
    ]:
        columns = zip(ports, zip(*chunk, strict=True), strict=True)
        yield np.hstack([from_ints(values, port.width) for port, values in columns])


def write_chunks(stream: TextIO, ports: Sequence[Port], chunks: Iterable[Bits]) -> None:
    """Write vectors in the form that `read_chunks` reads."""
    writer = csv.writer(stream, lineterminator="\n")
    for index, bits in enumerate(chunks):
        if index == 0:  # not sooner, so that a simulator that cannot start prints nothing
            writer.writerow(port.name for port in ports)
        columns = [
            [f"{value:0{hex_digits(port.width)}x}" for value in to_ints(own)]
            for port, own in split_ports(ports, bits)
        ]
        writer.writerows(zip(*columns, strict=True))
