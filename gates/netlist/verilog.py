"""Writing a netlist as structural Verilog. Only numbers enter the text, never a user's names."""

from stuckat.gates.netlist.graph import Netlist

MODULE = "netlist"
INPUTS = "vector_i"
OUTPUTS = "response_o"
CLOCK = "clk_i"
CLEAR = "clear_i"  # zeroes all state at the next edge, so that one process can serve many runs
LANE = "lane_i"

_OPERATORS = {"and": " & ", "nand": " & ", "or": " | ", "nor": " | ", "xor": " ^ ", "xnor": " ^ "}
_INVERTING = ("not", "nand", "nor", "xnor")


def _expression(netlist: Netlist, gate: int, lanes: int) -> str:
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
    """Give a module with a line for each wire, named after its fault site, and pins in order.

    It holds `lanes` copies of the circuit, one in each bit of every wire. All get the same inputs,
    and LANE chooses the one whose outputs show.
    """
    wires = {f"n{gate}": _expression(netlist, gate, lanes) for gate in range(len(netlist))}
    wires |= {f"n{gate}p0": f"n{netlist.fanin[gate][0]}" for gate in netlist.flip_flops}
    wires |= {f"o{bit}": f"n{net}" for bit, net in enumerate(netlist.output_nets)}
    width = len(netlist.output_nets)
    size, shown = (f"[{lanes - 1}:0] ", f"[{LANE}]") if lanes > 1 else ("", "")
    outputs = ", ".join(f"o{bit}{shown}" for bit in reversed(range(width)))
    return "\n".join(
        [
            f"module {MODULE} (",
            f"  input {CLOCK}, input {CLEAR}, input [5:0] {LANE},",
            f"  input [{netlist.input_bits - 1}:0] {INPUTS}, output [{width - 1}:0] {OUTPUTS}",
            ");",
            *(f"  reg {size}state{gate};" for gate in netlist.flip_flops),
            *(f"  wire {size}{name} = {value};" for name, value in wires.items()),
            *(
                f"  always @(posedge {CLOCK}) state{gate} <= {CLEAR} ? {lanes}'d0 : n{gate}p0;"
                for gate in netlist.flip_flops
            ),
            f"  assign {OUTPUTS} = {{{outputs}}};",
            "endmodule\n",
        ]
    )
