"""Facts about a module that Yosys's output leaves out, recovered from the module's source.

`flatten.py` asks for four facts:

1. the order of the top module's ports
2. whether a module is a library cell
3. whether the RTL really assigns X to a variable
4. which instance a cell came from, if slang (the compiler within Yosys) has inlined that instance

Modules are matched to their source by file and line. The files are the *staged* ones: the copies of
the user's files that Yosys has read.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Iterator

from pyslang import SourceLocation
from pyslang.syntax import SyntaxKind

from stuckat.core.files.atomic import scratch_folder
from stuckat.gates.hdl.mapping.elaborate import file_arguments
from stuckat.gates.hdl.mapping.rtlil import FIRST_BIT, Cell, Module, Wire
from stuckat.gates.hdl.source.slang import Node, ParsedDesign, without_commas
from stuckat.gates.hdl.source.staging import Staged

_CELL_DIRECTIVE = re.compile(r"`(endcelldefine|celldefine|resetall)\b")
_ASSIGNMENTS = (SyntaxKind.AssignmentExpression, SyntaxKind.NonblockingAssignmentExpression)

_Line = tuple[str, int]  # a staged file and a line in it


def _position(source: str) -> tuple[str, int, int]:
    """Split Yosys's `file:line.column-...` into its file, line and column, with 0 if absent."""
    file, _, position = source.partition(":")
    line, _, column = position.partition("-")[0].partition(".")
    return file, int(line or 0), int(column or 0)


def _line_of(source: str) -> _Line:
    return _position(source)[:2]


def _header_names(module: Node) -> list[str]:
    """Return the names in a header such as `module m (y, a, b);`, or none for another style."""
    port_list = module.header.ports
    if port_list is None or port_list.kind != SyntaxKind.NonAnsiPortList:
        return []
    return [
        port.expr.name.valueText
        for port in without_commas(port_list.ports)
        if port.kind == SyntaxKind.ImplicitNonAnsiPort
        and port.expr.kind == SyntaxKind.PortReference
    ]


def _names_written(target: Node) -> Iterator[str]:
    """Yield the variables and members that the left side of an assignment names."""
    if target.kind in (SyntaxKind.IdentifierName, SyntaxKind.IdentifierSelectName):
        yield target.identifier.valueText
    elif target.kind == SyntaxKind.ScopedName:
        yield from _names_written(target.left)
        yield from _names_written(target.right)
    elif target.kind == SyntaxKind.ConcatenationExpression:
        for part in without_commas(target.expressions):
            yield from _names_written(part)


class _ModuleIndex:
    """What the syntax of the staged sources says about each module.

    Attributes:
        boundaries: For each file, the lines on which a module starts (with True) and the lines
            just after one ends (with False), in order.
        header_names: The port names in each module's header, by the line that names the module.
        assigned_x: The variables to which each module assigns a value with an X in it, also by the
            line that names the module.
    """

    def __init__(self, staged: Staged) -> None:
        self.boundaries: dict[str, list[tuple[int, bool]]] = defaultdict(list)
        self.header_names: dict[_Line, list[str]] = {}
        self.assigned_x: dict[_Line, set[str]] = defaultdict(set)
        with scratch_folder() as folder:
            staged.write(folder)
            parsed = ParsedDesign(folder, file_arguments(staged))

        def line_of(location: SourceLocation) -> _Line:
            return parsed.file(location), parsed.manager.getLineNumber(location)

        def add_module(module: Node) -> None:
            self.header_names.setdefault(
                line_of(module.header.name.location), _header_names(module)
            )
            file, line = line_of(module.header.moduleKeyword.location)
            self.boundaries[file].append((line, True))
            file, line = line_of(module.endmodule.location)
            self.boundaries[file].append((line + 1, False))

        def add_literal(literal: Node) -> None:
            if "x" not in literal.getLastToken().rawText.lower():
                return
            targets: list[str] = []
            node = literal
            while node is not None:
                if node.kind in _ASSIGNMENTS:
                    targets += _names_written(node.left)
                elif node.kind == SyntaxKind.Declarator:
                    targets.append(node.name.valueText)
                elif node.kind in (SyntaxKind.ModuleDeclaration, SyntaxKind.InterfaceDeclaration):
                    self.assigned_x[line_of(node.header.name.location)].update(targets)
                node = node.parent

        parsed.visit_syntax(
            {
                SyntaxKind.ModuleDeclaration: add_module,
                SyntaxKind.IntegerVectorExpression: add_literal,
                SyntaxKind.UnbasedUnsizedLiteralExpression: add_literal,
            }
        )
        for boundaries in self.boundaries.values():
            boundaries.sort()

    def enclosing_module(self, source: str) -> _Line | None:
        """Return the first line of the module that holds one of Yosys's source positions."""
        file, line = _line_of(source)
        boundaries = self.boundaries[file]
        index = bisect.bisect(boundaries, (line, True)) - 1
        if index < 0:
            return None
        start, is_in_module = boundaries[index]
        return (file, start) if is_in_module else None


