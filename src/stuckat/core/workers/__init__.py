"""The modules of `core/workers`."""
