"""Reading a circuit in the Berkeley Logic Interchange Format (BLIF) into a `Netlist`.

The file's first `.model` is the circuit, and its `.subckt` lines are replaced by the models that
they name. `covers.py` turns each `.names` table into gates, and a `.latch` becomes a flip-flop.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import NetlistError
from stuckat.core.files.text import text_lines
from stuckat.gates.netlist.covers import add_cover
from stuckat.gates.netlist.graph import MAX_GATES, check_size
from stuckat.gates.netlist.named_gates import MAX_PINS, Gate, GateCircuit, NamedGates, as_buses

# These commands give delays, areas and remarks, none of which changes the logic.
_IGNORED = re.compile(
    r"\.(?:area|attr|clock_event|cycle|delay|latch_order|param|wire|wire_load_slope"
    r"|(?:default_)?(?:input_arrival|input_drive|max_input_load|output_load|output_required))"
)
_AS_VERILOG = "write the circuit as Verilog, and give its library with --liberty"
_REFUSED = {
    ".gate": f"names a library's cell; {_AS_VERILOG}",
    ".mlatch": f"names a library's cell; {_AS_VERILOG}",
    ".search": "names another file; put all the models in one",
    ".start_kiss": "starts a state machine's table; synthesise it to gates first",
}
_PORT_LISTS = (".inputs", ".outputs", ".clock")
_INITIAL_VALUES = {"0": 0, "1": 1, "2": None, "3": None}  # 2 is "don't care", and 3 is "unknown".
_MAX_DEPTH = 100  # of models within models


@dataclass(slots=True)
class _Command:
    """A `.names`, `.latch`, `.subckt` or `.conn` line.

    Attributes:
        words: The command and its arguments.
        line: Its line.
        rows: For `.names`, the inputs' part of each row.
        value: For `.names`, whether the rows list where the output is 1.
        name: The instance's name, if a `.cname` line gives one.
    """

    words: list[str]
    line: int
    rows: list[str] = field(default_factory=list)
    value: bool = True
    name: str = ""


@dataclass(slots=True)
class _Model:
    """A `.model`. `ports` has the line of each name, for each command in `_PORT_LISTS`."""

    ports: dict[str, dict[str, int]] = field(
        default_factory=lambda: {key: {} for key in _PORT_LISTS}
    )
    commands: list[_Command] = field(default_factory=list)
    is_black_box: bool = False


class _Clocking(NamedTuple):
    """What a `.latch` says about its clock: a type such as "re" (rising edge), and the net."""

    kind: str
    net: str
    line: int


def _logical_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield each line's number and words, without comments and with continued lines joined."""
    words: list[str] = []
    first = 0
    for number, raw_text in enumerate(text_lines(path, NetlistError), start=1):
        text = raw_text.partition("#")[0].rstrip().rstrip("\x1a")
        first = first if words else number
        words += text.removesuffix("\\").split()
        if words and not text.endswith("\\"):
            yield first, words
            words = []
    if words:
        yield first, words


def _add_row(cover: _Command, words: list[str]) -> None:
    """Add a row to a `.names` table, or raise `ValueError`."""
    row, value = "".join(words[:-1]), words[-1]
    inputs = len(cover.words) - 2
    if len(row) != inputs or row.strip("01-") or value not in ("0", "1"):
        raise ValueError(
            f"a row of this table is one of 0, 1 and - for each of {inputs:,} inputs, and then "
            "0 or 1"
        )
    if cover.rows and cover.value != (value == "1"):
        raise ValueError("the rows of one table must all end in 1, or all in 0")
    cover.rows.append(row)
    cover.value = value == "1"


def _add_command(model: _Model, line: int, words: list[str]) -> None:
    """Add a line that starts with a dot to its model, or raise `ValueError`."""
    command, *arguments = words
    if command in _PORT_LISTS:
        model.ports[command] |= dict.fromkeys(arguments, line)
    elif command in (".names", ".latch", ".subckt", ".conn"):
        least, most = {".latch": (2, 5), ".conn": (2, 2), ".names": (1, MAX_PINS + 1)}.get(
            command, (1, MAX_GATES)
        )
        if not least <= len(arguments) <= most:
            raise ValueError(f"{command} takes {least} to {most:,} words, not {len(arguments):,}")
        model.commands.append(_Command(words, line))
    elif command == ".cname" and arguments and model.commands:
        model.commands[-1].name = arguments[0]
    elif command == ".blackbox":
        model.is_black_box = True
    elif not _IGNORED.fullmatch(command):
        raise ValueError(f"{command[:40]} {_REFUSED.get(command, 'is not a command of BLIF')}")


