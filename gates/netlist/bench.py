"""Reading a circuit in the ISCAS `.bench` format into a `Netlist`.

A user's design is either such a file or RTL, which `gates/hdl/` reads.
The gates stay exactly as they are written, so that fault counts match the published ones.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import NetlistError
from stuckat.core.files.text import text_lines
from stuckat.gates.netlist.graph import (
    MAX_GATES,
    PINS,
    PORT_STAGE,
    Netlist,
    Port,
    Stage,
    check_size,
    unit_name,
)

_NAME = r"[^\s(),=]+"
_PIN = re.compile(_NAME)
_PORT = re.compile(rf"(INPUT|OUTPUT)\s*\(\s*({_NAME})\s*\)", re.IGNORECASE)
_GATE = re.compile(rf"({_NAME})\s*=\s*(\w+)\s*(?:\(([^()=]*)\))?")
_KIND_BY_ALIAS = {"buff": "buf", "inv": "not", "gnd": "zero", "vdd": "one"}
_MAX_PINS = 1024
_GATE_NAMES = "AND, NAND, OR, NOR, XOR, XNOR, NOT, BUFF, DFF, GND and VDD"


class _Gate(NamedTuple):
    """A gate or an input as the file gives it: its pins are net names, not yet numbers."""

    kind: str
    pins: list[str]
    line: int


def _parse_gate(path: Path, line: int, name: str, keyword: str, arguments: str) -> _Gate:
    """Check the line `name = keyword(arguments)`, and return its gate."""
    kind = _KIND_BY_ALIAS.get(keyword.lower(), keyword.lower())
    pins = [pin.strip() for pin in arguments.split(",")] if arguments.strip() else []
    if kind not in PINS or kind == "input":
        problem = f"is driven by an unknown gate, {keyword}; the gates are {_GATE_NAMES}"
    elif not all(_PIN.fullmatch(pin) for pin in pins):
        problem = "has a pin that is not one name; put commas between the pins"
    elif len(pins) == 1 and PINS[kind][0] == 2:
        # Some tools write gates such as AND(a), which act as buffers or inverters.
        return _Gate("not" if kind in ("nand", "nor", "xnor") else "buf", pins, line)
    elif len(pins) > _MAX_PINS:
        problem = f"has {len(pins):,} pins, and the limit is {_MAX_PINS:,}; split the gate"
    elif not PINS[kind][0] <= len(pins) <= PINS[kind][1]:
        problem = f"is driven by a {keyword} with {len(pins)} pins, which no {keyword} has"
    else:
        return _Gate(kind, pins, line)
    raise NetlistError(f"{path}:{line}: {name!r} {problem}")


def _parse_file(path: Path) -> tuple[dict[str, _Gate], dict[str, int]]:
    """Return the gate or input that drives each net, and the line that declares each output."""
    gates: dict[str, _Gate] = {}
    outputs: dict[str, int] = {}
    input_count = 0
    for line, raw_text in enumerate(text_lines(path, NetlistError), start=1):
        if not (text := raw_text.partition("#")[0].strip()):
            continue
        if (port := _PORT.fullmatch(text)) and port[1].upper() == "OUTPUT":
            outputs.setdefault(port[2], line)
        else:
            if port:
                name, gate = port[2], _Gate("input", [], line)
                input_count += 1
            elif assignment := _GATE.fullmatch(text):
                name, keyword, arguments = assignment.groups(default="")
                gate = _parse_gate(path, line, name, keyword, arguments)
            else:
                raise NetlistError(
                    f"{path}:{line}: cannot read {text[:60]!r}; a line is INPUT(a), OUTPUT(y) "
                    "or y = AND(a, b)"
                )
            if gates.setdefault(name, gate) is not gate:
                raise NetlistError(
                    f"{path}:{line}: {name!r} has several drivers, here and on line "
                    f"{gates[name].line}; keep one"
                )
    check_size(path.name, inputs=input_count, outputs=len(outputs))
    for side, count in (("INPUT", input_count), ("OUTPUT", len(outputs))):
        if not count:
            raise NetlistError(f"{path} declares no {side}(...); a circuit needs at least one")
    return gates, outputs


def _in_order(path: Path, gates: dict[str, _Gate]) -> Iterator[str]:
    """Yield the inputs' names, then the gates' names, each after the gates that it reads.

    Apart from that, the gates keep the file's order. A DFF may come before the gate that it reads.
    """
    ordered = dict.fromkeys(name for name, gate in gates.items() if gate.kind == "input")
    yield from ordered
    for root in gates:
        # The stack maps each gate on the current path to the pins that are still to be visited.
        stack = {} if root in ordered else {root: iter(gates[root].pins)}
        while stack:
            name = next(reversed(stack))
            pending = (pin for pin in stack[name] if pin not in ordered)
            pin = None if gates[name].kind == "dff" else next(pending, None)
            if pin is None:
                ordered[stack.popitem()[0]] = None
                yield name
            elif pin in stack:
                loop = [pin, *reversed(list(stack)[list(stack).index(pin) :])]
                printed_loop = loop if len(loop) <= 20 else [*loop[:19], "...", pin]
                raise NetlistError(
                    f"{path}:{gates[pin].line}: combinational loop: {' -> '.join(printed_loop)}; "
                    "break it with a DFF"
                )
            else:
                stack[pin] = iter(gates[pin].pins)


def read_bench(path: Path) -> Netlist:
    """Read the `.bench` file at `path`. Each INPUT and OUTPUT becomes a port of one bit.

    Raises:
        NetlistError: The circuit is malformed or too large. If one line is the cause, the message
            names that line and its net.
    """
    # Counting the gates first refuses a huge file without the time that parsing it would take.
    gate_lines = (line for line in text_lines(path, NetlistError) if "=" in line.partition("#")[0])
    check_size(path.name, gates=sum(1 for _ in itertools.islice(gate_lines, MAX_GATES + 1)))
    gates, outputs = _parse_file(path)
    uses = [(pin, gate.line) for gate in gates.values() for pin in gate.pins]
    for name, line in [*uses, *outputs.items()]:
        if name not in gates:
            raise NetlistError(
                f"{path}:{line}: nothing drives {name!r}; add its gate, or INPUT({name})"
            )
    net_of = {name: net for net, name in enumerate(_in_order(path, gates))}
    ordered, unit = [gates[name] for name in net_of], unit_name(path.stem)
    inputs = [name for name in net_of if gates[name].kind == "input"]
    return Netlist(
        unit=unit,
        kinds=tuple(gate.kind for gate in ordered),
        fanin=tuple(tuple(net_of[pin] for pin in gate.pins) for gate in ordered),
        stage_of=tuple(range(len(ordered))),
        stages=tuple(
            Stage(
                name=PORT_STAGE if gate.kind == "input" else unit, source=f"{path.name}:{gate.line}"
            )
            for gate in ordered
        ),
        inputs=tuple(Port(name=name, nets=(net_of[name],)) for name in inputs),
        outputs=tuple(Port(name=name, nets=(net_of[name],)) for name in outputs),
        names=tuple(net_of),
    )
