"""Fit the GPU model's constants to the times of single operators on A100s, and print them.

    python tools/fit_gpu.py a100_operators.csv

docs/project/contributing.md says where that file comes from. Copy the printed values into the class
`Fitted` in `dse/gpu/hardware.py`. docs/results/gpu-model.md reports the errors that remain.
"""

import csv
import dataclasses
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from stuckat.dse.design.space import A100, gpu_of
from stuckat.dse.gpu.hardware import WORD, Fitted
from stuckat.dse.gpu.operators import critical, demand_of
from stuckat.dse.gpu.workload import AllReduce, Matmul, Operator, Rows

Timed = list[tuple[Operator, float]]  # Operators, each with its measured time in seconds.

# A constant's lower bound, first guess and upper bound, by the ending of its name. The bounds keep
# each constant physically plausible.
_RANGES = {
    "efficiency": (0.5, 0.9, 1.0),
    "overlap": (1.0, 4.0, 16.0),
    "_s": (1e-6, 2e-5, 1e-3),
    "cycles": (1.0, 10.0, 100.0),
    "flight": (1.0, 16.0, 64.0),
    "rereads": (0.01, 1.0, 2.0),
    "bytes": (1e3, 1e6, 1e9),
}


def _operator(name: str, shape: dict[str, int]) -> Operator:
    """Make the model's operator from the name and the dimensions in one row of the CSV file."""
    if name == "matmul":
        return Matmul(m=shape["M"], n=shape["N"], k=shape["K"])
    if name == "allreduce":
        return AllReduce(elements=shape["bytes"] // WORD, devices=shape["devices"])
    rows, length = (1, shape["M"]) if name == "gelu" else (shape["M"], shape["N"])
    return Rows(kind=name, rows=rows, length=length)


def read_timed(path: Path) -> Timed:
    """Read the CSV file at `path`, whose columns are `operator`, `shape` and `seconds`."""
    timed = []
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        pairs = (dimension.split("=") for dimension in row["shape"].split(";"))
        shape = {key: int(value) for key, value in pairs}
        timed.append((_operator(row["operator"], shape), float(row["seconds"])))
    return timed


def errors(fitted: Fitted, timed: Timed) -> NDArray[np.float64]:
    """Give log(modelled time / measured time) of each operator in `timed`, with these constants."""
    gpu = gpu_of(A100)
    modelled = [sum(critical(demand_of(gpu, fitted, op), fitted).values()) for op, _ in timed]
    ratios: NDArray[np.float64] = np.log(np.array(modelled) / [seconds for _, seconds in timed])
    return ratios


def _range_of(name: str) -> tuple[float, float, float]:
    return next(bounds for ending, bounds in _RANGES.items() if name.endswith(ending))


def fit(timed: Timed) -> Fitted:
    """Find the constants that give the least squared `errors` on the measurements in `timed`."""
    names = [field.name for field in dataclasses.fields(Fitted)]
    # The constants span many orders of magnitude, so the solver works on their logarithms.
    lowest, guess, highest = np.log([_range_of(name) for name in names]).T

    def constants(logs: NDArray[np.float64]) -> Fitted:
        return Fitted(**dict(zip(names, np.exp(logs).tolist(), strict=True)))

    solution = least_squares(
        lambda logs: errors(constants(logs), timed), guess, bounds=(lowest, highest)
    )
    return constants(solution.x)


if __name__ == "__main__":
    measured = read_timed(Path(sys.argv[1]))
    best = fit(measured)
    for key, value in dataclasses.asdict(best).items():
        print(f"{key}: float = {value:.3g}")
    relative_errors = np.abs(np.expm1(errors(best, measured)))
    print(
        f"On {len(measured)} operators, the median error is {np.median(relative_errors):.1%}, "
        f"and the largest is {relative_errors.max():.1%}."
    )
