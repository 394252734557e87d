"""The modules of `dse/design`."""
