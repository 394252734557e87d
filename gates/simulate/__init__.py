"""Bit-parallel fault simulation of a netlist.

An *engine* is a fault simulator. This package has the fast one, and the data types that it shares
with the reference engine in `cocotb_tb/`.

A *vector* is one value for all of a netlist's inputs. A *lane* is one independent simulation, of
one vector or one fault. A *plane* holds one signal's bit in each of 2,048 lanes, so a few SIMD
instructions evaluate a gate in all lanes at once. A *program* is a table of two-input logic
operations on planes.

- `bits.py`: the layouts that signal values take, and conversions between them.
- `transpose.py`: the fast conversion between packed vectors and planes.
- `vector_csv.py`: reads and writes vectors as CSV.
- `stimulus.py`: a stored sequence of input vectors, which is read in blocks.
- `engine.py`: the interface of a fault simulator, and the responses that it gives.
- `reading.py`: drops from those responses the errors in data that is not read.
- `effects.py`: the types of fault, in the form in which the programs apply them.
- `machine.py`: the interpreter that runs a program.
- `lanes.py`: programs for a whole netlist without a clock, in which each fault has its own lanes.
- `tracing.py`, `activation.py`, `cones.py`: programs that recompute only what a fault can change.
- `unrolling.py`: turns a netlist with clock gates or latches into one with plain flip-flops.
- `steps.py`: one cycle of a clocked netlist as a table, and programs for parts of it.
- `segments.py`: one run of a clocked netlist, such as the fault-free one, many cycles at a time.
- `grouping.py`: sorts a clocked netlist's faults into batches that disturb the same logic.
- `batch.py`: the program that runs one cycle of only that logic, for one batch.
- `clocked.py`, `strikes.py`: run it against the fault-free run, for permanent faults and strikes.
- `marks.py`: makes and measures planes that mark some lanes.
- `strike_plan.py`: chooses the cycles in which each site is struck by a transient fault.
- `fast.py`: the fast engine, which chooses among these.
- `races.py`: finds the faults in clock gates and latches whose effect depends on delays.
"""
