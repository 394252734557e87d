"""Rewriting what synthesis and layout tools put in a netlist, and Yosys or Verilator cannot read.

Three things are changed, in the copy of the source that both tools get:

1. Connections to power pins are removed, unless the cell's model has the pin. A module's own
   `inout` power ports become inputs, since Yosys would inline a module with an `inout` port.
2. Instances that are connected to nothing else, such as tap, fill and decap cells, are removed if
   no Verilog defines them. A library's files often leave such cells out.
3. A port that is written as a concatenation, `.p({a, b})`, becomes an ordinary port.
"""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from pyslang import SourceRange
from pyslang.syntax import SyntaxKind

from stuckat.gates.hdl.source.slang import SKIP, Edit, Node, ParsedDesign, spelling, without_commas
from stuckat.gates.hdl.source.staging import Staged
from stuckat.gates.hdl.source.supplies import POWER_PIN

# Parsing a large netlist takes a while, so it is done only if this finds something to change.
_MAY_NEED_EDITS = re.compile(
    rf"\(\s*\)\s*;|\.\s*(?:{POWER_PIN.pattern})\s*\(|\binout\b|\.\s*\\?\w+\s*\(\s*\{{", re.I
)


def _port_names(module: Node) -> set[str]:
    """Return the names in a module's header. A few that are not ports may be among them."""
    return set(re.findall(r"[\w$]+", str(module.header.ports or "")))


def _physical_edits(
    parsed: ParsedDesign, statement: Node, pins: Collection[str], *, is_defined: bool
) -> Iterator[Edit]:
    """Remove the power connections of a statement's instances, or the whole statement.

    `pins` are those of the instantiated cell, and `is_defined` says that Verilog defines it.
    """
    edits, has_signals = [], False
    for instance in without_commas(statement.instances):
        connections = without_commas(instance.connections)
        names = [
            connection.name.valueText if connection.kind == SyntaxKind.NamedPortConnection else ""
            for connection in connections
        ]
        has_signals |= not all(POWER_PIN.fullmatch(name) for name in names)
        kept = [
            parsed.text(connection.sourceRange)
            for connection, name in zip(connections, names, strict=True)
            if name in pins or not POWER_PIN.fullmatch(name)
        ]
        if len(kept) < len(connections):
            span = SourceRange(instance.openParen.range.end, instance.closeParen.location)
            edits += parsed.replacement(span, ", ".join(kept))
    if has_signals or is_defined:
        yield from edits
    else:
        yield from parsed.replacement(statement.sourceRange, ";")


def _power_port_edits(parsed: ParsedDesign, module: Node) -> Iterator[Edit]:
    """Turn a module's `inout` power ports into inputs."""
    groups: list[tuple[Node, list[Node]]] = []
    ports = module.header.ports
    if ports is not None and ports.kind == SyntaxKind.AnsiPortList:
        for port in without_commas(ports.ports):
            if port.kind != SyntaxKind.ImplicitAnsiPort:
                return
            if spelling(port.header) or not groups:  # A bare name continues a declaration.
                groups.append((port.header, []))
            groups[-1][1].append(port.declarator)
    else:
        declarations = (item for item in module.members if item.kind == SyntaxKind.PortDeclaration)
        groups = [(item.header, without_commas(item.declarators)) for item in declarations]
    for header, pins in groups:
        is_inout = spelling(header) in ("inout", "inoutwire")
        if is_inout and all(POWER_PIN.fullmatch(spelling(pin)) for pin in pins):
            yield from parsed.replacement(header.direction.range, "input")


def _declared_again(module: Node) -> set[str]:
    """Name the nets and variables that a module declares, other than by a port's declaration."""
    kinds = (SyntaxKind.NetDeclaration, SyntaxKind.DataDeclaration)
    declarations = (item for item in module.members if item.kind in kinds)
    return {net.name.valueText for item in declarations for net in without_commas(item.declarators)}


