"""Writing a netlist as structural Verilog, so that Verilator can check our own simulator.

Wires are named as in fault IDs: `n12` is net 12, `n12p0` is pin 0 of gate 12, and `o3` is output
bit 3. No name from a user's design enters the text, so nothing needs escaping.
"""

from stuckat.gates.netlist.graph import Netlist

# The names of the generated module and of its ports.
MODULE = "netlist"
INPUTS = "vector_i"
OUTPUTS = "response_o"
CLOCK = "clk_i"
CLEAR = "clear_i"  # zeroes all state at the next edge, so that one process can serve many runs
LANE = "lane_i"  # selects the copy of the circuit that drives the outputs

_OPERATORS = {"and": " & ", "nand": " & ", "or": " | ", "nor": " | ", "xor": " ^ ", "xnor": " ^ "}
_INVERTING = ("not", "nand", "nor", "xnor")


def _expression(netlist: Netlist, gate: int, lanes: int) -> str:
    """Write the Verilog expression for a gate's value, `lanes` bits wide."""
    kind = netlist.kinds[gate]
    if kind == "input":
        return f"{{{lanes}{{{INPUTS}[{gate}]}}}}"
    if kind in ("zero", "one"):
        return f"{lanes}'d{2**lanes - 1 if kind == 'one' else 0}"
    if kind == "dff":
        return f"state{gate}"
    joined = _OPERATORS.get(kind, "").join(f"n{net}" for net in netlist.fanin[gate])
    return f"~({joined})" if kind in _INVERTING else joined


def to_verilog(netlist: Netlist, lanes: int = 1) -> str:
    """Write a Verilog module with one line for each wire, and each gate's pins in their order.

    Args:
        netlist: The circuit.
        lanes: How many copies of the circuit the module holds, at most 64. Each wire has one bit
            for each copy. All copies get the same inputs, and the port `LANE` selects the copy
            that drives the outputs.
    """
    wires = {f"n{gate}": _expression(netlist, gate, lanes) for gate in range(len(netlist))}
    wires |= {f"n{gate}p0": f"n{netlist.fanin[gate][0]}" for gate in netlist.flip_flops}
    wires |= {f"o{bit}": f"n{net}" for bit, net in enumerate(netlist.output_nets)}
    width = len(netlist.output_nets)
    wire_range, lane_select = (f"[{lanes - 1}:0] ", f"[{LANE}]") if lanes > 1 else ("", "")
    outputs = ", ".join(f"o{bit}{lane_select}" for bit in reversed(range(width)))
    return "\n".join(
        [
            f"module {MODULE} (",
            f"  input {CLOCK}, input {CLEAR}, input [5:0] {LANE},",
            f"  input [{netlist.input_bits - 1}:0] {INPUTS}, output [{width - 1}:0] {OUTPUTS}",
            ");",
            *(f"  reg {wire_range}state{gate};" for gate in netlist.flip_flops),
            *(f"  wire {wire_range}{name} = {value};" for name, value in wires.items()),
            *(
                f"  always @(posedge {CLOCK}) state{gate} <= {CLEAR} ? {lanes}'d0 : n{gate}p0;"
                for gate in netlist.flip_flops
            ),
            f"  assign {OUTPUTS} = {{{outputs}}};",
            "endmodule\n",
        ]
    )
