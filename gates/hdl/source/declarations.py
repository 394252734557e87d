"""Collecting facts about a design's variables and nets that Yosys's output leaves out.

`mapping/elaborate.py` calls `read_declarations` on the design as pyslang, a SystemVerilog compiler,
has elaborated it. The facts have three uses when the design is mapped to gates:

1. to name the bits of arrays and structs
2. to refuse variables whose values depend on a wait, such as a second `@(posedge clk)` in a block
3. to point out nets that were never declared
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from pyslang import ast

from stuckat.gates.hdl.source.bit_names import Shape, shape_of
from stuckat.gates.hdl.source.slang import Node, ParsedDesign
from stuckat.gates.hdl.source.text import decode_names
from stuckat.gates.hdl.source.waits import Refusal, variables_that_wait


@dataclass(frozen=True, slots=True, kw_only=True)
class Declarations:
    """Facts about variables and nets. A position is file:line.column in our copy of a source.

    Attributes:
        shapes: The layout of each array or struct that is not a plain vector, by its path below
            the top module.
        refusals: Why a variable cannot be mapped to gates, by the position of its declaration.
        implicit_nets: The name of each net that is used but not declared, by its position.
    """

    shapes: dict[str, Shape] = field(default_factory=dict)
    refusals: dict[str, Refusal] = field(default_factory=dict)
    implicit_nets: dict[str, str] = field(default_factory=dict)


def read_declarations(parsed: ParsedDesign, top: str, cell_files: Collection[str]) -> Declarations:
    """Collect the declarations of everything that the top module instantiates.

    Args:
        parsed: The design.
        top: The name of the top module, which is left out of paths.
        cell_files: The names of our copies of the files that hold library cells. Each cell is
            visited only once, and its implicit nets are not reported.
    """
    declarations = Declarations()

    def variable(symbol: Node) -> None:
        declared = symbol.type.canonicalType
        if declared.isStruct or (declared.isArray and not declared.isSimpleBitVector):
            path = decode_names(symbol.hierarchicalPath).removeprefix(f"{top}.")
            declarations.shapes[path] = shape_of(declared)

    def net(symbol: Node) -> None:
        if not symbol.isImplicit:
            variable(symbol)
        elif parsed.file(symbol.location) not in cell_files:
            declarations.implicit_nets[parsed.position(symbol.location)] = decode_names(symbol.name)

    def procedure(block: Node) -> None:
        declarations.refusals.update(variables_that_wait(parsed, block))

    parsed.visit_design(
        {
            ast.SymbolKind.Variable: variable,
            ast.SymbolKind.Net: net,
            ast.SymbolKind.ProceduralBlock: procedure,
        },
        once_in=cell_files,
    )
    return declarations
