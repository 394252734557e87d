"""Running ABC, the logic optimiser that comes with Yosys.

ABC has two uses. `flow.py` calls `optimise` to shrink a `Circuit`, and `unknowns.py` calls
`can_be_one`, which uses ABC as a SAT solver. Circuits go to ABC and back as BLIF files.

A `Circuit` calls its gates *nodes*, and groups them into *parts*. A part's gates all come from one
line of the RTL. Each part must be optimised by itself, or its gates would lose that source line. To
need only one run of ABC, we put many parts side by side in one network. They share no inputs there,
so ABC cannot move logic from one part to another. Parts with the same logic are optimised only
once.
"""

import importlib.util
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.core.errors import ToolError
from stuckat.gates.hdl.mapping.circuit import Circuit
from stuckat.gates.netlist.ordering import LoopError, topological_order

# The gates that ABC may use, with their formulas in its genlib library format.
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
# The gates that we hand to ABC, with their truth tables as BLIF writes them.
_COVERS = {"not": "0 1\n", "and": "11 1\n", "or": "00 0\n", "xor": "01 1\n10 1\n"}
# This script merges equivalent nodes, rewrites the logic, and maps it to the library's gates.
_SCRIPT = "strash; &get -n; &fraig -x -C 200; &put; dc2; &get -n; &dch -f -C 200; &nf; &put"
# A part with more than `_LARGE_PART_GATES` gates is mapped without being optimised, to save time.
_LARGE_SCRIPT = "strash; &get -n; &nf; &put"
_LARGE_PART_GATES = 20_000
# ABC's time grows faster than a network's size, so parts are batched into networks of this size.
_BATCH_GATES = 5_000
_MAX_CONFLICTS = 5_000  # The SAT solver gives up on a question after this many conflicts.

Gate = tuple[str, tuple[int, ...]]  # a kind, and the nets on the pins


class _Logic(NamedTuple):
    """A part's gates, renumbered from 0, so that parts with the same logic compare equal.

    Gate `n` drives net `n`. Input `i` is net `~i`, which is negative.
    """

    gates: tuple[Gate, ...]
    outputs: tuple[int, ...]


class _Use(NamedTuple):
    """One place where a `_Logic` occurs: a part, and the nodes of its inputs and outputs."""

    part: int
    inputs: list[int]
    outputs: list[int]


def _group_parts(
    circuit: Circuit, order: Sequence[int], outputs: Sequence[int]
) -> dict[_Logic, list[_Use]]:
    """Extract the logic of each part that can be optimised, and group the parts that are equal."""
    members: dict[int, list[int]] = {}
    # A node must survive optimisation if it is an output, has a name, or is read from outside the
    # logic that is optimised with it.
    must_keep = {*outputs, *circuit.names}
    for node in order:
        can_optimise = (
            circuit.kinds[node] in _COVERS and circuit.parts[circuit.part_of[node]].optimised
        )
        if can_optimise:
            members.setdefault(circuit.part_of[node], []).append(node)
        must_keep.update(
            source
            for source in circuit.pins[node]
            if not can_optimise or circuit.part_of[source] != circuit.part_of[node]
        )
    uses_of: dict[_Logic, list[_Use]] = {}
    for part, nodes in members.items():
        part_outputs = [node for node in nodes if node in must_keep]
        if len(part_outputs) == len(nodes):
            continue
        # A named net is an input even to the gates of its own part. ABC then cannot bypass it, so
        # a fault on that net still reaches all its readers.
        nets = {node: net for net, node in enumerate(nodes) if node not in circuit.names}
        pins_read = (pin for node in nodes for pin in circuit.pins[node])
        inputs = list(dict.fromkeys(pin for pin in pins_read if pin not in nets))
        nets |= {node: ~index for index, node in enumerate(inputs)}
        logic = _Logic(
            tuple(
                (circuit.kinds[node], tuple(nets[pin] for pin in circuit.pins[node]))
                for node in nodes
            ),
            tuple(net for net, node in enumerate(nodes) if node in must_keep),
        )
        uses_of.setdefault(logic, []).append(_Use(part, inputs, part_outputs))
    return uses_of


