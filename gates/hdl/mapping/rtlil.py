"""Reading RTLIL, the text in which Yosys writes a design: modules, wires and word-level cells.

`elaborate.py` has the SystemVerilog compiler slang, within Yosys, write the RTLIL. This module
reads it into an `RtlilDesign` for `flatten.py`. An `always` block arrives as a *process*, a tree of
`if` and `case` switches, which this module turns into cells too.

Every wire bit of the whole design gets a number of its own, and the numbers below `FIRST_BIT` are
constants. slang writes a separate module for each instance, so the numbers need no change when the
hierarchy is flattened.
"""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from stuckat.core.errors import NetlistError
from stuckat.gates.hdl.source.bit_names import Shape, selector
from stuckat.gates.hdl.source.text import decode_names
from stuckat.gates.netlist.graph import MAX_GATES, check_size

# The bit numbers of the constants. ANY is a don't-care in a case label, such as `?` in a `casez`.
ZERO, ONE, X, Z, ANY, FIRST_BIT = range(6)
_CONSTANT_BITS = {"0": ZERO, "1": ONE, "x": X, "z": Z, "-": ANY}
# A design has far more wire bits than gates, because slang's temporaries are 32 bits wide and most
# of those bits fold away.
_MAX_BITS = 40 * MAX_GATES

Signal = Sequence[int]  # bit numbers, least significant first


@dataclass(slots=True, kw_only=True)
class Wire:
    """A net or a variable of a module, or one of slang's temporaries.

    Attributes:
        bits: The numbers of its bits, least significant first.
        name: Its name within its module, as the RTL has it. A temporary's is empty.
        scope: The names of the blocks that hold it, and of the instances that slang has inlined
            into this module.
        source: Where it is declared, as file:line.column.
        direction: For a port, "input", "output" or "inout". For any other wire, None.
        offset: The lowest index of its declared range.
        ascending: Whether the range is declared from low to high, as `[0:7]` is.
        initial: Its initial value, as constant bits. It is empty if there is none.
        shape: For an array or a struct, the type from which its bits are named.
    """

    bits: range
    name: str
    scope: tuple[str, ...]
    source: str
    direction: str | None
    offset: int
    ascending: bool
    initial: Signal
    shape: Shape = None

    def bit_name(self, position: int) -> str:
        """Name a bit as the RTL would select it. Position 0 is the least significant bit."""
        if self.shape:
            return self.name + selector(self.shape, position)
        if len(self.bits) == 1 and not self.offset:
            return self.name
        index = len(self.bits) - 1 - position if self.ascending else position
        return f"{self.name}[{self.offset + index}]"


@dataclass(slots=True, kw_only=True, eq=False)
class Cell:
    """A word-level cell, or an instance of a module.

    Attributes:
        kind: One of Yosys's cell types, such as `$add`, a module's name, or one of our own types:

            $connect  Y is a copy of A
            $case     matches S with the labels in B. Y has a bit for each branch, and only that of
                      the branch that is taken is 1
            $select   Y is the word of B that the one-hot S chooses
        name: Its name within its module.
        source: Where it is written, as file:line.column. An expression has `-line.column` after
            that, for its end.
        ports: The bits on each of its pins, by the pin's name.
        parameters: Its parameters' values, by name.
    """

    kind: str
    name: str = ""
    source: str = ""
    ports: dict[str, Signal] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Memory:
    """The declaration of a memory.

    Attributes:
        name: Its name within its module.
        source: Where it is declared, as file:line.column.
        width: The number of bits in a word.
        addresses: The addresses that hold a word.
    """

    name: str
    source: str
    width: int
    addresses: range


