"""Measure what confirmation in Verilator adds to a first extraction, and what a second core gives.

Every run is *cold*: its cache has nothing that was made for its design. The cache does have what a
machine makes only once, which is Verilator, its runtime library and our kernels.

Each round times `stuckat extract UNIT` with `--no-confirm` on one core, and then with confirmation
on one core and on two. A figure is the median, over the rounds, of a ratio of those times. At the
end, a few units are regenerated as `make rtl` does it, on one core and on two. The exit code is 1
if a figure misses its target.
"""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from stuckat.cli.output import print_table
from stuckat.core.files.cache import cache_root
from stuckat.core.workers.parallel import available_cores
from stuckat.core.workers.progress import print_status
from stuckat.signatures_db.database import bundled_records
from stuckat.signatures_db.storage.writing import write_records
from timing import measure_command, seconds

ROUNDS = 3
# For each unit, the most that a confirmed extraction may take, relative to an unconfirmed one.
CONFIRMED_TARGETS = {"systolic_bf16": 6.0, "tensor_h100_bf16": 4.0}
TWO_CORE_TARGET = 1.8
REGENERATED = ("tensor_h100_e4m3", "tensor_h100_e5m2", "fma_e4m3", "fma_e5m2")
_WARM_UP = ("systolic_fp16", "tensor_h100_fp16", "fma_fp16")  # none of them is measured
# `stuckat bundle` takes every unit, and replaces the installed database. This program does neither.
_REGENERATE = """
import os, pathlib, sys
cores, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
from stuckat.extractor.bundle import regenerate
from stuckat.gates.hdl.built_in_units import built_in_unit
regenerate(map(built_in_unit, sys.argv[3:]), folder / "db", folder / "work", jobs=cores)
"""


@contextlib.contextmanager
def _using_cache(folder: Path) -> Iterator[None]:
    before = cache_root()
    os.environ["STUCKAT_CACHE"] = str(folder)
    try:
        yield
    finally:
        os.environ["STUCKAT_CACHE"] = str(before)


@contextlib.contextmanager
def _cold_cache(seed: Path) -> Iterator[Path]:
    """Use a copy of the cache `seed` during the block, and yield an empty folder for output."""
    with tempfile.TemporaryDirectory() as scratch:
        cache = shutil.copytree(seed, Path(scratch, "cache"), symlinks=True)
        with _using_cache(cache):
            yield Path(scratch)


def _seed_cache(folder: Path) -> Path:
    """Make a cache with the tools of the usual one, and the kernels that other units need."""
    measure_command(["extract", "fma_fp16", "--sample", "1", "--out", str(folder / "tools")], 2)
    seed = folder / "seed"
    seed.mkdir()
    for pattern in ("verilator-*/", "runtime-*/", "grammar-*/"):
        for tool in cache_root().glob(pattern):
            (seed / tool.name).symlink_to(tool)
    with _using_cache(seed):
        measure_command(["extract", *_WARM_UP, "--no-confirm", "--out", str(folder / "kernels")], 2)
    return seed


def time_extraction(seed: Path, unit: str, cores: int, *options: str) -> float:
    """Return the seconds that a cold `stuckat extract` of `unit` takes on `cores` cores."""
    with _cold_cache(seed) as scratch:
        command = ["extract", unit, *options, "--jobs", str(cores), "--out", str(scratch / "db")]
        return measure_command(command, cores).seconds


def time_regeneration(seed: Path, cores: int) -> float:
    """Return the seconds that a cold `make rtl` of only `REGENERATED` takes on `cores` cores."""
    records = [record for record in bundled_records() if record.info["unit"] in REGENERATED]
    with _cold_cache(seed) as scratch:
        write_records(scratch / "db", records)
        command = [sys.executable, "-c", _REGENERATE, str(cores), str(scratch), *REGENERATED]
        return seconds(lambda: subprocess.run(command, check=True, capture_output=True))


def measure(seed: Path, unit: str, cores: int) -> dict[str, float]:
    """Return a unit's figures, each as the median over the rounds."""
    rounds = []
    for number in range(1, ROUNDS + 1):
        print_status(f"{unit}: round {number} of {ROUNDS}")
        unconfirmed = time_extraction(seed, unit, 1, "--no-confirm")
        one_core, two_cores = (time_extraction(seed, unit, count) for count in (1, cores))
        rounds.append(
            {
                "seconds, unconfirmed": unconfirmed,
                "seconds, one core": one_core,
                "seconds, two cores": two_cores,
                "confirmed / unconfirmed": one_core / unconfirmed,
                "speed-up from a second core": one_core / two_cores,
            }
        )
    return {title: statistics.median(figures[title] for figures in rounds) for title in rounds[0]}


def main() -> None:
    """Print the figures, and exit with an error if one misses its target."""
    cores = min(2, available_cores())
    with tempfile.TemporaryDirectory() as scratch:
        seed = _seed_cache(Path(scratch))
        results = {unit: measure(seed, unit, cores) for unit in CONFIRMED_TARGETS}
        speedups = {unit: results[unit]["speed-up from a second core"] for unit in results}
        speedups["make rtl"] = time_regeneration(seed, 1) / time_regeneration(seed, cores)
    rows = [
        {"figure": title} | {unit: f"{results[unit][title]:.2f}" for unit in results}
        for title in results["systolic_bf16"]
    ]
    print_table(rows, ["figure", *results])
    print(
        f"Two cores regenerate {len(REGENERATED)} units {speedups['make rtl']:.2f} times as fast."
    )
    missed = [
        f"confirming makes {unit} take more than {target} times as long"
        for unit, target in CONFIRMED_TARGETS.items()
        if results[unit]["confirmed / unconfirmed"] > target
    ]
    missed += [
        f"a second core speeds {name} up by less than {TWO_CORE_TARGET} times"
        for name, speedup in speedups.items()
        if cores > 1 and speedup < TWO_CORE_TARGET
    ]
    if missed:
        raise SystemExit("; ".join(missed))


if __name__ == "__main__":
    main()
