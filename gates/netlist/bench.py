"""Reading ISCAS `.bench` circuits. The gates stay as written, so fault counts match the papers'."""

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
_SPELLINGS = {"buff": "buf", "inv": "not", "gnd": "zero", "vdd": "one"}
_MAX_PINS = 1024
_KNOWN = "AND, NAND, OR, NOR, XOR, XNOR, NOT, BUFF, DFF, GND and VDD"


class _Gate(NamedTuple):
    kind: str
    pins: list[str]
    line: int


def _gate(path: Path, line: int, name: str, spelled: str, arguments: str) -> _Gate:
    kind = _SPELLINGS.get(spelled.lower(), spelled.lower())
    pins = [pin.strip() for pin in arguments.split(",")] if arguments.strip() else []
    if kind not in PINS or kind == "input":
        problem = f"is driven by an unknown gate, {spelled}; the gates are {_KNOWN}"
    elif not all(_PIN.fullmatch(pin) for pin in pins):
        problem = "has a pin that is not one name; put commas between the pins"
    elif len(pins) == 1 and PINS[kind][0] == 2:  # some writers leave these behind
        return _Gate("not" if kind in ("nand", "nor", "xnor") else "buf", pins, line)
    elif len(pins) > _MAX_PINS:
        problem = f"has {len(pins):,} pins, and the limit is {_MAX_PINS:,}; split the gate"
    elif not PINS[kind][0] <= len(pins) <= PINS[kind][1]:
        problem = f"is driven by a {spelled} with {len(pins)} pins, which no {spelled} has"
    else:
        return _Gate(kind, pins, line)
    raise NetlistError(f"{path}:{line}: {name!r} {problem}")


def _parse(path: Path) -> tuple[dict[str, _Gate], dict[str, int]]:
    """Give the gate that drives each net, inputs included, and the line of each output."""
    gates: dict[str, _Gate] = {}
    outputs: dict[str, int] = {}
    inputs = 0
    for line, whole in enumerate(text_lines(path, NetlistError), start=1):
        if not (text := whole.partition("#")[0].strip()):
            continue
        if (port := _PORT.fullmatch(text)) and port[1].upper() == "OUTPUT":
            outputs.setdefault(port[2], line)
        else:
            if port:
                name, gate, inputs = port[2], _Gate("input", [], line), inputs + 1
            elif found := _GATE.fullmatch(text):
                name, gate = found[1], _gate(path, line, found[1], found[2], found[3] or "")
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
    check_size(path.name, inputs=inputs, outputs=len(outputs))
    for side, count in (("INPUT", inputs), ("OUTPUT", len(outputs))):
        if not count:
            raise NetlistError(f"{path} declares no {side}(...); a circuit needs at least one")
    return gates, outputs


def _in_order(path: Path, gates: dict[str, _Gate]) -> Iterator[str]:
    """Give the inputs, then the gates in the file's order, each after the gates that it reads."""
    placed = dict.fromkeys(name for name, gate in gates.items() if gate.kind == "input")
    yield from placed
    for root in gates:
        trail = {} if root in placed else {root: iter(gates[root].pins)}
        while trail:
            name = next(reversed(trail))
            unplaced = (pin for pin in trail[name] if pin not in placed)
            pin = None if gates[name].kind == "dff" else next(unplaced, None)
            if pin is None:
                placed[trail.popitem()[0]] = None
                yield name
            elif pin in trail:
                loop = [pin, *reversed(list(trail)[list(trail).index(pin) :])]
                shown = loop if len(loop) <= 20 else [*loop[:19], "...", pin]
                raise NetlistError(
                    f"{path}:{gates[pin].line}: combinational loop: {' -> '.join(shown)}; "
                    "break it with a DFF"
                )
            else:
                trail[pin] = iter(gates[pin].pins)


def read_bench(path: Path) -> Netlist:
    """Read a circuit, or raise `NetlistError` with the net and the line. A port is one bit."""
    defining = (line for line in text_lines(path, NetlistError) if "=" in line.partition("#")[0])
    check_size(path.name, gates=sum(1 for _ in itertools.islice(defining, MAX_GATES + 1)))
    gates, outputs = _parse(path)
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
