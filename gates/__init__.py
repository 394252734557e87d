"""Everything that works on gates: from a design to a netlist, its faults, and their simulation.

The subpackages, in the order in which data flows:

    hdl       maps Verilog and SystemVerilog to gates, for the built-in units and a user's designs
    netlist   the `Netlist` that all later stages share, its fault list, and the `.bench` reader
    simulate  simulates many faults and vectors at once, for the extractor
    exact     computes whole matmuls on a faulty unit's gates, for the injector's exact mode
    jit       compiles the kernels of `simulate` and `exact` to machine code
"""
