"""The modules of `cocotb_tb/user_rtl`."""
