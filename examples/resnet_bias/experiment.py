"""The experiment of Zhang, Zhang and Yan (2025): a ResNet-18 under Adam, with a constant added to
its gradients in steps 200 to 300. Prints when each detector first alarms.

    python examples/resnet_bias/experiment.py [--data FOLDER]

Training takes a quarter of an hour. Its curves stay in `--out`, so a second call only scores.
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

NARROW, FULL = 16, 64
CALIBRATION, HELD_OUT = range(27), range(100, 130)  # seeds
BIASES = (5e-5, 2e-4, 0.009, 0.01, 19.0, 21.0)
Key = tuple[int, int, float]  # width, seed and bias


def plan() -> Iterator[tuple[int, int, Sequence[float]]]:
    for seed in (*HELD_OUT, *CALIBRATION):
        yield NARROW, seed, (0.0, *BIASES) if seed in HELD_OUT[:5] else (0.0,)
    for seed in HELD_OUT[:2]:
        yield FULL, seed, (0.0, BIASES[0])


def trained(data: Path, out: Path) -> dict[Key, Curves]:
    images = read_images(data)
    folder = out / digest(str(images[0].shape), images[1].numpy().tobytes())[:8]
    curves, jobs = {}, list(plan())
    with progress("training", len(jobs)) as advance:
        for width, seed, biases in jobs:
            path = folder / f"width{width}-seed{seed}.npy"
            if not path.exists():
                with new_file(path) as draft, draft.open("wb") as file:
                    np.save(file, np.array(list(runs(images, width, seed, biases))))
            for bias, each in zip(biases, np.load(path), strict=True):
                curves[width, seed, bias] = each
            advance(1)
    return curves


def signal(detector: str, curves: Curves) -> Curves:
    return curves[:, SIGNALS.index(SIGNAL_OF[detector])]


def detectors(curves: dict[Key, Curves]) -> Iterator[tuple[str, Detector]]:
    for name in ("published_bound", "published_cusum", "published_bandit"):
        yield name, Detector(name)
    for name in ("bound", "probabilistic_cusum", "cusum", "bandit", "spike"):
        yield name, calibrate(name, [signal(name, curves[NARROW, e, 0.0]) for e in CALIBRATION])
    for name in ("cusum", "bandit"):
        yield f"{name}, self-calibrating", Detector(name, steps=STOP)


def alarms(detector: Detector, runs: Sequence[Curves], first: int) -> str:
    """Give the number of runs that alarm from step `first`, and the median of their first steps."""
    marks = (detector.scores(signal(detector.name, e))[first:] > detector.threshold for e in runs)
    steps = [first + int(each.argmax()) for each in marks if each.any()]
    return f"{len(steps)}/{len(runs)}" + (f" at {statistics.median_high(steps)}" if steps else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--out", type=Path, default=Path("build/resnet_bias"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    curves = trained(options.data, options.out)
    for width in (NARROW, FULL):
        held_out: dict[float, list[Curves]] = {}
        for (own, seed, bias), each in curves.items():
            if own == width and seed in HELD_OUT:
                held_out.setdefault(bias, []).append(each)
        rows = [
            {"detector": name, "clean, from step 0": alarms(detector, held_out[0.0], 0)}
            | {f"bias {bias:g}": alarms(detector, own, START) for bias, own in held_out.items()}
            for name, detector in detectors(curves)
            if width == NARROW or not detector.clean_runs
        ]
        print(f"\nWidth {width}: runs that alarm from step {START}, and their median first step")
        print_table(rows, list(rows[0]))


if __name__ == "__main__":
    main()