class Scopes:
    """Answers questions about the modules that Yosys made from the `staged` sources."""

    def __init__(self, staged: Staged) -> None:
        self._staged = staged
        self._index = _ModuleIndex(staged)
        self._is_cell: dict[str, bool] = {}  # by the module's source position

    def is_library_cell(self, module: Module) -> bool:
        """Tell whether a module is in a file of cell models, or is under `celldefine."""
        if module.source not in self._is_cell:
            file, line = _line_of(module.source)
            lines_above = self._staged.texts.get(file, "").split("\n", max(line - 1, 0))[:-1]
            directives = _CELL_DIRECTIVE.findall("\n".join(lines_above))
            is_marked = directives[-1:] == ["celldefine"]
            self._is_cell[module.source] = is_marked or file in self._staged.cell_files
        return self._is_cell[module.source]

    def ports(self, module: Module) -> list[Wire]:
        """List a module's ports in the order of its header."""
        ports = {wire.name: wire for wire in module.wires.values() if wire.direction}
        names = self._index.header_names.get(_line_of(module.source), [])
        if sorted(names) == sorted(ports):
            return [ports[name] for name in names]
        return sorted(ports.values(), key=lambda wire: _position(wire.source))

    def is_assigned_x(self, module: Module, wire: Wire) -> bool:
        """Tell whether the source of `module` assigns an X to `wire`.

        slang fills a variable that nothing assigns with X, so in its output such a variable looks
        just like one with `assign v = 'x`.
        """
        return wire.name.rpartition(".")[2] in self._index.assigned_x[_line_of(module.source)]

    def of_cells(self, module: Module) -> dict[Cell, str]:
        """Return the instance path, within `module`, of each cell from an inlined instance.

        slang inlines an instance that has an inout port, or an interface port without a modport.
        The instance's wires keep its path, but each of its cells keeps only a source line, which is
        in the definition of the inlined module.
        """
        nested_wires = [wire for wire in module.wires.values() if wire.name and wire.scope]
        if not nested_wires:
            return {}
        outer_definition = self._index.enclosing_module(module.source)
        instances: dict[_Line, list[tuple[str, ...]]] = {}  # the paths of each inlined definition
        instance_of_bit: dict[int, tuple[_Line, str]] = {}  # a definition and a path
        for wire in sorted(nested_wires, key=lambda wire: len(wire.scope)):
            definition = self._index.enclosing_module(wire.source)
            if definition and definition != outer_definition:
                paths = instances.setdefault(definition, [])
                # A wire in a block within an instance has a scope that starts with the instance's.
                enclosing = (path for path in paths if wire.scope[: len(path)] == path)
                path = next(enclosing, wire.scope)
                if path not in paths:
                    paths.append(path)
                instance_of_bit |= dict.fromkeys(wire.bits, (definition, ".".join(path)))
        if not instances:
            return {}

        # If a definition has only one instance, a cell's line is enough to tell its path.
        definition_of = {cell: self._index.enclosing_module(cell.source) for cell in module.cells}
        path_of_cell = {
            cell: ".".join(instances[definition][0])
            for cell, definition in definition_of.items()
            if definition and len(instances.get(definition, ())) == 1
        }

        # If a definition has several instances, we follow unnamed bits from each instance's wires
        # to its cells.
        named_bits = {bit for wire in module.wires.values() if wire.name for bit in wire.bits}
        cells_on_bit: dict[int, list[Cell]] = {}
        for cell in module.cells:
            for bit in {bit for bits in cell.ports.values() for bit in bits if bit >= FIRST_BIT}:
                cells_on_bit.setdefault(bit, []).append(cell)
        queue = [
            (bit, definition, instance)
            for bit, (definition, instance) in instance_of_bit.items()
            if len(instances[definition]) > 1
        ]
        for bit, definition, instance in queue:  # The queue grows while we go through it.
            for cell in cells_on_bit.pop(bit, ()):
                # A cell with no source position is a copy that slang added. It belongs to the
                # instance if the bit is unnamed, or if the cell drives the bit.
                is_added_copy = not cell.source and (
                    bit not in named_bits or bit in cell.ports.get("Y", ())
                )
                if cell not in path_of_cell and (
                    definition_of[cell] == definition or is_added_copy
                ):
                    path_of_cell[cell] = instance
                    pins = (pin for bits in cell.ports.values() for pin in bits)
                    queue += [(pin, definition, instance) for pin in pins if pin not in named_bits]
        return path_of_cell
