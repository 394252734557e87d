"""The names of the checks.

They have a module to themselves so that studies and the command line can list them without
importing torch.
"""

CHECKS = ("probe", "checksum", "recompute")  # The checks on the arithmetic.
WEIGHTS = "weights"  # The check that every trained weight is finite.
RECOMMENDED = ("probe", "checksum")  # The checks on the arithmetic that run by default.
DEFAULT = (*RECOMMENDED, WEIGHTS)  # What `watch` runs unless it is given other detectors.
