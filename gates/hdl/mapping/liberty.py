"""Reading the pins and functions of standard cells from a Liberty (`.lib`) file.

`flow.py` asks for the cells that a design mentions, and `flatten.py` puts them into the design.
Timing and power data are skipped. A cell that we cannot simulate, such as a latch, raises no error
in this module. The reason is kept in the cell's `flaw`, and the design is refused only if one of
its outputs depends on that cell.
"""

import re
from collections.abc import Container, Iterator, Mapping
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
    variables,
)

_QUOTED = r'"[^"]*"'
# Matches a comment, a closing brace, an attribute (`word : value`), or the start of a group
# (`word (names) {`).
_STATEMENT = re.compile(
    rf"""/\*.*?\*/ | //[^\n]* | (?P<end>\}})
    | (?P<word>\w+) \s* (?: : [\s\\]* (?P<value>{_QUOTED}|[^;\n}}]*)
                          | \( (?P<names>(?:{_QUOTED}|[^()"]++)*+) \) [\s\\]* (?P<opens>\{{)? )""",
    re.S | re.X,
)
_NEEDED_GROUPS = ("library", "cell", "pin", "pg_pin", "bus", "bundle", "ff", "latch", "statetable")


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


def _parse_function(text: str, symbols: Mapping[str, Function]) -> Function:
    """Parse a Liberty expression, in which `symbols` gives the meaning of each name.

    The operators, from tightest to loosest, are NOT, XOR, AND (which may be a mere space) and OR.
    A malformed expression raises `KeyError` or `IndexError`.
    """
    # The tokens are reversed, so that `pop` takes the next one. The empty string marks the end.
    tokens = ["", *reversed(re.findall(r"[\w\[\].]+|\S", text))]

    def operand() -> Function:
        token = tokens.pop()
        if token == "!":
            return ("not", operand())
        result = chain(0) if token == "(" else symbols[token]
        if token == "(" and tokens.pop() != ")":
            raise KeyError(text)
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
        return operands[0] if len(operands) == 1 else (kind, *operands)

    result = chain(0)
    if tokens != [""]:
        raise KeyError(text)
    return result


def _parse_flip_flop(group: _Group, symbols: dict[str, Function]) -> FlipFlop:
    """Read an `ff` group, and add its two variables, the state and its inverse, to `symbols`."""
    symbols |= dict(zip(group.names, (STATE, ("not", STATE)), strict=False))
    clock, next_state = (
        _parse_function(group.values[key], symbols) for key in ("clocked_on", "next_state")
    )
    clear, preset = (
        _parse_function(group.values.get(key, "0"), symbols) for key in ("clear", "preset")
    )
    if "clocked_on_also" in group.values:
        raise KeyError("clocked_on_also")
    if FALSE in (clear, preset):
        load, loaded = (preset, TRUE) if clear == FALSE else (clear, FALSE)
        return FlipFlop(clock=clock, next_state=next_state, load=load, loaded=loaded)
    # While clear and preset are both active, the library gives separate values (high, low or X) for
    # the state and for its inverse. If those two are equal, the "inverse" needs extra gates.
    first, second = (group.values.get(f"clear_preset_var{n}", "X") for n in (1, 2))
    both: Function = ("and", clear, preset)
    state_high = {"H": True, "L": False, "X": False}[first]
    if {"H": True, "L": False, "X": False}[second] == state_high:
        inverse = ("not", STATE)
        forced = ("or", inverse, both) if state_high else ("and", inverse, ("not", both))
        symbols[group.names[1]] = forced
    loaded = preset if state_high else ("not", clear)
    return FlipFlop(clock=clock, next_state=next_state, load=("or", clear, preset), loaded=loaded)


def _parse_cell(cell: _Group) -> LibraryCell:
    """Read a `cell` group. Power pins count as inputs, and internal pins are left out."""
    groups = {name: pin for pin in cell.subgroups("pin", "pg_pin", "bus") for name in pin.names}
    pins = {}
    for name, pin in groups.items():
        direction = "input" if pin.kind == "pg_pin" else pin.values.get("direction")
        if direction != "internal":
            pins[name] = "input" if direction == "input" else "output"
    flaws = {
        "is a latch; use a flip-flop instead": any(cell.subgroups("latch")),
        "is defined by a state table, as latches and clock gates are": any(
            cell.subgroups("statetable")
        ),
        "has buses, or several flip-flops": any(cell.subgroups("bus", "bundle"))
        or len(list(cell.subgroups("ff"))) > 1,
        "is tri-state or bidirectional; use a multiplexer instead": any(
            "three_state" in pin.values or pin.values.get("direction") == "inout"
            for pin in cell.subgroups("pin")
        ),
    }
    for flaw, present in flaws.items():
        if present:
            return LibraryCell(pins=pins, flaw=flaw)
    symbols: dict[str, Function] = {"0": FALSE, "1": TRUE}
    symbols |= {name: name for name, direction in pins.items() if direction == "input"}
    try:
        flip_flop = next((_parse_flip_flop(group, symbols) for group in cell.subgroups("ff")), None)
        outputs = {
            name: _parse_function(groups[name].values["function"], symbols)
            for name, direction in pins.items()
            if direction == "output" and "function" in groups[name].values
        }
    except (KeyError, IndexError, RecursionError) as error:
        return LibraryCell(pins=pins, flaw=f"has a function that we cannot read, at {error}")
    if flip_flop and len(variables(flip_flop.clock)) != 1:
        return LibraryCell(pins=pins, flaw="gates its own clock; use an enable instead")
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
