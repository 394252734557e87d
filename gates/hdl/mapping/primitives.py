"""Reading Verilog's user-defined primitives (UDPs) as library cells.

Vendors' cell models describe their flip-flops and multiplexers as UDPs: truth tables that our
SystemVerilog compiler, slang, leaves as black boxes. This module turns each table into a
`LibraryCell`, which `flatten.py` uses instead of the black box. A table may describe logic, a
latch or a plain flip-flop. We cannot simulate any other UDP, but that is an error only if an output
of the design depends on it.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from stuckat.gates.hdl.mapping.cells import (
    STATE,
    TRUE,
    FlipFlop,
    Function,
    LibraryCell,
    variables,
)
from stuckat.gates.hdl.mapping.state_tables import latch_of
from stuckat.gates.hdl.source.files import unescaped
from stuckat.gates.hdl.source.text import NAME

# A table may write an edge as one character, which stands for a pair of (old, new) values.
_EDGE_SHORTHANDS = {"r": "(01)", "p": "(01)", "f": "(10)", "n": "(10)", "*": "(??)"}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Row:
    """One row of a UDP's table.

    Attributes:
        levels: The value, "0" or "1", that the row requires of each input and of the stored value
            (`STATE`). Those that may have either value are left out.
        edges: The row applies when one of these functions rises, so `("not", pin)` is a falling
            edge of the pin. A level-sensitive row has none.
        result: The output or the next state: "0", "1", or "-" for no change.
    """

    levels: Mapping[str, str]
    edges: tuple[Function, ...]
    result: str

    @property
    def cube(self) -> Function:
        """The function that is 1 when all the levels that the row requires are met."""
        literals = [pin if level == "1" else ("not", pin) for pin, level in self.levels.items()]
        return ("and", *literals)

    @property
    def keeps_state(self) -> bool:
        """Whether the row leaves the state as it is."""
        return self.result in ("-", self.levels.get(STATE))


def _parse_table(inputs: Sequence[str], table: str) -> Iterator[_Row]:
    """Yield a table's rows, except those with an X, which cannot occur in our simulation."""
    for line in table.split(";")[:-1]:
        *symbols, result = re.findall(r"\(..\)|[^:]", "".join(line.lower().split()))
        levels: dict[str, str] = {}
        edges: list[Function] = []
        for pin, symbol in zip([*inputs, STATE], symbols, strict=False):
            symbol = _EDGE_SHORTHANDS.get(symbol, symbol).replace("b", "?")
            if re.fullmatch(r"\([0?][1?]\)", symbol):
                edges.append(pin)
            if re.fullmatch(r"\([1?][0?]\)", symbol):
                edges.append(("not", pin))
            if symbol in ("0", "1"):
                levels[pin] = symbol
        if result != "x" and "x" not in "".join(symbols):
            yield _Row(levels=levels, edges=tuple(edges), result=result)


def _output_function(rows: Iterable[_Row]) -> Function:
    """Return the function that is 1 where one of the rows gives 1, or keeps a state of 1."""
    value_of = {"1": TRUE, "-": STATE}
    return (
        "or",
        *(("and", row.cube, value_of[row.result]) for row in rows if row.result in value_of),
    )


class _NotALatchError(Exception):
    """A table's next state depends on which input has just changed."""


def _latch(inputs: Sequence[str], rows: Sequence[_Row], initial: int) -> FlipFlop | None:
    """Return the latch that a table describes, if it does. Such a table may still list edges."""
    # A notifier, which only reports a failed timing check, is not among these.
    read = {pin for row in rows for pin in row.levels}
    read |= {variables(edge)[0] for row in rows if not row.keeps_state for edge in row.edges}

    def next_state(values: Mapping[str, bool]) -> bool | None:
        just_risen = {pin if level else ("not", pin) for pin, level in values.items()}
        met = [
            row
            for row in rows
            if all(values[pin] == (level == "1") for pin, level in row.levels.items())
        ]
        # Verilog gives a level-sensitive row priority over an edge-sensitive one.
        deciding = [row for row in met if not row.edges] or [
            row for row in met if just_risen.intersection(row.edges)
        ]
        results = {values[STATE] if row.result == "-" else row.result == "1" for row in deciding}
        if len(results) > 1:
            raise _NotALatchError
        return results.pop() if results else None

    try:
        return latch_of([pin for pin in inputs if pin in read], next_state, initial)
    except _NotALatchError:
        return None


def _parse_primitive(header: str, body: str, table: str) -> LibraryCell:
    """Turn a UDP into a cell, from its port list, its declarations and its table."""
    ports = [re.findall(NAME, port.partition("=")[0])[-1] for port in header.split(",")]
    output, *inputs = map(unescaped, ports)
    pins = {output: "output"} | dict.fromkeys(inputs, "input")
    rows = list(_parse_table(inputs, table))
    # A combinational row is `inputs : output`, and a sequential one is `inputs : state : next`.
    if table.partition(";")[0].count(":") == 1:
        return LibraryCell(pins=pins, outputs={output: _output_function(rows)})
    # Of the rows that change the state, those with an edge reveal the clock, and those without one
    # are asynchronous sets and resets.
    changes = [row for row in rows if not row.keeps_state]
    clocks = {edge for row in changes for edge in row.edges}
    loads = [row for row in changes if not row.edges]
    initial = bool(re.search(r"=\s*(?:1'b)?1\s*[;,]", header + body, re.I))
    clock = clocks.pop() if len(clocks) == 1 else None
    if clock is None or any({STATE, *variables(clock)} & set(row.levels) for row in loads):
        if latch := _latch(inputs, rows, initial):
            return LibraryCell(pins=pins, outputs={output: STATE}, flip_flop=latch)
        flaw = "is neither a latch nor a plain flip-flop; give a Liberty file for its cell"
        return LibraryCell(pins=pins, flaw=flaw)
    (clock_pin,) = variables(clock)
    clocked_rows = [row for row in rows if clock in row.edges]
    holding_rows = [
        row for row in rows if not row.edges and row.keeps_state and clock_pin not in row.levels
    ]
    # Verilog gives a level-sensitive row priority over an edge-sensitive one.
    holding: Function = ("or", *(row.cube for row in holding_rows))
    flip_flop = FlipFlop(
        clock=clock,
        next_state=(
            "or",
            _output_function(holding_rows),
            ("and", ("not", holding), _output_function(clocked_rows)),
        ),
        load=("or", *(row.cube for row in loads)),
        loaded=TRUE if {row.result for row in loads} == {"1"} else _output_function(loads),
        initial=initial,
    )
    return LibraryCell(pins=pins, outputs={output: STATE}, flip_flop=flip_flop)


def read_primitives(texts: Iterable[str]) -> dict[str, LibraryCell]:
    """Read every UDP in some Verilog, and return them by name.

    Args:
        texts: The sources, without comments. slang must have accepted them, since their syntax is
            not checked here.
    """
    cells: dict[str, LibraryCell] = {}
    pattern = rf"\bprimitive\s+({NAME})\s*\(([^;]*)\)\s*;(.*?)\btable\b(.*?)\bendtable"
    for text in texts:
        for name, header, body, table in re.findall(pattern, text, re.S):
            if "`" in header + body + table:
                cell = LibraryCell(pins={}, flaw="is a primitive with macros in its definition")
            else:
                cell = _parse_primitive(header, body, table)
            if cells.setdefault(unescaped(name), cell) != cell:
                cells[unescaped(name)] = LibraryCell(pins={}, flaw="has two different definitions")
    return cells
