"""Reading a user's Verilog or SystemVerilog, and preparing it for Yosys and Verilator.

The modules, in the order in which a design passes through them:

    files         holds the design's files and options, and reads `-f` file lists
    staging       copies the files under plain names, without their comments
    macros        expands the macros once, so that every tool reads the same text
    rewrites      replaces the constructs that Yosys cannot read
    set_reset     rewrites registers that have both an asynchronous set and a reset
    memory_files  loads the `$readmemh` files that a tool would load wrongly
    declarations  collects what Yosys's output leaves out, using `bit_names` and `waits`

They share `text` (comments and escaped names), `slang` (parsing with pyslang, and editing what was
parsed) and `diagnostics` (error messages).
"""
