"""Mapping a user's RTL to gates, so that every gate keeps its instance and its source line.

`map_design`, in `flow.py`, runs the whole process. It uses the other modules in this order:

    liberty     reads library cells from Liberty files (`cells.py` describes a cell, and
                `state_tables.py` finds the latch in a table)
    elaborate   runs the compiler slang within Yosys, to get word-level cells such as adders
    primitives  reads user-defined primitives, which slang leaves as black boxes
    rtlil       reads the word-level cells from Yosys's RTLIL text
    flatten     joins all instances into one set of operations (`elements.py` describes those, and
                `scopes.py` recovers what the RTLIL does not say about a module)
    lowering    turns the operations into gates (`operators.py`, `memory.py` and `latches.py` build
                the gates, and `circuit.py` holds them)
    clocking    finds the clock and the asynchronous resets
    abc         optimises the gates, one source line at a time
    numbering   makes a `Netlist` of the gates
    hazards     refuses clock gates and latches whose behaviour would depend on delays, and
                the pulses of resets that `reset_pulses.py` finds
    unknowns    finds where the RTL's values can be X
"""
