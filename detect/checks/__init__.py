"""The modules of `detect/checks`."""
