"""Reading the RTLIL that slang writes: wires, word-level cells and trees of `if` and `case`.

Every wire bit of the design gets its own number, and the lowest numbers are constants. slang makes
a module for each instance, so the numbers need no change when the hierarchy is flattened.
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

ZERO, ONE, X, Z, ANY, FIRST_BIT = range(6)
_STATES = {"0": ZERO, "1": ONE, "x": X, "z": Z, "-": ANY}
_MAX_BITS = 40 * MAX_GATES  # slang's temporaries are 32 bits wide, and most of them fold away

Signal = Sequence[int]  # least significant bit first


@dataclass(slots=True, kw_only=True)
class Wire:
    bits: range
    name: str  # in its module, as the RTL has it; empty for a temporary
    scope: tuple[str, ...]  # the blocks and dissolved instances that hold it
    source: str
    direction: str | None
    offset: int
    ascending: bool
    initial: Signal
    shape: Shape = None  # of an array or a struct

    def bit_name(self, position: int) -> str:
        if self.shape:
            return self.name + selector(self.shape, position)
        if len(self.bits) == 1 and not self.offset:
            return self.name
        index = len(self.bits) - 1 - position if self.ascending else position
        return f"{self.name}[{self.offset + index}]"


@dataclass(slots=True, kw_only=True, eq=False)
class Cell:
    """One of Yosys's cells, an instance, or one of ours:

    $case    Y has a bit for each branch, and the one that is taken is set; S is matched with labels
    $select  Y is the word of B that the one-hot S chooses
    """

    kind: str
    name: str = ""
    source: str = ""  # file:line.column, and for an expression its end too
    ports: dict[str, Signal] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class Memory:
    name: str
    source: str
    width: int
    addresses: range


@dataclass(slots=True, kw_only=True)
class Module:
    source: str
    is_black_box: bool
    wires: dict[str, Wire] = field(default_factory=dict)
    memories: dict[str, Memory] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)


@dataclass(slots=True, kw_only=True)
class _Switch:
    signal: Signal = ()
    source: str = ""
    claims_full: bool = False  # by `unique`, `priority` or `full_case`
    labels: list[list[Signal]] = field(default_factory=list)  # none for the default branch
    values: list[dict[int, int]] = field(default_factory=list)  # what each branch assigns


def _constant(word: str) -> list[int]:
    width, quote, digits = word.partition("'")
    if not quote:
        return [int(word) >> place & 1 for place in range(32)]
    bits = [_STATES[digit] for digit in reversed(digits.lstrip("s"))]
    return (bits + bits[-1:] * int(width))[: int(width)]


def _text(quoted: str) -> str:
    return re.sub(r"\\(.)", r"\1", quoted[1:-1]) if "\\" in quoted else quoted[1:-1]


def _cover_all(cubes: list[dict[int, int]]) -> bool:
    """Whether every value of the bits matches a cube."""
    if not all(cubes):
        return True
    if sum(0.5 ** len(cube) for cube in cubes) < 1:
        return False
    bit = next(iter(cubes[0]))
    return all(
        _cover_all(
            [{b: v for b, v in c.items() if b != bit} for c in cubes if c.get(bit, value) == value]
        )
        for value in (ZERO, ONE)
    )


def _is_full(switch: _Switch) -> bool:
    cubes = []
    for label in (label for labels in switch.labels for label in labels):
        cube: dict[int, int] = {}
        for bit, value in zip(switch.signal, label, strict=True):
            known = bit if bit < FIRST_BIT or value == ANY else cube.setdefault(bit, value)
            if value != ANY and (value > ONE or known != value):
                break
        else:
            cubes.append(cube)
    return _cover_all(cubes)


class Design:
    """The modules of an RTLIL file."""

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
        self.bit_count += count
        if self.bit_count > _MAX_BITS:
            raise NetlistError(
                f"the design has over {_MAX_BITS:,} wire bits, far past the limit of {MAX_GATES:,} "
                "gates; take one block of it at a time, or make its parameters smaller"
            )
        return range(self.bit_count - count, self.bit_count)

    def _statements(self, lines: Iterable[str]) -> Iterator[list[str]]:
        for line in lines:
            words = decode_names(line, quoted=line.endswith('"\n')).split()
            if words and words[0] == "attribute":
                self._attributes[words[1]] = " ".join(words[2:])
            elif words:
                yield words
                self._attributes = {}

    def _source(self) -> str:
        return self._attributes.get("\\src", '""')[1:-1]

    def _path(self) -> list[str]:
        return _text(self._attributes.get("\\hdlname", '""')).split()

    def _chunks(self, words: Sequence[str]) -> list[Signal]:
        """Read the signals that stand side by side in `words`."""
        signals: list[Signal] = []
        opened = 0
        for word in words:
            if word[0] in "\\$":
                signals.append(self._module.wires[word].bits)
            elif word[0] == "[":
                high, _, low = word[1:-1].partition(":")
                signals[-1] = signals[-1][int(low or high) : int(high) + 1]
            elif word == "{":
                opened = len(signals)
            elif word == "}":
                signals[opened:] = [[bit for part in reversed(signals[opened:]) for bit in part]]
            elif word != ",":
                signals.append(_constant(word))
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
                    self._connect(*self._chunks(words[1:]))
                case "end":
                    return

    def _connect(self, target: Signal, value: Signal) -> None:
        self._module.cells.append(Cell(kind="$connect", ports={"A": value, "Y": target}))

    def _declare(self, words: Sequence[str]) -> None:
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
            initial=_constant(initial) if initial else (),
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
                (cell.ports[words[1][1:]],) = self._chunks(words[2:])
            elif words[-1].endswith('"'):
                cell.parameters[words[1][1:]] = _text(words[-1])
            elif words[-1].isdigit():
                cell.parameters[words[1][1:]] = int(words[-1])
            elif words[-1] in ("1'0", "1'1"):
                cell.parameters[words[1][1:]] = int(words[-1][-1])

    def _read_process(self) -> None:
        """Turn a tree of switches into cells. Yosys's own pass would mix its don't-cares with the
        user's X, and drop a default value that a `unique case` leaves standing."""
        stack = [_Switch(values=[{}])]
        for words in self._lines:
            match words[0]:
                case "assign":
                    target, value = self._chunks(words[1:])
                    stack[-1].values[-1].update(zip(target, value, strict=True))
                case "switch":
                    (signal,) = self._chunks(words[1:])
                    full = "\\full_case" in self._attributes
                    stack.append(_Switch(signal=signal, source=self._source(), claims_full=full))
                case "case":
                    stack[-1].labels.append(self._chunks(words[1:]))
                    stack[-1].values.append({})
                case "end" if len(stack) > 1:
                    self._join(stack.pop(), stack)
                case "end":
                    assigned = stack[0].values[0]
                    self._connect(list(assigned), list(assigned.values()))
                    return
                case _:
                    raise AssertionError(f"slang wrote {words[0]!r} in a process")

    def _join(self, switch: _Switch, outer: Sequence[_Switch]) -> None:
        """Give each bit that a branch assigns its value after the switch."""
        open_ended = False
        if [] in switch.labels:
            count = switch.labels.index([]) + 1
        elif _is_full(switch):
            count = len(switch.labels)
        else:
            count, open_ended = len(switch.labels) + 1, switch.claims_full
        branches = [*switch.values, {}][:count]
        choices: dict[int, dict[int, list[int]]] = {}
        after = outer[-1].values[-1]
        for bit in dict.fromkeys(bit for branch in branches for bit in branch):
            before = after.get(bit)
            if before is None:
                # A temporary of one branch, which no other branch reads.
                before = next(branch[bit] for branch in branches if bit in branch)
                for level in outer if len(outer) > 1 else ():
                    before = level.values[-1].get(bit, before)
            values = [branch.get(bit, before) for branch in branches]
            if len(set(values)) == 1:
                after[bit] = values[0]
            else:
                choices.setdefault(bisect.bisect(self._wire_starts, bit), {})[bit] = values
        if not choices:
            return
        taken = self.new_bits(count)
        labels = switch.labels[: count - 1]
        flat = [bit for branch in labels for label in branch for bit in label]
        self._module.cells.append(
            Cell(
                kind="$case",
                source=switch.source,
                ports={"S": switch.signal, "B": flat, "Y": taken},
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
