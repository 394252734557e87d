"""Simulation in Verilator under cocotb, which checks the RTL, the netlists and the fast engine.

The parts, starting with those that the others build on:

    verilator/        finds Verilator, builds simulators and drives them
    models/           says in Python what each built-in unit must compute, and gives test inputs
    regression        checks a built-in unit's RTL and its netlist against its model
    bench_regression  is the cocotb bench that `regression` runs inside the simulator
    instrument        makes a netlist's fault sites selectable while it runs
    reference         is the reference engine, which simulates faults in that netlist
    user_rtl/         simulates a user's own RTL, to check its mapping to gates
"""
