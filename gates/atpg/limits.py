"""The search's default budget, apart from the code so that `--help` can show it without NumPy."""

# The conflicts after which one call of the solver gives up. On an FP32 FMA they take about 15 s.
DEFAULT_CONFLICTS = 100_000
