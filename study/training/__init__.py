"""The modules of `study/training`."""
