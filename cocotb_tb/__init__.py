"""Simulation in Verilator under cocotb, as an independent check on the rest of stuckat.

It checks RTL, the netlists that are made from it, and stuckat's own fault simulator (the fast
engine). These are the folders and modules, starting with those that the others build on:

    verilator/        finds Verilator, builds simulators and drives them
    models/           says in Python what each built-in unit must compute, and gives test inputs
    regression        checks a built-in unit's RTL and its netlist against its model
    bench_regression  is the cocotb bench that `regression.py` runs inside the simulator
    instrument        rewrites a netlist's Verilog, so that a fault can be switched on as it runs
    switches          writes the switch of each type of fault
    statements        puts that Verilog into a form that is quick to compile
    lanes             builds a simulator from it, which runs many faults side by side
    reference         is the reference engine: a second fault simulator, which drives that one
    user_rtl/         simulates a user's own RTL, to check its mapping to gates
"""
