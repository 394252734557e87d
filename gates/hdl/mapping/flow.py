"""Mapping a user's Verilog or SystemVerilog to a netlist, from start to finish.

The extractor calls `map_design`, which takes these steps:

1. Copy the sources under plain names, and expand their macros (`gates.hdl.source`).
2. Have Yosys elaborate them into word-level cells such as adders, and flatten the hierarchy.
3. Turn the cells into gates. Refuse the design if an output depends on what we cannot simulate.
4. Find the clock and the resets (`gates.hdl.resets`).
5. Optimise the gates of each source line with ABC, and make a `Netlist` of them.

Until the last step, the gates are in a `Circuit`, which calls them *nodes*. A `Word` lists the
nodes of a value's bits.

Yosys's own synthesis is not used, because it would lose the source lines and the names, and would
merge logic that was duplicated on purpose.
"""

import gc
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stuckat.core.errors import NetlistError, OptionError, join_names, unknown_name_error
from stuckat.core.files.atomic import digest, scratch_folder
from stuckat.core.workers.progress import print_status, progress
from stuckat.gates.hdl.built_in_synthesis import yosys_version
from stuckat.gates.hdl.mapping import clocking
from stuckat.gates.hdl.mapping.abc import optimise
from stuckat.gates.hdl.mapping.cells import LibraryCell
from stuckat.gates.hdl.mapping.circuit import Word
from stuckat.gates.hdl.mapping.elaborate import FLAT_RTLIL, RTLIL, Elaborated, elaborate
from stuckat.gates.hdl.mapping.flatten import FlatDesign
from stuckat.gates.hdl.mapping.hazards import check_latch_loops
from stuckat.gates.hdl.mapping.liberty import read_liberty
from stuckat.gates.hdl.mapping.lowering import LoweredDesign
from stuckat.gates.hdl.mapping.numbering import build_netlist
from stuckat.gates.hdl.mapping.primitives import read_primitives
from stuckat.gates.hdl.mapping.rtlil import RtlilDesign
from stuckat.gates.hdl.mapping.unknowns import CircuitWithX
from stuckat.gates.hdl.resets.detection import (
    ResetFinder,
    ResetFinding,
    announce_resets,
    reset_levels,
)
from stuckat.gates.hdl.source.files import Sources, read_source, unescaped
from stuckat.gates.hdl.source.macros import expand_macros
from stuckat.gates.hdl.source.staging import Staged, stage
from stuckat.gates.hdl.source.text import NAME
from stuckat.gates.netlist.constant_propagation import ConstantPropagator
from stuckat.gates.netlist.graph import Netlist, check_size
from stuckat.gates.netlist.ordering import LoopError

_MIN_SHARE_KEPT = 0.6  # a low estimate of the share of gates that are left after ABC
_MAX_LISTED = 5  # how many nets or lines a note names


@dataclass(frozen=True, slots=True, kw_only=True)
class MappedDesign:
    """A user's design as gates, with all that is needed to check it against its RTL.

    Attributes:
        netlist: The gates. Only the resets have a `Port.role` so far, because the extractor applies
            the user's settings for the ports later.
        sources: The files and options that the user gave.
        top: The name of the top module.
        clocks: The ports that carry the clock. They are ports of the RTL, but not of the netlist.
        mapped_by: The name and version of the tool that mapped it.
        source_digest: A hash of everything that was read, apart from paths and line endings.
        falling_edge: Whether a cycle ends at the clock's falling edge, instead of its rising one.
        asynchronous: The inputs that set or reset flip-flops asynchronously, with their active
            levels.
        reset_findings: The resets, and the other ports that look like one.
        staged: Our copies of the sources, as they were mapped. They stay valid even if the user's
            files change afterwards.
        notes: Sentences that tell the user what was assumed.
        initialised: The names of the flip-flops that have an initial value.
        latch_blocks: The file:line, in `staged`, of each block with a latch that a flip-flop reads.
        with_x: The circuit from before each X (unknown value) of the RTL became 0.
        input_nodes: The nodes of `with_x` that are the netlist's input bits.
        port_bit_names: For each port, the names of its bits, such as `rows[2].valid`, lowest first.
    """

    netlist: Netlist
    sources: Sources
    top: str
    clocks: tuple[str, ...]
    mapped_by: str
    source_digest: str
    falling_edge: bool
    asynchronous: Mapping[str, int]
    reset_findings: Sequence[ResetFinding]
    staged: Staged
    notes: Sequence[str]
    initialised: frozenset[str]
    latch_blocks: frozenset[str]
    with_x: CircuitWithX
    input_nodes: Word
    port_bit_names: Mapping[str, Sequence[str]]

    @property
    def clock(self) -> str | None:
        """The first of `clocks`, or None if the design has no clock."""
        return self.clocks[0] if self.clocks else None


