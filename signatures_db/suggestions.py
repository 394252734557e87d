"""Suggest signatures to someone who asked for an ID that has none."""

import difflib
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stuckat.gates.netlist.faults import Fault
from stuckat.signatures_db.storage.record import UnitRecord


def _suggestion(ids: Sequence[str]) -> str:
    return f"; the nearest signatures are {', '.join(ids)}" if ids else ""


def suggest_neighbours(record: UnitRecord, fault: Fault) -> str:
    """Return the end of an error message, which names the signatures on the nearest gates."""
    sites = pc.extract_regex(record.signatures["site"], r"(?P<gate>\d+)")
    gates = pc.struct_field(sites, "gate").cast(pa.int64()).to_numpy()
    nearest = np.argsort(abs(gates - fault.gate), kind="stable")[:3]
    return _suggestion(record.signatures["id"].take(nearest).to_pylist())


def suggest_ids(identifier: str, records: Iterable[UnitRecord]) -> str:
    """Return the end of an error message, which suggests up to three IDs like `identifier`.

    Comparing strings is slow, so only the 3,000 IDs that share the most dot-separated fields with
    `identifier` are compared.
    """
    ids = [known for record in records for known in record.signatures["id"].to_pylist()]
    typed = identifier.strip().lower()[:100]
    fields = set(typed.split("."))
    ids.sort(key=lambda known: -len(fields.intersection(known.split("."))))
    return _suggestion(difflib.get_close_matches(typed, ids[:3000], n=3, cutoff=0))
