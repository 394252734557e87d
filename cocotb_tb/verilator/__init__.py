"""Building Verilator simulators, and driving them through cocotb.

The modules, in the order in which a simulation uses them:

    toolchain     finds Verilator, or installs it
    compiler      runs Verilator and g++
    build         has them compile Verilog into a simulator program, which is kept in the cache
    runner        starts that program with a cocotb bench, and reads the verdict
    settings      gives that bench its settings
    remote        sends rows of inputs to a running simulator, and gets rows of outputs back
    bench_remote  is the bench that answers `remote.py` from inside the simulator
    rtl_ports     runs a built-in unit's RTL, converting between its ports and a netlist's vectors
"""
