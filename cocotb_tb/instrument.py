"""Making every fault site of a structural netlist selectable at run time, with pyverilog.

Each site's value `x` becomes `fault_site_i == K ? fault_value_i : x`. The sites are found from
the Verilog alone, so they also check the fast engine's fault list. cocotb's `Force` is no
alternative: on a default Verilator build it does nothing, silently.
"""

import itertools
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any

from pyverilog.ast_code_generator.codegen import ASTCodeGenerator
from pyverilog.vparser import ast
from pyverilog.vparser.parser import VerilogParser

from stuckat.gates.verilog import INPUTS, OUTPUTS

SITE_PORT = "fault_site_i"  # 0 selects no fault
VALUE_PORT = "fault_value_i"
_SITE_BITS = 32


def _replace_nets(expression: Any, replace: Callable[[Any], Any]) -> Any:
    """Call `replace` on each net that an expression reads, from left to right."""
    if isinstance(expression, ast.Identifier):
        return expression if expression.name == INPUTS else replace(expression)
    if isinstance(expression, ast.Operator):
        if not isinstance(expression, ast.UnaryOperator):
            expression.left = _replace_nets(expression.left, replace)
        expression.right = _replace_nets(expression.right, replace)
    return expression


def instrument(verilog: str) -> tuple[str, dict[str, int]]:
    """Give the instrumented text of `to_verilog`'s module, and each site's number by its name."""
    with tempfile.TemporaryDirectory() as tables:  # its `parse()` function would want iverilog
        tree = VerilogParser(outputdir=tables, debug=False).parse(verilog)
    (module,) = tree.description.definitions
    wires = {
        item.left.var.name: item.right
        for item in module.items
        if isinstance(item, ast.Assign) and item.left.var.name != OUTPUTS
    }
    reads: Counter[str] = Counter()
    sites: dict[str, int] = {}

    def count(net: Any) -> Any:
        reads[net.name] += 1
        return net

    def selectable(site: str, value: Any) -> Any:
        sites[site] = len(sites) + 1
        chosen = ast.Eq(ast.Identifier(SITE_PORT), ast.IntConst(f"{_SITE_BITS}'d{sites[site]}"))
        return ast.Cond(chosen, ast.Identifier(VALUE_PORT), value)

    def rewrite(wire: str, expression: Any) -> Any:
        is_output = wire.startswith("o")
        pins = itertools.count()

        def branch(net: Any) -> Any:
            site = wire if is_output else f"{wire}p{next(pins)}"
            return selectable(site, net) if reads[net.name] > 1 else net

        expression = _replace_nets(expression, branch)
        return expression if is_output else selectable(wire, expression)

    for driver in wires.values():
        _replace_nets(driver.var, count)
    for wire, driver in wires.items():
        driver.var = rewrite(wire, driver.var)
    width = ast.Width(ast.IntConst(str(_SITE_BITS - 1)), ast.IntConst("0"))
    added = (ast.Ioport(ast.Input(SITE_PORT, width=width)), ast.Ioport(ast.Input(VALUE_PORT)))
    module.portlist.ports = (*module.portlist.ports, *added)
    return ASTCodeGenerator().visit(tree), sites
