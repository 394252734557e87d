"""From a design to a netlist, its fault list, and bit-parallel simulation."""
