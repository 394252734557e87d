"""Measure what it costs to evaluate all 4,741,632 GPU designs and find their Pareto front.

It compares `stuckat dse front` with `stuckat dse evaluate`, which evaluates one design. The exit
code is 1 if the front takes more time or memory than its target.
"""

import sys

from stuckat.cli.output import print_table
from timing import measure_command

MAX_SECONDS, MAX_MEGABYTES = 120, 4096


def main() -> int:
    """Print the time and memory of both commands, and return the exit code."""
    one = measure_command(["dse", "evaluate", "--json"], cores=1)
    front = measure_command(["dse", "front", "--json"], cores=1)
    rows = [
        {"command": "evaluate", "seconds": one.seconds, "MB": one.megabytes},
        {"command": "front", "seconds": front.seconds, "MB": front.megabytes},
        {
            "command": "ratio",
            "seconds": front.seconds / one.seconds,
            "MB": front.megabytes / one.megabytes,
        },
    ]
    print_table(rows, list(rows[0]))
    return int(front.seconds > MAX_SECONDS or front.megabytes > MAX_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
