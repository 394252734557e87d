"""Turning Verilog and SystemVerilog into a `Netlist`.

The built-in units, whose RTL comes with stuckat, pass through two modules:

    built_in_units      reads their manifest, `rtl/units.toml`
    built_in_synthesis  maps one of them to gates with Yosys's own synthesis

A user's RTL takes a longer path, which keeps the names of its nets and each gate's source line.
That path starts at `mapping.flow.map_design`, and passes through these subpackages:

    source   reads the files, and prepares their text for the tools
    mapping  elaborates the design, and turns it into gates
    resets   finds which inputs are resets, and their active levels
"""
