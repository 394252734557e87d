"""Train healthy runs, and record where the self-calibrating statistics raise false alarms in them.

    python tools/healthy_logs.py                        # the held-out runs, which the docs report
    python tools/healthy_logs.py --set tuning --table build/tuning.csv

`healthy_training.py` defines the kinds of run. Each run's logs are kept under `--logs`, so a second
call trains only what is missing. The result is a CSV file with a row for each run, from which
`statistics_tables.py` makes the tables of docs/results/statistics.md.

Choose a statistic's constants on the tuning set only. The held-out set has other seeds, and three
more kinds. If it leads you to change a statistic, give it new seeds before you publish its figures.
"""

import argparse
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
import transformers

from healthy_training import KINDS, Row
from statistics_tables import DEFAULT, HEALTHY_RUNS, WATCHED
from stuckat.core.files.atomic import new_file
from stuckat.core.workers.progress import progress
from stuckat.detect import Detector
from stuckat.detect.logs.scan import default_alarms
from stuckat.detect.logs.series import LogOptions, read_log
from stuckat.detect.statistics.scores import RESIDUAL_RULES

# The kind and the seed of each run. The last three kinds are never used for tuning.
SETS = {
    "tuning": [
        *product(list(KINDS)[:6], range(20)),
        *product(list(KINDS)[:9], [*range(100, 112), *range(200, 208)]),
    ],
    "held_out": [*product(KINDS, range(300, 305))],
}
_FALSE_ALARM = 0.05


def _write(path: Path, rows: list[Row] | list[dict[str, object]]) -> None:
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    with new_file(path) as draft:
        pyarrow.csv.write_csv(pa.Table.from_pylist(rows), draft, options)


def train(kind: str, seed: int, folder: Path) -> None:
    """Train one run, and write log.csv and signals.csv. The log comes last, and marks it done."""
    rng = np.random.default_rng([seed, zlib.crc32(kind.encode())])
    torch.manual_seed(int(rng.integers(2**31)))
    record = KINDS[kind](rng)
    _write(folder / "signals.csv", record.signals)
    _write(folder / "log.csv", record.log)


def first_alarms(folder: Path) -> dict[str, object]:
    """Return a run's length, and the step of each detector's first alarm in it, or None."""
    log = read_log(folder / "log.csv", LogOptions())
    masks = default_alarms(log, _FALSE_ALARM)
    alarms = np.concatenate([series.steps[mask] for series, mask in zip(log, masks, strict=True)])
    signals = pyarrow.csv.read_csv(folder / "signals.csv")
    steps = signals["step"].to_numpy()
    row: dict[str, object] = {"steps": len(steps), DEFAULT: min(alarms.tolist(), default=None)}
    for name in RESIDUAL_RULES:
        # Told the run's true length, a detector has a lower threshold than `watch` gives it.
        detector = Detector(name, _FALSE_ALARM, len(steps))
        for signal in WATCHED:
            index = detector.first_alarm(signals[signal].to_numpy(), steps)
            row[f"{name} on {signal}"] = None if index is None else int(steps[index])
    return row


def main() -> None:
    """Train the runs of one set that are not there yet, and write the table of their alarms."""
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--set", choices=SETS, default="held_out")
    parser.add_argument("--logs", type=Path, default=Path("build/healthy_logs"))
    parser.add_argument("--table", type=Path, help="[default: the published table]")
    options = parser.parse_args()
    if options.set != "held_out" and not options.table:
        parser.error("only the held-out set is published; give --table")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    rows: list[dict[str, object]] = []
    with progress("training", len(SETS[options.set])) as advance:
        for kind, seed in SETS[options.set]:
            folder = options.logs / options.set / f"{kind}-{seed}"
            if not (folder / "log.csv").exists():
                train(kind, seed, folder)
            rows.append({"kind": kind, "seed": seed, **first_alarms(folder)})
            advance(1)
    _write(options.table or HEALTHY_RUNS, rows)
    print(
        f"stuckat detect alarmed in {sum(row[DEFAULT] is not None for row in rows)} of {len(rows)}"
    )


if __name__ == "__main__":
    main()
