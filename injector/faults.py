"""The faults that `inject` takes, and how one is found by its ID."""

import dataclasses
from dataclasses import dataclass

from stuckat.core.errors import UnknownNameError
from stuckat.gates.netlist.faults import fault_of
from stuckat.injector.baselines import BitFlip, GradientBias
from stuckat.signatures_db.database import Database, find_fault
from stuckat.signatures_db.signature import Signature, record_of
from stuckat.signatures_db.storage.record import UnitRecord


@dataclass(frozen=True, slots=True)
class GateFault:
    """A fault that has no signature, because it was not simulated or no input vector exposed it.

    Exact mode can still run it.

    Attributes:
        id: The fault's ID.
        record: The unit that it is in.
    """

    id: str
    record: UnitRecord = dataclasses.field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.id


AnyFault = Signature | GateFault | BitFlip | GradientBias


def look_up(identifier: str, db: Database | None, mode: object) -> Signature | GateFault:
    """Find a fault by its ID.

    Args:
        identifier: The ID.
        db: A database to search before the bundled one.
        mode: The mode that the fault will run in, or None if that is not decided yet. A fault
            without a signature is accepted only if this is "exact" or None.

    Raises:
        UnknownNameError: If there is no such fault, or the mode needs a signature that it lacks.
    """
    db = db or Database([])
    try:
        return db.signature(identifier)
    except UnknownNameError as error:
        if mode not in ("exact", None):
            hint = "; mode='exact' needs none" if "has no signature" in str(error) else ""
            raise UnknownNameError(f"{error}{hint}") from None
    return GateFault(identifier, find_fault(db, identifier)[0])


def source_of(fault: AnyFault) -> tuple[UnitRecord, str]:
    """Return the unit that a fault is in, and the fault's ID.

    The fault must not be a `BitFlip` or a `GradientBias`, which have no unit.
    """
    assert isinstance(fault, Signature | GateFault)
    return (record_of(fault) if isinstance(fault, Signature) else fault.record), fault.id


def is_transient(fault: AnyFault) -> bool:
    """Tell whether a fault is in a unit's gates, and lasts for just one operation."""
    return isinstance(fault, Signature | GateFault) and not fault_of(fault.id).model.is_permanent
