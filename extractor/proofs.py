"""Decide which of a unit's faults any input can expose, as `extract --prove` and `make prove` do.

A fault that the stimulus left *masked* may be one that other inputs would expose, or one that no
input can. The test generator in `gates/atpg/` finds a vector for the first kind, and proves the
second kind *untestable*. This module puts its verdicts into a unit's record.

A clocked unit is searched in its scan view, with the flip-flops as inputs and outputs. A proof that
a fault is untestable holds for the clocked unit too, but a test may need a state that the unit
never reaches by itself.
"""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stuckat.extractor.revisions import Revision
from stuckat.gates.atpg.generation import Verdict, generate_tests
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.atpg.scan import scan_faults, scan_view
from stuckat.gates.netlist.graph import Port
from stuckat.signatures_db.storage.record import SCAN_VIEW, USER_FAMILY, UnitRecord

_PROOF_OF = {
    Verdict.DETECTED: "testable",
    Verdict.UNTESTABLE: "untestable",
    Verdict.ABORTED: "aborted",
}


def scan_revision(revision: Revision) -> Revision:
    """Return a clocked unit's scan view as a unit to extract. Other units are returned as they are.

    One vector is then a test of one cycle from any state, and no longer an operation. So the view
    has no operands, results or alarms: a fault is exposed if it changes any output or flip-flop.
    """
    view = scan_view(revision.netlist)
    if view is revision.netlist:
        return revision
    inputs = tuple(Port(name=port.name, nets=port.nets) for port in view.inputs)
    outputs = tuple(Port(name=port.name, nets=port.nets, role="data") for port in view.outputs)
    plain = dataclasses.replace(view, inputs=inputs, outputs=outputs)
    parameters = {**revision.parameters, SCAN_VIEW: 1}
    return dataclasses.replace(
        revision, netlist=plain, family=USER_FAMILY, parameters=parameters, clock=None
    )


def prove(
    record: UnitRecord, *, unsampled: bool, jobs: int, conflicts: int = DEFAULT_CONFLICTS
) -> UnitRecord:
    """Seek a test for each masked fault of a unit, and return its record with the verdicts.

    Args:
        record: The unit.
        unsampled: Whether to decide the faults that the extraction did not sample, too.
        jobs: How many cores to use.
        conflicts: The solver gives up on a fault after this many conflicts.

    Raises:
        ToolError: The SAT solver is not installed.
    """
    netlist, fault_list = record.netlist, record.fault_list
    statuses = ["masked", "unsampled"] if unsampled else ["masked"]
    rows = np.flatnonzero(pc.is_in(record.faults["status"], pa.array(statuses)))
    tests = generate_tests(
        scan_view(netlist),
        scan_faults(netlist, fault_list.faults(fault_list.collapsed[rows])),
        seed=record.info["seed"],
        jobs=jobs,
        conflicts=conflicts,
        compact=False,
        # The stimulus exposes most of the unsampled faults, and by definition no masked one.
        known=record.load_stimulus() if unsampled and not netlist.flip_flops else None,
    )
    proofs = np.full(len(fault_list.collapsed), None)
    proofs[rows] = [_PROOF_OF[verdict] for verdict in tests.verdicts]
    return record.with_proofs(pa.array(proofs, pa.string()))