def _read_libraries(sources: Sources, staged: Staged) -> tuple[dict[str, LibraryCell], list[str]]:
    """Return the Liberty cells that the design mentions, and a digest of each Liberty file.

    A module of the design hides a cell with the same name. If two Liberty files define a cell, the
    earlier file wins.
    """
    cells: dict[str, LibraryCell] = {}
    digests: list[str] = []
    if sources.liberty:
        code = "\n".join(
            text for name, text in staged.texts.items() if name not in staged.cell_files
        )
        own_modules = re.findall(rf"\bmodule\s+({NAME})", code)
        wanted = set(map(unescaped, {*re.findall(NAME, code)} - {*own_modules}))
        for path in sources.liberty:
            text = read_source(path)
            cells = read_liberty(path, text, wanted) | cells
            digests.append(digest(text.encode(errors="surrogateescape")))
    return cells, digests


def _read_rtlil(path: Path) -> RtlilDesign:
    with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        return RtlilDesign(lines)


def _check_ports(flat: FlatDesign, top: str) -> None:
    """Refuse a top module that has an inout port, too many port bits, or no output."""
    for wire in flat.ports:
        if wire.direction == "inout":
            raise NetlistError(
                f"{flat.location('', wire.source)}: {wire.name!r} is an inout port; take the "
                "module inside it that has separate inputs and outputs"
            )
    inputs, outputs = (
        sum(len(wire.bits) for wire in flat.ports if wire.direction == direction)
        for direction in ("input", "output")
    )
    check_size(top, inputs=inputs - 1, outputs=outputs)  # one input may be the clock
    if not outputs:
        raise NetlistError(
            f"{flat.top_location}: {top} has no outputs, so no fault could show; if it is a test "
            "bench, name the design with --top"
        )


def _checked_order(flat: FlatDesign, lowered: LoweredDesign) -> tuple[list[int], CircuitWithX]:
    """Simplify the circuit, and refuse it if an output depends on what we cannot simulate.

    Returns:
        The nodes that the outputs depend on, in order, and a copy of the circuit from before it
        was simplified.
    """
    circuit = lowered.circuit
    clocking.connect_gated_clocks(lowered)
    try:
        order = circuit.in_order(lowered.outputs)
    except LoopError as loop:
        named = [node for node in loop.path if node in circuit.names] or loop.path
        names = list(dict.fromkeys(circuit.names.get(node, "a net") for node in named))
        on_loop = set(loop.path)
        for load in flat.loads:
            if any(lowered.nodes.get(lowered.source(bit)) in on_loop for bit in load.values):
                raise NetlistError(
                    f"{load.location}: {names[0]!r} depends on itself during an asynchronous set "
                    "or reset; give it a constant for each of them, or move it to another block"
                ) from None
        path = " -> ".join([*names[:40], names[0]])
        raise NetlistError(
            f"{circuit.location(named[0])}: combinational loop: {path}; break it with a flip-flop"
        ) from None
    with_x = CircuitWithX.of(lowered, order)
    circuit.simplify(order)
    lowered.outputs = [circuit.skip_wires(node) for node in lowered.outputs]
    order = circuit.in_order(lowered.outputs)
    for node in order:
        if node in lowered.refusals:
            raise NetlistError(lowered.refusals[node])
    return order, with_x


