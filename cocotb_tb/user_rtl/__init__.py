"""Simulating a user's RTL in Verilator, as the independent check of its mapping to gates.

The modules, in the order in which the RTL passes through them:

    corrections  edits the places where Verilator would depart from the standard
    clock_edits  does the same for a design with clock gates or latches
    preparation  writes Verilator's copy of the RTL, which cannot run commands or write files
    simulation   wraps the design, builds it, and runs it on the netlist's input vectors
"""
