"""A small just-in-time compiler for the vectorised kernels of fault simulation and exact mode.

Kernels are written in Python syntax and compiled by LLVM, through llvmlite, so users need no C
compiler.

- `language`: the values, arrays and loops that a kernel is written with.
- `reals`: floating-point numbers within a kernel.
- `compiler`: compiles a kernel, caches its machine code, and calls it.
"""
