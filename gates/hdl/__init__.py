"""From a user's Verilog and SystemVerilog to a netlist; `mapping.py` says how."""
