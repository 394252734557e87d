"""Building the reference engine's simulator: 64 copies of a netlist, each with a fault of its own.

Every wire is 64 bits wide, and each bit, or *lane*, is one copy of the circuit. All lanes get the
same inputs. The last one never has a fault, so it gives the healthy outputs. Each fault that the
simulator is built for has a number, its *slot*, and a switch at its site. `switches.py` writes
those.

The module does one *step* whenever `STEP` changes. The ports in `Step` say what the step does.

Compiling takes longer than simulating. So the gates are statements, which `statements.py` writes
and one `always` block runs. Verilator would write continuous assignments out up to three times, and
run them on every event.
"""

import inspect
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from stuckat.cocotb_tb.statements import OUTPUT_BITS, WORD, to_tasks
from stuckat.cocotb_tb.switches import (
    CYCLE_STARTS,
    DRIVERS,
    EARLIER,
    ON,
    WIDTH,
    WRONG_STATE,
    state_comparison,
    switched_wires,
)
from stuckat.cocotb_tb.verilator.build import Simulator, build_simulator
from stuckat.core.extras import require_extra
from stuckat.core.files.atomic import digest
from stuckat.gates.netlist import clocking, fault_models, verilog
from stuckat.gates.netlist.fault_models import FAULT_TYPES
from stuckat.gates.netlist.faults import EVERY_CYCLE, Fault
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.verilog import CLOCK, CYCLE_ENDS, INPUTS, KEEP_STATE

LANES = WIDTH - 1  # how many lanes can have a fault
NO_FAULT = 0  # the slot that has no switch; the faults' slots start at 1
STEP = "step_i"
OUTPUTS = ("faulty_o", "healthy_o")  # the outputs of the step's lane, and of the last lane
IN_STATE = "in_state_o"  # 1 if the state of the step's lane differs from that of the last lane

_MODULE = "netlist"
# Verilator's optimisations are off: some take quadratic time on a long block, and none gains much.
# Verilator cannot split an `if`, so each task becomes one C++ function, in a file of its own, and
# the task's variables become that function's.
_OPTIONS = (
    *("-O0", "-flocalize", "--x-initial", "0", "--no-decoration", "-Wno-lint", "-Wno-style"),
    *("--output-split", "5000", "--output-split-cfuncs", "5000", "--unroll-count", "1"),
)


class Step(NamedTuple):
    """The values of the input ports for one step, which does its parts in this order.

    Attributes:
        lane_i: The lane that the step is about.
        slot_i: That lane gets the fault in this slot, in place of the one that it had.
        acts_i: If 1, that fault acts from now on. If 0, its site is only remembered.
        clear_i: If 1, the step's cycle starts with every flip-flop at 0, in all lanes.
        run_i: If 1, all lanes simulate one vector or clock cycle. Otherwise the outputs stay those
            of the last cycle, so that another lane can be read.
        vector_i: The netlist's inputs.
    """

    lane_i: int
    slot_i: int
    acts_i: int = 0
    clear_i: int = 0
    run_i: int = 0
    vector_i: int = 0


def slotted(faults: Iterable[Fault]) -> list[Fault]:
    """List the faults that get a slot, from slot 1 on. All the strikes of a site share one."""
    return list(dict.fromkeys(fault._replace(cycle=EVERY_CYCLE) for fault in faults))


def compares_state(netlist: Netlist, faults: Iterable[Fault]) -> bool:
    """Whether the simulator for these faults drives its output `IN_STATE`."""
    return bool(netlist.flip_flops) and not all(fault.model.is_permanent for fault in faults)


def _cycle(netlist: Netlist, tasks: Sequence[str], has_memory: bool) -> tuple[str, str]:
    """Write the statements that run one cycle, and name the array that then holds its outputs.

    Where the clock is a net, it is toggled, and the gates run once for each of the short steps of
    `clocking.py`. The fast engine works from an unrolled netlist instead, so this checks that too.
    """
    gates = "\n".join(f"    if (run_i) {task}();" for task in tasks)
    if has_memory:
        tick = 0 if netlist.clock is None else "tick"
        gates = f"""\
    {EARLIER} = history[{tick}];
{gates}
    for (int lane = 0; run_i && lane < {LANES}; lane++)
      history[{tick}][lane] = {DRIVERS}[slot_in_lane[lane]][lane];"""
    if netlist.clock is None:
        return gates, OUTPUT_BITS
    steps, active = clocking.steps_per_phase(netlist), clocking.active_level(netlist)
    loop = f"""\
    for (int tick = 1; run_i && tick <= {2 * steps}; tick++) begin
      {CLOCK} = {{{WIDTH}{{(tick / {steps} == 1) ^ 1'b{active}}}}};
      {CYCLE_STARTS} = {{{WIDTH}{{tick == 1}}}};
      {CYCLE_ENDS} = {{{WIDTH}{{tick == {2 * steps}}}}};
      if (tick == {2 * steps}) before_edge = {OUTPUT_BITS};
{gates}
      {KEEP_STATE} = ~{WIDTH}'d0;
    end"""
    return loop, "before_edge"


