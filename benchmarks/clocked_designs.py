"""Measure fault simulation of clocked designs, and how its time grows with a systolic array's size.

The fast engine simulates only the logic that a batch of faults can disturb. The baseline is the
same engine, told that every fault disturbs everything, so that each batch of 2,048 faults runs the
whole netlist. Both must give the same signatures. What is timed is a whole campaign on one core:
the fault-free run, the grouping of faults, the simulation, and its reduction to signatures.

The first run maps two large arrays to gates, which takes about six minutes. They are then kept in
the cache. The signatures of the largest take 8 GB. The exit code is 1 if a figure misses its
target.
"""

import dataclasses
import json
import math
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import feather

from stuckat.cli.output import print_table
from stuckat.core.files.cache import cached_folder
from stuckat.core.workers.progress import print_status
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.extract import sample_faults
from stuckat.extractor.revisions import Revision, revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.extractor.user_design.loading import load_design
from stuckat.gates.hdl.built_in_synthesis import synthesise, yosys_version
from stuckat.gates.hdl.built_in_units import Bus, built_in_unit
from stuckat.gates.netlist.faults import Fault, FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.bits import BLOCK
from stuckat.gates.simulate.clocked import ClockedSimulator
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.steps import Indices, StepTable
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.database import bundled_records
from stuckat.signatures_db.storage.encoding import describe_netlist, gates_table, read_netlist
from timing import measure_command

# For each design: how many of its faults are simulated, and the least speed-up that we aim for.
# In s5378 most faults reach most of the logic, so both engines do about the same work. Its target
# only leaves room for the noise in a run of half a second.
SPEED_UPS = {
    "systolic_bf16": (20_000, 4.0),
    "cache_secded": (8_000, 1.0),
    "regfile": (8_000, 1.0),
    "s5378": (4_000, 0.8),
}
# The 12x12 array of this unit has a million faults. That of `systolic_bf16` has more than one
# extraction may hold.
ARRAY, SIDES, ARRAY_VECTORS = "systolic_e5m2", (4, 6, 12), 2048
GROWTH_TARGET = 1.25  # The time may grow with this power of the number of gates.
MEMORY_TARGET = 1.1  # the most memory that ten times the vectors may take, as a ratio


class _EverythingDisturbed(StepTable):
    def cone(self, steps: Indices) -> Indices:
        return np.arange(len(self.ports), len(self))


class WholeNetlistEngine(FastEngine):
    """The baseline: full batches of faults, in the order given, that each run every gate."""

    def __init__(self, netlist: Netlist) -> None:
        super().__init__(netlist)
        self._simulators[None] = ClockedSimulator(_EverythingDisturbed(netlist))

    def batches(self, faults: Sequence[Fault], jobs: int) -> list[list[Fault]]:
        return [list(faults[start : start + BLOCK]) for start in range(0, len(faults), BLOCK)]


def design(name: str) -> Revision | None:
    """Load a built-in unit or an ISCAS-89 circuit. Give None if the circuit's file is missing."""
    if not name[1:].isdigit():
        return revision_of(built_in_unit(name), bundled_records())
    data = Path(os.environ.get("STUCKAT_TEST_DATA", Path(__file__).parent / "../../shared/data"))
    if (path := data / "iscas" / f"{name}.bench").exists():
        return load_design(path, {}).revision
    print_status(f"leaving out {name}: set STUCKAT_TEST_DATA (see docs/project/contributing.md)")
    return None


def array(side: int) -> Revision:
    """Return the unit `ARRAY` with `side` rows and columns."""
    unit = built_in_unit(ARRAY)
    bundled = revision_of(unit, bundled_records())
    if side == unit.parameters["Rows"]:
        return bundled

    def resized(buses: Sequence[Bus]) -> tuple[Bus, ...]:
        return tuple(
            dataclasses.replace(bus, columns=tuple(f"{bus.port[0]}{n}" for n in range(side)))
            if len(bus.columns) > 1
            else bus
            for bus in buses
        )

    parameters = {**unit.parameters, "Rows": side, "Cols": side}
    larger = dataclasses.replace(
        unit, parameters=parameters, inputs=resized(unit.inputs), outputs=resized(unit.outputs)
    )

    def fill(folder: Path) -> None:
        mapped = synthesise(larger)
        (folder / "netlist.json").write_text(json.dumps(describe_netlist(mapped)))
        feather.write_feather(gates_table(mapped), folder / "gates.arrow")

    folder = cached_folder(f"array-{larger.source_digest()[:16]}-{yosys_version()}", fill)
    info = json.loads((folder / "netlist.json").read_text())
    netlist = read_netlist(info, feather.read_table(folder / "gates.arrow"))
    return dataclasses.replace(bundled, netlist=netlist, parameters=parameters)


