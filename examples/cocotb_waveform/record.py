"""Run `testbench.py` under cocotb, and record a waveform in the folder `sim_build`.

    python record.py          # Verilator, which writes sim_build/dump.vcd
    python record.py icarus   # Icarus Verilog, which writes sim_build/mac_peripheral.fst

All that a testbench of your own needs is `waves=True`, both to build it and to run it.
"""

import os
import shutil
import sys
from pathlib import Path

from cocotb_tools.check_results import get_results
from cocotb_tools.runner import get_runner

from stuckat.cocotb_tb.verilator.toolchain import find_verilator

TOP = "mac_peripheral"


def use_stuckats_verilator() -> None:
    """Put the Verilator that stuckat uses on PATH, so that this example needs no other."""
    folder = find_verilator().program.parent
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    # conda-forge's build names its own compiler. A test this short is not worth optimising.
    tools = f"CXX=g++ LINK=g++ AR=ar PYTHON3={shutil.which('python3') or sys.executable}"
    os.environ["MAKEFLAGS"] = f"{tools} OPT_FAST=-O0 OPT_GLOBAL=-O0"


def main(simulator: str = "verilator") -> int:
    """Build the design and run its tests. Return 0 if they all pass."""
    if simulator == "verilator":
        use_stuckats_verilator()
    runner = get_runner(simulator)
    source = Path(__file__).resolve().with_name(f"{TOP}.sv")
    runner.build(sources=[source], hdl_toplevel=TOP, timescale=("1ns", "1ns"), waves=True)
    tests, failed = get_results(runner.test("testbench", TOP, waves=True))
    return int(failed > 0 or tests == 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
