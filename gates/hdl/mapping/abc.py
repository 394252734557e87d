"""Running ABC: to optimise each part of a circuit by itself, and as a SAT solver.

Parts that are alike are optimised once. The others stand side by side in one network, each with
inputs of its own, so that ABC can move no logic from one to another.
"""

import importlib.util
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import ToolError
from stuckat.gates.hdl.mapping.circuit import Circuit
from stuckat.gates.netlist.ordering import LoopError, walk_back

_FORMULAS = {
    "zero": "CONST0",
    "one": "CONST1",
    "wire": "A",
    "not": "!A",
    "and": "A*B",
    "nand": "!(A*B)",
    "or": "A+B",
    "nor": "!(A+B)",
    "xor": "(A*!B)+(!A*B)",
    "xnor": "(A*B)+(!A*!B)",
}
_COVERS = {"not": "0 1\n", "and": "11 1\n", "or": "00 0\n", "xor": "01 1\n10 1\n"}
_SCRIPT = "strash; &get -n; &fraig -x -C 200; &put; dc2; &get -n; &dch -f -C 200; &nf; &put"
_LARGE_SCRIPT = "strash; &get -n; &nf; &put"
_LARGE = 20_000  # gates in a part
_BATCH = 5_000  # gates in a network; ABC's time grows faster than their number
_MOST_CONFLICTS = 5_000  # of the SAT solver, for one question

Gate = tuple[str, tuple[int, ...]]


class _Shape(NamedTuple):
    """Gate `n` drives net `n`, and input `i` is net `~i`."""

    gates: tuple[Gate, ...]
    outputs: tuple[int, ...]


class _Use(NamedTuple):
    part: int
    inputs: list[int]
    outputs: list[int]


def _shapes(c: Circuit, order: Sequence[int], outputs: Sequence[int]) -> dict[_Shape, list[_Use]]:
    members: dict[int, list[int]] = {}
    visible = {*outputs, *c.names}
    for node in order:
        inside = c.kinds[node] in _COVERS and c.parts[c.part_of[node]].optimised
        if inside:
            members.setdefault(c.part_of[node], []).append(node)
        visible.update(p for p in c.pins[node] if not inside or c.part_of[p] != c.part_of[node])
    shapes: dict[_Shape, list[_Use]] = {}
    for part, nodes in members.items():
        shown = [node for node in nodes if node in visible]
        if len(shown) == len(nodes):
            continue
        # Even its own part reads a named net as an input, so that a fault on it reaches them all.
        nets = {node: net for net, node in enumerate(nodes) if node not in c.names}
        read = (pin for node in nodes for pin in c.pins[node])
        inputs = list(dict.fromkeys(pin for pin in read if pin not in nets))
        nets |= {node: ~index for index, node in enumerate(inputs)}
        shape = _Shape(
            tuple((c.kinds[node], tuple(nets[pin] for pin in c.pins[node])) for node in nodes),
            tuple(net for net, node in enumerate(nodes) if node in visible),
        )
        shapes.setdefault(shape, []).append(_Use(part, inputs, shown))
    return shapes


def _blif(shapes: Sequence[_Shape]) -> Iterator[str]:
    yield ".model parts\n"
    for index, shape in enumerate(shapes):
        for net in sorted({pin for _, pins in shape.gates for pin in pins if pin < 0}):
            yield f".inputs p{index}_{net}\n"
        yield from (f".outputs p{index}_{net}\n" for net in shape.outputs)
    for index, shape in enumerate(shapes):
        for net, (kind, pins) in enumerate(shape.gates):
            yield f".names {' '.join(f'p{index}_{n}' for n in (*pins, net))}\n{_COVERS[kind]}"
    yield ".end\n"


def _read_blif(text: str, shapes: Sequence[_Shape]) -> Iterator[_Shape]:
    gates: dict[str, tuple[str, list[str]]] = {}
    for words in map(str.split, text.replace("\\\n", " ").splitlines()):
        if words[:1] == [".gate"]:
            *pins, output = (word.partition("=")[2] for word in words[2:])
            gates[output] = words[1], pins
        elif words[:1] == [".barbuf"]:
            gates[words[2]] = "wire", [words[1]]
    for index, shape in enumerate(shapes):
        outputs = [f"p{index}_{net}" for net in shape.outputs]
        order = walk_back(outputs, lambda net: gates.get(net, ("", ()))[1], lambda _: False)
        made = [name for name in order if name in gates]
        nets = {name: net for net, name in enumerate(made)}
        nets |= {name: int(name.removeprefix(f"p{index}_")) for name in order if name not in gates}
        yield _Shape(
            tuple((gates[name][0], tuple(nets[pin] for pin in gates[name][1])) for name in made),
            tuple(nets[name] for name in outputs),
        )


