"""Confirm signatures by running their witnesses in Verilator, with each fault injected.

A *signature* is the record of what one fault did. It stores a few *witnesses*: input vectors on
which the fault changes an output, along with the faulty outputs. Verilator shares no evaluation
code with our own simulator, so agreement on the witnesses is an independent check. `extract.py`
runs this check after the faults are simulated, and before anything is written.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import pyarrow as pa

from stuckat.cocotb_tb.lanes import build_lanes, build_title
from stuckat.cocotb_tb.reference import VerilatorEngine, verilator_engine
from stuckat.core.errors import CheckFailedError
from stuckat.core.workers.background import prepared_meanwhile
from stuckat.core.workers.parallel import Advance, map_threads
from stuckat.core.workers.progress import progress
from stuckat.gates.netlist.faults import EVERY_CYCLE, Fault, fault_id, fault_of
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus
from stuckat.gates.simulate.strike_plan import has_timed_strikes

FAULTS_PER_BUILD = 32_000  # This limits the memory that Verilator and g++ need for one build.


@contextlib.contextmanager
def compiled_meanwhile(netlist: Netlist, sampled: Sequence[Fault], jobs: int) -> Iterator[None]:
    """During the block, build the simulator that `confirm` will need, if there is a second core."""
    if jobs == 1 or len(sampled) > FAULTS_PER_BUILD:
        yield
        return
    with prepared_meanwhile(lambda: build_lanes(netlist, sampled, jobs), build_title(netlist)):
        yield


def _witnesses(netlist: Netlist, rows: pa.Table) -> dict[Fault, list[tuple[int, int]]]:
    """List the (vector's index, faulty outputs) pairs of each fault, or of each of its strikes."""
    witnesses = defaultdict(list)
    for row in rows.to_pylist():
        fault = fault_of(row["id"])
        is_timed = has_timed_strikes(netlist, fault.model)
        for index, witness in enumerate(row["witnesses"]):
            strike = fault._replace(cycle=row["witness_strikes"][index]) if is_timed else fault
            witnesses[strike].append((witness["vector"], int(witness["output"], 16)))
    return witnesses


def _replay(
    engine: VerilatorEngine, stimulus: Stimulus, rows: pa.Table, title: str, jobs: int
) -> None:
    """Replay some signatures' witnesses, and raise if any disagrees."""
    witnesses = _witnesses(engine.netlist, rows)
    # A clocked unit must be replayed from its first cycle. A group of faults shares one replay,
    # which runs until the group's last witness. Sorting puts the faults with late witnesses
    # together, so that the other groups' replays are short.
    faults = sorted(witnesses, key=lambda fault: witnesses[fault][-1][0])
    groups = engine.share_replays(faults[::-1])  # The longest replays start first.

    def replay(group: list[Fault], advance: Advance) -> None:
        claims = [(fault, *witness) for fault in group for witness in witnesses[fault]]
        readings = engine.observe([(fault, vector) for fault, vector, _ in claims], stimulus)
        for (fault, vector, recorded), (output, golden) in zip(claims, readings, strict=True):
            if output != recorded or output == golden:
                effect = "has no effect" if output == golden else f"gives {output:x}"
                name = fault_id(engine.netlist.name, fault)
                if fault.cycle != EVERY_CYCLE:
                    name += f", struck in cycle {fault.cycle},"
                raise CheckFailedError(
                    f"{name} is not confirmed: on vector {vector} "
                    f"its signature records {recorded:x}, but in Verilator the fault {effect} "
                    f"(fault-free: {golden:x})"
                )
        advance(len(group))

    with progress(title, len(faults)) as advance:
        map_threads(replay, groups, advance, jobs)


def confirm(
    netlist: Netlist,
    stimulus: Stimulus,
    signatures: pa.Table,
    sampled: Sequence[Fault],
    *,
    jobs: int,
) -> pa.Table:
    """Check every signature's witnesses in Verilator, and return the table marked as confirmed.

    On each witness, Verilator must give the recorded outputs with the fault, and different outputs
    without it. The second condition catches an injection that does not take effect.

    Args:
        netlist: The unit that the signatures belong to.
        stimulus: The vectors that the witnesses index.
        signatures: The table from `run_campaign`.
        sampled: The faults that were simulated, masked or not. If they fit in one build, it is made
            for all of them, since `compiled_meanwhile` cannot know which will be masked.
        jobs: How many cores to use.

    Raises:
        CheckFailedError: Verilator disagrees. The message names the fault and the vector.
    """
    starts = range(0, len(signatures), FAULTS_PER_BUILD)
    for part, start in enumerate(starts, start=1):
        rows = signatures.select(["id", "witnesses", "witness_strikes"]).slice(
            start, FAULTS_PER_BUILD
        )
        title = f"{netlist.unit}: confirming {len(rows):,} signatures in Verilator"
        if len(starts) > 1:
            title += f" ({part} of {len(starts)})"
        faults = sampled
        if len(sampled) > FAULTS_PER_BUILD:
            faults = [fault_of(identifier) for identifier in rows["id"].to_pylist()]
        with verilator_engine(netlist, faults, jobs) as engine:
            _replay(engine, stimulus, rows, title, jobs)
    column = signatures.schema.get_field_index("confirmed")
    return signatures.set_column(column, "confirmed", pa.repeat(True, len(signatures)))
