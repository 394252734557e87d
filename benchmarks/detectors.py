"""Measure how much time the detectors add to a training step of a small GPT-2.

Each step with detectors is paired with one without. The exit code is 1 if the default detectors add
more than their target.
"""

import statistics
import sys
from collections.abc import Sequence

import stuckat
from exact_mode import training_step
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from stuckat.detect.checks.names import DEFAULT, RECOMMENDED
from timing import seconds

MAX_OVERHEAD = 0.02  # the target for the default detectors, as a share of a step
LINEAR_LAYERS = 17  # A check visits one layer in each step, so we time a multiple of 17 steps.
CASES = [  # the detectors, the model's width, and the number of timed steps for each layer
    (DEFAULT, 256, 12),
    (RECOMMENDED, 256, 6),
    (("probe",), 256, 12),
    (("recompute",), 256, 6),
    (("cusum",), 256, 6),
    (DEFAULT, 512, 6),
]
USES_AUTOCAST = {"BF16": True, "FP32": False}


def overhead(
    detectors: Sequence[str], autocast: bool, width: int, rounds: int
) -> tuple[float, float]:
    """Measure the time that detectors add, as a share of a clean step's time.

    Args:
        detectors: The detectors' names.
        autocast: Whether the model runs in BF16, and not in FP32.
        width: The model's width.
        rounds: How many pairs of steps to time.

    Returns:
        The mean overhead, without the lowest and the highest quarter, and its standard error.
    """
    # Without dropout, attention is fused. The step is then at its fastest, which is the worst case.
    model, optimizer, step = training_step(autocast, dropout=0.0, width=width)

    def watched(number: int) -> float:
        with stuckat.detect.watch(model, optimizer, detectors, first_step=number) as monitor:
            taken = seconds(step)
        if monitor.alarms:
            raise SystemExit(f"a healthy step raised an alarm: {monitor.alarms[0]}")
        return taken

    watched(0)  # warms up
    overheads = []
    for number in range(rounds):
        if number % 2:  # The two take turns at going first.
            watched_seconds, clean_seconds = watched(number), seconds(step)
        else:
            clean_seconds, watched_seconds = seconds(step), watched(number)
        overheads.append(watched_seconds / clean_seconds - 1)
    middle = sorted(overheads)[rounds // 4 : -(rounds // 4)]
    # A trimmed mean's standard error is the winsorised sample's, divided by the share that is kept.
    winsorised = [min(max(value, middle[0]), middle[-1]) for value in overheads]
    return statistics.fmean(middle), 2 * statistics.stdev(winsorised) / rounds**0.5


def main() -> int:
    """Print the overhead of each case, and return the exit code."""
    rows, worst = [], 0.0
    with progress("timing", len(CASES) * len(USES_AUTOCAST)) as advance:
        for detectors, width, steps_per_layer in CASES:
            rows.append(row := {"detectors": ", ".join(detectors), "width": str(width)})
            for column, autocast in USES_AUTOCAST.items():
                cost, error = overhead(detectors, autocast, width, steps_per_layer * LINEAR_LAYERS)
                row[column] = f"{cost:.1%} ± {error:.1%}"
                if detectors == DEFAULT:
                    worst = max(worst, cost)
                advance(1)
    print_table(rows, list(rows[0]))
    return int(worst > MAX_OVERHEAD)


if __name__ == "__main__":
    sys.exit(main())
