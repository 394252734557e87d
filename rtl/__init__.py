"""The SystemVerilog units and their manifest, `units.toml`. This package holds no code."""