def _notes(
    flat: FlatDesign, elaborated: Elaborated, with_x: CircuitWithX, scratch: Path
) -> list[str]:
    """Write the notes that say what became of undeclared nets and of X values."""
    notes = []
    if nets := elaborated.declarations.implicit_nets:
        locations = ((name, flat.location("", position)) for position, name in nets.items())
        names = [f"{name} ({location.file.name}:{location.line})" for name, location in locations]
        notes.append(
            "a net that is not declared has one bit, which may hide a mistyped name: "
            + join_names(names, _MAX_LISTED)
        )
    if lines := with_x.lines_with_x(scratch):
        notes.append(
            "any X (a written one, an index out of range, a word never loaded) becomes 0, at "
            + join_names([f"{file.name}:{line}" for file, line in lines], _MAX_LISTED)
        )
    return notes


def _one_bit_input(name: str, inputs: Mapping[str, Word], purpose: str) -> int:
    """Return the node of the input that the user named as the "clock" or a "reset" (`purpose`)."""
    if name not in inputs:
        raise OptionError(f"{purpose}: {unknown_name_error('input port', name, inputs)}")
    if len(inputs[name]) != 1:
        raise OptionError(f"the {purpose} {name!r} has {len(inputs[name])} bits, and must have one")
    return inputs[name][0]


def _connect_clock(
    lowered: LoweredDesign, order: Sequence[int], inputs: Mapping[str, Word], named: Sequence[str]
) -> clocking.Clock:
    """Find and connect the clock, which must be the one that the user `named`, if any."""
    names = list(dict.fromkeys(map(unescaped, named)))
    for name in names:
        _one_bit_input(name, inputs, "clock")
    clock = clocking.connect_clock(lowered, order, inputs, names)
    if clock.ports and (clock.falling_edge or not names):
        edge = "falling" if clock.falling_edge else "rising"
        print_status(f"{lowered.circuit.unit}: the clock is {clock.ports[0]} ({edge} edge)")
    return clock


def _clock_notes(clock: clocking.Clock, outputs: Mapping[str, Word]) -> list[str]:
    """Write the note that says how the outputs that carry the clock are read, if there are any."""
    ports = [name for name, nodes in outputs.items() for _ in nodes]
    names = list(dict.fromkeys(ports[bit] for bit in clock.outputs))
    level = "high" if clock.falling_edge else "low"
    note = f"an output that the clock reaches is read once a cycle, while the clock is {level}"
    return [f"{note}: {join_names(names, _MAX_LISTED)}"] if names else []


def _port_nodes(
    flat: FlatDesign, lowered: LoweredDesign
) -> tuple[dict[str, Word], dict[str, Word]]:
    """Return the nodes of each input port and of each output port, by name."""
    output_nodes = iter(lowered.outputs)
    inputs, outputs = {}, {}
    for wire in flat.ports:
        if wire.direction == "input":
            inputs[wire.name] = [lowered.nodes[bit] for bit in wire.bits]
        else:
            outputs[wire.name] = [next(output_nodes) for _ in wire.bits]
    return inputs, outputs


