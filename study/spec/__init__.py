"""The modules of `study/spec`."""
