"""Repeat the experiment of Zhang, Zhang and Yan (2025), and print when each detector first alarms.

A ResNet-18 is trained with Adam, and a constant bias is added to its gradients from step 200 to
step 300. docs/results/statistics.md gives the results.

    python examples/resnet_bias/experiment.py [--data FOLDER]

Training takes a quarter of an hour. Each run's signals, such as its loss and Adam's moments, are
saved in the folder `--out`, so a second call only runs the detectors on them.
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from resnet import SIGNALS, START, STOP, Curves, read_images, runs

from stuckat.cli.output import print_table
from stuckat.core.files.atomic import digest, new_file
from stuckat.core.workers.progress import progress
from stuckat.detect import Detector, calibrate
from stuckat.detect.statistics.detector import SIGNAL_OF

NARROW, FULL = 16, 64  # The two widths of the network.
# The seeds of the runs that set the detectors' thresholds, and of the runs that test the detectors.
CALIBRATION, HELD_OUT = range(27), range(100, 130)
BIASES = (5e-5, 2e-4, 0.009, 0.01, 19.0, 21.0)
Key = tuple[int, int, float]  # A run's width, seed and bias.


def plan() -> Iterator[tuple[int, int, Sequence[float]]]:
    """Yield each width and seed to train, with its biases. A bias of 0 gives a clean run."""
    for seed in (*HELD_OUT, *CALIBRATION):
        yield NARROW, seed, (0.0, *BIASES) if seed in HELD_OUT[:5] else (0.0,)
    for seed in HELD_OUT[:2]:
        yield FULL, seed, (0.0, BIASES[0])


def train_all(data: Path, out: Path) -> dict[Key, Curves]:
    """Return the signals of every planned run, and train those that are not saved yet.

    Args:
        data: The folder with the data set.
        out: The folder in which the signals are saved.
    """
    images = read_images(data)
    folder = out / digest(str(images[0].shape), images[1].numpy().tobytes())[:8]
    curves, jobs = {}, list(plan())
    with progress("training", len(jobs)) as advance:
        for width, seed, biases in jobs:
            path = folder / f"width{width}-seed{seed}.npy"
            if not path.exists():
                with new_file(path) as draft, draft.open("wb") as file:
                    np.save(file, np.array(list(runs(images, width, seed, biases))))
            for bias, run in zip(biases, np.load(path), strict=True):
                curves[width, seed, bias] = run
            advance(1)
    return curves


def signal(detector: str, curves: Curves) -> Curves:
    """Pick the column of a run's `curves` that the named detector watches."""
    return curves[:, SIGNALS.index(SIGNAL_OF[detector])]


def detectors(curves: dict[Key, Curves]) -> Iterator[tuple[str, Detector]]:
    """Yield (label, detector) pairs. Some are calibrated on the clean runs in `curves`."""
    for name in ("published_bound", "published_cusum", "published_bandit"):
        yield name, Detector(name)
    for name in ("bound", "probabilistic_cusum", "cusum", "bandit", "spike"):
        clean = [signal(name, curves[NARROW, seed, 0.0]) for seed in CALIBRATION]
        yield name, calibrate(name, clean)
    for name in ("cusum", "bandit"):
        yield f"{name}, self-calibrating", Detector(name, steps=STOP)


def alarms(detector: Detector, runs: Sequence[Curves], first: int) -> str:
    """Say how many runs have an alarm, and the median step of the first alarm, like "4/5 at 275".

    Args:
        detector: The detector to run.
        runs: The signals of each run.
        first: Alarms before this step are ignored.
    """
    steps = []
    for run in runs:
        is_alarm = detector.scores(signal(detector.name, run))[first:] > detector.threshold
        if is_alarm.any():
            steps.append(first + int(is_alarm.argmax()))
    count = f"{len(steps)}/{len(runs)}"
    return f"{count} at {statistics.median_high(steps)}" if steps else count


def main() -> None:
    """Train the runs, and print a table of alarms for each width."""
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("build/resnet_bias"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    curves = train_all(options.data, options.out)
    for width in (NARROW, FULL):
        held_out: dict[float, list[Curves]] = {}
        for (run_width, seed, bias), run in curves.items():
            if run_width == width and seed in HELD_OUT:
                held_out.setdefault(bias, []).append(run)
        rows = [
            {"detector": name, "clean, from step 0": alarms(detector, held_out[0.0], 0)}
            | {f"bias {bias:g}": alarms(detector, group, START) for bias, group in held_out.items()}
            for name, detector in detectors(curves)
            if width == NARROW or not detector.clean_runs
        ]
        print(f"\nWidth {width}: runs that alarm from step {START}, and their median first step")
        print_table(rows, list(rows[0]))


if __name__ == "__main__":
    main()
