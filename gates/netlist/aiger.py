"""Reading an and-inverter graph in the AIGER format, ASCII or binary, into a `Netlist`.

Each AND of the file becomes an AND gate, and each signal that is read inverted gets one inverter.
AIGER's latches are flip-flops. A *literal* is twice a signal's number, plus 1 if it is inverted,
and the literals 0 and 1 are the constants.

A binary file leaves out the lines of its inputs, and packs its ANDs into bytes. We number lines as
they would be in the ASCII version, so that both give the same netlist.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from stuckat.core.errors import NetlistError
from stuckat.gates.netlist.graph import check_size
from stuckat.gates.netlist.named_gates import Gate, GateCircuit, NamedGates, as_buses

_LONGEST_LINE = 1 << 16  # bytes
_NUMBER = re.compile(rb"\d{1,10}")
_SYMBOL = re.compile(r"([ilob])(\d{1,10}) (.+)", re.ASCII)
_UTF8_MARK = b"\xef\xbb\xbf"


class _Header(NamedTuple):
    """The counts on a file's first line. The last four came with version 1.9 of the format."""

    signals: int
    inputs: int
    latches: int
    outputs: int
    ands: int
    bad_states: int = 0
    constraints: int = 0
    justice: int = 0
    fairness: int = 0


class _Entry(NamedTuple):
    """The literals of one input, latch, output or AND, and its line."""

    literals: list[int]
    line: int


class _Parser:
    """Reads the sections of an open `file` in their order, starting with the header."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._line = path, file, 1
        kind, *counts = file.readline(_LONGEST_LINE).removeprefix(_UTF8_MARK).split() or [b""]
        are_counts = 5 <= len(counts) <= 9 and all(map(_NUMBER.fullmatch, counts))
        if kind not in (b"aag", b"aig") or not are_counts:
            raise self._error("an AIGER file starts with `aag` or `aig`, and five to nine counts")
        self.header = header = _Header(*map(int, counts))
        self._is_binary = kind == b"aig"
        if header.constraints or header.justice or header.fairness:
            raise self._error(
                "the file has constraints, or justice or fairness properties, which only a model "
                "checker can honour; write the circuit without them"
            )
        outputs = header.outputs + header.bad_states
        check_size(
            path.name, gates=header.ands + header.latches, inputs=header.inputs, outputs=outputs
        )
        if not header.inputs or not outputs:
            raise self._error("a circuit needs at least one input and one output")
        if self._is_binary and header.signals != header.inputs + header.latches + header.ands:
            raise self._error("the first count must be the sum of the inputs, latches and ANDs")

    def _error(self, problem: str) -> NetlistError:
        return NetlistError(f"{self._path}:{self._line}: {problem}")

    def _literals(self, what: str, least: int, most: int) -> list[int]:
        """Read a line of literals, which describes `what`."""
        text = self._file.readline(_LONGEST_LINE)
        # A last line without its end may have lost digits too.
        if not text.endswith(b"\n") and len(text) < _LONGEST_LINE:
            raise self._error(f"the file is cut short: the line of {what}, or its end, is missing")
        words = text.split()
        if not least <= len(words) <= most or not all(map(_NUMBER.fullmatch, words)):
            count = least if least == most else f"{least} or {most}"
            raise self._error(f"expected the line of {what}, with {count} of its literals")
        literals = list(map(int, words))
        if max(literals) // 2 > self.header.signals:
            raise self._error(f"the literal {max(literals)} is larger than the header allows")
        return literals

    def _packed_operand(self, larger: int) -> int:
        """Read an AND's operand, stored as its distance from `larger` in groups of seven bits."""
        distance = 0
        for shift in range(0, 35, 7):
            if not (byte := self._file.read(1)):
                raise self._error("the file is cut short, within its ANDs")
            distance |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80 and distance <= larger:
                return larger - distance
            if byte[0] < 0x80:
                break
        raise self._error("the bytes of an AND are damaged")

    def _lines(self, count: int, first_signal: int = 0) -> Iterator[int]:
        """Advance through `count` lines, and yield the literal that a binary file gives each."""
        for signal in range(first_signal, first_signal + count):
            self._line += 1
            yield 2 * signal

    def inputs(self) -> list[_Entry]:
        """Read the inputs, each of which has its own literal."""
        return [
            _Entry([own] if self._is_binary else self._literals("an input", 1, 1), self._line)
            for own in self._lines(self.header.inputs, 1)
        ]

    def latches(self) -> list[_Entry]:
        """Read the latches. Each has its own literal, its next state and perhaps a first state."""
        latches = []
        for own in self._lines(self.header.latches, self.header.inputs + 1):
            if self._is_binary:
                literals = [own, *self._literals("a latch", 1, 2)]
            else:
                literals = self._literals("a latch", 2, 3)
            if literals[2:] not in ([], [0], [1], literals[:1]):
                raise self._error("a latch starts at 0, at 1, or at its own literal if unknown")
            latches.append(_Entry(literals, self._line))
        return latches

    def outputs(self, count: int) -> list[_Entry]:
        """Read `count` outputs or bad states, each of which has the literal that it shows."""
        return [_Entry(self._literals("an output", 1, 1), self._line) for _ in self._lines(count)]

    def ands(self) -> Iterator[_Entry]:
        """Read the ANDs, each of which has its own literal and those of two operands."""
        for own in self._lines(self.header.ands, self.header.inputs + self.header.latches + 1):
            if self._is_binary:
                first = self._packed_operand(own)
                yield _Entry([own, first, self._packed_operand(first)], self._line)
            else:
                yield _Entry(self._literals("an AND", 3, 3), self._line)

    def symbols(self) -> dict[str, str]:
        """Read the names that the file gives, by what they name, such as `i0` for input 0."""
        header = self.header
        counts = {
            "i": header.inputs,
            "l": header.latches,
            "o": header.outputs,
            "b": header.bad_states,
        }
        names = {}
        while raw := self._file.readline(_LONGEST_LINE):
            self._line += 1
            # ABC starts its own binary data straight after the `c` that starts the comments.
            if raw.startswith(b"c"):
                break
            text = raw.decode(errors="surrogateescape").strip()
            match = _SYMBOL.fullmatch(text)
            if match and text.isprintable() and int(match[2]) < counts[match[1]]:
                names[f"{match[1]}{int(match[2])}"] = match[3].strip()
            elif text:
                raise self._error(
                    "expected a name such as `i0 reset`, or `c` to start the comments; the "
                    "header's counts may be too small"
                )
        return names


