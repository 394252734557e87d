"""Reading the pins and functions of standard cells from a Liberty (`.lib`) file.

`flow.py` asks for the cells that a design mentions, and `flatten.py` puts them into the design.
Timing and power data are skipped. A cell that we cannot simulate, such as a tri-state buffer,
raises no error in this module. The reason is kept in the cell's `flaw`, and the design is refused
only if one of its outputs depends on that cell.
"""

import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.mapping.cells import (
    FALSE,
    STATE,
    TRUE,
    FlipFlop,
    Function,
    LibraryCell,
    joined,
    variables,
)
from stuckat.gates.hdl.mapping.state_tables import latch_of

_QUOTED = r'"[^"]*"'
# Matches a comment, a closing brace, an attribute (`word : value`), or the start of a group
# (`word (names) {`). It also matches what only starts like one, so that no text is scanned twice.
_STATEMENT = re.compile(
    rf"""/\*.*?(?:\*/|\Z) | //[^\n]* | (?P<end>\}})
    | (?P<word>\w++) \s*+ (?: : [\s\\]* (?P<value>{_QUOTED}|[^;\n}}]*)
                            | \( (?P<names>(?:{_QUOTED}|[^()"]++)*+)
                              (?: \) [\s\\]* (?P<opens>\{{)? )? )?""",
    re.S | re.X,
)
_STATE_GROUPS = ("ff", "latch", "statetable")
_NEEDED_GROUPS = ("library", "cell", "pin", "pg_pin", "bus", "bundle", *_STATE_GROUPS)
# The kinds of clock gate that are a latch and an AND gate, with the place of their test pin.
_CLOCK_GATE = re.compile(r"latch_posedge(?:_(pre|post)control)?(?:_obs)?")
_MAX_FUNCTION_CHARS = 10_000
_MAX_NESTING = 50


@dataclass(slots=True, kw_only=True)
class _Group:
    """A Liberty group, `kind (names) { ... }`, with its attributes' values and its subgroups."""

    kind: str
    names: list[str]
    values: dict[str, str] = field(default_factory=dict)
    groups: list["_Group"] = field(default_factory=list)

    def subgroups(self, *kinds: str) -> Iterator["_Group"]:
        return (group for group in self.groups if group.kind in kinds)


def _parse_groups(path: Path, text: str) -> _Group:
    """Parse a file into a tree of groups, and return its root. `path` is for messages."""
    stack = [_Group(kind="", names=[])]
    for match in _STATEMENT.finditer(text):
        if match["opens"]:
            group = _Group(kind=match["word"], names=re.findall(r'[^\s,"]+', match["names"]))
            if group.kind in _NEEDED_GROUPS:
                stack[-1].groups.append(group)
            stack.append(group)
        elif match["value"] is not None:
            stack[-1].values[match["word"]] = match["value"].replace("\\\n", "").strip('" \t')
        elif match["end"] and len(stack) > 1:
            stack.pop()
    if len(stack) > 1 or not any(stack[0].subgroups("library")):
        raise NetlistError(f"{path} is not a whole Liberty file, with a `library (...) {{ ... }}`")
    return stack[0]


def _depth(function: Function) -> int:
    return 0 if isinstance(function, str) else 1 + max(map(_depth, function[1:]), default=0)


def _parse_function(text: str, symbols: Mapping[str, Function]) -> Function:
    """Parse a Liberty expression, in which `symbols` gives the meaning of each name.

    The operators, from tightest to loosest, are NOT, XOR, AND (which may be a mere space) and OR.
    A malformed expression raises `KeyError` or `IndexError`.
    """
    if len(text) > _MAX_FUNCTION_CHARS:
        raise KeyError(text[:40])
    # The tokens are reversed, so that `pop` takes the next one. The empty string marks the end.
    tokens = ["", *reversed(re.findall(r"[\w\[\].]+|\S", text))]

    def operand() -> Function:
        token = tokens.pop()
        if token == "!":
            return ("not", operand())
        result = chain(0) if token == "(" else symbols[token]
        if token == "(" and tokens.pop() != ")":
            raise KeyError(text[:40])
        while tokens[-1] == "'":
            tokens.pop()
            result = ("not", result)
        return result

    def chain(level: int) -> Function:
        """Parse the operands that one operator joins: OR at level 0, AND at 1 and XOR at 2."""
        if level == 3:
            return operand()
        kind, signs = (("or", ("+", "|")), ("and", ("*", "&")), ("xor", ("^",)))[level]
        operands = [chain(level + 1)]
        while tokens[-1] in signs or (kind == "and" and re.match(r"[\w(!]", tokens[-1])):
            if tokens[-1] in signs:
                tokens.pop()
            operands.append(chain(level + 1))
        return joined(kind, operands)

    result = chain(0)
    if tokens != [""] or _depth(result) > _MAX_NESTING:
        raise KeyError(text[:40])
    return result


