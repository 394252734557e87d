"""Replaying every signature's witnesses under cocotb and Verilator, with its fault injected."""

import pyarrow as pa

from stuckat.cocotb_tb.reference import verilator_engine
from stuckat.core.errors import CheckFailedError
from stuckat.core.workers.parallel import Advance, map_threads
from stuckat.core.workers.progress import progress
from stuckat.gates.netlist.faults import Fault, fault_id, fault_of
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.simulate.stimulus import Stimulus

FAULTS_PER_BUILD = 32_000  # which bounds the memory that Verilator and g++ take


def _replay(netlist: Netlist, stimulus: Stimulus, rows: pa.Table, title: str, jobs: int) -> None:
    witnesses = {
        fault_of(row["id"]): [
            (each["vector"], int(each["output"], 16)) for each in row["witnesses"]
        ]
        for row in rows.to_pylist()
    }
    # Clocked faults share a replay, which runs until its last witness: keep the late ones together.
    faults = sorted(witnesses, key=lambda fault: witnesses[fault][-1][0])
    vectors = sorted({vector for each in witnesses.values() for vector, _ in each})

    with verilator_engine(netlist, faults) as engine, progress(title, len(faults)) as advance:

        def replay(group: list[Fault] | None, advance: Advance) -> list[int]:
            if group is None:
                return engine.observe([(None, vector) for vector in vectors], stimulus)
            trials = [(fault, vector) for fault in group for vector, _ in witnesses[fault]]
            outputs = engine.observe(trials, stimulus)
            advance(len(group))
            return outputs

        groups = engine.share_replays(faults)[::-1]  # the longest first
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
    """Give the table with its rows marked confirmed, or raise `CheckFailedError` naming a fault.

    On each witness, Verilator must give the recorded outputs with the fault, and others without
    it. The second half is what catches an injection that does not take effect.
    """
    starts = range(0, len(signatures), FAULTS_PER_BUILD)
    for part, start in enumerate(starts, start=1):
        rows = signatures.select(["id", "witnesses"]).slice(start, FAULTS_PER_BUILD)
        title = f"{netlist.unit}: confirming {len(rows):,} signatures in Verilator"
        title += f" ({part} of {len(starts)})" if len(starts) > 1 else ""
        _replay(netlist, stimulus, rows, title, jobs)
    column = signatures.schema.get_field_index("confirmed")
    return signatures.set_column(column, "confirmed", pa.repeat(True, len(signatures)))
