"""The modules of `detect/statistics`."""