def _concatenated_port_edits(parsed: ParsedDesign, module: Node) -> Iterator[Edit]:
    """Turn each `.p({a, b})` of a header into a port `p`, and `a` and `b` into nets."""
    ports = module.header.ports
    if ports is None or ports.kind != SyntaxKind.NonAnsiPortList:
        return
    joined = [
        port
        for port in without_commas(ports.ports)
        if port.kind == SyntaxKind.ExplicitNonAnsiPort
        and port.expr is not None
        and port.expr.kind == SyntaxKind.PortConcatenation
    ]
    if not joined:
        return
    parts = [
        [part.name.valueText for part in without_commas(port.expr.references)] for port in joined
    ]
    internal, declared = {name for names in parts for name in names}, _declared_again(module)
    direction_of: dict[str, str] = {}
    for item in (item for item in module.members if item.kind == SyntaxKind.PortDeclaration):
        nets = without_commas(item.declarators)
        if not any(net.name.valueText in internal for net in nets):
            continue
        header = parsed.text(item.header.sourceRange)
        direction = item.header.direction.rawText
        kind = header.removeprefix(direction)
        kind = kind if re.match(r"\s*(?:wire|reg|logic)\b", kind) else f"wire {kind}"
        text = ""
        for net in nets:
            name = net.name.valueText
            direction_of[name] = direction
            if name not in internal or name not in declared:
                text += f"{kind if name in internal else header} {parsed.text(net.sourceRange)}; "
        yield from parsed.replacement(item.sourceRange, text)
    additions = ""
    for port, names in zip(joined, parts, strict=True):
        name, bits = parsed.text(port.name.range), parsed.text(port.expr.sourceRange)
        directions = {direction_of.get(part) for part in names}
        direction = directions.pop() if len(directions) == 1 else "inout"
        link = f"{bits} = {name}" if direction == "input" else f"{name} = {bits}"
        additions += f"{direction} [$bits({bits}) - 1:0] {name}; assign {link}; "
        yield from parsed.replacement(port.sourceRange, name)
    yield from parsed.replacement(module.endmodule.range, f"{additions}endmodule")


def in_plain_form(
    staged: Staged,
    arguments: Sequence[str],
    liberty_pins: Mapping[str, Collection[str]],
    folder: Path,
) -> Staged:
    """Return the sources with the changes that the module's docstring lists.

    Args:
        staged: The sources, with their macros expanded.
        arguments: slang's arguments that name their files.
        liberty_pins: The pins of each Liberty cell that the design mentions.
        folder: A scratch folder that does not exist yet.
    """
    code = (text for name, text in staged.texts.items() if name not in staged.data)
    if not any(map(_MAY_NEED_EDITS.search, code)):
        return staged
    folder.mkdir()
    staged.write(folder)
    parsed = ParsedDesign(folder, arguments)
    modules: dict[str, Node] = {}
    statements: list[Node] = []

    def add_module(module: Node) -> object:
        modules.setdefault(module.header.name.valueText, module)
        return SKIP if parsed.file(module.header.name.location) in staged.cell_files else None

    kinds = (
        SyntaxKind.ModuleDeclaration,
        SyntaxKind.InterfaceDeclaration,
        SyntaxKind.ProgramDeclaration,
    )
    parsed.visit_syntax(
        dict.fromkeys(kinds, add_module) | {SyntaxKind.HierarchyInstantiation: statements.append}
    )
    edits: list[Edit] = []
    has_library = bool(liberty_pins or staged.cell_files)
    for module in modules.values():
        edits += _concatenated_port_edits(parsed, module)
        edits += _power_port_edits(parsed, module) if has_library else ()
    pins = dict(liberty_pins) | {name: _port_names(module) for name, module in modules.items()}
    for statement in statements if has_library else ():
        cell = statement.type.valueText
        if not statement.semi.isMissing:
            edits += _physical_edits(
                parsed, statement, pins.get(cell, ()), is_defined=cell in modules
            )
    parsed.apply(edits)
    edited = {edit.file for edit in edits}
    texts = {name: (folder / name).read_text(encoding="ascii") for name in edited}
    return dataclasses.replace(staged, texts={**staged.texts, **texts})
