"""A Python model of each family of built-in units, which shares no code with the RTL.

`regression.py` imports the module that is named after a unit's family, such as `fma.py` for the
unit `fma_bf16`. It calls that module's `suites` for test inputs, and its `expected` for the right
outputs. A new family needs a module with those two functions.

    common    packs numbers into ports, and draws seeded random values
    fma       the fused multiply-add
    systolic  the systolic array
    tensor    the tensor core's dot product
    cache     the cache
    regfile   the register file
"""
