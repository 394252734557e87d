"""The modules of `gates/hdl/resets`."""
