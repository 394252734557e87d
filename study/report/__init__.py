"""The modules of `study/report`."""