def to_module(netlist: Netlist, faults: Sequence[Fault]) -> str:
    """Write the Verilog module that simulates `netlist`, with `faults[0]` in slot 1, and so on."""
    width, wires, in_state = len(netlist.output_nets), switched_wires(netlist, faults), "1'b0"
    if compares_state(netlist, faults):
        wires, in_state = wires | state_comparison(netlist), f"{WRONG_STATE}[lane_i]"
    declarations, tasks = to_tasks(wires)
    has_memory = any(FAULT_TYPES[fault.type].has_memory for fault in faults)
    cycle, outputs = _cycle(netlist, tasks, has_memory)
    last_tick = 0 if netlist.clock is None else 2 * clocking.steps_per_phase(netlist)
    return f"""\
module {_MODULE} (
  input {STEP}, input [5:0] lane_i, input [31:0] slot_i, input acts_i, input clear_i, input run_i,
  input [{netlist.input_bits - 1}:0] vector_i,
  output reg [{width - 1}:0] faulty_o, output reg [{width - 1}:0] healthy_o, output reg {IN_STATE}
);
  reg [{netlist.input_bits - 1}:0] last_vector;
  reg [31:0] slot_in_lane [0:{LANES}];
  {WORD} {ON} [0:{len(faults)}];
  {WORD} {DRIVERS} [0:{len(faults)}];
  {WORD} history [0:{last_tick}];
  {WORD} {INPUTS} [0:{netlist.input_bits - 1}];
  {WORD} {OUTPUT_BITS} [0:{width - 1}];
  {WORD} before_edge [0:{width - 1}];
  {WORD} {KEEP_STATE}, {CLOCK}, {CYCLE_STARTS}, {CYCLE_ENDS}, {EARLIER};
{declarations}
  always @(posedge {STEP} or negedge {STEP}) begin
    {ON}[slot_in_lane[lane_i]][lane_i] = 1'b0;
    {ON}[slot_i][lane_i] = acts_i;
    slot_in_lane[lane_i] = slot_i;
    {KEEP_STATE} = clear_i ? {WIDTH}'d0 : ~{WIDTH}'d0;
    if (vector_i != last_vector)
      for (int index = 0; index < {netlist.input_bits}; index++)
        {INPUTS}[index] = vector_i[index] ? ~{WIDTH}'d0 : {WIDTH}'d0;
    last_vector = vector_i;
{cycle}
    for (int index = 0; index < {width}; index++) begin
      faulty_o[index] = {outputs}[index][lane_i];
      healthy_o[index] = {outputs}[index][{LANES}];
    end
    {IN_STATE} = {in_state};
  end
endmodule
"""


def build_title(netlist: Netlist) -> str:
    """Return the progress message for `build_lanes`."""
    return f"{netlist.unit}: compiling the instrumented netlist with Verilator"


def build_lanes(netlist: Netlist, faults: Sequence[Fault], jobs: int) -> Simulator:
    """Build the simulator of `to_module`'s module on `jobs` cores, unless the cache has it."""
    require_extra("rtl", "pyverilog")
    faults = slotted(faults)

    def write(folder: Path) -> list[str]:
        (folder / "netlist.v").write_text(to_module(netlist, faults))
        return [*_OPTIONS, "netlist.v"]

    here = Path(__file__)
    code = [here, *map(here.with_name, ("instrument.py", "statements.py", "switches.py"))]
    code += [Path(inspect.getfile(module)) for module in (clocking, fault_models, verilog)]
    return build_simulator(
        title=build_title(netlist),
        key=digest(netlist.digest, json.dumps(faults), *(file.read_bytes() for file in code)),
        top=_MODULE,
        ports=[STEP, *Step._fields, *OUTPUTS, IN_STATE],
        write=write,
        jobs=jobs,
    )
