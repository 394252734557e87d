"""The checks by name, for those that must list them without torch."""

CHECKS = ("probe", "checksum", "recompute")  # of the arithmetic
WEIGHTS = "weights"  # the check that no weight has stopped being finite
RECOMMENDED = ("probe", "checksum")
DEFAULT = (*RECOMMENDED, WEIGHTS)
