"""Test a device's matmuls with operands that expose gate-level faults, for `stuckat screen`.

A screening vector is the pair of operands of one dot product. Every position of a matmul's output
computes every vector, so a faulty unit shows as a position that disagrees with the others. Its
wrong values are then looked up in a fault dictionary, which lists what each simulated fault gives
for each vector. A unit is a hardware design that computes dot products, such as `fma_bf16`. In the
order in which data flows:

- `vectors.py`: `Vectors`, and what a matmul returns for them.
- `circuits.py`: simulates a unit's dot products under thousands of faults at once, on logic that
  `subcircuit.py` cuts out of the netlist.
- `candidates.py`: generates random vectors that reach the corner cases of the arithmetic.
- `selection.py`: chooses a few of those that together expose the most faults.
- `proofs.py`: finds a vector for each fault that those leave, or proves that there is none. It asks
  the test generator about one step of a sum, which `step_logic.py` prepares.
- `dictionary.py`: records each fault's results on the chosen vectors, and caches them.
- `reference.py`: a healthy matmul for simulated chips, which is the same on every host.
- `device.py`: runs the vectors on a torch device, and finds the positions that are wrong.
- `repeats.py`: combines several runs, and says whether their errors repeat.
- `diagnosis.py`: ranks the faults and stages that best explain a position's wrong values.
- `confidence.py`: tries every permanent fault, to see whether the first stage can be trusted.
- `verdict.py`: puts the result of screening one unit together.
"""