def _write_blif(logics: Sequence[_Logic]) -> Iterator[str]:
    """Yield the text of one network that holds all the parts. Part 3's net 5 is `p3_5`."""
    yield ".model parts\n"
    for index, logic in enumerate(logics):
        for net in sorted({pin for _, pins in logic.gates for pin in pins if pin < 0}):
            yield f".inputs p{index}_{net}\n"
        yield from (f".outputs p{index}_{net}\n" for net in logic.outputs)
    for index, logic in enumerate(logics):
        for net, (kind, pins) in enumerate(logic.gates):
            yield f".names {' '.join(f'p{index}_{n}' for n in (*pins, net))}\n{_COVERS[kind]}"
    yield ".end\n"


def _read_blif(text: str, logics: Sequence[_Logic]) -> Iterator[_Logic]:
    """Read ABC's mapped network, and yield the new logic of each part that went into it."""
    gates: dict[str, tuple[str, list[str]]] = {}
    for words in map(str.split, text.replace("\\\n", " ").splitlines()):
        if words[:1] == [".gate"]:
            *pins, output = (word.partition("=")[2] for word in words[2:])
            gates[output] = words[1], pins
        elif words[:1] == [".barbuf"]:
            gates[words[2]] = "wire", [words[1]]
    for index, logic in enumerate(logics):
        outputs = [f"p{index}_{net}" for net in logic.outputs]
        order = topological_order(outputs, lambda net: gates.get(net, ("", ()))[1], lambda _: False)
        gate_names = [name for name in order if name in gates]
        nets = {name: net for net, name in enumerate(gate_names)}
        nets |= {name: int(name.removeprefix(f"p{index}_")) for name in order if name not in gates}
        yield _Logic(
            tuple(
                (gates[name][0], tuple(nets[pin] for pin in gates[name][1])) for name in gate_names
            ),
            tuple(nets[name] for name in outputs),
        )


def _batches(logics: Sequence[_Logic]) -> list[list[_Logic]]:
    """Split parts into batches of at most `_BATCH_GATES` gates. A larger part goes by itself."""
    batches: list[list[_Logic]] = []
    room = 0
    for logic in logics:
        if len(logic.gates) > room:
            batches.append([])
            room = _BATCH_GATES
        batches[-1].append(logic)
        room -= len(logic.gates)
    return batches


