"""The gate-level netlist that all later stages share, and the tools that build and analyse one.

The modules, in the order in which data flows:

- `graph` defines `Netlist`, with its ports and stages.
- `ordering` puts gates in order, and so gives them their numbers.
- `bench` reads a netlist from an ISCAS `.bench` file. `gates.hdl` makes one from RTL.
- `port_settings` reads the formats, roles and ties that a user gives to a design's ports.
- `wiring` applies those settings to a netlist.
- `constant_propagation` finds the nets that become constant while some inputs are held.
- `faults` lists and collapses the stuck-at faults, and spells their IDs.
- `verilog` writes a netlist as Verilog, for the reference engine.
"""