def _asynchronous_load(group: _Group, symbols: dict[str, Function]) -> tuple[Function, Function]:
    """Return when an `ff` or `latch` group is cleared or preset, and the value that it then has."""
    clear, preset = (
        _parse_function(group.values.get(key, "0"), symbols) for key in ("clear", "preset")
    )
    if FALSE in (clear, preset):
        return (preset, TRUE) if clear == FALSE else (clear, FALSE)
    # While clear and preset are both active, the library gives separate values (high, low or X) for
    # the state and for its inverse. If those two are equal, the "inverse" needs extra gates.
    first, second = (group.values.get(f"clear_preset_var{n}", "X") for n in (1, 2))
    both: Function = ("and", clear, preset)
    state_high = {"H": True, "L": False, "X": False}[first]
    if {"H": True, "L": False, "X": False}[second] == state_high:
        inverse = ("not", STATE)
        forced = ("or", inverse, both) if state_high else ("and", inverse, ("not", both))
        symbols[group.names[-1]] = forced
    return ("or", clear, preset), preset if state_high else ("not", clear)


def _parse_flip_flop(group: _Group, symbols: dict[str, Function]) -> FlipFlop:
    """Read an `ff` or `latch` group, and add the state and its inverse to `symbols`."""
    # The names of those two come last, after any names of pins.
    symbols |= dict(zip(group.names[-2:], (STATE, ("not", STATE)), strict=False))
    is_latch = group.kind == "latch"
    values = {"enable": "0", "data_in": "0"} | group.values  # A latch may only be set and cleared.
    keys = ("enable", "data_in") if is_latch else ("clocked_on", "next_state")
    clock, next_state = (_parse_function(values[key], symbols) for key in keys)
    if f"{keys[0]}_also" in values:
        raise KeyError(f"{keys[0]}_also")
    load, loaded = _asynchronous_load(group, symbols)
    if STATE in variables(("or", clock, load, next_state if is_latch else FALSE)):
        raise KeyError(group.names[-1])
    return FlipFlop(
        clock=clock, next_state=next_state, load=load, loaded=loaded, transparent=is_latch
    )


def _table_rows(table: str, columns: Sequence[str]) -> Iterator[tuple[dict[str, bool], str]]:
    """Yield the levels that each row of a `statetable` requires of `columns`, and its result."""
    for row in filter(str.strip, table.replace("\\", " ").split(",")):
        # A row with `L/H` in it stands for two: one with the first letters, one with the second.
        for side in (0, -1) if "/" in row else (0,):
            *needs, result = (word.split("/")[side] for word in row.replace(":", " ").split())
            if result not in ("L", "H", "N", "X", "-"):
                raise KeyError(result)
            pairs = zip(columns, needs, strict=True)
            levels = {name: {"L": False, "H": True}[need] for name, need in pairs if need != "-"}
            yield levels, result


def _parse_state_table(group: _Group, cell: _Group, symbols: dict[str, Function]) -> FlipFlop:
    """Read a `statetable` of one latch, and add the names of its state to `symbols`."""
    *inputs, node = group.names
    if unknown := [name for name in inputs if symbols.get(name) != name]:
        raise KeyError(unknown[0])
    rows = list(_table_rows(group.values["table"], [*inputs, STATE]))

    def next_state(values: Mapping[str, bool]) -> bool | None:
        met = (result for levels, result in rows if levels.items() <= values.items())
        return {"L": False, "H": True, "N": values[STATE]}.get(next(met, "X"))

    latch = latch_of(inputs, next_state)
    if latch is None:
        raise KeyError("statetable")
    symbols[node] = STATE
    for pin in cell.subgroups("pin"):
        if pin.values.get("internal_node") == node:
            if pin.values.get("input_map", "").split()[: len(inputs)] not in ([], inputs):
                raise KeyError("input_map")
            symbols |= dict.fromkeys(pin.names, STATE)
    return latch


