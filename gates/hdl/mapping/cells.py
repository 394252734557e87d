"""What a library cell does, and the same for Verilog's user-defined primitives (UDPs)."""

import functools
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from stuckat.gates.hdl.source.files import unescaped
from stuckat.gates.hdl.source.text import NAME

# A pin's name, or "not", "and", "or" or "xor" with its operands.
Function = str | tuple["Function", ...]
TRUE: Function = ("and",)
FALSE: Function = ("or",)
STATE = " state"  # the flip-flop's value; no pin's name has a space
_WIDEST_GATE = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class FlipFlop:
    clock: Function  # its rising edge counts
    next_state: Function
    load: Function = FALSE  # asynchronous
    loaded: Function = FALSE
    initial: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class LibraryCell:
    pins: Mapping[str, str]  # each with its direction
    outputs: Mapping[str, Function] = field(default_factory=dict)
    flip_flop: FlipFlop | None = None
    flaw: str = "has no function in its library"  # of an output that is not in `outputs`


def variables(function: Function) -> list[str]:
    if isinstance(function, str):
        return [function]
    return list(dict.fromkeys(name for operand in function[1:] for name in variables(operand)))


def _value(function: Function, values: Mapping[str, bool]) -> bool:
    if isinstance(function, str):
        return values[function]
    operands = [_value(operand, values) for operand in function[1:]]
    if function[0] == "xor":
        return functools.reduce(operator.xor, operands)
    return {"not": not all(operands), "and": all(operands), "or": any(operands)}[str(function[0])]


@functools.cache
def single_gate(function: Function) -> str | None:
    """Name the one gate that computes a function of its variables, if there is one."""
    names = variables(function)
    if not 0 < len(names) <= _WIDEST_GATE:
        return None
    rows = list(itertools.product((False, True), repeat=len(names)))
    table = [_value(function, dict(zip(names, row, strict=True))) for row in rows]
    for plain, inverted, results in (
        ("and", "nand", [all(row) for row in rows]),
        ("or", "nor", [any(row) for row in rows]),
        ("xor", "xnor", [sum(row) % 2 == 1 for row in rows]),
    ):
        if table == results:
            return plain if len(names) > 1 else "buf"
        if table == [not result for result in results]:
            return inverted if len(names) > 1 else "not"
    return None


_EDGES = {"r": "(01)", "p": "(01)", "f": "(10)", "n": "(10)", "*": "(??)"}


@dataclass(frozen=True, slots=True, kw_only=True)
class _Row:
    levels: Mapping[str, str]  # "0" or "1", for the inputs and the state that matter
    edges: tuple[Function, ...]  # the row applies when one of these rises
    result: str

    @property
    def cube(self) -> Function:
        return ("and", *(pin if v == "1" else ("not", pin) for pin, v in self.levels.items()))

    @property
    def keeps_state(self) -> bool:
        return self.result in ("-", self.levels.get(STATE))


def _rows(inputs: Sequence[str], table: str) -> Iterator[_Row]:
    """Yield the rows that say something about zeros and ones."""
    for line in table.split(";")[:-1]:
        *symbols, result = re.findall(r"\(..\)|[^:]", "".join(line.lower().split()))
        levels: dict[str, str] = {}
        edges: list[Function] = []
        for pin, symbol in zip([*inputs, STATE], symbols, strict=False):
            symbol = _EDGES.get(symbol, symbol).replace("b", "?")
            if re.fullmatch(r"\([0?][1?]\)", symbol):
                edges.append(pin)
            if re.fullmatch(r"\([1?][0?]\)", symbol):
                edges.append(("not", pin))
            if symbol in ("0", "1"):
                levels[pin] = symbol
        if result != "x" and "x" not in "".join(symbols):
            yield _Row(levels=levels, edges=tuple(edges), result=result)


def _ones(rows: Iterable[_Row]) -> Function:
    held = {"1": TRUE, "-": STATE}
    return ("or", *(("and", row.cube, held[row.result]) for row in rows if row.result in held))


def _primitive(header: str, body: str, table: str) -> LibraryCell:
    ports = [re.findall(NAME, port.partition("=")[0])[-1] for port in header.split(",")]
    output, *inputs = map(unescaped, ports)
    pins = {output: "output"} | dict.fromkeys(inputs, "input")
    rows = list(_rows(inputs, table))
    if table.partition(";")[0].count(":") == 1:
        return LibraryCell(pins=pins, outputs={output: _ones(rows)})
    changes = [row for row in rows if not row.keeps_state]
    clocks = {edge for row in changes for edge in row.edges}
    loads = [row for row in changes if not row.edges]
    if not clocks:
        return LibraryCell(pins=pins, flaw="is a latch; use a flip-flop instead")
    clock = clocks.pop()
    if clocks or any({STATE, *variables(clock)} & set(row.levels) for row in loads):
        flaw = "is a primitive that is not a plain flip-flop; give a Liberty file for its cell"
        return LibraryCell(pins=pins, flaw=flaw)
    (pin,) = variables(clock)
    clocked = [row for row in rows if clock in row.edges]
    held = [row for row in rows if not row.edges and row.keeps_state and pin not in row.levels]
    holding: Function = ("or", *(row.cube for row in held))  # a level's row beats an edge's
    flip_flop = FlipFlop(
        clock=clock,
        next_state=("or", _ones(held), ("and", ("not", holding), _ones(clocked))),
        load=("or", *(row.cube for row in loads)),
        loaded=TRUE if {row.result for row in loads} == {"1"} else _ones(loads),
        initial=bool(re.search(r"=\s*(?:1'b)?1\s*[;,]", header + body, re.I)),
    )
    return LibraryCell(pins=pins, outputs={output: STATE}, flip_flop=flip_flop)


def read_primitives(texts: Iterable[str]) -> dict[str, LibraryCell]:
    """Read the UDPs in Verilog that has no comments, and that slang has accepted."""
    cells: dict[str, LibraryCell] = {}
    pattern = rf"\bprimitive\s+({NAME})\s*\(([^;]*)\)\s*;(.*?)\btable\b(.*?)\bendtable"
    for text in texts:
        for name, header, body, table in re.findall(pattern, text, re.S):
            if "`" in header + body + table:
                cell = LibraryCell(pins={}, flaw="is a primitive with macros in its definition")
            else:
                cell = _primitive(header, body, table)
            if cells.setdefault(unescaped(name), cell) != cell:
                cells[unescaped(name)] = LibraryCell(pins={}, flaw="has two different definitions")
    return cells
