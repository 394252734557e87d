"""Compare the speed of `stuckat extract` with that of KyuPy and of a serial Verilator loop.

All three simulate the same circuits, compute every output for every fault and input vector, and
must count the same errors. stuckat is timed as a whole command, from Python's start to the written
database, but with `--no-confirm`. For the other two, the *peers*, only the simulation is timed.

stuckat is timed with 4 million vectors, and again with its default of 32,768, where its start-up
takes most of the time.

A shared machine's speed drifts. So each round times all three, and each keeps its best round. For
the same reason, a run on two cores is compared with the run on one core just before it. The exit
code is 1 if a speed-up is below its target.
"""

import os
import statistics
import tempfile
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
from stuckat.gates.netlist.faults import GATE_OUTPUT, FaultList, fault_id
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.database import bundled_records
from timing import Cost, measure_command

VECTORS = 4_000_000
ROUNDS = 3
# For each peer: the function that prepares it, and the number of vectors that it is timed on.
PEERS = {"KyuPy": (kyupy, 1 << 19), "Verilator": (serial_loop, 1 << 13)}
PEER_FAULTS = 8  # A peer takes the same time for every fault, so it is timed on only this many.
# The least speed-up that we aim for, by circuit and peer.
TARGETS = {("c6288", "KyuPy"): 75, ("c7552", "KyuPy"): 75, ("fma_bf16", "Verilator"): 1000}
TWO_CORE_TARGET = 1.7

Figures = dict[str, float]  # one circuit's measurements, by name


def designs() -> dict[str, Revision]:
    """Return the circuits to time, each under the name that `stuckat extract` takes for it."""
    found = {"fma_bf16": revision_of(built_in_unit("fma_bf16"), bundled_records())}
    data = Path(os.environ.get("STUCKAT_TEST_DATA", Path(__file__).parent / "../../shared/data"))
    for path in (data / "iscas" / f"{name}.bench" for name in ("c6288", "c7552")):
        if path.exists():
            found[str(path)] = load_design(path, {}).revision
        else:
            print_status(
                f"leaving out {path.name}: set STUCKAT_TEST_DATA (see docs/project/contributing.md)"
            )
    return found


def extract(design: str, vectors: int | None, jobs: int) -> Cost:
    """Measure `stuckat extract` on all of a design's faults.

    Args:
        design: The design's name on the command line.
        vectors: How many vectors to simulate, or None for the command's default stimulus.
        jobs: How many processes, and cores, to use.
    """
    with tempfile.TemporaryDirectory() as out:
        command = ["extract", design, "--all", "--no-confirm"]
        if vectors is not None:
            command += ["--vectors", str(vectors)]
        return measure_command([*command, "--jobs", str(jobs), "--out", out], jobs)


def checked_peer(name: str, revision: Revision) -> Peer:
    """Prepare a peer to simulate a few faults. Exit unless it counts the same errors as we do."""
    netlist, (prepare, vectors) = revision.netlist, PEERS[name]
    listed, stimulus = FaultList(netlist), make_stimulus(revision, vectors=vectors)
    sites = listed.collapsed // 2
    stems = np.flatnonzero((listed.pins[sites] == GATE_OUTPUT) & (sites >= netlist.input_bits))
    chosen = stems[choose(0, "peers", len(stems), PEER_FAULTS)]
    faults = listed.faults(listed.collapsed[chosen])
    peer = prepare(netlist, faults, stimulus)
    table, _ = run_campaign(FastEngine(netlist), listed, chosen, stimulus, seed=0, jobs=1)
    ours = dict(zip(table["id"].to_pylist(), table["silent"].to_pylist(), strict=True))
    # KyuPy ignores a gate's pins beyond the fourth, and so gets wider gates wrong.
    comparable = name != "KyuPy" or max(map(len, netlist.fanin)) <= 4
    if comparable and peer()[1] != [ours.get(fault_id(netlist.name, f), 0) for f in faults]:
        raise SystemExit(f"{name} and stuckat count different errors in {netlist.unit}")
    return peer


