"""A small just-in-time compiler for the vectorised kernels that simulate gates.

Kernels are written in Python syntax and compiled by LLVM, through llvmlite, so users need no C
compiler.

- `language.py`: the values, arrays and loops that a kernel is written with.
- `reals.py`: floating-point numbers within a kernel.
- `fingerprint.py`: hashes the Python code of a kernel, which names its machine code in the cache.
- `vectors.py`: SIMD vectors of 32-bit integers and FP32 numbers within a kernel.
- `compiler.py`: compiles a kernel, caches its machine code, and calls it.
"""