def _parse_file(path: Path) -> dict[str, _Model]:
    """Return a file's models by name, in the order in which they are written."""
    models: dict[str, _Model] = {}
    model, cover = None, None
    is_skipping = False  # within an `.exdc` section, which lists inputs that never occur
    size = 0
    for line, words in _logical_lines(path):
        try:
            if not all(word.isprintable() for word in words):
                raise ValueError("this line has a control character")
            if words[0] == ".model" or not models:
                name = " ".join(words[1:]) if words[0] == ".model" else ""
                if name in models:
                    raise ValueError(f"the model {name!r} is defined twice")
                model = models[name] = _Model()
                is_skipping = False
            if words[0] in (".model", ".end", ".exdc"):
                cover, is_skipping = None, words[0] == ".exdc"
                model = None if words[0] == ".end" else model
            elif is_skipping:
                continue
            elif model is None:
                raise ValueError("only a .model may follow .end")
            elif words[0].startswith("."):
                _add_command(model, line, words)
                cover = model.commands[-1] if words[0] == ".names" else None
                size += words[0] in (".names", ".latch", ".subckt")
            elif cover:
                _add_row(cover, words)
                size += len(cover.rows) > MAX_PINS
            else:
                raise ValueError(f"cannot read {' '.join(words)[:60]!r}; no .names comes before it")
        except ValueError as problem:
            raise NetlistError(f"{path}:{line}: {problem}") from None
        check_size(path.name, gates=size)
    if model is not None or not models:
        # Without this, a file that lost its last rows would be read as another circuit.
        raise NetlistError(f"{path} does not finish with .end, so it may be cut short")
    return models


class _Flattener:
    """Adds the gates of a file's models to `circuit`, one instance at a time.

    Attributes:
        clockings: The clock of each flip-flop that names one, by the key of the flip-flop's net.
    """

    def __init__(self, circuit: NamedGates, models: Mapping[str, _Model]) -> None:
        self.clockings: dict[str, _Clocking] = {}
        self._circuit, self._models = circuit, models
        self._sizes: dict[str, int] = {}

    def size(self, name: str, parents: tuple[str, ...] = ()) -> int:
        """Count the commands of a model and of its instances, and check the models they name."""
        if name not in self._sizes:
            commands = self._models[name].commands
            size = len(commands)
            for command in (command for command in commands if command.words[0] == ".subckt"):
                child = command.words[1]
                if child not in self._models or self._models[child].is_black_box:
                    advice = "add its .model to the file"
                    if child.startswith("$"):
                        advice = "in Yosys, run `techmap; async2sync; dffunmap` before write_blif"
                    raise self._circuit.error(command.line, f"{child!r} is not defined; {advice}")
                if child in (*parents, name) or len(parents) >= _MAX_DEPTH:
                    problem = f"{child!r} holds itself, or is over {_MAX_DEPTH} models deep"
                    raise self._circuit.error(command.line, problem)
                size += self.size(child, (*parents, name))
            self._sizes[name] = size
        return self._sizes[name]

    def add_model(self, model: _Model, instance: str, outer_keys: Mapping[str, str]) -> None:
        """Add one instance of a model. `outer_keys` has the net on each of its connected ports."""

        def key(net: str) -> str:
            return outer_keys.get(net) or (f"{instance} {net}" if instance else net)

        for command in model.commands:
            kind, *nets = command.words
            if kind == ".subckt":
                child = self._models[nets[0]]
                name = command.name or f"{nets[0]}_{command.line}"
                connections = {port: key(net) for port, net in self._connections(command, child)}
                self.add_model(child, f"{instance}.{name}" if instance else name, connections)
                continue
            inputs, output = (nets[:1], nets[1]) if kind == ".latch" else (nets[:-1], nets[-1])
            name = key(output).replace(" ", ".")
            gate = Gate("buf", list(map(key, inputs)), command.line, name, instance)
            if kind == ".names":
                add_cover(self._circuit, key(output), gate, command.rows, command.value)
            elif kind == ".conn":
                self._circuit.add(key(output), gate)
            else:
                initial = nets[-1] if len(nets) % 2 else "3"
                if initial not in _INITIAL_VALUES:
                    problem = "write .latch INPUT OUTPUT [TYPE CLOCK] [0, 1, 2 or 3]"
                    raise self._circuit.error(command.line, problem)
                flip_flop = gate._replace(kind="dff")
                self._circuit.add_flip_flop(key(output), flip_flop, _INITIAL_VALUES[initial])
                if len(nets) > 3:
                    clock = "" if nets[3] == "NIL" else key(nets[3])
                    self.clockings[key(output)] = _Clocking(nets[2], clock, command.line)

    def _connections(self, command: _Command, child: _Model) -> Iterator[tuple[str, str]]:
        """Yield the port and the net of each `port=net` on a `.subckt` line."""
        connected = set()
        for word in command.words[2:]:
            port, _, net = word.partition("=")
            if (
                not net
                or port in connected
                or not any(port in side for side in child.ports.values())
            ):
                problem = f"{word[:60]!r} must connect a port of {command.words[1]!r}, only once"
                raise self._circuit.error(command.line, f"{problem}, as in port=net")
            connected.add(port)
            yield port, net


