"""Writing a netlist's gates as Verilog, so that Verilator can check our own simulator.

Wires are named as in fault IDs: `n12` is net 12, `n12p0` is pin 0 of gate 12, and `o3` is output
bit 3. No name from a user's design enters the text, so nothing needs escaping.
`cocotb_tb/instrument.py` adds faults to the wires, and `cocotb_tb/lanes.py` puts them in a module.
"""

import re
from collections.abc import Sequence

from stuckat.gates.netlist.graph import Netlist

# The module that holds the wires must declare these two signals.
INPUTS = "inputs"  # an array of the netlist's input bits, each as wide as a wire
KEEP_STATE = "keep_state"  # as wide as a wire; where it is 0, every flip-flop reads as 0

NET = re.compile(r"\b(n\d+)\b")  # finds the nets in an expression

Wires = dict[str, str]  # the Verilog expression for each wire, by the wire's name

_OPERATORS = {"and": " & ", "nand": " & ", "or": " | ", "nor": " | ", "xor": " ^ ", "xnor": " ^ "}
_INVERTING = ("not", "nand", "nor", "xnor")
_LONGEST_CHAIN = 16


def _joined(operator: str, nets: Sequence[int]) -> str:
    """Join nets with an operator. Many are split into halves, since pyverilog recurses on each."""
    if len(nets) <= _LONGEST_CHAIN:
        return operator.join([f"n{net}" for net in nets])
    half = len(nets) // 2
    return f"({_joined(operator, nets[:half])}){operator}({_joined(operator, nets[half:])})"


def _expression(netlist: Netlist, gate: int, lanes: int) -> str:
    """Write the Verilog expression for a gate's value, `lanes` bits wide."""
    kind = netlist.kinds[gate]
    if kind == "input":
        return f"{INPUTS}[{gate}]"
    if kind in ("zero", "one"):
        return f"~{lanes}'d0" if kind == "one" else f"{lanes}'d0"
    if kind == "dff":
        return f"n{gate}p0 & {KEEP_STATE}"
    joined = _joined(_OPERATORS.get(kind, ""), netlist.fanin[gate])
    return f"~({joined})" if kind in _INVERTING else joined


def to_wires(netlist: Netlist, lanes: int) -> Wires:
    """Write an expression for each net, each flip-flop's input pin and each output bit.

    Evaluating the wires once, in their order, simulates one vector or one clock cycle. Each reads
    only earlier wires, except for a flip-flop. That reads its own input pin, which comes later, and
    so still holds the value of the previous cycle. An expression lists its gate's pins in order.

    Args:
        netlist: The circuit.
        lanes: The width of each wire. Each bit belongs to another copy of the circuit.
    """
    wires = {f"n{gate}": _expression(netlist, gate, lanes) for gate in range(len(netlist))}
    wires |= {f"n{gate}p0": f"n{netlist.fanin[gate][0]}" for gate in netlist.flip_flops}
    return wires | {f"o{bit}": f"n{net}" for bit, net in enumerate(netlist.output_nets)}
