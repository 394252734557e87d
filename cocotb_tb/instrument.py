"""Rewriting a netlist's Verilog so that a stuck-at fault can be switched on while it runs.

`reference.py` compiles the rewritten Verilog once in Verilator, and then selects faults through two
extra input ports, `GROUP_PORT` and `VALUE_PORT`. The terms are:

    site   a net, or a gate's input pin, at which a fault can sit
    lane   one copy of the circuit. Every wire is `lanes` bits wide, with one bit for each copy
    slot   the number that a site is given, so that it can be selected
    group  `lanes` consecutive slots, which are selected together

Slot `s` is lane `s % lanes` of group `s // lanes + 1`. While `GROUP_PORT` holds a group's number,
each site of that group is stuck in the lane of its slot. The value that it is stuck at is that
lane's bit of `VALUE_PORT`. With one lane, a site's value `x` simply becomes
`fault_group_i == s + 1 ? fault_value_i : x`.

We cannot use cocotb's `Force` for this: on a default Verilator build, it silently does nothing.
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

GROUP_PORT = "fault_group_i"  # Group 0 selects no fault.
VALUE_PORT = "fault_value_i"

_NET = re.compile(r"\bn\d+\b")
# One line of `to_verilog`'s output. It captures the text up to `=`, the name and the expression.
_WIRE = re.compile(r"^(  wire (?:\S+ )?(\w+) = )(.*);$", re.MULTILINE)


def list_sites(verilog: str) -> list[str]:
    """Name every fault site from `verilog` alone, as a check on the netlist's `FaultList`.

    Each net, such as `n5`, is a site (a stem). Where a net has several readers, each pin that reads
    it is a site too (a branch). `n7p0` is pin 0 of gate 7.
    """
    wires = {match[2]: _NET.findall(match[3]) for match in _WIRE.finditer(verilog)}
    reads = Counter(itertools.chain.from_iterable(wires.values()))
    sites = []
    for wire, nets in wires.items():
        if _NET.fullmatch(wire):
            sites.append(wire)
            sites += [f"{wire}p{pin}" for pin, net in enumerate(nets) if reads[net] > 1]
        elif reads[nets[0]] > 1:  # The branch into an output or a flip-flop is a wire of its own.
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
    """Wrap the expression `value`, so that it is stuck while the group of `slot` is selected."""
    group, lane = divmod(slot, lanes)
    chosen = ast.Eq(ast.Identifier(GROUP_PORT), ast.IntConst(f"32'd{group + 1}"))
    if lanes == 1:
        return ast.Cond(chosen, ast.Identifier(VALUE_PORT), value)
    mask = ast.Cond(chosen, ast.IntConst(f"{lanes}'d{1 << lane}"), ast.IntConst(f"{lanes}'d0"))
    return ast.Or(ast.And(value, ast.Unot(mask)), ast.And(ast.Identifier(VALUE_PORT), mask))


def instrument(verilog: str, slots: Sequence[str], lanes: int) -> str:
    """Return a netlist's Verilog with the two extra ports that select a fault.

    Args:
        verilog: The module that `to_verilog` wrote.
        slots: The name of the site in each slot. A site may have several slots.
        lanes: The width of each wire, as it was given to `to_verilog`.
    """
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

    # pyverilog's parser is slow, so it gets only the wires that change.
    touched = {*slots, *(site.partition("p")[0] for site in slots)}
    lines = [
        f"assign {match[2]} = {match[3]};"
        for match in _WIRE.finditer(verilog)
        if match[2] in touched
    ]
    # We use the parser's class, because pyverilog's `parse()` function needs Icarus Verilog.
    with tempfile.TemporaryDirectory() as tables:
        parser = VerilogParser(outputdir=tables, debug=False)
        tree = parser.parse("\n".join(["module touched;", *lines, "endmodule"]))
    generator = ASTCodeGenerator()
    rewritten = {
        item.left.var.name: generator.visit(rewrite(item.left.var.name, item.right.var))
        for item in tree.description.definitions[0].items
    }
    body = _WIRE.sub(lambda match: f"{match[1]}{rewritten.get(match[2], match[3])};", verilog)
    ports = f"(\n  input [31:0] {GROUP_PORT}, input [{lanes - 1}:0] {VALUE_PORT},"
    return body.replace("(", ports, 1)
