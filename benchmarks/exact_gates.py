"""Measure what a faulty unit's gates alone cost in exact mode, over many faults.

The time of the gates depends on where the fault lies, and a whole model can be timed with only a
few faults. So this benchmark times just the faulty and the fault-free sums, for the linear layers
of one block of SmolLM2-135M, on one core. Each figure is that time divided by the time of torch's
FP32 matmuls for the same layers. The exit code is 1 if the median fault misses a target.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import stuckat
from stuckat.cli.output import print_table
from stuckat.core.formats import Format
from stuckat.core.workers.progress import progress
from stuckat.gates.exact.chains import Patterns
from stuckat.gates.exact.multiplier import MultiplyAddUnit
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import Tiling, tiling_of
from stuckat.injector.faults import source_of
from stuckat.injector.hardware import unit_of
from timing import median_ratio, seconds

UNITS = ("tensor_h100_bf16", "systolic_bf16")
FAULTS, ROUNDS = 24, 5
# The (inputs, outputs) of attention's four projections, and of the three feed-forward layers.
LAYERS = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
BLOCKS = 8  # The blocks' weights take turns, so that they do not stay in the CPU's caches.
# Each case's chip, its tokens, and the gates' share of the overhead that exact mode is allowed.
CASES = {
    "decoding, H100": (stuckat.Chip.h100(), 1, 0.3),
    "512 tokens, H100": (stuckat.Chip.h100(), 512, 0.05),
    "512 tokens, default chip": (stuckat.Chip(), 512, 0.25),
}


@functools.cache
def _random_rows(fmt: Format, rows: int, k: int, side: int) -> Patterns:
    return fmt.encode(np.random.default_rng([rows, k, side]).normal(size=(rows, k))).astype("u2")


def calls_for(
    unit: MultiplyAddUnit, chip: stuckat.Chip, shapes: Sequence[tuple[int, ...]]
) -> list[tuple[Tiling, tuple[Patterns, Patterns], int]]:
    """Return the first arguments of `unit.sums` for matmuls of the shapes (batch, m, n, k)."""
    calls = []
    for batch, m, n, k in shapes:
        tiling = tiling_of(chip, 0, unit.cells(chip, (0, 0, 0)), (batch, m, n))
        a, b = (_random_rows(unit.formats[i], tiling.padded_rows(i), k, i) for i in (0, 1))
        calls.append((tiling, (a, b), k))
    return calls


def gates_of_a_block(unit: MultiplyAddUnit, chip: stuckat.Chip, tokens: int) -> Callable[[], None]:
    """Return a function that sums the faulty unit's outputs in each layer, on random operands."""
    calls = calls_for(unit, chip, [(1, tokens, n, k) for k, n in LAYERS])

    def run() -> None:
        for tiling, operands, k in calls:
            unit.sums(tiling, operands, k, 1)

    return run


def main() -> None:
    """Print each unit's ratios, and exit with an error if a median misses its target."""
    torch.set_num_threads(1)
    blocks = itertools.cycle([[torch.randn(n, k) for k, n in LAYERS] for _ in range(BLOCKS)])

    def ratio(unit: MultiplyAddUnit, chip: stuckat.Chip, tokens: int) -> float:
        inputs = {k: torch.randn(tokens, k) for k, _ in LAYERS}
        gates = gates_of_a_block(unit, chip, tokens)
        gates()  # compiles the kernels

        def matmuls() -> None:
            for weight in next(blocks):
                torch.nn.functional.linear(inputs[weight.shape[1]], weight)

        return median_ratio(lambda: seconds(matmuls), lambda: seconds(gates), ROUNDS)

    db, rows = stuckat.open_db(), list[dict[str, Any]]()
    with progress("timing the gates", len(UNITS) * FAULTS) as advance:
        for name in UNITS:
            ratios: dict[str, list[float]] = {case: [] for case in CASES}
            for seed in range(FAULTS):
                unit = unit_of(*source_of(db.sample(name, seed=seed)))
                assert not isinstance(unit, Storage)
                for case, (chip, tokens, _) in CASES.items():
                    ratios[case].append(ratio(unit, chip, tokens))
                advance(1)
            for case, values in ratios.items():
                summary = {"median": statistics.median(values), "mean": statistics.mean(values)}
                summary |= {"worst": max(values), "target": CASES[case][2]}
                rows.append({"unit": name, "case": case, **summary})
    print(
        f"\nThe gates' time, relative to torch's FP32 matmuls, over {FAULTS} faults of each unit."
    )
    columns = list(rows[0])
    print_table(rows, columns, **dict.fromkeys(columns[2:], "{:.3f}".format))
    if misses := [f"{row['unit']}, {row['case']}" for row in rows if row["median"] > row["target"]]:
        raise SystemExit(f"slower than the target: {'; '.join(misses)}")


if __name__ == "__main__":
    main()
