"""Verilator under cocotb: regressions against independent models, and stuck-at injection."""
