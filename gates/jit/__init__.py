"""The modules of `gates/jit`."""
