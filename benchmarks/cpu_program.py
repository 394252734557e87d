"""Measure the fault coverage of the picorv32 core under a real program, against random inputs.

The program is `picorv32/program.c`, and `picorv32/bench.sv` runs it in Verilator and records a
waveform. The baseline is the same sample of faults under random inputs, both for the default number
of cycles and for as many as the program takes. Every signature is confirmed in Verilator.

This needs `riscv64-unknown-elf-gcc`, which Debian has as gcc-riscv64-unknown-elf. The exit code is
1 if the figure misses its target.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pythondata_cpu_picorv32  # type: ignore[import-untyped]

from stuckat.cli.output import print_table
from stuckat.cocotb_tb.verilator.compiler import PROGRAM, make, verilate
from stuckat.core.workers.parallel import available_cores
from stuckat.core.workers.progress import print_status

SOURCES = Path(__file__).resolve().with_name("picorv32")
CORE = Path(pythondata_cpu_picorv32.data_location) / "picorv32.v"
TOOLS = "riscv64-unknown-elf-"
TARGET = 5.0  # the least coverage under the program, as a multiple of that under random inputs


def compile_program(folder: Path) -> None:
    """Write the program into `folder` as program.hex, with one word on each line."""
    flags = ["-march=rv32i", "-mabi=ilp32", "-O2", "-ffreestanding", "-nostdlib"]
    layout = ["-Wl,-Ttext=0,--no-relax,-N,--no-warn-rwx-segments"]
    command = [f"{TOOLS}gcc", *flags, *layout, str(SOURCES / "program.c"), "-lgcc", "-o", "elf"]
    subprocess.run(command, cwd=folder, check=True)
    subprocess.run([f"{TOOLS}objcopy", "-O", "binary", "elf", "bin"], cwd=folder, check=True)
    words = np.frombuffer((folder / "bin").read_bytes().ljust(8192, b"\0"), "<u4")
    (folder / "program.hex").write_text("".join(f"{word:08x}\n" for word in words))


def record(folder: Path) -> Path:
    """Run the program, which stops with an error unless its checks pass. Return the waveform."""
    compile_program(folder)
    options = ["--main", "--timing", "--trace-vcd", "--timescale", "1ns/1ps", "--top", "bench"]
    verilate(folder, [*options, str(CORE), str(SOURCES / "bench.sv")])
    make(folder, "OPT_FAST=-O0", "OPT_GLOBAL=-O0", jobs=available_cores())
    subprocess.run([folder / PROGRAM], cwd=folder, check=True, stdout=sys.stderr)
    return folder / "run.vcd"


def extract(folder: Path, *options: str) -> Any:
    """Extract 2,000 of the core's faults, and return the report."""
    command = [sys.executable, "-m", "stuckat", "extract", str(CORE), "--top", "picorv32", "--json"]
    (report,) = json.loads(subprocess.check_output([*command, *options, "--out", folder / "db"]))
    return report


def main() -> int:
    """Print the coverages, and return the exit code."""
    if shutil.which(f"{TOOLS}gcc") is None:
        print_status(f"leaving out picorv32: {TOOLS}gcc is not on PATH")
        return 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        program = extract(folder, "--stimulus", str(record(folder)))
        baselines = [extract(folder), extract(folder, "--vectors", str(program["vectors"]))]
    rows = [
        {
            "inputs": "the program" if report is program else "random",
            "cycles": f"{report['vectors']:,}",
            "coverage": f"{report['coverage']:.1%}",
            "95% interval": f"{report['coverage_low']:.1%} to {report['coverage_high']:.1%}",
        }
        for report in (*baselines, program)
    ]
    print_table(rows, list(rows[0]))
    print("\n".join(program["notes"]))
    ratio = program["coverage"] / max(report["coverage"] for report in baselines)
    print(f"The program exposes {ratio:.1f} times as many faults. The target is {TARGET:.0f}.")
    return int(ratio < TARGET)


if __name__ == "__main__":
    sys.exit(main())
