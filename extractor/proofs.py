"""Decide which of a unit's faults any input can expose, as `extract --prove` and `make prove` do.

A fault that the stimulus left *masked* may be one that other inputs would expose, or one that no
input can. The test generator in `gates/atpg/` finds a vector for the first kind, and proves the
second kind *untestable*. This module puts its verdicts into a unit's record.

A clocked unit is searched in its scan view, with the flip-flops as inputs and outputs. A proof that
a fault is untestable holds for the clocked unit too, but a test may need a state that the unit
never reaches by itself. A transition fault's test may need any two states in a row, as enhanced
scan can load them.

Every fault acts on one vector as a stuck-at fault of its site would, or does nothing. So the
verdicts on a netlist's stuck-at faults, where they are at hand, settle nearly all the others.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.extractor.revisions import Revision
from stuckat.gates.atpg.generation import Verdict, generate_tests
from stuckat.gates.atpg.limits import DEFAULT_CONFLICTS
from stuckat.gates.atpg.pairs import launch_conditions
from stuckat.gates.atpg.scan import scan_faults, scan_view
from stuckat.gates.netlist.faults import OUTPUT_PORT, Fault
from stuckat.gates.netlist.graph import Netlist, Port
from stuckat.signatures_db.storage.record import SCAN_VIEW, USER_FAMILY, UnitRecord
from stuckat.signatures_db.storage.schema import PROOFS

Proofs = NDArray[np.object_]  # each one of `PROOFS`, or None
_Search = Callable[[Netlist, Sequence[Fault]], list[str]]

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


def _stuck_at_proofs(stuck_at: UnitRecord, faults: Sequence[Fault]) -> Proofs:
    """Look up the (faults, 2) verdicts on each fault's site when stuck at 0, and at 1."""
    listed = stuck_at.fault_list
    sites = zip(listed.gates.tolist(), listed.pins.tolist(), strict=True)
    index_of = {site: index for index, site in enumerate(sites)}
    by_class: Proofs = stuck_at.faults["proof"].to_numpy()
    by_site = by_class[listed.classes].reshape(len(index_of), len(listed.model.types))
    return by_site[[index_of[fault.gate, fault.pin] for fault in faults]]


def _deduced(view: Netlist, faults: Sequence[Fault], stuck: Proofs, search: _Search) -> Proofs:
    """Deduce verdicts from `_stuck_at_proofs`. A verdict is None if one that it needs is missing.

    A flip is seen exactly where one of the site's two stuck-at faults is. A transition fault has a
    test exactly if the site can take its old value, and can be seen to be stuck at that value.
    """
    if not faults[0].model.has_memory:
        known = [(stuck == "testable").any(axis=1), (stuck == "untestable").all(axis=1)]
        is_decided = np.isin(stuck, PROOFS).all(axis=1)
        return np.select([*known, is_decided], np.array(PROOFS, object), np.array(None))
    nets, old = launch_conditions(view, faults)
    proofs: Proofs = stuck[np.arange(len(faults)), old]
    # A test for any site of the net, stuck at the new value, gives the net the old one. If there is
    # none, such a test is sought with the net as an output.
    takes = np.zeros((len(view), 2), np.bool_)
    np.logical_or.at(takes, nets, stuck[:, ::-1] == "testable")
    in_doubt = (proofs == "testable") & ~takes[nets, old]
    if in_doubt.any():
        goals, goal_of = np.unique(np.stack([nets, old])[:, in_doubt], axis=1, return_inverse=True)
        probed = dataclasses.replace(view, outputs=(Port(name="y", nets=tuple(goals[0].tolist())),))
        sought = [Fault(bit, OUTPUT_PORT, 1 - value) for bit, value in enumerate(goals[1].tolist())]
        proofs[in_doubt] = np.array(search(probed, sought), object)[goal_of.ravel()]
    return proofs


def prove(
    record: UnitRecord,
    *,
    unsampled: bool,
    jobs: int,
    conflicts: int = DEFAULT_CONFLICTS,
    stuck_at: UnitRecord | None = None,
) -> UnitRecord:
    """Seek a test for each masked fault of a unit, and return its record with the verdicts.

    Args:
        record: The unit, with the faults of any model.
        unsampled: Whether to decide the faults that the extraction did not sample, too.
        jobs: How many cores to use.
        conflicts: The solver gives up on a fault after this many conflicts.
        stuck_at: The same revision's record of stuck-at faults, if `record` is of another model.
            What follows from its verdicts is not sought again, even where they are "aborted".

    Raises:
        ToolError: The SAT solver is not installed.
    """
    netlist, fault_list = record.netlist, record.fault_list
    # The stimulus exposes most of the unsampled faults, and by definition no masked one.
    known = record.load_stimulus() if unsampled and not netlist.flip_flops else None

    def search(logic: Netlist, faults: Sequence[Fault]) -> list[str]:
        seed = record.info["seed"]
        tests = generate_tests(
            logic, faults, seed=seed, jobs=jobs, conflicts=conflicts, compact=False, known=known
        )
        return [_PROOF_OF[verdict] for verdict in tests.verdicts]

    statuses = ["masked", "unsampled"] if unsampled else ["masked"]
    rows = np.flatnonzero(pc.is_in(record.faults["status"], pa.array(statuses)))
    faults = fault_list.faults(fault_list.collapsed[rows])
    view, in_view = scan_view(netlist), scan_faults(netlist, faults)
    proofs = np.full(len(fault_list.collapsed), None)
    if stuck_at and faults:
        assert stuck_at.name == record.name
        proofs[rows] = _deduced(view, in_view, _stuck_at_proofs(stuck_at, faults), search)
    if len(left := np.flatnonzero(~np.isin(proofs[rows], PROOFS))):
        proofs[rows[left]] = search(view, [in_view[index] for index in left.tolist()])
    return record.with_proofs(pa.array(proofs, pa.string()))
