"""Helpers with which the benchmarks time a function, or a whole `stuckat` command."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

# A child process inherits its parent's peak memory, and a benchmark's is large. So this small
# program starts the command, on a limited number of cores, and prints the command's peak memory.
_MEASURE = """
import os, resource, subprocess, sys
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
subprocess.run(sys.argv[2:], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Cost(NamedTuple):
    """The wall time of a command, and the peak memory of its largest process."""

    seconds: float
    megabytes: float


def seconds(work: Callable[[], object]) -> float:
    """Call a function, and return how many seconds it took."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_ratio(clean: Callable[[], float], other: Callable[[], float], rounds: int) -> float:
    """Return the median, over several rounds, of one timing divided by another.

    The two take turns at going first, so that a drift in the machine's speed favours neither.

    Args:
        clean: Runs the baseline once, and returns its seconds.
        other: The same for the work that is compared with the baseline.
        rounds: How often to run each.
    """
    ratios = []
    for number in range(rounds):
        order = (clean, other) if number % 2 else (other, clean)
        times = {timer: timer() for timer in order}
        ratios.append(times[other] / times[clean])
    return statistics.median(ratios)


def measure_command(arguments: list[str], cores: int) -> Cost:
    """Run `stuckat` in a new process, and measure it from Python's start.

    Args:
        arguments: What follows `stuckat` on the command line.
        cores: How many cores the command may use.
    """
    command = [sys.executable, "-c", _MEASURE, str(cores), sys.executable, "-m", "stuckat"]
    start = time.perf_counter()
    size = int(subprocess.check_output([*command, *arguments]))
    per_megabyte = 2**20 if sys.platform == "darwin" else 2**10  # macOS counts bytes, Linux KiB
    return Cost(time.perf_counter() - start, size / per_megabyte)
