"""A fault's unit, ready to compute, or the reason why a matmul cannot run on it."""

import functools

from stuckat.core.errors import NetlistError
from stuckat.gates.exact.multiplier import FedBack, Multiplier, fed_back_chains
from stuckat.gates.exact.pipeline import why_not_pipeline
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.systolic import systolic_unit
from stuckat.gates.netlist.faults import fault_of
from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, USER_FAMILY, UnitRecord

Unit = Multiplier | Storage


def why_not_exact(record: UnitRecord) -> str | None:
    """Say why exact mode cannot run a matmul on a unit, or give None if it can."""
    if not record.has_netlist:
        return "its database is for replay only, and has no netlist"
    try:
        if record.info["family"] not in ("systolic", *STORAGE_FAMILIES):
            fed_back_chains(record.netlist)
    except NetlistError as error:
        return str(error)
    return why_not_pipeline(record.netlist) if record.info["family"] == USER_FAMILY else None


@functools.lru_cache(maxsize=32)
def unit_of(record: UnitRecord, identifier: str) -> Unit:
    """Compile a unit that exact mode can run, with one fault in it."""
    family, fault = record.info["family"], fault_of(identifier)
    if family in STORAGE_FAMILIES:
        return Storage(record.netlist, fault)
    return (systolic_unit if family == "systolic" else FedBack)(record.netlist, fault)
