"""The modules of `study/analysis`."""