def _clock_port(circuit: NamedGates, clocking: _Clocking) -> tuple[str, bool]:
    """Follow a clock back through buffers and inverters. Return its input, and if it rises."""
    advice = "a BLIF circuit may use one edge of one input, so give any other as Verilog"
    if clocking.kind not in ("re", "fe"):
        raise circuit.error(clocking.line, f"this .latch is not of type re or fe; {advice}")
    net, rising, seen = clocking.net, clocking.kind == "re", set()
    while net in circuit.gates and circuit.gates[net].kind in ("buf", "not") and net not in seen:
        seen.add(net)
        rising ^= circuit.gates[net].kind == "not"
        (net,) = circuit.gates[net].pins
    if net and (net not in circuit.gates or circuit.gates[net].kind != "input"):
        raise circuit.error(clocking.line, f"the clock {clocking.net!r} is no input; {advice}")
    return net, rising


def _drop_clock(
    circuit: NamedGates, clockings: Mapping[str, _Clocking], outputs: Mapping[str, int]
) -> str | None:
    """Remove the clock and whatever no output depends on, and return the clock's name, if any."""
    whole = NamedGates(circuit.path)
    whole.gates = circuit.gates
    circuit.drop_unused(outputs)
    lines: dict[tuple[str, bool], int] = {}
    traced: dict[tuple[str, str], tuple[str, bool]] = {}
    for key, clocking in clockings.items():
        if key in circuit.gates and clocking[:2] not in traced:
            traced[clocking[:2]] = _clock_port(whole, clocking)
            lines.setdefault(traced[clocking[:2]], clocking.line)
    if len(lines) > 1:
        first, second, *_ = lines.values()
        raise circuit.error(
            second,
            f"this .latch has another clock or edge than the one on line {first}; a BLIF circuit "
            "may use one edge of one input, so give any other as Verilog",
        )
    clock, _ = next(iter(lines), ("", True))
    readers = [gate.line for gate in circuit.gates.values() if clock in gate.pins]
    if readers or clock in outputs:
        line = readers[0] if readers else outputs[clock]
        raise circuit.error(
            line, f"the clock {clock!r} is read as data; give the circuit as Verilog"
        )
    circuit.gates.pop(clock, None)
    return clock or None


def read_blif(path: Path) -> GateCircuit:
    """Read the BLIF file at `path`. Ports such as `a[0]` and `a[1]` become one port, `a`.

    Raises:
        NetlistError: The circuit is malformed or too large. If one line is the cause, the message
            names it.
    """
    models = _parse_file(path)
    top_name, top = next(iter(models.items()))
    inputs, outputs = top.ports[".inputs"] | top.ports[".clock"], top.ports[".outputs"]
    check_size(path.name, inputs=len(inputs) - 1, outputs=len(outputs))  # One may be the clock.
    circuit = NamedGates(path)
    flattener = _Flattener(circuit, models)
    check_size(path.name, gates=flattener.size(top_name))
    for name, line in inputs.items():
        circuit.add(name, Gate("input", [], line, name))
    flattener.add_model(top, "", {})
    clock = _drop_clock(circuit, flattener.clockings, outputs)
    circuit.check_driven(outputs, "add its .names or .latch, or list it in .inputs")
    read = {pin for gate in circuit.gates.values() for pin in gate.pins}
    for name in top.ports[".clock"].keys() - read - outputs.keys():
        circuit.gates.pop(name, None)
    data = {name: name for name in inputs if name in circuit.gates}
    if not data or not outputs:
        raise NetlistError(f"{path}: a circuit needs an output, and an input besides its clock")
    check_size(path.name, inputs=len(data))
    netlist = circuit.netlist(as_buses(data), as_buses({name: name for name in outputs}))
    return GateCircuit(netlist, clock, frozenset(circuit.initialised))
