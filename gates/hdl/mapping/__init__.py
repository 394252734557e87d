"""The modules of `gates/hdl/mapping`."""
