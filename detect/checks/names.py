"""The names of the checks.

They have a module to themselves so that studies and the command line can list them without
importing torch.
"""

# The checks on the arithmetic that can find a permanent fault. "probe" runs an extra matmul whose
# right answer is known. "checksum" verifies sums of the outputs of one of the model's matmuls, and
# "recompute" runs part of it again.
CHECKS = ("probe", "checksum", "recompute")
CHECKPOINTING = "checkpointing"  # This compares the two passes of activation checkpointing.
WEIGHTS = "weights"  # The check that every trained weight is finite.
RERUN = "rerun"  # This runs a forward and backward pass again, and compares the two.
SCHEDULED, SUSPICIOUS = "rerun_scheduled", "rerun_suspicious"  # the two reasons for a rerun
ALL_CHECKS = (*CHECKS, CHECKPOINTING, RERUN, WEIGHTS)
RECOMMENDED = ("probe", "checksum")  # Those of `CHECKS` that run by default.
DEFAULT = (*RECOMMENDED, CHECKPOINTING, WEIGHTS)  # What `watch` runs unless it is given others.
