"""The modules of `gates/netlist`."""
