"""The modules of `cocotb_tb/models`."""
