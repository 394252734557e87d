"""Measure how the memory of an extraction grows with its waveform, up to a gigabyte.

Verilator records the design of `examples/cocotb_waveform` under random accesses. A wide signal of
random bits stands for the rest of a chip, and keeps an FST file from being compressed. The baseline
for each format is its file of 100 MB. What is measured is the largest process of `stuckat extract`.

This needs 1 GB of disk, and the headers of zlib and LZ4 for Verilator to write FST (Debian's
zlib1g-dev and liblz4-dev). The exit code is 1 if a figure misses its target.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from stuckat.cli.output import print_table
from stuckat.cocotb_tb.verilator.compiler import PROGRAM, make, verilate
from stuckat.core.workers.parallel import available_cores
from timing import measure_command

DESIGN = Path(__file__).resolve().parents[1] / "examples/cocotb_waveform/mac_peripheral.sv"
MEGABYTES = (10, 100, 1000)
# For each format: the 32-bit words of noise in a cycle, and about how many bytes a cycle takes.
FORMATS = {"vcd": (16, 600), "fst": (144, 600)}
TARGET = 1.25  # the most memory that the largest file may take, as a ratio to the middle one
BENCH = """\
module bench #(parameter int Words = 1);
  logic clk_i = 0, rst_ni = 0, request_i = 1, write_i = 0;
  logic [15:0] address_i = 0;
  logic [23:0] wdata_i = 0, rdata_o;
  logic [32*Words-1:0] noise = 0;
  mac_peripheral dut (.*);
  always #5 clk_i = ~clk_i;
  always @(posedge clk_i) begin
    {rst_ni, write_i, wdata_i} <= {1'b1, 25'($urandom)};
    address_i <= 16'h4000 | 16'($urandom & 4);
    for (int word = 0; word < Words; word++) noise[32*word+:32] = $urandom;
  end
  initial begin
    int cycles;
    void'($value$plusargs("cycles=%d", cycles));
    $dumpfile("run");
    $dumpvars;
    repeat (cycles) @(negedge clk_i);
    $finish;
  end
endmodule
"""


def measure_format(folder: Path, kind: str) -> list[dict[str, str]]:
    """Record a waveform of each size in turn, extract from it, and return a row for each."""
    words, bytes_per_cycle = FORMATS[kind]
    (folder / "bench.sv").write_text(BENCH)
    options = ["--main", "--timing", f"--trace-{kind}", "--trace-max-width", "8192"]
    verilate(folder, [*options, f"-GWords={words}", "--top", "bench", str(DESIGN), "bench.sv"])
    make(folder, "OPT_FAST=-O1", "OPT_GLOBAL=-O1", jobs=available_cores())
    command = ["extract", str(DESIGN), "--stimulus", str(folder / "run"), "--sample", "64"]
    rows = []
    for megabytes in MEGABYTES:
        cycles = megabytes * 10**6 // bytes_per_cycle
        recording = [str(folder / PROGRAM), f"+cycles={cycles}"]
        subprocess.run(recording, cwd=folder, check=True, stdout=sys.stderr)
        cost = measure_command([*command, "--no-confirm", "--out", str(folder / "db")], cores=1)
        rows.append(
            {
                "format": kind.upper(),
                "file, MB": f"{(folder / 'run').stat().st_size / 10**6:,.0f}",
                "cycles": f"{cycles:,}",
                "seconds": f"{cost.seconds:.0f}",
                "memory, MB": f"{cost.megabytes:.0f}",
            }
        )
    return rows


def main() -> int:
    """Print the table, and return the exit code."""
    rows, missed = [], False
    for kind in FORMATS:
        with tempfile.TemporaryDirectory() as folder:
            rows += measure_format(Path(folder), kind)
        ratio = float(rows[-1]["memory, MB"]) / float(rows[-2]["memory, MB"])
        print(f"Ten times the {kind.upper()} takes {ratio:.2f} times the memory.", flush=True)
        missed |= ratio > TARGET
    print_table(rows, list(rows[0]))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
