"""`stuckat extract` against KyuPy and a serial Verilator loop, on the same circuits.

All three give full responses, drop no fault, and must count the same errors. Ours is timed as a
whole command, from Python's start to the written database, without confirmation. Rounds alternate
between them, and each keeps its best, since a shared machine's speed drifts. For the same reason,
two cores are compared with the run on one just before, and the median of those ratios is given.
"""

import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from logic_rate import peak_rate, simulation_rate
from peers import Peer, kyupy, serial_loop
from stuckat.cli.output import print_table
from stuckat.core.reports.spelling import percent
from stuckat.core.seeds import choose
from stuckat.core.workers.parallel import available_cores
from stuckat.core.workers.progress import print_status, progress
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.revisions import Revision, revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.extractor.user_design.loading import load_design
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.jit.compiler import target_cpu
from stuckat.gates.netlist.faults import STEM, FaultList, fault_id
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import bundled_records
from timing import measured

VECTORS = 4_000_000
ROUNDS = 3
PEERS = {"KyuPy": (kyupy, 1 << 19), "Verilator": (serial_loop, 1 << 13)}  # with their vectors
PEER_FAULTS = 8
TARGETS = {("c6288", "KyuPy"): 75, ("c7552", "KyuPy"): 75, ("fma_bf16", "Verilator"): 1000}
TWO_CORE_TARGET = 1.7


def designs() -> dict[str, Revision]:
    """Give each circuit under its name on the command line."""
    found = {"fma_bf16": revision_of(built_in_unit("fma_bf16"), bundled_records())}
    data = Path(os.environ.get("STUCKAT_TEST_DATA", Path(__file__).parent / "../../shared/data"))
    for path in (data / "iscas" / f"{name}.bench" for name in ("c6288", "c7552")):
        if path.exists():
            found[str(path)] = load_design(path, {}).revision
        else:
            print_status(
                f"leaving out {path.name}: set STUCKAT_TEST_DATA (see docs/contributing.md)"
            )
    return found


def extract(design: str, vectors: int, jobs: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        command = ["extract", design, "--all", "--no-confirm", "--vectors", str(vectors)]
        return measured([*command, "--jobs", str(jobs), "--out", out], jobs)


def checked_peer(name: str, revision: Revision) -> Peer:
    """Prepare a peer on a few faults, and stop unless it counts the errors that we do."""
    netlist, (prepare, vectors) = revision.netlist, PEERS[name]
    listed, stimulus = FaultList(netlist), make_stimulus(revision, vectors=vectors)
    sites = listed.collapsed // 2
    stems = np.flatnonzero((listed.pins[sites] == STEM) & (sites >= netlist.input_bits))
    chosen = stems[choose(0, "peers", len(stems), PEER_FAULTS)]
    faults = listed.faults(listed.collapsed[chosen])
    peer = prepare(netlist, faults, stimulus)
    table, _ = run_campaign(FastEngine(netlist), listed, chosen, stimulus, seed=0, jobs=1)
    ours = dict(zip(table["id"].to_pylist(), table["silent"].to_pylist(), strict=True))
    comparable = name != "KyuPy" or max(map(len, netlist.fanin)) <= 4  # it drops a fifth pin
    if comparable and peer()[1] != [ours.get(fault_id(netlist.name, f), 0) for f in faults]:
        raise SystemExit(f"{name} counts other errors in {netlist.unit}")
    return peer


def measure(design: str, revision: Revision) -> dict[str, float]:
    peers = {name: checked_peer(name, revision) for name in PEERS}
    netlist, short = revision.netlist, make_stimulus(revision, vectors=1 << 17)
    pairs = len(FaultList(netlist).collapsed) * VECTORS
    extract(design, 1, 1)  # so that the kernels are in the cache
    speedups = []
    best: dict[str, float] = defaultdict(float)
    with progress(f"{netlist.unit}: timing", ROUNDS) as advance:
        for _ in range(ROUNDS):
            rates = {name: PEER_FAULTS * PEERS[name][1] / run()[0] for name, run in peers.items()}
            steps, rates["simulating"] = simulation_rate(netlist, short)
            rates["peak"] = max(peak_rate() for _ in range(10))
            seconds, rates["MB"] = extract(design, VECTORS, 1)
            speedups.append(seconds / extract(design, VECTORS, min(2, available_cores()))[0])
            tenth, rates["MB for a tenth"] = extract(design, VECTORS // 10, 1)
            rates |= {"ours": pairs / seconds, "a tenth": pairs / 10 / tenth}
            rates["extracting"] = steps * VECTORS / seconds
            best |= {name: max(best[name], rate) for name, rate in rates.items()}
            advance(1)
    return best | {
        "two cores": statistics.median(speedups),
        "least": min(speedups),
        "most": max(speedups),
    }


def main() -> None:
    found = {each.netlist.unit: measure(name, each) for name, each in designs().items()}
    lines: dict[str, Callable[[dict[str, float]], str]] = {
        "KyuPy": lambda m: f"{m['KyuPy']:.2e}",
        "serial Verilator loop": lambda m: f"{m['Verilator']:.2e}",
        "stuckat extract, one core": lambda m: f"{m['ours']:.2e}",
        "  over KyuPy": lambda m: f"{m['ours'] / m['KyuPy']:,.0f}x",
        "  over Verilator": lambda m: f"{m['ours'] / m['Verilator']:,.0f}x",
        "two cores over one": lambda m: (
            f"{m['two cores']:.2f}x ({m['least']:.2f} to {m['most']:.2f})"
        ),
        "time over a tenth of the vectors": lambda m: f"{10 * m['a tenth'] / m['ours']:.1f}x",
        "memory over a tenth of the vectors": lambda m: f"{m['MB'] / m['MB for a tenth']:.2f}x",
        "memory": lambda m: f"{m['MB']:.0f} MB",
        "share of peak logic, simulating": lambda m: percent(m["simulating"] / m["peak"]),
        "share of peak logic, whole command": lambda m: percent(m["extracting"] / m["peak"]),
    }
    peak = max(each["peak"] for each in found.values())
    print(f"\n{VECTORS:,} vectors on {target_cpu()[0]}, whose peak is {peak:.2e} gates a second")
    title = "faults x vectors / s"
    rows = [{title: name} | {u: line(m) for u, m in found.items()} for name, line in lines.items()]
    print_table(rows, [title, *found])
    missed = [
        f"{unit} is under {target}x {peer}"
        for (unit, peer), target in TARGETS.items()
        if unit in found and found[unit]["ours"] < target * found[unit][peer]
    ]
    missed += [
        f"two cores give {unit} under {TWO_CORE_TARGET}x"
        for unit, each in found.items()
        if available_cores() > 1 and each["two cores"] < TWO_CORE_TARGET
    ]
    if missed:
        raise SystemExit("; ".join(missed))


if __name__ == "__main__":
    main()
