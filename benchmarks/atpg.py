"""Run `stuckat atpg` on the ISCAS circuits or on built-in units, and check its counts and its time.

Each command is timed on one core, in CPU seconds from Python's start. The baseline is `stuckat
extract --all --no-confirm` on the same design in the same run, which simulates every fault on
random vectors and proves nothing.

The exit code is 1 if an ISCAS-85 circuit has other verdicts than the known ones, needs more vectors
than Atalanta, or takes over 20 s. Those figures are known only for stuck-at faults. For another
model it is 1 if such a circuit has an aborted fault or takes over 20 s.

    python benchmarks/atpg.py
    python benchmarks/atpg.py fma_bf16 fma_fp32 --no-baseline
    python benchmarks/atpg.py --fault-model transition
    python benchmarks/atpg.py s298 s1196 s5378 --fault-model transition --scheme launch-on-capture
"""

import argparse
import csv
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from stuckat.cli.output import print_table
from stuckat.gates.hdl.built_in_units import built_in_units
from stuckat.gates.netlist.fault_models import FAULT_MODELS, STUCK_AT

ISCAS = (
    Path(os.environ.get("STUCKAT_TEST_DATA", Path(__file__).parent / "../../shared/data")) / "iscas"
)
# The vectors that Atalanta, with its defaults, needs for all detectable faults.
ATALANTA = {"c432": 63, "c499": 56, "c880": 151, "c1355": 100, "c1908": 128, "c2670": 444}
ATALANTA |= {"c3540": 268, "c5315": 599, "c6288": 34, "c7552": 454}
CLOCKED = ("s298", "s1196", "s5378", "s35932")
MOST_SECONDS = 20


def run(*arguments: str) -> tuple[Any, float]:
    """Run a command of stuckat on one core, and return its JSON output and its CPU seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as folder:
        options = ["--scan", "--no-confirm", "--jobs", "1", "--json", "--out", f"{folder}/out"]
        command = [sys.executable, "-m", "stuckat", *arguments, *options]
        output = subprocess.run(command, check=True, capture_output=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(output), after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def meets_targets(row: dict[str, Any]) -> bool:
    """Tell whether an ISCAS-85 circuit's results are right, few enough and quick enough."""
    if row["atalanta"] is None:
        return bool(row["aborted"] == 0 and row["seconds"] < MOST_SECONDS)
    with (ISCAS / "faults.csv").open() as file:
        known = next(line for line in csv.DictReader(file) if line["circuit"] == row["design"])
    counts = int(known["collapsed"]), int(known["detectable"]), 0
    is_right = (row["faults"], row["detected"], row["aborted"]) == counts
    return bool(is_right and row["vectors"] <= row["atalanta"] and row["seconds"] < MOST_SECONDS)


def main() -> int:
    """Print a row for each design, and return the exit code."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", default=[*ATALANTA, *CLOCKED])
    parser.add_argument("--no-baseline", action="store_true", help="do not time `stuckat extract`")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--fault-model", choices=FAULT_MODELS, default=STUCK_AT.name)
    parser.add_argument("--scheme", help="as for `stuckat atpg`, if every design has a clock")
    options = parser.parse_args()
    model = ["--fault-model", options.fault_model]
    scheme = ["--scheme", options.scheme] if options.scheme else []
    atalanta = ATALANTA if options.fault_model == STUCK_AT.name else {}
    rows = []
    for name in options.designs:
        design = name if name in built_in_units() else str(ISCAS / f"{name}.bench")
        if design != name and not Path(design).exists():
            parser.error(
                f"{design} is missing: set STUCKAT_TEST_DATA (docs/project/contributing.md)"
            )
        counts, seconds = run("atpg", design, "--seed", options.seed, *model, *scheme)
        baseline = None if options.no_baseline else run("extract", design, "--all", *model)[1]
        row = {"design": name, **counts, "atalanta": atalanta.get(name), "seconds": seconds}
        row["times_extract"] = baseline and seconds / baseline
        row["meets_targets"] = meets_targets(row) if name in ATALANTA else None
        rows.append(row)
    print_table(rows, list(rows[0]))
    return int(any(row["meets_targets"] is False for row in rows))


if __name__ == "__main__":
    sys.exit(main())