def measure_round(design: str, revision: Revision, peers: dict[str, Peer]) -> Figures:
    """Time everything once. A simulator's rate is its faults times its vectors, per second."""
    faults = len(FaultList(revision.netlist).collapsed)
    figures = {name: PEER_FAULTS * PEERS[name][1] / run()[0] for name, run in peers.items()}
    gates_per_vector, simulator_gate_rate = simulation_rate(
        revision.netlist, make_stimulus(revision, vectors=1 << 17)
    )
    peak_gate_rate = max(peak_rate() for _ in range(10))
    full = extract(design, VECTORS, jobs=1)
    on_two_cores = extract(design, VECTORS, jobs=min(2, available_cores()))
    tenth = extract(design, VECTORS // 10, jobs=1)
    default = extract(design, vectors=None, jobs=1)
    default_vectors = make_stimulus(revision).vectors
    return figures | {
        "rate": faults * VECTORS / full.seconds,
        "rate, tenth": faults * (VECTORS // 10) / tenth.seconds,
        "rate, default": faults * default_vectors / default.seconds,
        "default vectors": default_vectors,
        "two cores": full.seconds / on_two_cores.seconds,
        "MB": full.megabytes,
        "MB, tenth": tenth.megabytes,
        "gates, peak": peak_gate_rate,
        "gates, simulator": simulator_gate_rate,
        "gates, command": gates_per_vector * VECTORS / full.seconds,
    }


def measure(design: str, revision: Revision) -> Figures:
    """Return each figure's highest value over the rounds. For two cores, take the median."""
    peers = {name: checked_peer(name, revision) for name in PEERS}
    extract(design, vectors=1, jobs=1)  # puts the compiled kernels into the cache
    rounds = []
    with progress(f"{revision.netlist.unit}: timing", ROUNDS) as advance:
        for _ in range(ROUNDS):
            rounds.append(measure_round(design, revision, peers))
            advance(1)
    highest = {name: max(figures[name] for figures in rounds) for name in rounds[0]}
    speedups = [figures["two cores"] for figures in rounds]
    return highest | {
        "two cores": statistics.median(speedups),
        "two cores, least": min(speedups),
        "two cores, most": max(speedups),
    }


def table_column(figures: Figures) -> dict[str, str]:
    """Format one circuit's figures, under the titles of the table's rows."""
    rate, default_rate = figures["rate"], figures["rate, default"]
    spread = f"{figures['two cores, least']:.2f} to {figures['two cores, most']:.2f}"
    peak = figures["gates, peak"]
    return {
        "rate of KyuPy": f"{figures['KyuPy']:.2e}",
        "rate of the Verilator loop": f"{figures['Verilator']:.2e}",
        f"our rate, {VECTORS:,} vectors": f"{rate:.2e}",
        "  speed-up over KyuPy": f"{rate / figures['KyuPy']:,.0f}x",
        "  speed-up over Verilator": f"{rate / figures['Verilator']:,.0f}x",
        "  speed-up from a second core": f"{figures['two cores']:.2f}x ({spread})",
        "  time, relative to a tenth of the vectors": f"{10 * figures['rate, tenth'] / rate:.1f}x",
        "  memory, relative to the same": f"{figures['MB'] / figures['MB, tenth']:.2f}x",
        "  memory": f"{figures['MB']:.0f} MB",
        "  share of the peak, while simulating": percent(figures["gates, simulator"] / peak),
        "  share of the peak, whole command": percent(figures["gates, command"] / peak),
        "our rate, default vectors": f"{default_rate:.2e}",
        "  number of vectors": f"{figures['default vectors']:,.0f}",
        "  speed-up over KyuPy, default vectors": f"{default_rate / figures['KyuPy']:,.1f}x",
    }


def main() -> None:
    """Print each circuit's figures, and exit with an error if a speed-up misses its target."""
    results = {
        revision.netlist.unit: measure(name, revision) for name, revision in designs().items()
    }
    peak = max(figures["gates, peak"] for figures in results.values())
    print(f"\nA rate is faults x vectors a second, on one core of {target_cpu()[0]}.")
    print(f"That core's peak is {peak:.2e} gates a second.")
    columns = {unit: table_column(figures) for unit, figures in results.items()}
    rows = [
        {"figure": title} | {unit: column[title] for unit, column in columns.items()}
        for title in columns["fma_bf16"]
    ]
    print_table(rows, ["figure", *columns])
    missed = [
        f"{unit} is less than {target} times as fast as {peer}"
        for (unit, peer), target in TARGETS.items()
        if unit in results and results[unit]["rate"] < target * results[unit][peer]
    ]
    missed += [
        f"a second core speeds {unit} up by less than {TWO_CORE_TARGET} times"
        for unit, figures in results.items()
        if available_cores() > 1 and figures["two cores"] < TWO_CORE_TARGET
    ]
    if missed:
        raise SystemExit("; ".join(missed))


if __name__ == "__main__":
    main()
