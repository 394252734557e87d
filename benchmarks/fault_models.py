"""Measure how fast transition faults are simulated, as a ratio to the rate of stuck-at faults.

What is timed is a whole campaign on one core, in CPU seconds: the fault-free run, the grouping of
faults, the simulation, and its reduction to signatures. Both models get the same number of faults,
drawn at random, and the same vectors. It takes about a minute. The exit code is 1 if a ratio misses
the target.
"""

import functools
import time

from clock_gates import load

from stuckat.cli.output import print_table
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.extract import sample_faults
from stuckat.extractor.revisions import Revision, revision_of
from stuckat.extractor.stimulus.selection import make_stimulus
from stuckat.gates.hdl.built_in_units import built_in_unit
from stuckat.gates.netlist.fault_models import STUCK_AT, TRANSITION, FaultModel
from stuckat.gates.netlist.faults import FaultList
from stuckat.gates.simulate.fast import FastEngine
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.signatures_db.database import bundled_records
from timing import median_ratio

TARGET = 0.5  # the least rate of transition faults, as a share of that of stuck-at faults
ROUNDS = 3
GATED = "4 stages behind clock gates"
# For each design, how many faults are simulated and on how many vectors.
DESIGNS = {
    "fma_bf16": (4_000, 65_536),
    "tensor_h100_bf16": (2_000, 32_768),
    "systolic_bf16": (2_000, 4_096),
    "cache_secded": (2_000, 4_096),
    GATED: (4_000, 4_096),
}


def campaign_seconds(
    revision: Revision, model: FaultModel, stimulus: Stimulus, faults: int
) -> float:
    """Return the CPU time of a campaign on a sample of a model's faults."""
    netlist = revision.netlist
    listed = FaultList(netlist, model)
    chosen = sample_faults(netlist, listed, faults, seed=0)
    assert len(chosen) == faults
    start = time.process_time()
    run_campaign(FastEngine(netlist), listed, chosen, stimulus, seed=0, jobs=1)
    return time.process_time() - start


def rate_ratio(revision: Revision, faults: int, vectors: int) -> float:
    """Return the rate of a design's transition faults, divided by that of its stuck-at faults."""
    short, stimulus = (make_stimulus(revision, vectors=count) for count in (128, vectors))
    timers = []
    for model in (TRANSITION, STUCK_AT):
        campaign_seconds(revision, model, short, faults)  # This compiles the kernels.
        timers.append(functools.partial(campaign_seconds, revision, model, stimulus, faults))
    return median_ratio(timers[0], timers[1], ROUNDS)


def main() -> None:
    """Print the ratios, and exit with an error if one misses the target."""
    ratios, rows = {}, []
    for name, (faults, vectors) in DESIGNS.items():
        if name == GATED:
            revision = load(gated=True, stages=4)
        else:
            revision = revision_of(built_in_unit(name), bundled_records())
        ratios[name] = rate_ratio(revision, faults, vectors)
        rows.append(
            {
                "design": name,
                "faults": f"{faults:,}",
                "vectors": f"{vectors:,}",
                "transition rate, to stuck-at rate": f"{ratios[name]:.2f}",
            }
        )
    print_table(rows, list(rows[0]))
    if missed := [name for name, ratio in ratios.items() if ratio < TARGET]:
        raise SystemExit(f"the ratio is below {TARGET} for {', '.join(missed)}")


if __name__ == "__main__":
    main()
