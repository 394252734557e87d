"""Fit the GPU model's constants to single operators that were timed on A100s, and print them.

    python tools/fit_gpu.py a100_operators.csv

docs/contributing.md says where that file comes from. Copy the result into `dse/gpu/hardware.py`.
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

Timed = list[tuple[Operator, float]]

# The least value, the first guess and the most. A launch takes microseconds, and so on.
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
    if name == "matmul":
        return Matmul(m=shape["M"], n=shape["N"], k=shape["K"])
    if name == "allreduce":
        return AllReduce(elements=shape["bytes"] // WORD, devices=shape["devices"])
    rows, length = (1, shape["M"]) if name == "gelu" else (shape["M"], shape["N"])
    return Rows(kind=name, rows=rows, length=length)


def read_timed(path: Path) -> Timed:
    timed = []
    for row in csv.DictReader(path.read_text(encoding="utf-8").splitlines()):
        pairs = (each.split("=") for each in row["shape"].split(";"))
        shape = {key: int(value) for key, value in pairs}
        timed.append((_operator(row["operator"], shape), float(row["seconds"])))
    return timed


def errors(fitted: Fitted, timed: Timed) -> NDArray[np.float64]:
    """Give the logarithms of the model's times over the measured ones."""
    gpu = gpu_of(A100)
    modelled = [sum(critical(demand_of(gpu, fitted, op), fitted).values()) for op, _ in timed]
    ratios: NDArray[np.float64] = np.log(np.array(modelled) / [seconds for _, seconds in timed])
    return ratios


def fit(timed: Timed) -> Fitted:
    names = [each.name for each in dataclasses.fields(Fitted)]
    ranges = [next(own for end, own in _RANGES.items() if name.endswith(end)) for name in names]
    least, guess, most = np.log(ranges).T

    def fitted(logs: NDArray[np.float64]) -> Fitted:
        return Fitted(**dict(zip(names, np.exp(logs).tolist(), strict=True)))

    return fitted(least_squares(lambda x: errors(fitted(x), timed), guess, bounds=(least, most)).x)


if __name__ == "__main__":
    measured = read_timed(Path(sys.argv[1]))
    for key, value in dataclasses.asdict(found := fit(measured)).items():
        print(f"{key}: float = {value:.3g}")
    left = np.abs(np.expm1(errors(found, measured)))
    print(f"errors of {len(left)} operators: median {np.median(left):.1%}, most {left.max():.1%}")
