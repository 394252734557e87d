"""Bit-parallel fault simulation of a netlist.

An *engine* is a fault simulator. This package has the fast one, and the data types that it shares
with the reference engine in `cocotb_tb/`.

A *vector* is one value for all of a netlist's inputs. A *plane* holds one signal in 2,048 *lanes*,
one bit to a lane, so a few SIMD instructions evaluate a gate in all lanes at once.

- `bits.py`: the layouts that signal values take, and conversions between them.
- `transpose.py`: the fast conversion between packed vectors and planes.
- `vector_csv.py`: reads and writes vectors as CSV.
- `stimulus.py`: a stored sequence of input vectors, which is read in blocks.
- `engine.py`: the interface of a fault simulator, and the responses that it gives.
- `machine.py`: the interpreter that runs a table of two-input steps on planes.
- `lanes.py`: programs for the whole netlist, in which each fault has its own lanes.
- `tracing.py`, `cones.py`: programs that recompute only the gates downstream of a fault.
- `fast.py`: the fast engine, which chooses between `lanes.py` and `cones.py`.
"""
