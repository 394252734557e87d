"""The modules of `cocotb_tb/verilator`."""
