"""Making fault sites of a structural netlist selectable at run time, with pyverilog.

Sites get slots, and slot `s` is lane `s % lanes` of group `s // lanes + 1`. While GROUP_PORT names
a group, each of its sites is stuck, in its own lane, at that bit of VALUE_PORT. With one lane, a
site's value `x` becomes simply `fault_group_i == s + 1 ? fault_value_i : x`.

cocotb's `Force` is no alternative: on a default Verilator build it does nothing, silently.
"""

import itertools
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from pyverilog.ast_code_generator.codegen import ASTCodeGenerator
from pyverilog.vparser import ast
from pyverilog.vparser.parser import VerilogParser

GROUP_PORT = "fault_group_i"  # 0 selects no fault
VALUE_PORT = "fault_value_i"

_NET = re.compile(r"\bn\d+\b")
_WIRE = re.compile(r"^(  wire (?:\S+ )?(\w+) = )(.*);$", re.MULTILINE)


def list_sites(verilog: str) -> list[str]:
    """Find every stem and branch from the text alone, as a check on the fast engine's list."""
    wires = {match[2]: _NET.findall(match[3]) for match in _WIRE.finditer(verilog)}
    reads = Counter(itertools.chain.from_iterable(wires.values()))
    sites = []
    for wire, nets in wires.items():
        if _NET.fullmatch(wire):
            sites += [wire, *(f"{wire}p{pin}" for pin, net in enumerate(nets) if reads[net] > 1)]
        elif reads[nets[0]] > 1:  # the branch into an output or a flip-flop is a wire of its own
            sites.append(wire)
    return sites


def _replace_nets(expression: Any, replace: Callable[[Any], Any]) -> Any:
    """Call `replace` on each net that an expression reads, from left to right."""
    if isinstance(expression, ast.Identifier) and _NET.fullmatch(expression.name):
        return replace(expression)
    if isinstance(expression, ast.Operator):
        if not isinstance(expression, ast.UnaryOperator):
            expression.left = _replace_nets(expression.left, replace)
        expression.right = _replace_nets(expression.right, replace)
    return expression


def _selectable(value: Any, slot: int, lanes: int) -> Any:
    group, lane = divmod(slot, lanes)
    chosen = ast.Eq(ast.Identifier(GROUP_PORT), ast.IntConst(f"32'd{group + 1}"))
    if lanes == 1:
        return ast.Cond(chosen, ast.Identifier(VALUE_PORT), value)
    mask = ast.Cond(chosen, ast.IntConst(f"{lanes}'d{1 << lane}"), ast.IntConst(f"{lanes}'d0"))
    return ast.Or(ast.And(value, ast.Unot(mask)), ast.And(ast.Identifier(VALUE_PORT), mask))


def instrument(verilog: str, slots: Sequence[str], lanes: int) -> str:
    """Rewrite `to_verilog`'s module so that the site `slots[s]` can be stuck through slot `s`."""
    slots_of = defaultdict(list)
    for slot, site in enumerate(slots):
        slots_of[site].append(slot)

    def wrap(site: str, value: Any) -> Any:
        for slot in slots_of.get(site, ()):
            value = _selectable(value, slot, lanes)
        return value

    def rewrite(wire: str, expression: Any) -> Any:
        pins = itertools.count()
        return wrap(wire, _replace_nets(expression, lambda net: wrap(f"{wire}p{next(pins)}", net)))

    # The parser is slow, so it reads only the wires that change.
    touched = {*slots, *(site.partition("p")[0] for site in slots)}
    lines = [f"assign {m[2]} = {m[3]};" for m in _WIRE.finditer(verilog) if m[2] in touched]
    with tempfile.TemporaryDirectory() as tables:  # its `parse()` function would want iverilog
        parser = VerilogParser(outputdir=tables, debug=False)
        tree = parser.parse("\n".join(["module touched;", *lines, "endmodule"]))
    generator = ASTCodeGenerator()
    rewritten = {
        item.left.var.name: generator.visit(rewrite(item.left.var.name, item.right.var))
        for item in tree.description.definitions[0].items
    }
    body = _WIRE.sub(lambda m: f"{m[1]}{rewritten.get(m[2], m[3])};", verilog)
    ports = f"(\n  input [31:0] {GROUP_PORT}, input [{lanes - 1}:0] {VALUE_PORT},"
    return body.replace("(", ports, 1)
