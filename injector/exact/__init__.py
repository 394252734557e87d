"""Exact mode: a model's matmuls, computed on a chip with one faulty unit."""
