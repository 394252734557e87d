"""Bit-parallel fault simulation of a netlist: the fast engine, and the data that engines share.

A *vector* is one value for all of a netlist's inputs. A *plane* holds one signal in 2,048 *lanes*,
one bit to a lane, so a few SIMD instructions evaluate a gate in all lanes at once.

- `bits`: the layouts that signal values take, and conversions between them.
- `transpose`: the fast conversion between packed vectors and planes.
- `vector_csv`: reads and writes vectors as CSV.
- `stimulus`: a stored sequence of input vectors, which is read in blocks.
- `engine`: the interface of a fault simulator, and the responses that it gives.
- `machine`: the interpreter that runs a table of two-input steps on planes.
- `lanes`: programs for the whole netlist, in which each fault has its own lanes.
- `tracing`, `cones`: programs that recompute only the gates that a fault can reach.
- `fast`: the fast engine, which chooses between `lanes` and `cones`.
"""
