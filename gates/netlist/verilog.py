"""Writing a netlist's gates as Verilog, so that Verilator can check our own simulator.

Wires are named as in fault IDs: `n12` is net 12, `n12p0` is pin 0 of gate 12, and `o3` is output
bit 3. No name from a user's design enters the text, so nothing needs escaping.
`cocotb_tb/instrument.py` adds faults to the wires, and `cocotb_tb/lanes.py` puts them in a module.
"""

import re
from collections.abc import Sequence

from stuckat.gates.netlist.graph import CLOCK_KINDS, EDGE_KINDS, STATE_KINDS, Netlist

# The module that holds the wires must declare these signals.
INPUTS = "inputs"  # an array of the netlist's input bits, each as wide as a wire
KEEP_STATE = "keep_state"  # as wide as a wire; where it is 0, every flip-flop reads as 0
CLOCK = "clock"  # as wide as a wire; the level of the clock, where that is a net
CYCLE_ENDS = "cycle_ends"  # as wide as a wire; 1 in the step in which the active edge comes

NET = re.compile(r"\b(n\d+)\b")  # finds the nets in an expression

Wires = dict[str, str]  # the Verilog expression for each wire, by the wire's name

_OPERATORS = {"and": " & ", "nand": " & ", "or": " | ", "nor": " | ", "xor": " ^ ", "xnor": " ^ "}
_INVERTING = ("not", "nand", "nor", "xnor")
_LONGEST_CHAIN = 16


def held_wire(gate: int) -> str:
    """Name the wire of what a flip-flop or a latch holds as a step begins, if the clock is a net.

    A fault on the gate's output hides that value from its readers, but does not change it.
    """
    return f"held{gate}"


def stored_wire(netlist: Netlist, gate: int) -> str:
    """Name the wire that carries the value of a flip-flop or a latch into the next step."""
    return f"n{gate}p0" if netlist.clock is None else f"stored{gate}"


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
    if kind in CLOCK_KINDS:
        return CLOCK
    if kind in STATE_KINDS:
        return f"n{gate}p0 & {KEEP_STATE}" if netlist.clock is None else held_wire(gate)
    joined = _joined(_OPERATORS.get(kind, ""), netlist.fanin[gate])
    return f"~({joined})" if kind in _INVERTING else joined


def _storing_wires(netlist: Netlist, gate: int) -> Wires:
    """Write what a flip-flop or a latch stores in one step, in a netlist whose clock is a net."""
    kind, pins = netlist.kinds[gate], netlist.fanin[gate]
    wires, after = {}, {}
    if kind == "dff":
        stores = CYCLE_ENDS
    elif kind == "latch":
        wires[f"n{gate}p1"], stores = f"n{pins[1]}", f"n{gate}p1"
    else:
        level, reset_level = EDGE_KINDS[kind]
        stores = f"waiting{gate} & {KEEP_STATE} & {'' if level else '~'}n{pins[1]}"
        after[f"waiting{gate}"] = f"{'~' if level else ''}n{pins[1]}"
        if len(pins) > 2:
            stores += f" | {CYCLE_ENDS} & {'' if reset_level else '~'}n{pins[2]}"
    held = held_wire(gate)
    wires[stored_wire(netlist, gate)] = f"{held} ^ ({held} ^ n{gate}p0) & ({stores})"
    return wires | after


def to_wires(netlist: Netlist, lanes: int) -> Wires:
    """Write an expression for each net, each flip-flop's input pin and each output bit.

    Evaluating the wires once, in their order, simulates one vector or one clock cycle. Each reads
    only earlier wires, except for a flip-flop. That reads its own input pin, which comes later, and
    so still holds the value of the previous cycle. An expression lists its gate's pins in order.

    If the clock is a net, evaluating the wires once simulates one step (see `clocking.py`). Further
    wires then hold what each flip-flop and latch has stored, and which clock pins wait for an edge.

    Args:
        netlist: The circuit.
        lanes: The width of each wire. Each bit belongs to another copy of the circuit.
    """
    holding = () if netlist.clock is None else netlist.flip_flops
    wires = {held_wire(gate): f"{stored_wire(netlist, gate)} & {KEEP_STATE}" for gate in holding}
    wires |= {f"n{gate}": _expression(netlist, gate, lanes) for gate in range(len(netlist))}
    wires |= {f"n{gate}p0": f"n{netlist.fanin[gate][0]}" for gate in netlist.flip_flops}
    if netlist.clock is not None:
        for gate in netlist.flip_flops:
            wires |= _storing_wires(netlist, gate)
    return wires | {f"o{bit}": f"n{net}" for bit, net in enumerate(netlist.output_nets)}
