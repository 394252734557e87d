"""Measure how long `stuckat detect` takes on a log of a million steps, in each format.

Each log holds a loss, a gradient norm, a learning rate and an epoch, as its tool writes them. The
benchmark times `read_log`, checks the losses that it returns, and times the whole command in a new
process on one core. The baseline is `pandas.read_csv` on the same numbers. The exit code is 1 if a
command takes longer than the target.

Event files have no target, and get a twentieth of the steps, because TensorBoard's library checks
each record's checksum in Python. Their baseline is that library's `EventAccumulator`.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from stuckat.cli.output import print_table
from stuckat.detect.logs.series import LogOptions, read_log
from timing import seconds

MAX_SECONDS = 10  # the target for the whole command, on a million steps
EVENT_SHARE = 20

MEGATRON = (
    " [2026-01-02 03:04:05.678901] iteration {step:8d}/ 1000000 | consumed samples: {step:12d} |"
    " elapsed time per iteration (ms): 100.1 | learning rate: {learning_rate:.6E} |"
    " global batch size:   512 | lm loss: {loss:.6E} | loss scale: 1.0 |"
    " grad norm: {grad_norm:.3f} | number of skipped iterations:   0 |"
    " number of nan iterations:   0 |\n"
)
TORCHTITAN = (
    "[rank0]:[titan] 2026-01-02 03:04:05,678 - root - INFO - \x1b[31mstep: {step:2}  "
    "\x1b[32mloss: {loss:8.5f}  \x1b[38;2;180;60;0mgrad_norm: {grad_norm:7.4f}  "
    "\x1b[38;2;54;234;195mmemory: 41.20GiB(51.50%)  \x1b[34mtps: 12,345  \x1b[36mtflops: 412.56  "
    "\x1b[35mmfu: 41.70%\x1b[39m\n"
)
TRAINER = (
    "\r          \r{{'loss': '{loss:.4g}', 'grad_norm': '{grad_norm:.4g}', "
    "'learning_rate': '{learning_rate:.4g}', 'epoch': '{epoch:.4g}'}}\n"
    "\r 50%|\u2588\u2588\u2588\u2588\u2588     | {step}/1000000 [10:00<10:00, 17.90it/s]"
)
JSON_RECORD = (
    '{{"epoch": {epoch}, "grad_norm": {grad_norm}, "learning_rate": {learning_rate}, '
    '"loss": {loss}, "step": {step}}}\n'
)


def training_run(steps: int) -> Any:
    """Return a table with the numbers of a healthy run."""
    rng, share = np.random.default_rng(0), np.arange(steps) / steps
    return pa.table(
        {
            "step": np.arange(steps) + 1,
            "loss": 2 + np.exp(-5 * share) + rng.normal(0, 0.02, steps),
            "grad_norm": rng.lognormal(0, 0.05, steps),
            "learning_rate": 1e-3 * (1 - share),
            "epoch": 3 * share,
        }
    )


def records(table: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows of a table."""
    for batch in table.to_batches(10_000):
        yield from batch.to_pylist()


def write_lines(template: str, table: Any, path: Path) -> None:
    """Write a line for each row."""
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(map(template.format_map, records(table)))


def write_quoted(table: Any, path: Path) -> None:
    """Write a CSV file whose quoted cells hold commas."""
    pyarrow.csv.write_csv(table.append_column("tags", pa.repeat("a, b", len(table))), path)


def write_state(table: Any, path: Path) -> None:
    """Write a `trainer_state.json`, indented as the `Trainer` does."""
    template = "    " + JSON_RECORD.replace('{{"', '{{\n      "').replace(', "', ',\n      "')
    history = ",\n".join(map(template.replace("}}\n", "\n    }}").format_map, records(table)))
    path.write_text(f'{{\n  "global_step": {len(table)},\n  "log_history": [\n{history}\n  ]\n}}\n')


def write_events(table: Any, path: Path) -> None:
    """Write an event file with four scalars in each step."""
    with path.open("wb") as file:
        writer = RecordWriter(file)
        for record in records(table):
            step = record.pop("step")
            for name, value in record.items():
                event = Event(step=step, wall_time=1.7e9 + step)
                event.summary.value.add(tag=f"train/{name}", simple_value=value)
                writer.write(event.SerializeToString())


EVENTS = "events.out.tfevents.0"
WRITERS: dict[str, Callable[[Any, Path], None]] = {
    "log.csv": pyarrow.csv.write_csv,
    "quoted.csv": write_quoted,
    "log.parquet": pq.write_table,
    "log.jsonl": functools.partial(write_lines, JSON_RECORD),
    "trainer_state.json": write_state,
    "megatron.log": functools.partial(write_lines, MEGATRON),
    "torchtitan.log": functools.partial(write_lines, TORCHTITAN),
    "trainer.log": functools.partial(write_lines, TRAINER),
    EVENTS: write_events,
}


def run_command(path: Path) -> None:
    """Run `stuckat detect` with its defaults. An alarm is no failure here."""
    command = [sys.executable, "-m", "stuckat", "detect", str(path), "--json"]
    json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def measure(path: Path, table: Any, baseline: float) -> dict[str, Any]:
    """Read a log that holds `table`, run the command on it, and return a line of the results."""
    start = time.perf_counter()
    series = next(series for series in read_log(path, LogOptions()) if "loss" in series.name)
    reading = time.perf_counter() - start
    np.testing.assert_array_equal(series.steps, table["step"])
    np.testing.assert_allclose(series.values, table["loss"], atol=1e-3)
    return {
        "log": path.name,
        "steps": len(table),
        "MB": round(path.stat().st_size / 1e6),
        "reading s": reading,
        "ratio to baseline": reading / baseline,
        "command s": seconds(lambda: run_command(path)),
    }


def main() -> int:
    """Print each format's times, and return the exit code."""
    parser = argparse.ArgumentParser(description="Measure `stuckat detect` on long logs.")
    parser.add_argument("--steps", type=int, default=1_000_000, help="at least 10,000")
    parser.add_argument("--log", action="append", choices=WRITERS, help="default: all")
    options = parser.parse_args()
    if options.steps < 10_000:
        parser.error("--steps must be at least 10,000")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    whole_run, lines = training_run(options.steps), []
    with tempfile.TemporaryDirectory() as folder:
        plain = Path(folder, "baseline.csv")
        pyarrow.csv.write_csv(whole_run, plain)
        pandas_seconds = min(seconds(lambda: pandas.read_csv(plain)) for _ in range(2))
        for name in options.log or WRITERS:
            path = Path(folder, name)
            table = whole_run[: options.steps // EVENT_SHARE] if name == EVENTS else whole_run
            WRITERS[name](table, path)
            baseline = pandas_seconds
            if name == EVENTS:
                baseline = seconds(EventAccumulator(str(path), {"scalars": 0}).Reload)
            lines.append(measure(path, table, baseline))
            path.unlink()
    print_table(lines, list(lines[0]))
    print(f"pandas.read_csv: {pandas_seconds:.2f} s")
    return int(any(line["command s"] > MAX_SECONDS for line in lines if line["log"] != EVENTS))


if __name__ == "__main__":
    sys.exit(main())