def _batches(shapes: Sequence[_Shape]) -> list[list[_Shape]]:
    batches: list[list[_Shape]] = []
    room = 0
    for shape in shapes:
        if len(shape.gates) > room:
            batches.append([])
            room = _BATCH
        batches[-1].append(shape)
        room -= len(shape.gates)
    return batches


def _launch(script: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    (folder / "script.abc").write_text("\n".join([*script, ""]))
    package = importlib.util.find_spec("pyosys")
    assert package
    assert package.origin
    command = [str(Path(package.origin).with_name("yosys-abc")), "-s", "-f", "script.abc"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


def can_be_one(gates: Sequence[Gate], nets: Sequence[int], folder: Path) -> list[bool]:
    """Say for each net whether some input sets it. False is a proof, and True may be a timeout.

    Gate `n` drives net `n`. Beside the kinds that `_COVERS` has, there are inputs and constants.
    """
    covers = _COVERS | {"zero": "", "one": "1\n"}
    script = []
    for number, net in enumerate(nets):
        cone = walk_back([net], lambda gate: gates[gate][1], lambda _: False)
        lines = [f".inputs n{gate}\n" for gate in cone if gates[gate][0] == "input"]
        lines += [".outputs y\n", f".names n{net} y\n1 1\n"]
        for gate in cone:
            if (kind := gates[gate][0]) != "input":
                pins = " ".join(f"n{pin}" for pin in (*gates[gate][1], gate))
                lines.append(f".names {pins}\n{covers[kind]}")
        text = "".join([".model question\n.inputs spare\n", *lines, ".end\n"])
        (folder / f"question{number}.blif").write_text(text)
        script.append(f"read_blif question{number}.blif; strash; dsat -C {_MOST_CONFLICTS}")
    run = _launch(script, folder)
    answers = re.findall(r"^(SATISFIABLE|UNSATISFIABLE|UNDECIDED)", run.stdout, re.M)
    if len(answers) != len(nets):
        raise ToolError(f"ABC failed: {(run.stdout + run.stderr)[-500:]}")
    return [answer != "UNSATISFIABLE" for answer in answers]


def _run_abc(shapes: Sequence[_Shape], folder: Path) -> Iterator[_Shape]:
    # Every gate counts alike, since each adds as many faults.
    (folder / "gates.genlib").write_text(
        "".join(
            f"GATE {kind} 1 Y={formula};"
            + ("\n" if "CONST" in formula else " PIN * UNKNOWN 1 999 1 0 1 0\n")
            for kind, formula in _FORMULAS.items()
        )
    )
    batches, script = _batches(shapes), ["read_library gates.genlib"]
    for number, batch in enumerate(batches):
        (folder / f"in{number}.blif").write_text("".join(_blif(batch)))
        steps = _LARGE_SCRIPT if len(batch[0].gates) > _LARGE else _SCRIPT
        script.append(f"read_blif in{number}.blif; {steps}; write_blif out{number}.blif")
    run = _launch(script, folder)
    for number, batch in enumerate(batches):
        if run.returncode != 0 or not (result := folder / f"out{number}.blif").exists():
            raise ToolError(f"ABC failed: {(run.stdout + run.stderr)[-500:]}")
        yield from _read_blif(result.read_text(), batch)


def _substitute(c: Circuit, shape: _Shape, use: _Use) -> None:
    c.part = use.part
    made: list[int] = []

    def node(net: int) -> int:
        return made[net] if net >= 0 else use.inputs[~net]

    for kind, pins in shape.gates:
        made.append(c.add(kind, *map(node, pins)) if pins else int(kind == "one"))
    for old, net in zip(use.outputs, shape.outputs, strict=True):
        c.kinds[old], c.pins[old] = "wire", (node(net),)


def optimise(c: Circuit, outputs: Sequence[int], folder: Path) -> None:
    """Replace each part of a simplified circuit with ABC's, where that is no larger."""
    shapes = _shapes(c, c.in_order(outputs), outputs)
    before: dict[int, list[tuple[int, Gate]]] = {}
    for shape, better in zip(shapes, _run_abc(list(shapes), folder), strict=True):
        if sum(kind != "wire" for kind, _ in better.gates) <= len(shape.gates):
            for use in shapes[shape]:
                before[use.part] = [(node, (c.kinds[node], c.pins[node])) for node in use.outputs]
                _substitute(c, better, use)
    while True:
        try:
            c.simplify(c.in_order(outputs))
            return
        except LoopError as loop:
            # ABC cannot see that an input of a part comes from one of its outputs.
            changed = {c.part_of[node] for node in loop.path} & set(before)
            assert changed
            for part in changed:
                for node, gate in before.pop(part):
                    c.kinds[node], c.pins[node] = gate
