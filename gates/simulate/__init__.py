"""The modules of `gates/simulate`."""
