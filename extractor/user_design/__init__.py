"""Loading a user's own design, and checking it before any signature is extracted from it.

`loading.py` is the entry point. It reads the design, and then runs the other modules in this order:

- `multiply_add.py` checks that a unit whose ports are marked as operands computes `a * b + addend`.
- `assumptions.py` notes false alarms, and the flip-flops that are assumed to start at 0.
- `rtl_check.py` compares the netlist with Verilator's simulation of the RTL.
"""
