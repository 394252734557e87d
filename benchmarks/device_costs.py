"""Measure what injection and detection cost on a GPU. `make gpu-check` runs this, and prints it.

Each result is appended to a file as a line of JSON as soon as it is known, since this process may
be stopped at a time limit. The first line has the table's `rows`, `columns` and `caption`. Each
further one is a cell: its `row` and `column`, and either its `text`, or an `error` with `details`.

There are no targets, because none of these costs has yet been measured on a GPU.
"""

import argparse
import functools
import json
import statistics
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import stuckat
from language_model import (
    DECODED_TOKENS,
    DECODING_CONTEXT,
    PREFILL_TOKENS,
    TRAINING_BATCH,
    Workload,
    build_model,
    decoding,
    prefill,
    slowdown,
    training,
)
from timing import seconds

ROUNDS = {"cuda": 7, "cpu": 1}
# On the CPU, this script is only tried out. These sizes replace the model's there.
TINY_MODEL = {"vocab_size": 64, "hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 1}


def clean_time(workload: Workload, rounds: int) -> str:
    """Time a workload by itself."""

    def run_to_end() -> None:
        workload.run()
        if next(workload.model.parameters()).is_cuda:
            torch.cuda.synchronize()

    run_to_end()
    return f"{1000 * statistics.median(seconds(run_to_end) for _ in range(rounds)):.0f} ms"


def injection_cost(
    workload: Workload, rounds: int, *, unit: str, stage: str | None, must_hit: bool, **options: Any
) -> str:
    """Measure a fault's cost, and refuse a figure that is low because the fault did not act.

    Args:
        workload: What to time.
        rounds: How many pairs of runs to time.
        unit: The unit that has the fault.
        stage: The RTL stage of that unit, or None for any.
        must_hit: Whether some element must change. One cell of storage may meet no operand.
        **options: For `inject`.
    """
    fault = stuckat.open_db().sample(unit, stage=stage, seed=3)
    run = stuckat.inject(workload.model, fault, optimizer=workload.optimizer, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the fault ")  # The events are checked instead.
        ratio = slowdown(workload, run, rounds)
    outcomes = Counter(run.events["outcome"].to_pylist())
    if not outcomes or outcomes["unreachable"] or (must_hit and not outcomes["hit"]):
        raise RuntimeError(
            f"the ratio {ratio:.2f} may be too low, since {fault} did not act as it should: its "
            f"outcomes are {dict(outcomes)}"
        )
    return f"{ratio:.2f}×"  # noqa: RUF001


class _Watching(ExitStack):
    """A block that attaches the default detectors anew each time, and goes on with their steps."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._workload = workload
        self.monitors: list[stuckat.detect.Monitor] = []

    def __enter__(self) -> "_Watching":
        model, optimizer, run = self._workload
        first_step = DECODED_TOKENS * len(self.monitors)  # Each step checks another layer.
        monitor = stuckat.detect.watch(model, optimizer, on_alarm=id, first_step=first_step)
        self.monitors.append(self.enter_context(monitor))
        run()  # A monitor's first step surveys the model, and is not timed.
        if next(model.parameters()).is_cuda:
            torch.cuda.synchronize()
        return self


def detection_cost(workload: Workload, rounds: int) -> str:
    """Measure the default detectors' cost. None of them may raise an alarm, or stay idle."""
    block = _Watching(workload)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* never ran")
        ratio = slowdown(workload, block, rounds)
    if alarms := [alarm for monitor in block.monitors for alarm in monitor.alarms]:
        raise RuntimeError(f"a run without a fault raised an alarm: {alarms[0]}")
    return f"{ratio:.2f}×"  # noqa: RUF001


_arithmetic = functools.partial(
    injection_cost, unit="tensor_h100_bf16", stage="multiply", must_hit=True
)
_storage = functools.partial(injection_cost, unit="regfile", stage=None, must_hit=False)
_EXACT: dict[str, Any] = {"mode": "exact", "chip": stuckat.Chip.h100()}
ROWS: dict[str, Callable[[Workload, int], str]] = {
    "The time without stuckat": clean_time,
    "Exact mode with `Chip.h100()`, a fault in a tensor core": functools.partial(
        _arithmetic, **_EXACT
    ),
    "Exact mode with `Chip.h100()`, a fault in a register file": functools.partial(
        _storage, **_EXACT
    ),
    "Replay, one tile in each step": functools.partial(_arithmetic, mode="replay", density=1),
    "The default detectors": detection_cost,
}
COLUMNS: dict[str, Callable[[Any], Workload]] = {
    "Training": training,
    "Prefill": prefill,
    "Decoding": decoding,
}


def main() -> None:
    """Measure every cell of the table. One that fails does not stop the others."""
    parser = argparse.ArgumentParser(description="Measure costs on a GPU, for tools/gpu_check.py.")
    parser.add_argument("--device", choices=list(ROUNDS), required=True)
    parser.add_argument("--records", type=Path, required=True)
    options = parser.parse_args()
    is_trial, rounds = options.device == "cpu", ROUNDS[options.device]

    def record(**line: Any) -> None:
        with options.records.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    shape = "is tiny" if is_trial else "has the shape of SmolLM2-135M"
    caption = (
        f"The model {shape}, and has random weights in BF16. Training is one step on "
        f"{TRAINING_BATCH[0]} sequences of {TRAINING_BATCH[1]} tokens, prefill reads "
        f"{PREFILL_TOKENS} tokens, and decoding makes {DECODED_TOKENS} tokens after "
        f"{DECODING_CONTEXT}. A ratio is the time with stuckat divided by the time without, as "
        f"the median of {rounds} {'pair' if rounds == 1 else 'pairs'} of runs."
    )
    record(rows=list(ROWS), columns=list(COLUMNS), caption=caption)
    model = build_model(options.device, torch.bfloat16, **(TINY_MODEL if is_trial else {}))
    for row, measure in ROWS.items():
        for column, make_workload in COLUMNS.items():
            try:
                record(row=row, column=column, text=measure(make_workload(model), rounds))
            except Exception as error:
                first_line = f"{type(error).__name__}: {error}".splitlines()[0]
                record(row=row, column=column, error=first_line, details=traceback.format_exc())


if __name__ == "__main__":
    main()
