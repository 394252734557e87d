"""Compare the speed of `stuckat extract` with that of KyuPy and of a serial Verilator loop.

All three simulate the same circuits, compute every output for every fault and input vector, and
must count the same errors. stuckat is timed as a whole command, from Python's start to the written
database, but with `--no-confirm`. For the other two, the *peers*, only the simulation is timed.

stuckat is timed with 4 million vectors, and again with its default of 32,768. Most of that short
run is a *fixed cost*: the time that is left when the cost of each vector, as the long runs show it,
is taken off. The fixed cost is given as a multiple of the time of `python -c "import numpy,
pyarrow"`, which no run can avoid.

A shared machine's speed drifts. So each round times all three, and each keeps its best round. For
the same reason, a run on two cores is compared with the run on one core just before it. The exit
code is 1 if a figure misses its target.

The first run spends minutes on building each circuit's Verilator loop. For a quick look, run:

    python benchmarks/fault_simulation.py c6288 --peers KyuPy --rounds 1
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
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
from stuckat.extractor.revisions import Revision, bundled_netlists, revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.extractor.user_design.loading import load_design
from stuckat.gates.hdl.built_in_units import built_in_unit, built_in_units
from stuckat.gates.jit.compiler import target_cpu
from stuckat.gates.netlist.faults import GATE_OUTPUT, FaultList, fault_id
from stuckat.gates.simulate.fast import FastEngine
from timing import Cost, measure_command, seconds

CIRCUITS = ("fma_bf16", "c6288", "c7552")
VECTORS = 4_000_000
SHORT_RUNS = 3  # in each round, since a short run is cheap and is easily disturbed
# For each peer: the function that prepares it, and the number of vectors that it is timed on.
PEERS = {"KyuPy": (kyupy, 1 << 19), "Verilator": (serial_loop, 1 << 13)}
PEER_FAULTS = 8  # A peer takes the same time for every fault, so it is timed on only this many.
# The least speed-up that we aim for, by circuit and peer.
TARGETS = {("c6288", "KyuPy"): 75, ("c7552", "KyuPy"): 75, ("fma_bf16", "Verilator"): 1000}
# The same with the default vectors.
DEFAULT_TARGETS = {("c6288", "KyuPy"): 45, ("c7552", "KyuPy"): 60}
FIXED_COST_TARGETS = {"c6288": 5.0, "c7552": 5.0}  # the most, in multiples of the imports' time
TWO_CORE_TARGET = 1.7

Figures = dict[str, float]  # one circuit's measurements, by name


def designs(names: Sequence[str]) -> dict[str, Revision]:
    """Load built-in units and ISCAS circuits, each under the name that `stuckat extract` takes."""
    found = {}
    data = Path(os.environ.get("STUCKAT_TEST_DATA", Path(__file__).parent / "../../shared/data"))
    for name in names:
        path = data / "iscas" / f"{name}.bench"
        if name in built_in_units():
            found[name] = revision_of(built_in_unit(name), bundled_netlists())
        elif path.exists():
            found[str(path)] = load_design(path, {}).revision
        else:
            print_status(
                f"leaving out {path.name}: set STUCKAT_TEST_DATA (see docs/project/contributing.md)"
            )
    if not found or any(revision.netlist.flip_flops for revision in found.values()):
        raise SystemExit("name built-in units or ISCAS circuits that have no flip-flops")
    return found


def extract(design: str, vectors: int, jobs: int) -> Cost:
    """Measure `stuckat extract` on all of a design's faults, with `jobs` processes and cores."""
    with tempfile.TemporaryDirectory() as out:
        command = ["extract", design, "--all", "--no-confirm", "--vectors", str(vectors)]
        return measure_command([*command, "--jobs", str(jobs), "--out", out], jobs)


def _keep_to_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def python_seconds(*arguments: str) -> float:
    """Time Python on one core. `measure_command` would add the start of a second interpreter."""
    command = [sys.executable, *arguments]
    return seconds(
        lambda: subprocess.run(
            command, check=True, capture_output=True, preexec_fn=_keep_to_one_core
        )
    )


