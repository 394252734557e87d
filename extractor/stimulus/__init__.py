"""Make the input vectors on which a unit's faults are simulated.

- `operands`: tiles of matmul operands, recorded or Gaussian, scaled for the unit's number format.
- `workloads`: turns those tiles into the values that each family of units sees on its ports.
- `selection`: chooses between those, a CSV file and random bits, and returns the stimulus.
"""
