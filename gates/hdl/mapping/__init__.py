"""Mapping a user's RTL to gates, so that every gate keeps its instance and its source line.

`flow.map_design` runs the whole process. It uses the other modules in this order:

    liberty     reads library cells from Liberty files (`cells` describes a cell)
    elaborate   runs slang, within Yosys, which turns the sources into word-level cells
    primitives  reads user-defined primitives, which slang leaves as black boxes
    rtlil       reads the word-level cells from Yosys's RTLIL text
    flatten     joins all instances into one set of operations (`elements` describes those, and
                `scopes` recovers what the RTLIL does not say about a module)
    lowering    turns the operations into the gates of a `circuit` (`operators` and `memory` build
                the gates)
    clocking    finds the clock and the asynchronous resets
    abc         optimises the gates, one source line at a time
    unknowns    finds where the RTL's values can be X
"""
