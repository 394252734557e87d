"""Reading cells' functions from Liberty files. A cell that we cannot take is refused on use."""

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
_STATEMENT = re.compile(
    rf"""/\*.*?\*/ | //[^\n]* | (?P<end>\}})
    | (?P<word>\w+) \s* (?: : [\s\\]* (?P<value>{_QUOTED}|[^;\n}}]*)
                          | \( (?P<names>(?:{_QUOTED}|[^()"]++)*+) \) [\s\\]* (?P<opens>\{{)? )""",
    re.S | re.X,
)
_KEPT_GROUPS = ("library", "cell", "pin", "pg_pin", "bus", "bundle", "ff", "latch", "statetable")


@dataclass(slots=True, kw_only=True)
class _Group:
    kind: str
    names: list[str]
    values: dict[str, str] = field(default_factory=dict)
    groups: list["_Group"] = field(default_factory=list)

    def all(self, *kinds: str) -> Iterator["_Group"]:
        return (group for group in self.groups if group.kind in kinds)


def _parse(path: Path, text: str) -> _Group:
    stack = [_Group(kind="", names=[])]
    for match in _STATEMENT.finditer(text):
        if match["opens"]:
            group = _Group(kind=match["word"], names=re.findall(r'[^\s,"]+', match["names"]))
            if group.kind in _KEPT_GROUPS:
                stack[-1].groups.append(group)
            stack.append(group)
        elif match["value"] is not None:
            stack[-1].values[match["word"]] = match["value"].replace("\\\n", "").strip('" \t')
        elif match["end"] and len(stack) > 1:
            stack.pop()
    if len(stack) > 1 or not any(stack[0].all("library")):
        raise NetlistError(f"{path} is not a whole Liberty file, with a `library (...) {{ ... }}`")
    return stack[0]


def _function(text: str, known: Mapping[str, Function]) -> Function:
    """Parse a Liberty expression. From tightest to loosest: NOT, XOR, AND (or a space), OR."""
    words = ["", *reversed(re.findall(r"[\w\[\].]+|\S", text))]

    def operand() -> Function:
        word = words.pop()
        if word == "!":
            return ("not", operand())
        result = chain(0) if word == "(" else known[word]
        if word == "(" and words.pop() != ")":
            raise KeyError(text)
        while words[-1] == "'":
            words.pop()
            result = ("not", result)
        return result

    def chain(level: int) -> Function:
        if level == 3:
            return operand()
        kind, signs = (("or", ("+", "|")), ("and", ("*", "&")), ("xor", ("^",)))[level]
        operands = [chain(level + 1)]
        while words[-1] in signs or (kind == "and" and re.match(r"[\w(!]", words[-1])):
            if words[-1] in signs:
                words.pop()
            operands.append(chain(level + 1))
        return operands[0] if len(operands) == 1 else (kind, *operands)

    result = chain(0)
    if words != [""]:
        raise KeyError(text)
    return result


def _flip_flop(group: _Group, known: dict[str, Function]) -> FlipFlop:
    """Read an `ff` group, and add its two state variables to `known`."""
    known |= dict(zip(group.names, (STATE, ("not", STATE)), strict=False))
    clock, next_state = (
        _function(group.values[key], known) for key in ("clocked_on", "next_state")
    )
    clear, preset = (_function(group.values.get(key, "0"), known) for key in ("clear", "preset"))
    if "clocked_on_also" in group.values:
        raise KeyError("clocked_on_also")
    if FALSE in (clear, preset):
        load, loaded = (preset, TRUE) if clear == FALSE else (clear, FALSE)
        return FlipFlop(clock=clock, next_state=next_state, load=load, loaded=loaded)
    # With both active, the two variables need not be each other's inverse.
    first, second = (group.values.get(f"clear_preset_var{n}", "X") for n in (1, 2))
    both: Function = ("and", clear, preset)
    state_high = {"H": True, "L": False, "X": False}[first]
    if {"H": True, "L": False, "X": False}[second] == state_high:
        inverse = ("not", STATE)
        forced = ("or", inverse, both) if state_high else ("and", inverse, ("not", both))
        known[group.names[1]] = forced
    loaded = preset if state_high else ("not", clear)
    return FlipFlop(clock=clock, next_state=next_state, load=("or", clear, preset), loaded=loaded)


def _cell(cell: _Group) -> LibraryCell:
    groups = {name: pin for pin in cell.all("pin", "pg_pin", "bus") for name in pin.names}
    pins = {
        name: "input" if pin.kind == "pg_pin" or direction == "input" else "output"
        for name, pin in groups.items()
        if (direction := pin.values.get("direction")) != "internal" or pin.kind == "pg_pin"
    }
    flaws = {
        "is a latch; use a flip-flop instead": any(cell.all("latch")),
        "is defined by a state table, as latches and clock gates are": any(cell.all("statetable")),
        "has buses, or several flip-flops": any(cell.all("bus", "bundle"))
        or len(list(cell.all("ff"))) > 1,
        "is tri-state or bidirectional; use a multiplexer instead": any(
            "three_state" in pin.values or pin.values.get("direction") == "inout"
            for pin in cell.all("pin")
        ),
    }
    for flaw, present in flaws.items():
        if present:
            return LibraryCell(pins=pins, flaw=flaw)
    known: dict[str, Function] = {"0": FALSE, "1": TRUE}
    known |= {name: name for name, direction in pins.items() if direction == "input"}
    try:
        flip_flop = next((_flip_flop(group, known) for group in cell.all("ff")), None)
        outputs = {
            name: _function(groups[name].values["function"], known)
            for name, direction in pins.items()
            if direction == "output" and "function" in groups[name].values
        }
    except (KeyError, IndexError, RecursionError) as error:
        return LibraryCell(pins=pins, flaw=f"has a function that we cannot read, at {error}")
    if flip_flop and len(variables(flip_flop.clock)) != 1:
        return LibraryCell(pins=pins, flaw="gates its own clock; use an enable instead")
    return LibraryCell(pins=pins, outputs=outputs, flip_flop=flip_flop)


def read_liberty(path: Path, text: str, wanted: Container[str]) -> dict[str, LibraryCell]:
    return {
        name: _cell(cell)
        for library in _parse(path, text).all("library")
        for cell in library.all("cell")
        for name in cell.names
        if name in wanted
    }
