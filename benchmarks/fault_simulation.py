"""The fast engine, distilling included, against a serial C++ loop in Verilator, on `fma_bf16`.

Both run the same netlist and vectors, with no fault dropping, and must count the same errors.
Then memory is measured as the vectors grow.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from stuckat.cocotb_tb import instrument
from stuckat.cocotb_tb.build import PROGRAM, compile_program
from stuckat.core.files import scratch_folder
from stuckat.core.parallel import cores
from stuckat.core.progress import progress
from stuckat.core.seeds import choose
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.revisions import revision_of
from stuckat.extractor.workloads import make_stimulus
from stuckat.gates.bits import to_ints
from stuckat.gates.fast import FastEngine
from stuckat.gates.faults import Fault, FaultList, fault_of
from stuckat.gates.jit import target_cpu
from stuckat.gates.netlist import Netlist
from stuckat.gates.stimulus import Stimulus
from stuckat.gates.units import built_in_unit
from stuckat.gates.verilog import to_verilog
from stuckat.signatures_db.database import bundled_records

UNIT = "fma_bf16"
TARGET = 300
SERIAL_FAULTS = 24  # the serial loop takes as long for one fault as for another
REPEATS = 3


def time_serial(
    netlist: Netlist, faults: list[Fault], stimulus: Stimulus
) -> tuple[float, list[int]]:
    """Give the best time in seconds, and each fault's count of wrong vectors."""
    plain = to_verilog(netlist)
    sites = instrument.list_sites(plain)
    numbers = [len(faults), stimulus.vectors]
    numbers += [n for fault in faults for n in (sites.index(fault.site) + 1, fault.stuck_at)]
    numbers += [vector for bits in stimulus.chunks() for vector in to_ints(bits)]
    with scratch_folder() as folder:
        (folder / "netlist.v").write_text(instrument.instrument(plain, sites, lanes=1))
        shutil.copy(Path(__file__).with_name("serial_loop.cpp"), folder)
        with progress("building the serial loop at -O2"):
            compile_program(folder, ["-O3", "netlist.v", "serial_loop.cpp"], ["OPT_FAST=-O2"])
        text = " ".join(map(str, numbers))
        runs = [
            subprocess.check_output([folder / PROGRAM], input=text, text=True)
            for _ in range(REPEATS)
        ]
    return min(float(run.split()[0]) for run in runs), [int(count) for count in runs[0].split()[1:]]


def time_fast(netlist: Netlist, stimulus: Stimulus, jobs: int) -> tuple[float, dict[Fault, int]]:
    """Time a whole campaign: the fault list, programs, simulation, severity and the Arrow rows."""
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        listed = FaultList(netlist)
        every = np.arange(len(listed.collapsed))
        table, _ = run_campaign(FastEngine(netlist), listed, every, stimulus, seed=0, jobs=jobs)
        seconds.append(time.perf_counter() - start)
    ids, counts = table["id"].to_pylist(), table["silent"].to_pylist()
    return min(seconds), dict(zip(map(fault_of, ids), counts, strict=True))


def peak_memory_mb(vectors: int) -> float:
    """Run `stuckat extract` in a process of its own, and give its peak resident size."""
    with tempfile.TemporaryDirectory() as name:
        command = [sys.executable, "-m", "stuckat", "extract", UNIT, "--all", "--no-confirm"]
        process = subprocess.Popen([*command, "--vectors", str(vectors), "--out", name])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit("the extraction failed")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    # A child's peak starts from its parent's size, so these run while this process is small.
    memory = {vectors: peak_memory_mb(vectors) for vectors in (1 << 17, 1 << 22)}
    design = built_in_unit(UNIT)
    netlist = revision_of(design, bundled_records()).netlist
    stimulus, listed = make_stimulus(design, netlist), FaultList(netlist)
    population = len(listed.collapsed)
    few = listed.faults(listed.collapsed[choose(0, "baseline", population, SERIAL_FAULTS)])

    serial_s, serial_counts = time_serial(netlist, few, stimulus)
    rates = {"Verilator, serial C++ loop, -O2": len(few) * stimulus.vectors / serial_s}
    for jobs in sorted({1, cores()}):
        fast_s, fast_counts = time_fast(netlist, stimulus, jobs)
        if serial_counts != [fast_counts.get(fault, 0) for fault in few]:
            raise SystemExit("the two simulators count different errors")
        rates[f"fast engine with distilling, --jobs {jobs}"] = (
            population * stimulus.vectors / fast_s
        )

    baseline, one_core, *_ = rates.values()
    print(
        f"\n{netlist.name}: {population:,} faults, {stimulus.vectors:,} vectors, {target_cpu()[0]}"
    )
    for name, rate in rates.items():
        print(f"{name:<40} {rate:9.2e} faults x vectors / s {rate / baseline:7,.0f}x")
    for vectors, size in memory.items():
        print(
            f"peak memory at {vectors:>9,} vectors: {size:.0f} MB ({size / memory[1 << 17]:.2f}x)"
        )
    if one_core / baseline < TARGET:
        raise SystemExit(f"one core is under the target of {TARGET}x")


if __name__ == "__main__":
    main()