def _net(circuit: NamedGates, literal: int, line: int) -> str:
    """Return the key of a literal's net, and add its inverter or its constant if that is new."""
    if literal < 2 and str(literal) not in circuit.gates:
        circuit.add(str(literal), Gate("one" if literal else "zero", [], line, ""))
    if literal > 1 and literal % 2:
        return circuit.inverse(str(literal - 1), line)
    return str(literal)


def _own_net(circuit: NamedGates, entry: _Entry) -> str:
    """Return the key of the net that an input, a latch or an AND drives."""
    literal = entry.literals[0]
    if literal < 2 or literal % 2:
        raise circuit.error(
            entry.line, f"the literal {literal} is defined, so must be even, from 2"
        )
    return str(literal)


def read_aiger(path: Path) -> GateCircuit:
    """Read the AIGER file at `path`. Its header says whether it is ASCII or binary.

    Ports without a name are called `i0`, `o0` and so on, and each bad state is an output, `b0`.
    Ports such as `a[0]` and `a[1]` become one port, `a`.

    Raises:
        NetlistError: The circuit is malformed or too large.
    """
    with path.open("rb") as file:
        parser = _Parser(path, file)
        sections = {"i": parser.inputs(), "l": parser.latches()}
        sections["o"] = parser.outputs(parser.header.outputs)
        sections["b"] = parser.outputs(parser.header.bad_states)
        ands, symbols = list(parser.ands()), parser.symbols()
    circuit = NamedGates(path)
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    output_lines = {}
    for letter, entries in sections.items():
        for position, entry in enumerate(entries):
            name, line = symbols.get(f"{letter}{position}", f"{letter}{position}"), entry.line
            if letter != "l" and name in (inputs if letter == "i" else outputs):
                raise circuit.error(line, f"two ports are named {name!r}; rename one")
            if letter == "i":
                inputs[name] = circuit.add(_own_net(circuit, entry), Gate("input", [], line, name))
            elif letter == "l":
                own, following, initial, *_ = *entry.literals, 0
                gate = Gate("dff", [_net(circuit, following, line)], line, name)
                circuit.add_flip_flop(
                    _own_net(circuit, entry), gate, None if initial == own else initial
                )
            else:
                outputs[name] = _net(circuit, entry.literals[0], line)
                output_lines[outputs[name]] = line
    for entry in ands:
        pins = [_net(circuit, literal, entry.line) for literal in entry.literals[1:]]
        circuit.add(
            _own_net(circuit, entry), Gate("and", pins, entry.line, f"n{entry.literals[0] // 2}")
        )
    circuit.drop_unused(outputs.values())
    circuit.check_driven(output_lines, "no input, latch or AND has that literal")
    netlist = circuit.netlist(as_buses(inputs), as_buses(outputs))
    return GateCircuit(netlist, initialised=frozenset(circuit.initialised))
