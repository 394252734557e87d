"""One signature, and the errors behind it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stuckat.core.errors import DatabaseError
from stuckat.gates.bits import Words, to_words
from stuckat.gates.fast import FastEngine
from stuckat.gates.faults import fault_of
from stuckat.signatures_db.record import UnitRecord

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


def all_masks(signature: Signature) -> tuple[Words, NDArray[np.int64]]:
    """Give every XOR mask that the fault put on a result, and how often.

    The row keeps only the commonest masks, and the rare ones do the most harm, so this runs the
    stored stimulus through the stored netlist again.
    """
    record = record_of(signature)
    engine, stimulus = FastEngine(record.netlist), record.load_stimulus()
    counts: Counter[int] = Counter()
    runs = (engine.simulate(stimulus.chunks(), fault) for fault in (None, fault_of(signature.id)))
    for golden, faulty in zip(*runs, strict=True):
        for word in record.netlist.result_words:
            masks = to_words((golden ^ faulty)[:, word])
            counts.update(masks[masks != 0].tolist())
    if counts.total() != signature["wrong"]:
        raise DatabaseError(
            f"{signature.id} records {signature['wrong']} wrong results, but simulating it gives "
            f"{counts.total()}; run `stuckat db check` on its database"
        )
    found = sorted(counts)
    return np.array(found, np.uint64), np.array([counts[mask] for mask in found], np.int64)
