"""The modules of `core/files`."""
