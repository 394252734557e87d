"""Mapping a user's Verilog or SystemVerilog to a netlist.

    staging    copies the sources under plain names
    macros     expands their macros
    elaborate  has slang, in Yosys, turn them into word-level cells; rtlil reads those, and
               declarations (shapes, waits) and memory_files supply what Yosys drops or misreads
    flatten    joins the instances, and puts in library cells (liberty, cells)
    lowering   makes gates (operators, memory), in parts that keep their source line
    clocking   finds the clock; resets finds the resets
    abc        optimises each part
    unknowns   finds where a value can be X

Yosys's own synthesis would lose the lines and the names, and merge deliberate copies.
"""

import gc
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import NetlistError, OptionError, listed, unknown_name
from stuckat.core.files.atomic import digest, scratch_folder
from stuckat.core.workers.progress import progress, say
from stuckat.gates.hdl.built_in_synthesis import yosys_version
from stuckat.gates.hdl.mapping import clocking
from stuckat.gates.hdl.mapping.abc import optimise
from stuckat.gates.hdl.mapping.cells import LibraryCell, read_primitives
from stuckat.gates.hdl.mapping.circuit import Circuit, Word
from stuckat.gates.hdl.mapping.elaborate import FLAT_RTLIL, RTLIL, Elaborated, elaborate
from stuckat.gates.hdl.mapping.flatten import Flat
from stuckat.gates.hdl.mapping.liberty import read_liberty
from stuckat.gates.hdl.mapping.lowering import Lowered
from stuckat.gates.hdl.mapping.rtlil import Design
from stuckat.gates.hdl.mapping.unknowns import GatesWithX
from stuckat.gates.hdl.resets.detection import (
    ROLE_BY_LEVEL,
    Finding,
    ResetFinder,
    announce_resets,
    reset_levels,
)
from stuckat.gates.hdl.source.files import Sources, read_source, unescaped
from stuckat.gates.hdl.source.macros import expand_macros
from stuckat.gates.hdl.source.staging import Staged, stage
from stuckat.gates.hdl.source.text import NAME
from stuckat.gates.netlist.constants import Forcing
from stuckat.gates.netlist.graph import PORT_STAGE, Netlist, Port, Stage, check_size, unit_name
from stuckat.gates.netlist.ordering import LoopError

_ABC_LEAVES = 0.6  # a low estimate of the share of gates that optimising keeps
_LISTED = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class Mapped:
    netlist: Netlist
    sources: Sources
    top: str
    clock: str | None  # a port of the RTL, but not of the netlist
    mapped_by: str
    source_digest: str  # of all that was read; paths and line endings do not count
    falling_edge: bool  # a cycle then ends at the clock's falling edge
    asynchronous: Mapping[str, int]  # inputs that set or reset at once, with their active levels
    reset_findings: Sequence[Finding]  # the resets, and the ports that look like one
    staged: Staged  # the text that was mapped, whatever has become of the files
    notes: Sequence[str]  # what was assumed, in words
    initialised: frozenset[str]  # the names of the flip-flops that have an initial value
    with_x: GatesWithX
    input_nodes: Word  # the nodes of `with_x` that are the netlist's input bits


def _read_libraries(sources: Sources, staged: Staged) -> tuple[dict[str, LibraryCell], list[str]]:
    """Give the Liberty cells that the design mentions, and the files' digests."""
    cells: dict[str, LibraryCell] = {}
    digests: list[str] = []
    if sources.liberty:
        code = "\n".join(text for n, text in staged.texts.items() if n not in staged.cell_files)
        own = re.findall(rf"\bmodule\s+({NAME})", code)
        wanted = set(map(unescaped, {*re.findall(NAME, code)} - {*own}))
        for path in sources.liberty:
            text = read_source(path)
            cells = read_liberty(path, text, wanted) | cells
            digests.append(digest(text.encode(errors="surrogateescape")))
    return cells, digests


def _read_rtlil(path: Path) -> Design:
    with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        return Design(lines)


def _check_ports(flat: Flat, top: str) -> None:
    for wire in flat.ports:
        if wire.direction == "inout":
            raise NetlistError(
                f"{flat.place('', wire.source)}: {wire.name!r} is an inout port; take the module "
                "inside it that has separate inputs and outputs"
            )
    inputs, outputs = (
        sum(len(wire.bits) for wire in flat.ports if wire.direction == direction)
        for direction in ("input", "output")
    )
    check_size(top, inputs=inputs - 1, outputs=outputs)  # one input may be the clock
    if not outputs:
        raise NetlistError(
            f"{flat.top_place}: {top} has no outputs, so no fault could show; if it is a test "
            "bench, name the design with --top"
        )


