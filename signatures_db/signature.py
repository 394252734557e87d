"""`Signature`, the measured record of one fault, and the classes into which its severity falls.

`Database.signature` and `Database.sample` return signatures, and the injector takes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stuckat.signatures_db.storage.record import UnitRecord

# The least severity in each class. A fault's severity is the largest error that it caused in a
# whole dot product, as a multiple of that dot product's typical size. "unseen" means that it
# changed none of the dot products that were tried, which does not prove it harmless.
SEVERITY_CLASSES = {"unseen": 0.0, "minor": 1e-300, "major": 0.01, "catastrophic": 100.0}


def severity_class(severity: float | None) -> str | None:
    """Return the name of the class that a severity falls in, or None if there is no severity."""
    if severity is None:
        return None
    return [name for name, least in SEVERITY_CLASSES.items() if severity >= least][-1]


@dataclass(frozen=True, eq=False)
class Signature:
    """The measured record of what one fault did on one set of input vectors.

    Get one from `Database.signature` or `Database.sample`, and pass it to `inject`.

    Index it by name for any column of `Database.signatures`; docs/reference/database.md describes
    them all. For example, `signature["stage"]` is the RTL stage that holds the fault, and
    `signature["activation"]` is the share of input vectors on which an output was wrong.
    `str(signature)` is its ID. Two signatures are equal if their IDs and all their columns are.

    Attributes:
        id: The fault's ID, `unit.revision.site.type`, where the site is a net or a gate's pin, and
            the type is `sa0`, `sa1`, `str`, `stf` or `flip`. The revision is a hash of the netlist,
            so an ID means the same gate in every database.
    """

    id: str
    _row: Mapping[str, Any] = field(repr=False)
    _record: UnitRecord = field(repr=False)

    def __getitem__(self, column: str) -> Any:
        return self._row[column]

    def __str__(self) -> str:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Signature) and (self.id, self._row) == (other.id, other._row)

    def __hash__(self) -> int:
        return hash(self.id)


def record_of(signature: Signature) -> UnitRecord:
    """Return the record of the unit that a signature belongs to."""
    return signature._record