def _map(sources: Sources, scratch: Path) -> MappedDesign:
    """Take the steps that the module's docstring lists, with the tools' files in `scratch`."""
    staged = expand_macros(stage(sources), scratch / "macros")
    library, library_digests = _read_libraries(sources, staged)
    elaborated = elaborate(staged, sources.top and unescaped(sources.top), library, scratch)
    staged, top = elaborated.staged, elaborated.top
    if not sources.top:
        print_status(f"the top module is {top}")
    primitives = read_primitives(staged.texts.values())
    flat = FlatDesign(_read_rtlil(scratch / RTLIL), elaborated, primitives | library)
    if (scratch / FLAT_RTLIL).exists():
        flat.take_initial_values(_read_rtlil(scratch / FLAT_RTLIL))
    _check_ports(flat, top)
    if any(re.search(r"(?<!#)#\s*\d", staged.texts[name]) for name in staged.files):
        print_status(f"{top}: delays are ignored")
    lowered = LoweredDesign(flat, top)
    circuit = lowered.circuit
    order, with_x = _checked_order(flat, lowered)

    inputs, _ = _port_nodes(flat, lowered)
    clock = _connect_clock(lowered, order, inputs, sources.clocks)
    order = circuit.in_order(lowered.outputs)
    with_x = with_x.with_clock(circuit, set(order))
    latch_blocks = clocking.sampled_latch_blocks(lowered, order)
    _, outputs = _port_nodes(flat, lowered)
    inputs = {name: nodes for name, nodes in inputs.items() if name not in clock.ports}
    if not inputs:
        raise NetlistError(f"{flat.top_location}: {top} needs an input besides its clock")
    for name in sources.reset_levels:
        _one_bit_input(name, inputs, "reset")
    propagator = ConstantPropagator(circuit.kinds, circuit.pins, order)
    asynchronous = clocking.asynchronous_ports(lowered, flat.loads, propagator, inputs)
    finder = ResetFinder(propagator, inputs, asynchronous, lowered.memory_bits)
    findings = finder.findings(None if sources.resets is None else sources.reset_levels)
    resets = reset_levels(findings)
    announce_resets(top, findings)
    if clock.ports and not findings and sources.resets is None:
        print_status(f"{top}: no reset was found; if there is one, name it with --reset")

    input_bits = sum(map(len, inputs.values()))
    check_size(top, gates=int((len(order) - input_bits) * _MIN_SHARE_KEPT), inputs=input_bits)
    optimise(circuit, lowered.outputs, scratch)
    netlist = build_netlist(circuit, top, inputs, outputs, resets)
    check_size(top, gates=netlist.gate_count)
    check_latch_loops(netlist)
    notes = _notes(flat, elaborated, with_x, scratch) + _clock_notes(clock, outputs)
    for note in notes:
        print_status(f"{top}: {note}")
    choices = json.dumps([top, " ".join(clock.ports) or None, sorted(resets.items())])
    return MappedDesign(
        netlist=netlist,
        sources=sources,
        top=top,
        clocks=clock.ports,
        mapped_by=f"Yosys {yosys_version()}",
        source_digest=digest(staged.digest, choices, *library_digests),
        falling_edge=clock.falling_edge,
        asynchronous=asynchronous,
        reset_findings=findings,
        staged=staged,
        notes=notes,
        initialised=frozenset(circuit.names[node] for node in lowered.initialised),
        latch_blocks=latch_blocks,
        with_x=with_x,
        input_nodes=[node for nodes in inputs.values() for node in nodes],
        port_bit_names={
            wire.name: [wire.bit_name(position) for position in range(len(wire.bits))]
            for wire in flat.ports
        },
    )


@contextmanager
def _garbage_collection_off() -> Iterator[None]:
    """Turn off the garbage collector, which would keep scanning a design's live objects.

    A large design makes millions of them, and they all stay alive, so the scans would be wasted.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def map_design(sources: Sources) -> MappedDesign:
    """Map a user's design to gates, flip-flops and latches.

    What is inferred or changed on the way, such as the clock and the resets, is reported on stderr.

    Args:
        sources: The design's files, with the options that say how to read them.

    Raises:
        NetlistError: The design has an error, is too large, or holds something that we cannot
            simulate.
        OptionError: An option does not fit the design, or one is needed, such as `--top`.
    """
    if not sources.files:
        raise OptionError("give at least one Verilog or SystemVerilog file")
    title = f"{sources.top or sources.files[-1].name}: mapping to gates"
    with scratch_folder() as scratch, progress(title), _garbage_collection_off():
        return _map(sources, scratch)