def _checked_order(lowered: Lowered) -> tuple[list[int], GatesWithX]:
    """Refuse what an output depends on and we cannot simulate; simplify and order the rest."""
    c = lowered.circuit
    try:
        order = c.in_order(lowered.outputs)
    except LoopError as loop:
        named = [node for node in loop.path if node in c.names] or loop.path
        names = list(dict.fromkeys(c.names.get(node, "a net") for node in named))
        raise NetlistError(
            f"{c.place(named[0])}: combinational loop: {' -> '.join([*names[:40], names[0]])}; "
            "break it with a flip-flop"
        ) from None
    with_x = GatesWithX.of(lowered, order)
    c.simplify(order)
    lowered.outputs = [c.behind_wires(node) for node in lowered.outputs]
    order = c.in_order(lowered.outputs)
    for node in order:
        if node in lowered.refusals:
            raise NetlistError(lowered.refusals[node])
    return order, with_x


def _notes(flat: Flat, elaborated: Elaborated, with_x: GatesWithX, scratch: Path) -> list[str]:
    """Say what the netlist makes of the parts of a design that do not settle their own value."""
    notes = []
    if nets := elaborated.declarations.implicit_nets:
        places = ((name, flat.place("", position)) for position, name in nets.items())
        names = [f"{name} ({place.file.name}:{place.line})" for name, place in places]
        notes.append(
            "a net that is not declared has one bit, which may hide a mistyped name: "
            + listed(names, _LISTED)
        )
    if lines := with_x.lines_with_x(scratch):
        notes.append(
            "any X (a written one, an index out of range, a word never loaded) becomes 0, at "
            + listed([f"{file.name}:{line}" for file, line in lines], _LISTED)
        )
    return notes


def _one_bit_input(name: str, inputs: Mapping[str, Word], what: str) -> int:
    if name not in inputs:
        raise OptionError(f"{what}: {unknown_name('input port', name, inputs)}")
    if len(inputs[name]) != 1:
        raise OptionError(f"the {what} {name!r} has {len(inputs[name])} bits, and must have one")
    return inputs[name][0]


def _choose_clock(
    lowered: Lowered, order: Sequence[int], inputs: Mapping[str, Word], named: str | None
) -> tuple[str | None, bool]:
    """Give the clock's port, and whether its falling edge counts."""
    c = lowered.circuit
    name = unescaped(named) if named else None
    given = _one_bit_input(name, inputs, "clock") if name else None
    found = clocking.find_clock(lowered, order)
    if found and found.clock != given:
        if name:
            raise OptionError(
                f"{found.place}: the flip-flops are clocked by {c.names[found.clock]!r}, "
                f"not by {name!r}"
            )
        name = next(port for port, nodes in inputs.items() if found.clock in nodes)
        if len(inputs[name]) > 1:
            raise NetlistError(
                f"{found.place}: the clock {c.names[found.clock]!r} is part of a wider port; "
                "give it a port of its own"
            )
    if name:
        clocking.check_not_data(c, inputs[name][0], order, lowered.outputs)
    if found and not (named and found.rising):
        say(f"{c.unit}: the clock is {name} ({'rising' if found.rising else 'falling'} edge)")
    return name, bool(found and not found.rising)


def _file_labels(files: Iterable[Path]) -> dict[Path, str]:
    """Give each file its name, with as many folders as tell it from the others."""
    paths = {file: file.absolute().parts for file in set(files)}
    labels = {}
    for file, own in paths.items():
        others = [parts for parts in paths.values() if parts != own and parts[-1] == own[-1]]
        kept = 1
        while any(parts[-kept:] == own[-kept:] for parts in others):
            kept += 1
        labels[file] = str(Path(*own[-kept:]))
    return labels


def _stage_name(instance: str, top: str) -> str:
    """An instance must not be counted with the top's own logic, or with the ports."""
    return f"{top}.{instance}" if instance in (top, PORT_STAGE) else instance or top