@dataclass(slots=True, kw_only=True)
class Module:
    """A module of the RTLIL, which has a separate one for each instance.

    Attributes:
        source: Where it is declared, as file:line.column.
        is_black_box: Whether only its ports are known.
        wires: Its wires by their RTLIL names, in the order of their bits.
        memories: Its memories by their RTLIL names.
        cells: Its cells and instances, in the order of the file.
    """

    source: str
    is_black_box: bool
    wires: dict[str, Wire] = field(default_factory=dict)
    memories: dict[str, Memory] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class _Switch:
    """An `if` or a `case` within a process.

    Attributes:
        signal: The value that is compared with the labels.
        source: Where it is written.
        claims_full: Whether the RTL promises that some label always matches, with `unique`,
            `priority` or `full_case`.
        labels: For each branch, its labels. The default branch has none.
        values: For each branch, a map from every bit that it assigns to that bit's new value.
    """

    signal: Signal = ()
    source: str = ""
    claims_full: bool = False
    labels: list[list[Signal]] = field(default_factory=list)
    values: list[dict[int, int]] = field(default_factory=list)


def _parse_constant(word: str) -> list[int]:
    """Turn `4'01x0`, or a plain 32-bit integer, into constant bits."""
    width, quote, digits = word.partition("'")
    if not quote:
        return [int(word) >> position & 1 for position in range(32)]
    bits = [_CONSTANT_BITS[digit] for digit in reversed(digits.lstrip("s"))]
    return (bits + bits[-1:] * int(width))[: int(width)]


def _unquote(quoted: str) -> str:
    return re.sub(r"\\(.)", r"\1", quoted[1:-1]) if "\\" in quoted else quoted[1:-1]


def _cubes_cover_all(cubes: list[dict[int, int]]) -> bool:
    """Whether every combination of values matches one of the cubes.

    A cube maps some bits to the values that it requires of them, and matches any value of the rest.
    """
    if not all(cubes):  # An empty cube matches everything.
        return True
    if sum(0.5 ** len(cube) for cube in cubes) < 1:  # Even without overlaps, they are too small.
        return False
    bit = next(iter(cubes[0]))
    for value in (ZERO, ONE):
        matching = [cube.copy() for cube in cubes if cube.get(bit, value) == value]
        for cube in matching:
            cube.pop(bit, None)
        if not _cubes_cover_all(matching):
            return False
    return True


def _is_full(switch: _Switch) -> bool:
    """Whether a switch's constant labels match every value that its signal can have."""
    cubes = []
    for label in (label for labels in switch.labels for label in labels):
        cube: dict[int, int] = {}
        # A label gives no cube if it is not made of 0, 1 and ANY, or if it can never match: the
        # signal may hold a constant, or the same bit twice.
        for bit, value in zip(switch.signal, label, strict=True):
            required = bit if bit < FIRST_BIT or value == ANY else cube.setdefault(bit, value)
            if value != ANY and (value > ONE or required != value):
                break
        else:
            cubes.append(cube)
    return _cubes_cover_all(cubes)