def _run_script(script: Sequence[str], folder: Path) -> subprocess.CompletedProcess[str]:
    (folder / "script.abc").write_text("\n".join([*script, ""]))
    package = importlib.util.find_spec("pyosys")
    assert package
    assert package.origin
    command = [str(Path(package.origin).with_name("yosys-abc")), "-s", "-f", "script.abc"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")


def can_be_one(gates: Sequence[Gate], nets: Sequence[int], folder: Path) -> list[bool]:
    """Ask the SAT solver, for each of some nets, whether any input makes it 1.

    Args:
        gates: A circuit without flip-flops, in which gate `n` drives net `n`. The kinds are
            "input", "zero", "one", "not", and two-input "and", "or" and "xor".
        nets: The nets to ask about.
        folder: A scratch folder for ABC's files.

    Returns:
        An answer for each net. False is a proof that the net is always 0. True may also mean that
        the solver gave up.

    Raises:
        ToolError: ABC failed.
    """
    covers = _COVERS | {"zero": "", "one": "1\n"}
    script = []
    for number, net in enumerate(nets):
        cone = topological_order([net], lambda gate: gates[gate][1], lambda _: False)
        lines = [f".inputs n{gate}\n" for gate in cone if gates[gate][0] == "input"]
        lines += [".outputs y\n", f".names n{net} y\n1 1\n"]
        for gate in cone:
            if (kind := gates[gate][0]) != "input":
                pins = " ".join(f"n{pin}" for pin in (*gates[gate][1], gate))
                lines.append(f".names {pins}\n{covers[kind]}")
        text = "".join([".model question\n.inputs spare\n", *lines, ".end\n"])
        (folder / f"question{number}.blif").write_text(text)
        script.append(f"read_blif question{number}.blif; strash; dsat -C {_MAX_CONFLICTS}")
    run = _run_script(script, folder)
    answers = re.findall(r"^(SATISFIABLE|UNSATISFIABLE|UNDECIDED)", run.stdout, re.M)
    if len(answers) != len(nets):
        raise ToolError(f"ABC failed: {(run.stdout + run.stderr)[-500:]}")
    return [answer != "UNSATISFIABLE" for answer in answers]


def _optimised(logics: Sequence[_Logic], folder: Path) -> Iterator[_Logic]:
    """Run ABC once, and yield the optimised logic of each part, in order."""
    # Every gate gets an area of 1, because each adds as many faults as any other.
    (folder / "gates.genlib").write_text(
        "".join(
            f"GATE {kind} 1 Y={formula};"
            + ("\n" if "CONST" in formula else " PIN * UNKNOWN 1 999 1 0 1 0\n")
            for kind, formula in _FORMULAS.items()
        )
    )
    batches, script = _batches(logics), ["read_library gates.genlib"]
    for number, batch in enumerate(batches):
        (folder / f"in{number}.blif").write_text("".join(_write_blif(batch)))
        steps = _LARGE_SCRIPT if len(batch[0].gates) > _LARGE_PART_GATES else _SCRIPT
        script.append(f"read_blif in{number}.blif; {steps}; write_blif out{number}.blif")
    run = _run_script(script, folder)
    for number, batch in enumerate(batches):
        if run.returncode != 0 or not (result := folder / f"out{number}.blif").exists():
            raise ToolError(f"ABC failed: {(run.stdout + run.stderr)[-500:]}")
        yield from _read_blif(result.read_text(), batch)


def _substitute(circuit: Circuit, logic: _Logic, use: _Use) -> None:
    """Add the new logic to a part, and turn the part's old outputs into wires from it."""
    circuit.part = use.part
    new_nodes: list[int] = []

    def node(net: int) -> int:
        return new_nodes[net] if net >= 0 else use.inputs[~net]

    for kind, pins in logic.gates:
        new_nodes.append(circuit.add(kind, *map(node, pins)) if pins else int(kind == "one"))
    for old, net in zip(use.outputs, logic.outputs, strict=True):
        circuit.kinds[old], circuit.pins[old] = "wire", (node(net),)


def optimise(circuit: Circuit, outputs: Sequence[int], folder: Path) -> None:
    """Replace each part of a circuit by ABC's version of it, unless that has more gates.

    Args:
        circuit: A circuit that has been simplified. It is changed, and then simplified again.
        outputs: The nodes of the design's output bits.
        folder: A scratch folder for ABC's files.

    Raises:
        ToolError: ABC failed.
    """
    uses_of = _group_parts(circuit, circuit.in_order(outputs), outputs)
    old_outputs: dict[int, list[tuple[int, Gate]]] = {}
    for logic, better in zip(uses_of, _optimised(list(uses_of), folder), strict=True):
        if sum(kind != "wire" for kind, _ in better.gates) <= len(logic.gates):
            for use in uses_of[logic]:
                old_outputs[use.part] = [
                    (node, (circuit.kinds[node], circuit.pins[node])) for node in use.outputs
                ]
                _substitute(circuit, better, use)
    while True:
        try:
            circuit.simplify(circuit.in_order(outputs))
            return
        except LoopError as loop:
            # ABC cannot see that an input of a part depends on one of the part's outputs, so its
            # version may close a loop. The parts on that loop get their old gates back.
            changed = {circuit.part_of[node] for node in loop.path} & set(old_outputs)
            assert changed
            for part in changed:
                for node, gate in old_outputs.pop(part):
                    circuit.kinds[node], circuit.pins[node] = gate
