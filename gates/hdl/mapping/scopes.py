"""What slang's output does not say about a module, recovered from the text that it read."""

import bisect
import re

from stuckat.gates.hdl.mapping.rtlil import FIRST_BIT, Cell, Module, Wire
from stuckat.gates.hdl.source.files import unescaped
from stuckat.gates.hdl.source.staging import Staged
from stuckat.gates.hdl.source.text import NAME, PARENTHESES

_DEFINITION = re.compile(r"(?<![\w$\\.])(module|endmodule)\b")
_X_LITERAL = r"(?i:'s?[bodh]?[\da-f_]*x)"

Definition = tuple[str, int]  # a file, and the line on which a module starts


def _position(source: str) -> tuple[str, int, int]:
    file, _, position = source.partition(":")
    line, _, column = position.partition("-")[0].partition(".")
    return file, int(line or 0), int(column or 0)


class Scopes:
    def __init__(self, staged: Staged) -> None:
        self._texts, self._cell_files = staged.texts, staged.cell_files
        self._is_cell: dict[str, bool] = {}
        self._assigned_x: dict[tuple[str, str], bool] = {}
        self._bounds: dict[str, list[tuple[int, bool]]] = {}

    def _definition(self, source: str) -> Definition | None:
        file, start, _ = _position(source)
        if file not in self._bounds:
            lines = enumerate(self._texts.get(file, "").split("\n"), 1)
            self._bounds[file] = sorted(
                (number + (word == "endmodule"), word == "module")
                for number, line in lines
                for word in _DEFINITION.findall(line)
            )
        bounds = self._bounds[file]
        at = bisect.bisect(bounds, (start, True)) - 1
        return (file, bounds[at][0]) if at >= 0 and bounds[at][1] else None

    def _split_at(self, module: Module) -> tuple[str, str]:
        """Give the text before the line on which a module is named, and the rest."""
        file, line, _ = _position(module.source)
        *before, rest = self._texts.get(file, "").split("\n", max(line - 1, 0))
        return "\n".join(before), rest

    def is_library_cell(self, module: Module) -> bool:
        """Whether it is in a cell-model file, or under `celldefine."""
        if module.source not in self._is_cell:
            marks = re.findall(r"`(endcelldefine|celldefine|resetall)\b", self._split_at(module)[0])
            in_library = _position(module.source)[0] in self._cell_files
            self._is_cell[module.source] = in_library or marks[-1:] == ["celldefine"]
        return self._is_cell[module.source]

    def ports(self, module: Module) -> list[Wire]:
        """List a module's ports in the order of its header."""
        ports = {wire.name: wire for wire in module.wires.values() if wire.direction}
        header = rf"\bmodule\s+(?:{NAME})\s*(?:#\s*{PARENTHESES}\s*)?({PARENTHESES})"
        listed = re.search(header, self._split_at(module)[1])
        names = list(map(unescaped, re.findall(NAME, listed[1]))) if listed else []
        if sorted(names) == sorted(ports):
            return [ports[name] for name in names]
        return sorted(ports.values(), key=lambda wire: _position(wire.source))

    def is_assigned_x(self, module: Module, wire: Wire) -> bool:
        """slang fills a variable that nothing assigns with X, just as `assign v = 'x` does."""
        key = module.source, wire.name.rpartition(".")[2]
        if key not in self._assigned_x:
            body = self._split_at(module)[1].partition("endmodule")[0]
            pattern = rf"(?<!\w){re.escape(key[1])}\s*(?:\[[^;=]*|\.[^;=]*)?=[^;]*{_X_LITERAL}"
            self._assigned_x[key] = bool(re.search(pattern, body))
        return self._assigned_x[key]

    def of_cells(self, module: Module) -> dict[Cell, str]:
        """Give the path within `module` of each cell that belongs to a dissolved instance.

        slang dissolves those with an inout port or a bare interface. Their wires keep the path,
        but their cells keep only a line of the module's definition.
        """
        nested = [wire for wire in module.wires.values() if wire.name and wire.scope]
        if not nested:
            return {}
        own = self._definition(module.source)
        paths: dict[Definition, list[tuple[str, ...]]] = {}
        path_of: dict[int, tuple[Definition, str]] = {}  # by bit
        for wire in sorted(nested, key=lambda wire: len(wire.scope)):
            if (home := self._definition(wire.source)) and home != own:
                known = paths.setdefault(home, [])
                path = next((p for p in known if wire.scope[: len(p)] == p), wire.scope)
                known += [] if path in known else [path]
                path_of |= dict.fromkeys(wire.bits, (home, ".".join(path)))
        if not paths:
            return {}

        # With several instances of one module, temporaries lead from its wires to its cells.
        named = {bit for wire in module.wires.values() if wire.name for bit in wire.bits}
        touching: dict[int, list[Cell]] = {}
        for cell in module.cells:
            for bit in {bit for bits in cell.ports.values() for bit in bits if bit >= FIRST_BIT}:
                touching.setdefault(bit, []).append(cell)
        homes = {cell: self._definition(cell.source) for cell in module.cells}
        found = {
            c: ".".join(paths[h][0]) for c, h in homes.items() if h and len(paths.get(h, ())) == 1
        }
        waiting = [(bit, *place) for bit, place in path_of.items() if len(paths[place[0]]) > 1]
        for bit, home, name in waiting:
            for cell in touching.pop(bit, ()):
                is_copy = not cell.source and bit not in named
                if cell not in found and (homes[cell] == home or is_copy or self._fills(cell, bit)):
                    found[cell] = name
                    bits = (bit for each in cell.ports.values() for bit in each)
                    waiting += [(bit, home, name) for bit in bits if bit not in named]
        return found

    @staticmethod
    def _fills(cell: Cell, bit: int) -> bool:
        return not cell.source and bit in cell.ports.get("Y", ())
