"""Measure what a fault in a cache or a register file costs in exact mode.

Each figure is the time of a faulty training step, or of decoding, relative to a clean one. The
model has a fifth of SmolLM2-135M's layers and of its vocabulary, so its matmuls keep their
proportions. The exit code is 1 if a training step is slower than its target.
"""

from typing import Any

import torch

import stuckat
from language_model import SMOLLM2_135M, Workload, build_model, decoding, slowdown, training
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress

MAX_TRAINING_RATIO = 1.5
SCALE, ROUNDS = 5, 5
CHIPS = {"H100": stuckat.Chip.h100(), "default chip": stuckat.Chip()}
# The cost grows with the number of values in the array that a fault can change. Most faults are in
# a cell, and change one. A port reaches all 32 registers, or 64 of the cache's 256 values.
FAULTS = {
    "a register's cell": "regfile.69d105.n3063.sa1",
    "the register file's port": "regfile.69d105.n13.sa1",
    "a cache's cell": "cache.5b597c.n28273.sa1",
    "the cache's port": "cache.5b597c.n16.sa1",
    "the cache's SECDED checker": "cache_secded.eef36c.n17431.sa0",
}


def ratio(workload: Workload, fault: str, chip: stuckat.Chip) -> float:
    """Divide a workload's faulty time by its clean time. Exit if the fault changed nothing."""
    run = stuckat.inject(workload.model, fault, optimizer=workload.optimizer, chip=chip)
    result = slowdown(workload, run, ROUNDS)
    if "hit" not in run.events["outcome"].to_pylist():
        raise SystemExit(f"{fault} changed no matmul on {chip}")
    return result


def main() -> None:
    """Print the ratios, and exit with an error if a training step misses its target."""
    sizes = {key: int(SMOLLM2_135M[key]) // SCALE for key in ("num_hidden_layers", "vocab_size")}
    model = build_model("cpu", torch.float32, **sizes)
    workloads = {"training": training(model), "decoding": decoding(model)}
    columns = {f"{task}, {chip}": (task, chip) for task in workloads for chip in CHIPS}
    rows: list[dict[str, Any]] = [{"fault in": name} for name in FAULTS]
    with progress("timing storage faults", len(FAULTS) * len(columns)) as advance:
        for row, fault in zip(rows, FAULTS.values(), strict=True):
            for column, (task, chip) in columns.items():
                row[column] = ratio(workloads[task], fault, CHIPS[chip])
                advance(1)
    print("\nThe time with a fault in storage, relative to the time without.")
    print_table(rows, list(rows[0]), **dict.fromkeys(columns, "{:.2f}x".format))
    too_slow = [
        f"{row['fault in']} on the {chip}"
        for row in rows
        for chip in CHIPS
        if row[f"training, {chip}"] > MAX_TRAINING_RATIO
    ]
    if too_slow:
        raise SystemExit(f"slower than the target of {MAX_TRAINING_RATIO}x: {'; '.join(too_slow)}")


if __name__ == "__main__":
    main()
