"""Everything that works on gates: from a design to a netlist, its faults, and their simulation.

The subpackages, in the order in which data flows:

    hdl       maps Verilog and SystemVerilog to gates, for the built-in units and a user's designs
    netlist   the `Netlist` that the others share, its fault list, and a reader for `.bench` files
    simulate  simulates many faults and vectors at once, for `extractor/` to make signatures from
    atpg      finds a vector that detects each fault, or proves with a SAT solver that none does
    exact     sends a PyTorch model's matmuls through a faulty unit's gates, for `injector/`
    jit       compiles the kernels of `simulate` and `exact` to machine code
"""
