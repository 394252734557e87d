"""Exact mode for systolic arrays: a model's matmuls, computed by an array with one faulty gate.

The fault comes from the netlist of a small array, but the simulated chip's array can have any size,
and simulating all of its gates would be slow. An array is a grid of multiply-add *elements*, and
the *readout* selects which row of their sums the outputs show. An element's *total* is the sum in
its accumulator. Each fault is reduced to one of three kinds, by where it lies.

The array is assumed to be driven as follows. A matmul starts with all flip-flops at 0, and a core
computes its tiles (rectangles of the output) one after another. A tile takes one idle cycle, one
valid cycle for each product, and then idle cycles until it is read. Its last operands stay on the
inputs for the first of those idle cycles, and zeros follow. `first` is 1 only with the first
product. The readout steps through the rows all the time, and is read once all totals are final.

An *operation* is one cycle of the faulty part. In the readout, it is a cycle in which a row is
read. Elsewhere, a tile's operations are its valid cycles, the idle cycle before them and the two
after them, each as it arrives at that part. No permanent fault changes a total in any other cycle.

- `parts.py`: finds the elements, the registers and the readout in the netlist.
- `unit.py`: what the three kinds of fault share.
- `element.py`: a fault in an element's arithmetic or accumulator. Only that element's gates run.
- `wires.py`: a fault in a port or a register that passes a bit on to every element downstream.
- `readout.py`: a fault in the readout. The sums are healthy, but are selected wrongly.
- `carry.py`: stuck-at faults that carry a total from tile to tile.
- `opening.py`: faults that act in only some cycles, and so may let a tile see the last one's total.
"""

from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.exact.systolic.element import ElementFault
from stuckat.gates.exact.systolic.parts import ArrayParts, Position, array_parts
from stuckat.gates.exact.systolic.readout import ReadoutFault
from stuckat.gates.exact.systolic.wires import WireFault
from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist

__all__ = ["ArrayParts", "Position", "array_parts", "systolic_unit"]


def systolic_unit(netlist: Netlist, fault: Fault) -> MultiplyAddUnit:
    """Return exact mode's model of a systolic array's netlist with one fault in it."""
    array = array_parts(netlist)
    if fault.pin == OUTPUT_PORT:
        return ReadoutFault(array, fault)
    signal = array.signals.get(fault.gate)
    if signal is not None and signal[0] != "row":  # `row` feeds only the readout
        return WireFault(array, fault)
    position = array.position(fault.gate)
    return ElementFault(array, fault, position) if position else ReadoutFault(array, fault)
