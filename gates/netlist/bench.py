"""Reading a circuit in the ISCAS `.bench` format into a `Netlist`.

The gates stay exactly as they are written, so that fault counts match the published ones.
"""

import itertools
import re
from pathlib import Path

from stuckat.core.errors import NetlistError
from stuckat.core.files.text import text_lines
from stuckat.gates.netlist.graph import MAX_GATES, PINS, Netlist, check_size
from stuckat.gates.netlist.named_gates import MAX_PINS, Gate, NamedGates

_NAME = r"[^\s(),=]+"
_PIN = re.compile(_NAME)
_PORT = re.compile(rf"(INPUT|OUTPUT)\s*\(\s*({_NAME})\s*\)", re.IGNORECASE)
_GATE = re.compile(rf"({_NAME})\s*=\s*(\w+)\s*(?:\(([^()=]*)\))?")
_KIND_BY_ALIAS = {"buff": "buf", "inv": "not", "gnd": "zero", "vdd": "one"}
_KINDS = ("and", "nand", "or", "nor", "xor", "xnor", "not", "buf", "dff", "zero", "one")
_GATE_NAMES = "AND, NAND, OR, NOR, XOR, XNOR, NOT, BUFF, DFF, GND and VDD"


def _parse_gate(path: Path, line: int, name: str, keyword: str, arguments: str) -> Gate:
    """Check the line `name = keyword(arguments)`, and return its gate."""
    kind = _KIND_BY_ALIAS.get(keyword.lower(), keyword.lower())
    pins = [pin.strip() for pin in arguments.split(",")] if arguments.strip() else []
    if kind not in _KINDS:
        problem = f"is driven by an unknown gate, {keyword}; the gates are {_GATE_NAMES}"
    elif not all(_PIN.fullmatch(pin) for pin in pins):
        problem = "has a pin that is not one name; put commas between the pins"
    elif len(pins) == 1 and PINS[kind][0] == 2:
        # Some tools write gates such as AND(a), which act as buffers or inverters.
        return Gate("not" if kind in ("nand", "nor", "xnor") else "buf", pins, line, name)
    elif len(pins) > MAX_PINS:
        problem = f"has {len(pins):,} pins, and the limit is {MAX_PINS:,}; split the gate"
    elif not PINS[kind][0] <= len(pins) <= PINS[kind][1]:
        problem = f"is driven by a {keyword} with {len(pins)} pins, which no {keyword} has"
    else:
        return Gate(kind, pins, line, name)
    raise NetlistError(f"{path}:{line}: {name!r} {problem}")


def _parse_file(path: Path) -> tuple[NamedGates, dict[str, int]]:
    """Return the gates and inputs, and the line that declares each output."""
    circuit = NamedGates(path)
    outputs: dict[str, int] = {}
    input_count = 0
    for line, raw_text in enumerate(text_lines(path, NetlistError), start=1):
        if not (text := raw_text.partition("#")[0].strip()):
            continue
        if (port := _PORT.fullmatch(text)) and port[1].upper() == "OUTPUT":
            outputs.setdefault(port[2], line)
        else:
            if port:
                name, gate = port[2], Gate("input", [], line, port[2])
                input_count += 1
            elif assignment := _GATE.fullmatch(text):
                name, keyword, arguments = assignment.groups(default="")
                gate = _parse_gate(path, line, name, keyword, arguments)
            else:
                raise NetlistError(
                    f"{path}:{line}: cannot read {text[:60]!r}; a line is INPUT(a), OUTPUT(y) "
                    "or y = AND(a, b)"
                )
            circuit.add(name, gate)
    check_size(path.name, inputs=input_count, outputs=len(outputs))
    for side, count in (("INPUT", input_count), ("OUTPUT", len(outputs))):
        if not count:
            raise NetlistError(f"{path} declares no {side}(...); a circuit needs at least one")
    return circuit, outputs


def read_bench(path: Path) -> Netlist:
    """Read the `.bench` file at `path`. Each INPUT and OUTPUT becomes a port of one bit.

    Raises:
        NetlistError: The circuit is malformed or too large. If one line is the cause, the message
            names that line and its net.
    """
    # Counting the gates first refuses a huge file without the time that parsing it would take.
    gate_lines = (line for line in text_lines(path, NetlistError) if "=" in line.partition("#")[0])
    check_size(path.name, gates=sum(1 for _ in itertools.islice(gate_lines, MAX_GATES + 1)))
    circuit, outputs = _parse_file(path)
    circuit.check_driven(outputs, "add its gate, or INPUT({})")
    inputs = {name: [name] for name, gate in circuit.gates.items() if gate.kind == "input"}
    return circuit.netlist(inputs, {name: [name] for name in outputs})
