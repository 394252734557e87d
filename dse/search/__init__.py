"""The modules of `dse/search`."""
