"""Measure how much exact mode slows the training, prefill and decoding of a language model.

The cost depends on the fault, so each figure is the median over several faults, which are drawn
from the bundled database by area. The exit code is 1 if a median misses its target.
"""

import argparse
import statistics
import warnings
from collections.abc import Sequence

import stuckat
from language_model import WORKLOADS, Workload, build_model
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from timing import seconds

UNITS = ("tensor_h100_bf16", "systolic_bf16")
H100, SMALL = stuckat.Chip.h100(), stuckat.Chip()
# Each case's workload, its chip, the most that it may cost, and how often a fault is timed in it.
CASES = {
    "training, H100": ("training", H100, 1.15, 1),
    "prefill, H100": ("prefill", H100, 1.15, 3),
    "decoding, H100": ("decoding", H100, 1.6, 3),
    "training, default chip": ("training", SMALL, 1.35, 1),
}


def slowdowns(
    workload: Workload,
    warm_up: Workload,
    faults: Sequence[stuckat.Signature],
    chip: stuckat.Chip,
    rounds: int,
) -> list[float]:
    """Return each fault's slowdown: a faulty run's time over the mean of its two clean neighbours.

    Args:
        workload: What to time.
        warm_up: The same work on a model of one block, which compiles what the fault needs.
        faults: The faults.
        chip: The chip that has them.
        rounds: How many faulty runs to take the median of.
    """
    ratios = []
    for fault in faults:
        with stuckat.inject(warm_up.model, fault, optimizer=warm_up.optimizer, chip=chip):
            warm_up.run()
        run = stuckat.inject(workload.model, fault, optimizer=workload.optimizer, chip=chip)
        clean, of_fault = [seconds(workload.run)], []
        for _ in range(rounds):
            with run:
                faulty = seconds(workload.run)
            clean.append(seconds(workload.run))
            of_fault.append(faulty / statistics.mean(clean[-2:]))
        if set(run.events["outcome"].to_pylist()) - {"hit", "masked"}:
            raise SystemExit(f"{fault} was not simulated in every matmul")
        ratios.append(statistics.median(of_fault))
    return ratios


def main() -> None:
    """Print the slowdowns, and exit with an error if one misses its target."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=5, help="faults of each unit (default: 5)")
    parser.add_argument("--only", choices=list(WORKLOADS), help="time only this workload")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "the fault .* changed nothing")
    db, models = stuckat.open_db(), (build_model(), build_model(num_hidden_layers=1))
    faults = {
        unit: [db.sample(unit, seed=seed) for seed in range(options.faults)] for unit in UNITS
    }
    cases = {name: case for name, case in CASES.items() if options.only in (None, case[0])}
    rows, missed = [], []
    with progress("timing exact mode", len(cases) * len(UNITS)) as advance:
        for name, (kind, chip, target, rounds) in cases.items():
            workload, warm_up = map(WORKLOADS[kind], models)
            workload.run()
            row = {"case": name, "clean": f"{seconds(workload.run):.2f} s", "target": f"{target}x"}
            for unit in UNITS:
                ratios = slowdowns(workload, warm_up, faults[unit], chip, rounds)
                median = statistics.median(ratios)
                row[unit] = f"{median:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                if median > target:
                    missed.append(f"{unit} in {name}")
                advance(1)
            rows.append(row)
    print("\nThe time with a fault, relative to a clean run: the median fault, and the range.")
    print_table(rows, list(rows[0]))
    if missed:
        raise SystemExit(f"slower than the target: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
