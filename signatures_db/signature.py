"""One signature."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from stuckat.signatures_db.storage.record import UnitRecord

# Lower bounds on the largest error of a dot product, as a multiple of its typical size.
SEVERITY_CLASSES = {"unseen": 0.0, "minor": 1e-300, "major": 0.01, "catastrophic": 100.0}


def severity_class(severity: float | None) -> str | None:
    if severity is None:
        return None
    return [name for name, least in SEVERITY_CLASSES.items() if severity >= least][-1]


@dataclass(frozen=True, eq=False)
class Signature:
    """What one fault did under one stimulus.

    `signature["stage"]` gives any column of `Database.signatures`, and `str(signature)` its ID.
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
    return signature._record
