"""Automatic test pattern generation (ATPG): a vector for each fault, or a proof that it has none.

A vector *detects* a fault if the fault changes an output on that vector. A fault that no
vector detects is *untestable*, and one on which the search gave up is *aborted*. A transition
fault needs two vectors in a row.

- `limits.py`: the default budget of the search.
- `scan.py`: cuts a clocked netlist at its flip-flops, so that it can be tested without a clock.
- `reading.py`: clears the data that a valid flag marks as not read.
- `circuit.py`: a netlist as two-input nodes, and each fault as conditions that invert one node.
- `pairs.py`: the launch and capture vectors of a transition fault, and launch-on-capture.
- `detection.py`: a simulator that follows each fault's effect only for as long as it lasts.
- `patterns.py`: random vectors, and mutations of vectors that were useful.
- `miter.py`: asks the SAT solver for a vector, in a window around the fault or in all the circuit.
- `solving.py`: the order in which the solver is given windows and hints for a fault.
- `search.py`: decides the faults, with the cheapest of those means first.
- `compaction.py`: replaces the vectors that were found with fewer that detect the same faults.
- `generation.py`: `generate_tests`, which runs all that and checks it with `gates/simulate/`.
"""
