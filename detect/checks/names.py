"""The names of the checks.

They have a module to themselves so that studies and the command line can list them without
importing torch.
"""

# The checks on the arithmetic. "probe" runs a small matmul whose right answer is known. "checksum"
# verifies sums of the outputs of one of the model's matmuls, and "recompute" runs part of it again.
CHECKS = ("probe", "checksum", "recompute")
WEIGHTS = "weights"  # The check that every trained weight is finite.
RECOMMENDED = ("probe", "checksum")  # The checks on the arithmetic that run by default.
DEFAULT = (*RECOMMENDED, WEIGHTS)  # What `watch` runs unless it is given other detectors.
