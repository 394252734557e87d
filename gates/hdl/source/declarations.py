"""What the elaborated design says about its variables and nets, and Yosys's output leaves out."""

from collections.abc import Collection
from dataclasses import dataclass, field

from pyslang import ast

from stuckat.gates.hdl.source.bit_names import Shape, shape_of
from stuckat.gates.hdl.source.slang import Node, Parsed
from stuckat.gates.hdl.source.text import decode_names
from stuckat.gates.hdl.source.waits import Refusal, variables_that_wait


@dataclass(frozen=True, slots=True, kw_only=True)
class Declarations:
    """A position is file:line.column in the staged sources."""

    shapes: dict[str, Shape] = field(default_factory=dict)  # by path, unless it is a plain vector
    refusals: dict[str, Refusal] = field(default_factory=dict)  # by position
    implicit_nets: dict[str, str] = field(default_factory=dict)  # each one's name, by position


def read_declarations(parsed: Parsed, top: str, cell_files: Collection[str]) -> Declarations:
    """Walk the design under `top`. The library cells in `cell_files` are looked at only once."""
    found = Declarations()

    def variable(symbol: Node) -> None:
        declared = symbol.type.canonicalType
        if declared.isStruct or (declared.isArray and not declared.isSimpleBitVector):
            path = decode_names(symbol.hierarchicalPath).removeprefix(f"{top}.")
            found.shapes[path] = shape_of(declared)

    def net(symbol: Node) -> None:
        if not symbol.isImplicit:
            variable(symbol)
        elif parsed.file(symbol.location) not in cell_files:
            found.implicit_nets[parsed.position(symbol.location)] = decode_names(symbol.name)

    parsed.visit_design(
        {
            ast.SymbolKind.Variable: variable,
            ast.SymbolKind.Net: net,
            ast.SymbolKind.ProceduralBlock: lambda block: found.refusals.update(
                variables_that_wait(parsed, block)
            ),
        },
        once_in=cell_files,
    )
    return found
