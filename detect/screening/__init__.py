"""Test a device's matmuls with operands that expose gate-level faults, for `stuckat screen`.

A screening vector is the pair of operands of one dot product. Every position of a matmul's output
computes every vector, so a faulty unit shows as a position that disagrees with the others. Its
wrong values are then looked up in a fault dictionary. In the order in which data flows:

- `vectors`: `Vectors`, and what a matmul returns for them.
- `circuits`: simulates a unit's dot products under thousands of faults at once.
- `candidates`: generates random vectors that reach the corner cases of the arithmetic.
- `selection`: chooses a few of those that together expose the most faults.
- `dictionary`: records each fault's results on the chosen vectors, and caches them.
- `reference`: a healthy matmul for simulated chips, which is the same on every host.
- `device`: runs the vectors on a torch device, and finds the positions that are wrong.
- `diagnosis`: ranks the faults and stages that best explain a position's wrong values.
- `verdict`: puts the result of screening one unit together.
"""
