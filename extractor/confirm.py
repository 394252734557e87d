"""Confirm signatures by running their witnesses in Verilator, with each fault injected.

A *signature* is the record of what one fault did. It stores a few *witnesses*: input vectors on
which the fault changes an output, along with the faulty outputs. Verilator shares no evaluation
code with our own simulator, so agreement on the witnesses is an independent check. `extract.py`
runs this check after the faults are simulated, and before anything is written.
"""

import pyarrow as pa

from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.core.errors import CheckFailedError
from stuckat.core.workers.parallel import Advance, map_threads
from stuckat.core.workers.progress import progress
from stuckat.gates.netlist.faults import Fault, fault_id, fault_of
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus

FAULTS_PER_BUILD = 32_000  # This limits the memory that Verilator and g++ need for one build.


def _replay(netlist: Netlist, stimulus: Stimulus, rows: pa.Table, title: str, jobs: int) -> None:
    """Replay some signatures' witnesses in one Verilator build, and raise if any disagrees."""
    witnesses = {  # for each fault, its (vector's index, faulty outputs) pairs
        fault_of(row["id"]): [
            (witness["vector"], int(witness["output"], 16)) for witness in row["witnesses"]
        ]
        for row in rows.to_pylist()
    }
    # A clocked unit must be replayed from its first cycle. A group of faults shares one replay,
    # which runs until the group's last witness. Sorting puts the faults with late witnesses
    # together, so that the other groups' replays are short.
    faults = sorted(witnesses, key=lambda fault: witnesses[fault][-1][0])
    vectors = sorted({vector for pairs in witnesses.values() for vector, _ in pairs})

    with verilator_engine(netlist, faults) as engine, progress(title, len(faults)) as advance:

        def replay(group: list[Fault] | None, advance: Advance) -> list[int]:
            """Return the outputs on a group's witnesses.

            If `group` is None, return the fault-free outputs on all witnesses.
            """
            if group is None:
                return engine.observe([(None, vector) for vector in vectors], stimulus)
            trials = [(fault, vector) for fault in group for vector, _ in witnesses[fault]]
            outputs = engine.observe(trials, stimulus)
            advance(len(group))
            return outputs

        groups = engine.share_replays(faults)[::-1]  # start the longest replays first
        fault_free, *replayed = map_threads(replay, [None, *groups], advance, jobs)
        golden = dict(zip(vectors, fault_free, strict=True))
        for group, outputs in zip(groups, replayed, strict=True):
            claims = [(fault, *witness) for fault in group for witness in witnesses[fault]]
            for (fault, vector, recorded), output in zip(claims, outputs, strict=True):
                if output != recorded or output == golden[vector]:
                    effect = "has no effect" if output == golden[vector] else f"gives {output:x}"
                    raise CheckFailedError(
                        f"{fault_id(netlist.name, fault)} is not confirmed: on vector {vector} its "
                        f"signature records {recorded:x}, but in Verilator the fault {effect} "
                        f"(fault-free: {golden[vector]:x})"
                    )


def confirm(netlist: Netlist, stimulus: Stimulus, signatures: pa.Table, *, jobs: int) -> pa.Table:
    """Check every signature's witnesses in Verilator, and return the table marked as confirmed.

    On each witness, Verilator must give the recorded outputs with the fault, and different outputs
    without it. The second condition catches an injection that does not take effect.

    Args:
        netlist: The unit that the signatures belong to.
        stimulus: The vectors that the witnesses index.
        signatures: The table from `run_campaign`.
        jobs: How many simulations to run at once.

    Raises:
        CheckFailedError: Verilator disagrees. The message names the fault and the vector.
    """
    starts = range(0, len(signatures), FAULTS_PER_BUILD)
    for part, start in enumerate(starts, start=1):
        rows = signatures.select(["id", "witnesses"]).slice(start, FAULTS_PER_BUILD)
        title = f"{netlist.unit}: confirming {len(rows):,} signatures in Verilator"
        if len(starts) > 1:
            title += f" ({part} of {len(starts)})"
        _replay(netlist, stimulus, rows, title, jobs)
    column = signatures.schema.get_field_index("confirmed")
    return signatures.set_column(column, "confirmed", pa.repeat(True, len(signatures)))
