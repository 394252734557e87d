"""The two fault simulators that we compare ours with: KyuPy, and a serial Verilator loop.

Each takes the same time for every fault, so a few faults are enough to measure its rate. The
functions here do the set-up, which is not timed, and return a `Peer` that runs the simulation.
"""

import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from stuckat.cocotb_tb.instrument import instrument
from stuckat.cocotb_tb.verilator.compiler import PROGRAM, make, verilate
from stuckat.core.files.atomic import digest, scratch_folder
from stuckat.core.files.cache import cached_folder
from stuckat.core.workers.parallel import available_cores
from stuckat.core.workers.progress import progress
from stuckat.gates.netlist.faults import Fault, FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.verilog import INPUTS, to_wires
from stuckat.gates.simulate.stimulus import Stimulus

# Simulates the faults. Returns the seconds taken, and each fault's number of wrong vectors.
Peer = Callable[[], tuple[float, list[int]]]

_LOOP = Path(__file__).with_name("serial_loop.cpp")


def _selectable_module(netlist: Netlist, sites: Sequence[str]) -> str:
    """Write a netlist as continuous assignments, which is the form that Verilator runs fastest.

    While `fault_group_i` is `n`, the site `sites[n - 1]` is stuck at `fault_value_i`.
    """
    number_of = {site: number for number, site in enumerate(sites, start=1)}

    def switch(site: str, value: str) -> str:
        return f"fault_group_i == {number_of[site]} ? fault_value_i : {value}"

    wires, width = instrument(to_wires(netlist, lanes=1), sites, switch), len(netlist.output_nets)
    outputs = ", ".join(f"o{bit}" for bit in reversed(range(width)))
    return "\n".join(
        [
            "module netlist (input [31:0] fault_group_i, input fault_value_i,",
            f"  input [{netlist.input_bits - 1}:0] vector_i, output [{width - 1}:0] response_o);",
            f"  wire [{netlist.input_bits - 1}:0] {INPUTS} = vector_i;",
            *(f"  wire {name} = {value};" for name, value in wires.items()),
            f"  assign response_o = {{{outputs}}};",
            "endmodule\n",
        ]
    )


def serial_loop(
    netlist: Netlist, faults: Sequence[Fault], stimulus: Stimulus, *, every_site: bool = True
) -> Peer:
    """Build a C++ loop that runs a netlist in Verilator, one fault and one vector at a time.

    Args:
        netlist: A netlist without flip-flops.
        faults: The faults to simulate.
        stimulus: The vectors.
        every_site: Whether to add fault-injection logic at every net and pin of the netlist.
            Otherwise it is added only where `faults` need it.
    """
    selectable = faults
    if every_site:
        fault_list = FaultList(netlist)
        selectable = fault_list.faults(np.arange(len(fault_list)))
    sites = list(dict.fromkeys(fault.site for fault in selectable))
    module = _selectable_module(netlist, sites)

    def build(folder: Path) -> None:
        with scratch_folder() as scratch, progress(f"{netlist.unit}: building the serial loop"):
            (scratch / "netlist.v").write_text(module)
            shutil.copy(_LOOP, scratch)
            verilate(scratch, ["-O3", "netlist.v", _LOOP.name])
            make(scratch, "OPT_FAST=-O2", jobs=available_cores())
            shutil.move(scratch / PROGRAM, folder)

    program = cached_folder(f"serial-{digest(module, _LOOP.read_bytes())[:16]}", build) / PROGRAM
    (block,) = stimulus.blocks(stimulus.vectors)
    numbers = [len(faults), *block.packed.shape]
    numbers += [n for fault in faults for n in (sites.index(fault.site) + 1, fault.stuck_at)]
    text = " ".join(map(str, numbers + block.packed.ravel().tolist()))

    def run() -> tuple[float, list[int]]:
        seconds, *counts = subprocess.check_output([program], input=text, text=True).split()
        return float(seconds), [int(count) for count in counts]

    return run


def _as_bench(netlist: Netlist) -> str:
    """Write a netlist in the ISCAS `.bench` format, which KyuPy reads."""
    lines = [f"INPUT(n{net})" for net in range(netlist.input_bits)]
    lines += [f"OUTPUT(o{bit})" for bit in range(len(netlist.output_nets))]
    for net in range(netlist.input_bits, len(netlist)):
        kind = {"zero": "xor", "one": "xnor"}.get(netlist.kinds[net], netlist.kinds[net])
        pins = ", ".join(f"n{pin}" for pin in netlist.fanin[net] or (0, 0))
        lines.append(f"n{net} = {kind.upper()}({pins})")
    lines += [f"o{bit} = BUF(n{net})" for bit, net in enumerate(netlist.output_nets)]
    return "\n".join(lines)


def kyupy(netlist: Netlist, faults: Sequence[Fault], stimulus: Stimulus) -> Peer:
    """Prepare KyuPy's two-valued simulator. Only its propagation of values is timed.

    It takes all the vectors in one pass and reuses its memory, which is its fastest setting.

    Args:
        netlist: A netlist without flip-flops.
        faults: The faults to simulate. They must be on gates' outputs.
        stimulus: The vectors.
    """
    from kyupy import bench
    from kyupy.logic_sim import LogicSim

    circuit = bench.parse(_as_bench(netlist))
    simulator = LogicSim(circuit, stimulus.vectors, m=2, c_reuse=True)
    (block,) = stimulus.blocks(stimulus.vectors)
    simulator.s[0, : netlist.input_bits, 0] = block.planes.view(np.uint8)

    def respond(line: int, stuck_at: int) -> tuple[float, np.typing.NDArray[np.uint8]]:
        simulator.s_to_c()
        start = time.perf_counter()
        simulator.c_prop(fault_line=line, fault_model=stuck_at)
        seconds = time.perf_counter() - start
        simulator.c_to_s()
        return seconds, simulator.s[1, netlist.input_bits :, 0].copy()

    _, golden = respond(-1, 0)  # No fault. This first call also compiles the simulator.

    def run() -> tuple[float, list[int]]:
        runs = [respond(circuit.forks[f.site].ins[0].index, f.stuck_at) for f in faults]
        wrong = (np.bitwise_or.reduce(outputs ^ golden) for _, outputs in runs)
        return sum(taken for taken, _ in runs), [int(np.bitwise_count(w).sum()) for w in wrong]

    return run
