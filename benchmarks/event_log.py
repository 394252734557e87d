"""Measure the memory of an `inject` block after a million steps, relative to that after 10,000.

Each case runs in a process of its own. Its memory is that process's resident size, sampled every
1,000 steps. At the end, the log is read back in pieces, and every row must be there. The exit code
is 1 if a case grows by more than the target.

A real model would need weeks for so many steps, so two things stand in for it:

- A single linear layer, in exact mode and in replay. Even that takes ten minutes, so by default it
  runs in one step of ten, and the other steps are skipped. The fault is active in all of them, and
  replay logs a row for each. Pass `--every 1` to run the layer in every step.
- The log alone, which is given the 500 rows a step of a real model in exact mode, for a twentieth
  of the steps.
"""

import argparse
import multiprocessing
import random
import sys
import warnings
from collections.abc import Callable
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import nn

import stuckat
from stuckat.cli.output import print_table
from stuckat.core.workers.progress import progress
from stuckat.injector.events import EventLog

MAX_GROWTH = 1.02  # the target: the largest memory, divided by that in the first 1% of the steps
FAULT = "fma_bf16.9ee4f1.n1549p1.sa1"
STEPS_PER_SAMPLE = 1000
ROWS_PER_STEP = 500  # of a language model with 30 blocks, in a training step


def measure(
    take_step: Callable[[int], None], count_rows: Callable[[int, int], int], steps: int, rows: int
) -> dict[str, Any]:
    """Take many steps, read their log back, and return a line of the table.

    Args:
        take_step: Takes the step with a given number.
        count_rows: Reads the rows from one step up to another, and counts them.
        steps: How many steps to take.
        rows: How many rows those steps must log.
    """
    process, megabytes = psutil.Process(), []
    for step in range(steps):
        take_step(step)
        if (step + 1) % STEPS_PER_SAMPLE == 0:
            megabytes.append(process.memory_info().rss / 2**20)
    found = sum(count_rows(start, start + 500) for start in range(0, steps, 500))
    if found != rows:
        raise RuntimeError(f"the log has {found:,} rows, and should have {rows:,}")
    early, largest = max(megabytes[: max(len(megabytes) // 100, 1)]), max(megabytes)
    return {
        "steps": steps,
        "rows": rows,
        "early MB": round(early),
        "largest MB": round(largest),
        "ratio": largest / early,
    }


def injected(mode: str, steps: int, every: int) -> dict[str, Any]:
    """Measure a block around a linear layer, which runs in one step of `every`."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters())
    run = stuckat.inject(
        model, FAULT, optimizer=optimizer, mode=mode, phase="fwd_outputs", stop=steps
    )

    def take_step(step: int) -> None:
        if step % every == 0:
            model(x.normal_())
        run.skip_step()

    rows = steps if mode == "replay" else len(range(0, steps, every))
    warnings.filterwarnings("ignore", "the fault .* reached nothing in")  # the skipped steps
    with run, torch.no_grad():
        return measure(take_step, lambda *span: len(run.events_between(*span)), steps, rows)


def log_alone(steps: int) -> dict[str, Any]:
    """Measure the log alone. Its errors are random, so that they compress no better than real."""
    log, generator = EventLog(), random.Random(0)
    layers = [f"model.layers.{number}.mlp.up_proj" for number in range(ROWS_PER_STEP)]

    def take_step(step: int) -> None:
        for layer in layers:
            log.add_row(
                step=step,
                site=0,
                fault=FAULT,
                rank=0,
                layer=layer,
                phase="fwd_outputs",
                outcome="hit",
                mode="exact",
                elements=generator.getrandbits(10),
                max_error=generator.random(),
                severity=generator.random(),
            )

    return measure(
        take_step, lambda *span: len(log.table(range(*span))), steps, steps * ROWS_PER_STEP
    )


def main() -> int:
    """Print each case's memory, and return the exit code."""
    parser = argparse.ArgumentParser(description="Measure the memory of a long injection.")
    parser.add_argument("--steps", type=int, default=1_000_000, help="at least 20,000")
    parser.add_argument(
        "--every", type=int, default=10, help="the steps for each call of the layer"
    )
    options = parser.parse_args()
    if options.steps < 20 * STEPS_PER_SAMPLE or options.every < 1:
        parser.error("--steps must be at least 20,000, and --every at least 1")
    cases: dict[str, tuple[Callable[..., dict[str, Any]], tuple[Any, ...]]] = {
        "exact mode": (injected, ("exact", options.steps, options.every)),
        "replay": (injected, ("replay", options.steps, options.every)),
        "the log alone": (log_alone, (options.steps // 20,)),
    }
    lines: list[dict[str, Any]] = []
    with progress("logging", len(cases)) as advance:
        for name, (function, arguments) in cases.items():
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                lines.append({"case": name} | pool.apply(function, arguments))
            advance(1)
    print_table([line | {"ratio": f"{line['ratio']:.3f}"} for line in lines], list(lines[0]))
    return int(max(line["ratio"] for line in lines) > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