def _netlist(
    c: Circuit,
    top: str,
    inputs: Mapping[str, Word],
    outputs: Mapping[str, Word],
    resets: Mapping[str, int],
) -> Netlist:
    outputs = {name: [c.behind_wires(node) for node in nodes] for name, nodes in outputs.items()}
    shown = [node for nodes in outputs.values() for node in nodes]
    order = c.in_order(shown, first=[node for nodes in inputs.values() for node in nodes])
    net_of = {node: net for net, node in enumerate(order)}
    places = {node: c.place(node) for node in order}
    for node in reversed(order):  # a tie-off belongs to a stage that reads it
        places |= {pin: places[node] for pin in c.pins[node] if pin < 2}
    stages: dict[tuple[str, str], int] = {}
    stage_of, files = [], _file_labels(part.place.file for part in c.parts)
    for node, place in places.items():
        name = PORT_STAGE if c.kinds[node] == "input" else _stage_name(place.instance, top)
        stage_of.append(stages.setdefault((name, f"{files[place.file]}:{place.line}"), len(stages)))

    def ports(side: Mapping[str, Word]) -> Iterator[Port]:
        for name, nodes in side.items():
            role = ROLE_BY_LEVEL[resets[name]] if name in resets else None
            yield Port(name=name, nets=tuple(net_of[node] for node in nodes), role=role)

    return Netlist(
        unit=unit_name(top),
        kinds=tuple(c.kinds[node] for node in order),
        fanin=tuple(tuple(net_of[pin] for pin in c.pins[node]) for node in order),
        stage_of=tuple(stage_of),
        stages=tuple(Stage(name=name, source=source) for name, source in stages),
        inputs=tuple(ports(inputs)),
        outputs=tuple(ports(outputs)),
        names=tuple(c.names.get(node, "") for node in order),
    )


def _map(sources: Sources, scratch: Path) -> Mapped:
    staged = expand_macros(stage(sources), scratch / "macros")
    library, library_digests = _read_libraries(sources, staged)
    elaborated = elaborate(staged, sources.top and unescaped(sources.top), library, scratch)
    staged, top = elaborated.staged, elaborated.top
    if not sources.top:
        say(f"the top module is {top}")
    primitives = read_primitives(staged.texts.values())
    flat = Flat(_read_rtlil(scratch / RTLIL), elaborated, primitives | library)
    if (scratch / FLAT_RTLIL).exists():
        flat.take_initial_values(_read_rtlil(scratch / FLAT_RTLIL))
    _check_ports(flat, top)
    if any(re.search(r"(?<!#)#\s*\d", staged.texts[name]) for name in staged.files):
        say(f"{top}: delays are ignored")
    lowered = Lowered(flat, top)
    c, (order, with_x) = lowered.circuit, _checked_order(lowered)

    shown = iter(lowered.outputs)
    inputs, outputs = {}, {}
    for wire in flat.ports:
        if wire.direction == "input":
            inputs[wire.name] = [lowered.nodes[bit] for bit in wire.bits]
        else:
            outputs[wire.name] = [next(shown) for _ in wire.bits]
    clock, falling_edge = _choose_clock(lowered, order, inputs, sources.clock)
    inputs = {name: nodes for name, nodes in inputs.items() if name != clock}
    if not inputs:
        raise NetlistError(f"{flat.top_place}: {top} needs an input besides its clock")
    for name in sources.reset_levels:
        _one_bit_input(name, inputs, "reset")
    forcing = Forcing(c.kinds, c.pins, order)
    asynchronous = clocking.asynchronous_ports(lowered, flat.loads, forcing, inputs)
    finder = ResetFinder(forcing, inputs, asynchronous, lowered.memory_bits)
    findings = finder.findings(None if sources.resets is None else sources.reset_levels)
    resets = reset_levels(findings)
    announce_resets(top, findings)
    if clock and not findings and sources.resets is None:
        say(f"{top}: no reset was found; if there is one, name it with --reset")

    input_bits = sum(map(len, inputs.values()))
    check_size(top, gates=int((len(order) - input_bits) * _ABC_LEAVES), inputs=input_bits)
    optimise(c, lowered.outputs, scratch)
    netlist = _netlist(c, top, inputs, outputs, resets)
    check_size(top, gates=netlist.gate_count)
    for note in (notes := _notes(flat, elaborated, with_x, scratch)):
        say(f"{top}: {note}")
    choices = json.dumps([top, clock, sorted(resets.items())])
    return Mapped(
        netlist=netlist,
        sources=sources,
        top=top,
        clock=clock,
        mapped_by=f"Yosys {yosys_version()}",
        source_digest=digest(staged.digest, choices, *library_digests),
        falling_edge=falling_edge,
        asynchronous=asynchronous,
        reset_findings=findings,
        staged=staged,
        notes=notes,
        initialised=frozenset(c.names[node] for node in lowered.initialised),
        with_x=with_x,
        input_nodes=[node for nodes in inputs.values() for node in nodes],
    )


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A large design makes millions of objects that all stay alive; scanning them is wasted."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def map_design(sources: Sources) -> Mapped:
    """Map a design to gates and plain flip-flops, saying on stderr what was inferred or changed.

    Raises `NetlistError` for what cannot be simulated, and `OptionError` for a wrong choice.
    """
    if not sources.files:
        raise OptionError("give at least one Verilog or SystemVerilog file")
    title = f"{sources.top or sources.files[-1].name}: mapping to gates"
    with scratch_folder() as scratch, progress(title), _without_collecting():
        return _map(sources, scratch)
