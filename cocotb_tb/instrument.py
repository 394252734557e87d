"""Adding switches to a netlist's Verilog, so that faults can be turned on while it runs.

A *site* is a net, or a gate's input pin, at which a fault can sit. A *switch* is a piece of Verilog
that is put around a site's value, and either passes that value on or replaces it. pyverilog finds
the sites in the text of the wires, so their names are worked out apart from the fault list's.

We cannot use cocotb's `Force` for this: on a default Verilator build, it silently does nothing.
"""

import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pyverilog
from ply import yacc
from pyverilog.ast_code_generator.codegen import ASTCodeGenerator
from pyverilog.vparser import ast
from pyverilog.vparser.lexer import VerilogLexer
from pyverilog.vparser.parser import VerilogParser

from stuckat.core.files.cache import cached_folder
from stuckat.gates.netlist.verilog import NET, Wires

# Takes a site's name and its value, and returns the value with the site's switch around it. The
# value that it takes is a name, or an expression in parentheses.
Switch = Callable[[str, str], str]


class _ExpressionParser(VerilogParser):  # type: ignore[misc]
    """pyverilog's parser, for single expressions, with its tables kept in the file `tables`.

    pyverilog's own constructor works out the tables in every process, which takes a second.
    """

    def __init__(self, tables: Path) -> None:
        self.lexer = VerilogLexer(error_func=self._lexer_error_func)
        self.lexer.build()
        self.tokens = self.lexer.tokens
        quiet = {"debug": False, "errorlog": yacc.NullLogger()}
        self.parser = yacc.yacc(module=self, start="expression", picklefile=str(tables), **quiet)


def _parser() -> _ExpressionParser:
    def fill(folder: Path) -> None:
        _ExpressionParser(folder / "tables")

    folder = cached_folder(f"grammar-{pyverilog.__version__}-{yacc.__version__}", fill)
    return _ExpressionParser(folder / "tables")


def _replace_nets(expression: Any, replace: Callable[[str], str]) -> Any:
    """Call `replace` on the name of each net that an expression reads, from left to right."""
    if isinstance(expression, ast.Identifier) and NET.fullmatch(expression.name):
        return ast.Identifier(replace(expression.name))
    if isinstance(expression, ast.Operator):
        if not isinstance(expression, ast.UnaryOperator):
            expression.left = _replace_nets(expression.left, replace)
        expression.right = _replace_nets(expression.right, replace)
    return expression


def instrument(wires: Wires, sites: Collection[str], switch: Switch) -> Wires:
    """Return a netlist's wires with a switch at each of `sites`.

    Args:
        wires: What `to_wires` wrote.
        sites: Names of sites. A wire's name stands for its value, and `n7p0` for pin 0 of gate 7.
        switch: Writes the switches.
    """
    parser, generator, wanted = _parser(), ASTCodeGenerator(), set(sites)

    def with_pins_switched(wire: str) -> str:
        pins = (f"{wire}p{pin}" for pin in itertools.count())

        def read(net: str) -> str:
            return f"({switch(pin, net)})" if (pin := next(pins)) in wanted else net

        text: str = generator.visit(_replace_nets(parser.parse(wires[wire]), read))
        return text

    gates = {site.partition("p")[0] for site in wanted if site not in wires}
    switched = wires | {gate: with_pins_switched(gate) for gate in gates}
    return switched | {
        site: switch(site, f"({switched[site]})") for site in wanted if site in wires
    }
