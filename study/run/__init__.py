"""The modules of `study/run`."""
