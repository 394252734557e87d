"""The modules of `gates/hdl/source`."""