def short_runs(design: str) -> tuple[float, float]:
    """Return the least seconds of an extraction with the default vectors, and of the imports."""
    command = ["-m", "stuckat", "extract", design, "--all", "--no-confirm", "--jobs", "1"]
    extractions, imports = [], []
    for _ in range(SHORT_RUNS):
        with tempfile.TemporaryDirectory() as out:
            extractions.append(python_seconds(*command, "--out", out))
        imports.append(python_seconds("-c", "import numpy, pyarrow"))
    return min(extractions), min(imports)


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
    default_seconds, import_seconds = short_runs(design)
    default_vectors = make_stimulus(revision).vectors
    seconds_per_vector = (full.seconds - tenth.seconds) / (VECTORS - VECTORS // 10)
    fixed_seconds = default_seconds - default_vectors * seconds_per_vector
    return figures | {
        "rate": faults * VECTORS / full.seconds,
        "rate, tenth": faults * (VECTORS // 10) / tenth.seconds,
        "rate, default": faults * default_vectors / default_seconds,
        "fixed seconds": fixed_seconds,
        "fixed cost": fixed_seconds / import_seconds,
        "default vectors": default_vectors,
        "two cores": full.seconds / on_two_cores.seconds,
        "MB": full.megabytes,
        "MB, tenth": tenth.megabytes,
        "gates, peak": peak_gate_rate,
        "gates, simulator": simulator_gate_rate,
        "gates, command": gates_per_vector * VECTORS / full.seconds,
    }


def measure(design: str, revision: Revision, peer_names: Sequence[str], count: int) -> Figures:
    """Run `count` rounds. Return each rate's highest value, and each paired figure's median."""
    peers = {name: checked_peer(name, revision) for name in peer_names}
    extract(design, vectors=1, jobs=1)  # puts the compiled kernels into the cache
    rounds = []
    with progress(f"{revision.netlist.unit}: timing", count) as advance:
        for _ in range(count):
            rounds.append(measure_round(design, revision, peers))
            advance(1)
    highest = {name: max(figures[name] for figures in rounds) for name in rounds[0]}
    speedups = [figures["two cores"] for figures in rounds]
    medians = {
        name: statistics.median(figures[name] for figures in rounds)
        for name in ("two cores", "fixed seconds", "fixed cost")
    }
    return highest | medians | {"two cores, least": min(speedups), "two cores, most": max(speedups)}


def table_column(figures: Figures, peers: Sequence[str]) -> dict[str, str]:
    """Format one circuit's figures, under the titles of the table's rows."""
    rate, default_rate = figures["rate"], figures["rate, default"]
    spread = f"{figures['two cores, least']:.2f} to {figures['two cores, most']:.2f}"
    peak = figures["gates, peak"]
    return {
        **{f"rate of {peer}": f"{figures[peer]:.2e}" for peer in peers},
        f"our rate, {VECTORS:,} vectors": f"{rate:.2e}",
        **{f"  speed-up over {peer}": f"{rate / figures[peer]:,.0f}x" for peer in peers},
        "  speed-up from a second core": f"{figures['two cores']:.2f}x ({spread})",
        "  time, relative to a tenth of the vectors": f"{10 * figures['rate, tenth'] / rate:.1f}x",
        "  memory, relative to the same": f"{figures['MB'] / figures['MB, tenth']:.2f}x",
        "  memory": f"{figures['MB']:.0f} MB",
        "  share of the peak, while simulating": percent(figures["gates, simulator"] / peak),
        "  share of the peak, whole command": percent(figures["gates, command"] / peak),
        "our rate, default vectors": f"{default_rate:.2e}",
        "  number of vectors": f"{figures['default vectors']:,.0f}",
        **{
            f"  speed-up over {peer}, default vectors": f"{default_rate / figures[peer]:,.1f}x"
            for peer in peers
        },
        "  fixed cost": f"{figures['fixed seconds']:.2f} s",
        "  fixed cost, relative to importing NumPy and PyArrow": f"{figures['fixed cost']:.1f}x",
    }


def missed_targets(unit: str, figures: Figures) -> list[str]:
    """Describe each target that one circuit misses."""
    missed = [
        f"with {vectors} vectors, {unit} is less than {target} times as fast as {peer}"
        for vectors, rate, targets in (
            (f"{VECTORS:,}", figures["rate"], TARGETS),
            ("the default", figures["rate, default"], DEFAULT_TARGETS),
        )
        for (circuit, peer), target in targets.items()
        if circuit == unit and peer in figures and rate < target * figures[peer]
    ]
    if unit in FIXED_COST_TARGETS and figures["fixed cost"] > FIXED_COST_TARGETS[unit]:
        missed.append(f"{unit}'s fixed cost is over {FIXED_COST_TARGETS[unit]} times the imports")
    if available_cores() > 1 and figures["two cores"] < TWO_CORE_TARGET:
        missed.append(f"a second core speeds {unit} up by less than {TWO_CORE_TARGET} times")
    return missed


def main() -> None:
    """Print each circuit's figures, and exit with an error if one misses its target."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "circuits", nargs="*", default=CIRCUITS, help="built-in units or ISCAS-85 circuits"
    )
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    results = {
        revision.netlist.unit: measure(name, revision, options.peers, options.rounds)
        for name, revision in designs(options.circuits).items()
    }
    peak = max(figures["gates, peak"] for figures in results.values())
    print(f"\nA rate is faults x vectors a second, on one core of {target_cpu()[0]}.")
    print(f"That core's peak is {peak:.2e} gates a second.")
    if sys.dont_write_bytecode:
        print("Python is set to keep no bytecode, so the fixed cost may include compiling stuckat.")
    columns = {unit: table_column(figures, options.peers) for unit, figures in results.items()}
    rows = [
        {"figure": title} | {unit: column[title] for unit, column in columns.items()}
        for title in next(iter(columns.values()))
    ]
    print_table(rows, ["figure", *columns])
    missed = [miss for unit, figures in results.items() for miss in missed_targets(unit, figures)]
    if missed:
        raise SystemExit("; ".join(missed))


if __name__ == "__main__":
    main()
