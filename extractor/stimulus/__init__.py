"""Make the input vectors on which a unit's faults are simulated.

- `operands.py`: tiles of matmul operands, recorded or Gaussian, scaled for the unit's number
  format.
- `workloads.py`: turns those tiles into the values that each family of units sees on its ports.
- `selection.py`: takes the vectors from those values, from a CSV file or from random bits.
- `waveform/`: takes them from a VCD or FST recording of the user's own testbench instead.
"""