def campaign(
    engine: FastEngine, stimulus: Stimulus, sample: int | None
) -> tuple[float, tuple[pa.Table, pa.Table]]:
    """Simulate a sample of the faults, or all for None. Return the seconds and the tables."""
    listed = FaultList(engine.netlist)
    chosen = sample_faults(engine.netlist, listed, sample, seed=0)
    start = time.perf_counter()
    tables = run_campaign(engine, listed, chosen, stimulus, seed=0, jobs=1)
    return time.perf_counter() - start, tables


def speed_up(revision: Revision, sample: int) -> dict[str, float]:
    """Time the baseline once, and our engine before and after it, so that a drift cancels out."""
    netlist, stimulus = revision.netlist, make_stimulus(revision)
    for kind in (FastEngine, WholeNetlistEngine):  # This compiles the kernels.
        campaign(kind(netlist), make_stimulus(revision, vectors=128), sample)
    before, ours = campaign(FastEngine(netlist), stimulus, sample)
    baseline, theirs = campaign(WholeNetlistEngine(netlist), stimulus, sample)
    after, _ = campaign(FastEngine(netlist), stimulus, sample)
    if not all(mine.equals(other) for mine, other in zip(ours, theirs, strict=True)):
        raise SystemExit(f"the two engines give different signatures for {netlist.unit}")
    return {"vectors": stimulus.vectors, "ours": (before + after) / 2, "baseline": baseline}


def report_speed_ups() -> list[str]:
    """Print the table of speed-ups, and return the targets that were missed."""
    rows, missed = [], []
    for name, (sample, target) in SPEED_UPS.items():
        if revision := design(name):
            figures = speed_up(revision, sample)
            ratio = figures["baseline"] / figures["ours"]
            rows.append(
                {
                    "design": name,
                    "faults": f"{sample:,}",
                    "vectors": f"{figures['vectors']:,}",
                    "seconds": f"{figures['ours']:.1f}",
                    "rate": f"{sample * figures['vectors'] / figures['ours']:.2e}",
                    "whole netlist, seconds": f"{figures['baseline']:.1f}",
                    "speed-up": f"{ratio:.1f}x",
                }
            )
            if ratio < target:
                missed.append(f"the speed-up of {name} is below {target}")
    print("\nA rate is faults x vectors a second, on one core.")
    print_table(rows, list(rows[0]))
    return missed


def report_growth(sides: Sequence[int] = SIDES) -> list[str]:
    """Print the time of all faults for each size of array, and return the missed targets."""
    rows, sizes = [], []
    for side in sides:
        revision = array(side)
        netlist, stimulus = revision.netlist, make_stimulus(revision, vectors=ARRAY_VECTORS)
        faults = len(FaultList(netlist).collapsed)
        seconds = campaign(FastEngine(netlist), stimulus, None)[0]
        # The baseline would take an hour on the largest array. Its batches all cost the same, so
        # one is timed, after the work that they share.
        whole = WholeNetlistEngine(netlist)
        whole.prepare(stimulus)
        baseline = campaign(whole, stimulus, BLOCK)[0] * faults / BLOCK
        sizes.append((netlist.gate_count, seconds))
        rows.append(
            {
                "array": f"{side}x{side}",
                "gates": f"{netlist.gate_count:,}",
                "faults": f"{faults:,}",
                "seconds": f"{seconds:.1f}",
                "microseconds a fault": f"{1e6 * seconds / faults:.0f}",
                "whole netlist, estimated seconds": f"{baseline:,.0f}",
                "speed-up": f"{baseline / seconds:.0f}x",
            }
        )
    print(f"\nAll faults of {ARRAY}, on {ARRAY_VECTORS:,} vectors:")
    print_table(rows, list(rows[0]))
    gate_ratio, time_ratio = np.divide(sizes[-1], sizes[0])
    power = math.log(time_ratio) / math.log(gate_ratio)
    print(
        f"{gate_ratio:.1f} times the gates take {time_ratio:.1f} times as long: power {power:.2f}."
    )
    if power > GROWTH_TARGET:
        return [f"the time grows faster than the gates to the power {GROWTH_TARGET}"]
    return []


def report_memory() -> list[str]:
    """Print how a command's memory grows with the vectors, and return the missed targets."""
    megabytes = []
    for vectors in (8192, 81920):
        with tempfile.TemporaryDirectory() as out:
            command = ["extract", "systolic_bf16", "--sample", "50", "--no-confirm", "--out", out]
            megabytes.append(measure_command([*command, "--vectors", str(vectors)], 1).megabytes)
    ratio = megabytes[1] / megabytes[0]
    print(f"\nTen times the vectors take {ratio:.2f} times the memory ({megabytes[1]:.0f} MB).")
    return ["memory grows with the number of vectors"] if ratio > MEMORY_TARGET else []


def main() -> None:
    """Print every figure, and exit with an error if one misses its target."""
    if missed := report_speed_ups() + report_memory() + report_growth():
        raise SystemExit("; ".join(missed))


if __name__ == "__main__":
    main()
