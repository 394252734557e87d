"""Rewriting the blocks that Yosys refuses or misreads, into forms that mean the same.

`mapping/elaborate.py` runs Yosys, and hands its errors to `selection.py`. That module picks a
repair for each error from one of the others:

    asynchronous    resets that are not the first `if` of their block, or alone write a register
    initial_values  initial values that are non-blocking, computed with real numbers, or unused
    assignments     variables with both blocking and non-blocking assignments

They share `syntax.py`. Verilator gets the source without these edits, so a wrong repair shows up
when the netlist is compared with the RTL.
"""
