"""Reading a user's Verilog or SystemVerilog, and preparing it for Yosys and Verilator.

The modules, in the order in which a design passes through them:

    files         holds the design's files and options, and reads `-f` file lists
    staging       makes the "staged" copies that the tools read, with plain names and no comments
    macros        expands the macros once, so that every tool reads the same text
    netlist_forms removes power pins (`supplies.py`) and tap cells, and splits joined ports
    rewrites      replaces the constructs that Yosys cannot read
    set_reset     rewrites registers that have both an asynchronous set and a reset
    memory_files  loads the `$readmemh` files that Yosys or Verilator would load wrongly
    repairs       rewrites the blocks that Yosys has refused, such as unusual resets
    declarations  collects what Yosys's output leaves out, using `bit_names.py` and `waits.py`

They share `text.py` (comments and escaped names), `slang.py` (parsing with the SystemVerilog
compiler slang, and editing what was parsed) and `diagnostics.py` (error messages).
"""