class RtlilDesign:
    """The modules of an RTLIL file.

    Args:
        lines: The lines of the file, with their line endings.

    Attributes:
        modules: The modules by their RTLIL names, which start with a backslash.
        top: The RTLIL name of the top module.
        bit_count: How many bit numbers are in use, the constants included.

    Raises:
        NetlistError: The design is too large, or two of its nets have the same name.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self.modules: dict[str, Module] = {}
        self.top = ""
        self.bit_count = FIRST_BIT
        self._attributes: dict[str, str] = {}
        self._flip_flops = 0
        self._wire_starts: list[int] = []
        self._lines = self._statements(lines)
        for words in self._lines:
            if words[0] == "module":
                self.top = words[1] if "\\top" in self._attributes else self.top
                self._module = self.modules[words[1]] = Module(
                    source=self._source(), is_black_box="\\blackbox" in self._attributes
                )
                self._read_module()

    def new_bits(self, count: int) -> range:
        """Allocate `count` bit numbers that are not yet in use."""
        self.bit_count += count
        if self.bit_count > _MAX_BITS:
            raise NetlistError(
                f"the design has over {_MAX_BITS:,} wire bits, far past the limit of {MAX_GATES:,} "
                "gates; take one block of it at a time, or make its parameters smaller"
            )
        return range(self.bit_count - count, self.bit_count)

    def _statements(self, lines: Iterable[str]) -> Iterator[list[str]]:
        """Yield each statement, split at spaces. `self._attributes` then holds its attributes."""
        for line in lines:
            words = decode_names(line, quoted=line.endswith('"\n')).split()
            if words and words[0] == "attribute":
                self._attributes[words[1]] = " ".join(words[2:])
            elif words:
                yield words
                self._attributes = {}

    def _source(self) -> str:
        """Return where the current statement is written in the user's source."""
        return self._attributes.get("\\src", '""')[1:-1]

    def _path(self) -> list[str]:
        """Return the hierarchical RTL name, as a list, of what the current statement declares."""
        return _unquote(self._attributes.get("\\hdlname", '""')).split()

    def _parse_signals(self, words: Sequence[str]) -> list[Signal]:
        """Parse a row of signals: wires, their slices, constants and `{ ... }` concatenations."""
        signals: list[Signal] = []
        concatenation_start = 0
        for word in words:
            if word[0] in "\\$":
                signals.append(self._module.wires[word].bits)
            elif word[0] == "[":
                high, _, low = word[1:-1].partition(":")
                signals[-1] = signals[-1][int(low or high) : int(high) + 1]
            elif word == "{":
                concatenation_start = len(signals)
            elif word == "}":
                signals[concatenation_start:] = [
                    [bit for part in reversed(signals[concatenation_start:]) for bit in part]
                ]
            elif word != ",":
                signals.append(_parse_constant(word))
        return signals

    def _read_module(self) -> None:
        for words in self._lines:
            match words[0]:
                case "wire" | "memory":
                    self._declare(words)
                case "cell":
                    self._read_cell(words[1], words[2])
                case "process":
                    self._read_process()
                case "connect":
                    self._connect(*self._parse_signals(words[1:]))
                case "end":
                    return

    def _connect(self, target: Signal, value: Signal) -> None:
        self._module.cells.append(Cell(kind="$connect", ports={"A": value, "Y": target}))

    def _declare(self, words: Sequence[str]) -> None:
        """Add the wire or the memory that a statement declares to the current module."""

        def option(name: str, default: int) -> int:
            return int(words[words.index(name) + 1]) if name in words else default

        path, width, offset = self._path(), option("width", 1), option("offset", 0)
        if words[0] == "memory":
            self._module.memories[words[-1]] = Memory(
                name=".".join(path),
                source=self._source(),
                width=width,
                addresses=range(offset, offset + option("size", 0)),
            )
            return
        if words[-1] in self._module.wires:
            raise NetlistError(
                f"two nets are both called {words[-1][1:]!r}; rename the escaped one"
            )
        initial = self._attributes.get("\\init")
        self._wire_starts.append(self.bit_count)
        self._module.wires[words[-1]] = Wire(
            bits=self.new_bits(width),
            name=".".join(path) if words[-1][0] == "\\" else "",
            scope=tuple(path[:-1]),
            source=self._source(),
            direction=next((word for word in words if word in ("input", "output", "inout")), None),
            offset=offset,
            ascending="upto" in words,
            initial=_parse_constant(initial) if initial else (),
        )

    def _read_cell(self, kind: str, name: str) -> None:
        cell = Cell(kind=kind, name=".".join(self._path()) or name, source=self._source())
        self._module.cells.append(cell)
        for words in self._lines:
            if words[0] == "end":
                return
            if words[1] == "\\WIDTH" and "dff" in kind:
                self._flip_flops += int(words[2])
                check_size(self.top[1:] or "the design", gates=self._flip_flops)
            if words[0] == "connect":
                (cell.ports[words[1][1:]],) = self._parse_signals(words[2:])
            elif words[-1].endswith('"'):
                cell.parameters[words[1][1:]] = _unquote(words[-1])
            elif words[-1].isdigit():
                cell.parameters[words[1][1:]] = int(words[-1])
            elif words[-1] in ("1'0", "1'1"):
                cell.parameters[words[1][1:]] = int(words[-1][-1])

    def _read_process(self) -> None:
        """Turn a process's tree of switches into `$case`, `$select` and `$connect` cells.

        We cannot use Yosys's `proc` pass for this. It writes its don't-cares as X, which we could
        not tell from the user's X. It also drops a default value that was assigned before a `unique
        case`, although that value should still hold.
        """
        stack = [_Switch(values=[{}])]
        for words in self._lines:
            match words[0]:
                case "assign":
                    target, value = self._parse_signals(words[1:])
                    stack[-1].values[-1].update(zip(target, value, strict=True))
                case "switch":
                    (signal,) = self._parse_signals(words[1:])
                    full = "\\full_case" in self._attributes
                    stack.append(_Switch(signal=signal, source=self._source(), claims_full=full))
                case "case":
                    stack[-1].labels.append(self._parse_signals(words[1:]))
                    stack[-1].values.append({})
                case "end" if len(stack) > 1:
                    self._merge_branches(stack.pop(), stack)
                case "end":
                    assigned = stack[0].values[0]
                    self._connect(list(assigned), list(assigned.values()))
                    return
                case _:
                    raise AssertionError(f"slang wrote {words[0]!r} in a process")

    def _merge_branches(self, switch: _Switch, outer: Sequence[_Switch]) -> None:
        """Work out the value after a switch, for each bit that the switch assigns.

        Where the branches disagree about a bit, cells are added that select among their values.

        Args:
            switch: The switch that has just ended.
            outer: The switches around it, outermost first. The values go into the current branch of
                the innermost of them.
        """
        # Unless some branch is always taken, an empty default branch is added. The switch is
        # *open-ended* if the RTL promises that this added branch is never reached.
        open_ended = False
        if [] in switch.labels:
            branch_count = switch.labels.index([]) + 1
        elif _is_full(switch):
            branch_count = len(switch.labels)
        else:
            branch_count, open_ended = len(switch.labels) + 1, switch.claims_full
        branches = [*switch.values, {}][:branch_count]
        # The bits whose value depends on the branch, grouped by wire, with each branch's value.
        choices: dict[int, dict[int, list[int]]] = {}
        after = outer[-1].values[-1]
        for bit in dict.fromkeys(bit for branch in branches for bit in branch):
            before = after.get(bit)
            if before is None:
                # The bit's earlier value comes from the nearest enclosing branch that assigned it.
                # If none did, the bit is a temporary that only one branch reads, so any value will
                # do.
                before = next(branch[bit] for branch in branches if bit in branch)
                for enclosing in outer if len(outer) > 1 else ():
                    before = enclosing.values[-1].get(bit, before)
            values = [branch.get(bit, before) for branch in branches]
            if len(set(values)) == 1:
                after[bit] = values[0]
            else:
                choices.setdefault(bisect.bisect(self._wire_starts, bit), {})[bit] = values
        if not choices:
            return
        taken = self.new_bits(branch_count)
        labels = switch.labels[: branch_count - 1]
        label_bits = [bit for branch in labels for label in branch for bit in label]
        self._module.cells.append(
            Cell(
                kind="$case",
                source=switch.source,
                ports={"S": switch.signal, "B": label_bits, "Y": taken},
                parameters={"labels": tuple(map(len, labels))},
            )
        )
        for bits in choices.values():
            result = self.new_bits(len(bits))
            after.update(zip(bits, result, strict=True))
            words = [bit for word in zip(*bits.values(), strict=True) for bit in word]
            self._module.cells.append(
                Cell(
                    kind="$select",
                    source=switch.source,
                    ports={"S": taken, "B": words, "Y": result},
                    parameters={"open_ended": open_ended},
                )
            )
