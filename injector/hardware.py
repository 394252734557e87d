"""Turns a unit from the database into a compiled simulator with one fault in it.

The simulators come from `gates/exact/`. Exact mode runs a model's own matmuls on them, and
`replay/chain_profile.py` runs random dot products on them. Not every unit can compute a matmul, so
`FaultSite` asks `why_not_exact` first.
"""

import functools

from stuckat.core.errors import NetlistError
from stuckat.gates.exact.multiplier import (
    FeedbackUnit,
    MultiplyAddUnit,
    feedback_chains,
    why_fault_cannot_run,
)
from stuckat.gates.exact.pipeline import why_not_pipeline, with_one_clock
from stuckat.gates.exact.storage import Storage, why_inexact
from stuckat.gates.exact.systolic import systolic_unit
from stuckat.gates.exact.ungating import gating_nets
from stuckat.gates.netlist.faults import OUTPUT_PORT, fault_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, USER_FAMILY, UnitRecord

Unit = MultiplyAddUnit | Storage


def why_not_exact(record: UnitRecord, identifier: str, duty: float = 1.0) -> str | None:
    """Say why exact mode cannot run a matmul on a unit with this fault and duty, or return None."""
    if not record.has_netlist:
        return "its database is for replay only, and has no netlist"
    try:
        if record.info["family"] not in ("systolic", *STORAGE_FAMILIES):
            netlist = with_one_clock(record.netlist)
            feedback_chains(netlist)  # raises unless the result can feed back as the addend
    except NetlistError as error:
        return str(error)
    if record.info["family"] in STORAGE_FAMILIES:
        return why_inexact(record.netlist, fault_of(identifier), is_marginal=duty < 1)
    if record.info["family"] != USER_FAMILY:
        return None
    if reason := why_not_pipeline(netlist):
        return reason
    fault = fault_of(identifier)
    if fault.pin != OUTPUT_PORT and fault.gate in gating_nets(record.netlist):
        return "this fault lies in a clock gate, or in the logic that enables one"
    return why_fault_cannot_run(netlist, fault, is_marginal=duty < 1)


def is_hidden_from_exact_mode(record: UnitRecord, identifier: str) -> bool:
    """Tell whether a fault is in storage, and cannot show in the accesses that exact mode makes.

    Exact mode only fills empty storage and reads it back. It neither overwrites nor evicts.
    """
    unit = unit_of(record, identifier) if record.info["family"] in STORAGE_FAMILIES else None
    return isinstance(unit, Storage) and not len(unit.reached)


@functools.lru_cache(maxsize=32)
def unit_of(record: UnitRecord, identifier: str) -> Unit:
    """Compile a unit with one fault in it.

    Args:
        record: The unit.
        identifier: The ID of one of its faults, for which `why_not_exact` must return None.
    """
    family, fault = record.info["family"], fault_of(identifier)
    if family in STORAGE_FAMILIES:
        return Storage(record.netlist, fault)
    if family == "systolic":
        return systolic_unit(record.netlist, fault)
    return FeedbackUnit(with_one_clock(record.netlist), fault)
