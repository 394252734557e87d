"""Turning Verilog and SystemVerilog into a `Netlist`.

The built-in units take a short path:

    built_in_units      reads their manifest, `rtl/units.toml`
    built_in_synthesis  maps one of them to gates with Yosys's own synthesis

A user's RTL takes a longer one, which keeps its names and source lines. It starts at
`mapping.flow.map_design`, and passes through these subpackages:

    source   reads the files, and prepares their text for the tools
    mapping  elaborates the design, and turns it into gates
    resets   finds which inputs are resets, and their active levels
"""
