"""The modules of `dse/research`."""
