"""Putting signatures into PyTorch models, and recording their operands."""
