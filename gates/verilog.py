"""Writing a netlist as structural Verilog. Only numbers enter the text, never a user's names."""

from stuckat.gates.netlist import Netlist

MODULE = "netlist"
INPUTS = "vector_i"
OUTPUTS = "response_o"

_OPERATORS = {"and": " & ", "nand": " & ", "or": " | ", "nor": " | ", "xor": " ^ ", "xnor": " ^ "}
_INVERTING = ("not", "nand", "nor", "xnor")
_CONSTANTS = {"zero": "1'b0", "one": "1'b1"}


def _expression(netlist: Netlist, gate: int) -> str:
    kind = netlist.kinds[gate]
    if kind == "input":
        return f"{INPUTS}[{gate}]"
    if kind in _CONSTANTS:
        return _CONSTANTS[kind]
    joined = _OPERATORS.get(kind, "").join(f"n{net}" for net in netlist.fanin[gate])
    return f"~({joined})" if kind in _INVERTING else joined


def to_verilog(netlist: Netlist) -> str:
    """Give one `assign` a gate, with pins in order. Net 12 is `n12`, and output bit 3 is `o3`."""
    wires = {f"n{gate}": _expression(netlist, gate) for gate in range(len(netlist))}
    outputs = {f"o{bit}": f"n{net}" for bit, net in enumerate(netlist.output_nets)}
    return "\n".join(
        [
            f"module {MODULE} (",
            f"  input [{netlist.input_bits - 1}:0] {INPUTS},",
            f"  output [{len(outputs) - 1}:0] {OUTPUTS}",
            ");",
            *(
                f"  wire {name}; assign {name} = {value};"
                for name, value in (wires | outputs).items()
            ),
            f"  assign {OUTPUTS} = {{{', '.join(reversed(outputs))}}};",
            "endmodule\n",
        ]
    )
