"""The modules of `core/reports`."""