def _described_clock_gate(cell: _Group, pins: Mapping[str, str]) -> LibraryCell:
    """Build a clock gate for which the library gives only its kind and the purposes of its pins."""

    def marked(purpose: str) -> list[str]:
        attribute = f"clock_gate_{purpose}_pin"
        found = (pin for pin in cell.subgroups("pin") if pin.values.get(attribute) == "true")
        direction = "output" if purpose == "out" else "input"
        return [name for pin in found for name in pin.names if pins.get(name) == direction]

    kind = _CLOCK_GATE.fullmatch(cell.values["clock_gating_integrated_cell"])
    clock, enable, test, output = map(marked, ("clock", "enable", "test", "out"))
    if not (kind and len(clock) == len(enable) == len(output) == 1 and len(test) == bool(kind[1])):
        return LibraryCell(pins=pins, flaw="is a clock gate with no statetable in its library")
    before, after = (test, []) if kind[1] == "pre" else ([], test)
    return LibraryCell(
        pins=pins,
        outputs={output[0]: ("and", clock[0], joined("or", [STATE, *after]))},
        flip_flop=FlipFlop(
            clock=("not", clock[0]), next_state=joined("or", enable + before), transparent=True
        ),
    )


def _output_function(name: str, pin: _Group, symbols: Mapping[str, Function]) -> Function | None:
    """Return the function of an output pin, or None if the library gives none."""
    text = pin.values.get("function", pin.values.get("state_function"))
    return symbols.get(name) if text is None else _parse_function(text, symbols)


def _parse_cell(cell: _Group) -> LibraryCell:
    """Read a `cell` group. Power pins count as inputs, and internal pins are left out."""
    groups = {name: pin for pin in cell.subgroups("pin", "pg_pin", "bus") for name in pin.names}
    pins = {}
    for name, pin in groups.items():
        direction = "input" if pin.kind == "pg_pin" else pin.values.get("direction")
        if direction != "internal":
            pins[name] = "input" if direction == "input" else "output"
    states = list(cell.subgroups(*_STATE_GROUPS))
    if any(cell.subgroups("bus", "bundle")) or len(states) > 1:
        return LibraryCell(pins=pins, flaw="has buses, or several flip-flops or latches")
    if any(
        "three_state" in pin.values or pin.values.get("direction") == "inout"
        for pin in cell.subgroups("pin")
    ):
        flaw = "is tri-state or bidirectional; use a multiplexer instead"
        return LibraryCell(pins=pins, flaw=flaw)
    symbols: dict[str, Function] = {"0": FALSE, "1": TRUE}
    symbols |= {name: name for name, direction in pins.items() if direction == "input"}
    flip_flop = None
    try:
        for group in states:
            if group.kind == "statetable":
                flip_flop = _parse_state_table(group, cell, symbols)
            else:
                flip_flop = _parse_flip_flop(group, symbols)
        outputs = {
            name: function
            for name, direction in pins.items()
            if direction == "output" and (function := _output_function(name, groups[name], symbols))
        }
    except (KeyError, IndexError, ValueError, RecursionError) as error:
        if any(cell.subgroups("statetable")):
            return LibraryCell(pins=pins, flaw="has a statetable that is not that of one latch")
        return LibraryCell(pins=pins, flaw=f"has a function that we cannot read, at {error}")
    if not outputs and "clock_gating_integrated_cell" in cell.values:
        return _described_clock_gate(cell, pins)
    return LibraryCell(pins=pins, outputs=outputs, flip_flop=flip_flop)


def read_liberty(path: Path, text: str, wanted: Container[str]) -> dict[str, LibraryCell]:
    """Read cells from a Liberty file, and return them by name.

    Args:
        path: The file, for messages.
        text: Its contents.
        wanted: The names of the cells to read. A library has far more than one design uses.

    Raises:
        NetlistError: The text is not a whole Liberty file.
    """
    return {
        name: _parse_cell(cell)
        for library in _parse_groups(path, text).subgroups("library")
        for cell in library.subgroups("cell")
        for name in cell.names
        if name in wanted
    }
