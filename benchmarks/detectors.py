"""What watching costs: a GPT-2 training step with detectors, over the steps beside it without."""

import statistics
import sys
from collections.abc import Sequence

import stuckat
from exact_mode import training_step
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from stuckat.detect.checks.names import DEFAULT
from timing import seconds

TARGET, LAYERS = 0.02, 17
CASES = [  # the detectors, the model's width, and the turns that each layer has
    (DEFAULT, 256, 12),
    (("probe",), 256, 12),
    (("recompute",), 256, 6),
    (("cusum",), 256, 6),
    (DEFAULT, 512, 6),
]
STEPS = {"BF16": True, "FP32": False}  # autocast; attention is fused, so the step is at its fastest


def overhead(choice: Sequence[str], autocast: bool, width: int, rounds: int) -> tuple[float, float]:
    """Give the mean of the middle half of the pairs' ratios, less 1, and its standard error."""
    model, optimizer, step = training_step(autocast, 0.0, width)

    def watched(number: int) -> float:
        with stuckat.detect.watch(model, optimizer, choice, first_step=number) as monitor:
            taken = seconds(step)
        if monitor.alarms:
            raise SystemExit(f"a healthy step raised an alarm: {monitor.alarms[0]}")
        return taken

    watched(0)
    ratios = []
    for number in range(rounds):
        if number % 2:
            ratios.append(watched(number) / seconds(step) - 1)
        else:
            ratios.append(1 / seconds(step) * watched(number) - 1)
    middle = sorted(ratios)[rounds // 4 : -(rounds // 4)]
    held = [min(max(each, middle[0]), middle[-1]) for each in ratios]
    return statistics.fmean(middle), 2 * statistics.stdev(held) / rounds**0.5


def main() -> int:
    rows, worst = [], 0.0
    with progress("timing", len(CASES) * len(STEPS)) as advance:
        for choice, width, turns in CASES:
            rows.append(row := {"detectors": ", ".join(choice), "width": str(width)})
            for column, autocast in STEPS.items():
                cost, error = overhead(choice, autocast, width, turns * LAYERS)
                row[column] = f"{cost:.1%} ± {error:.1%}"
                worst = max(worst, cost * (choice == DEFAULT))
                advance(1)
    print_table(rows, list(rows[0]))
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
