"""The modules of `study/storage`."""
