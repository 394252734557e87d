"""Measure what clock gates cost the fast engine, against the same design written with enables.

The design is a row of 16 multiply-accumulate stages, each of which gates its own clock with a
signal that depends on its own state. That is the worst case for the faults of the clock gates. What
is timed is a whole campaign of all faults, in CPU seconds on one core. It takes a few minutes.
"""

import tempfile
import time
from pathlib import Path

import numpy as np

from stuckat.cli.output import print_table
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.revisions import Revision
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.extractor.user_design.loading import load_design
from stuckat.gates.hdl.source.files import Sources
from stuckat.gates.netlist.faults import FaultList
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.unrolling import unroll, unroll_by_steps

VECTORS = 2048
RTL = """
module row #(parameter Gated = 1, Stages = 16) (
  input clk, en, input [15:0] a, b, output [31:0] y
);
  logic [31:0] sum [Stages + 1];
  logic [15:0] weight [Stages + 1];
  assign sum[0] = 0, weight[0] = b, y = sum[Stages];
  for (genvar i = 0; i < Stages; i++) begin : g_stage
    wire wanted = en | weight[i][0];
    logic latched;
    always_latch if (!clk) latched = wanted;
    wire own_clk = Gated ? clk & latched : clk;
    always_ff @(posedge own_clk) if (Gated || wanted) begin
      sum[i + 1] <= sum[i] + a * weight[i];
      weight[i + 1] <= weight[i] ^ a;
    end
  end
endmodule
"""


def load(*, gated: bool, stages: int = 16) -> Revision:
    """Map the design with clock gates, or with enables."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "row.sv"
        path.write_text(RTL)
        parameters = f"Gated={gated:d}", f"Stages={stages}"
        return load_design(Sources(files=(path,), parameters=parameters), {}).revision


def campaign_seconds(revision: Revision, vectors: int, every: int = 1) -> float:
    """Return the CPU time of a campaign on one in `every` of a design's faults."""
    netlist, stimulus = revision.netlist, make_stimulus(revision, vectors=vectors)
    listed = FaultList(netlist)
    chosen, start = np.arange(0, len(listed.collapsed), every), time.process_time()
    run_campaign(FastEngine(netlist), listed, chosen, stimulus, seed=0, jobs=1)
    return time.process_time() - start


def main() -> None:
    """Print the ratios."""
    plain, gated = load(gated=False), load(gated=True)
    campaign_seconds(plain, 64, every=10)  # This compiles the kernels.
    before, ours, after = (campaign_seconds(design, VECTORS) for design in (plain, gated, plain))
    gates = gated.netlist.gate_count
    ratios = {
        "time with clock gates, to time with enables": 2 * ours / (before + after),
        "unrolled gates, to gates": unroll(gated.netlist).netlist.gate_count / gates,
        "the same, for clock faults": unroll_by_steps(gated.netlist).netlist.gate_count / gates,
    }
    print(f"All faults of {gates:,} gates, on {VECTORS:,} vectors: {ours:.1f} s")
    rows = [{"ratio": name, "value": f"{value:.2f}"} for name, value in ratios.items()]
    print_table(rows, ["ratio", "value"])


if __name__ == "__main__":
    main()
