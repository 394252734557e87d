"""Whole matmuls through a faulty netlist, on bit patterns. Nothing here knows of torch."""
