"""Find the signatures whose sites lie on near-critical paths.

A transition fault delays a signal by a whole cycle. A real defect often adds only a little delay,
which spoils a result only on a path that was nearly too slow already.
"""

import numbers
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.core.errors import OptionError
from stuckat.gates.netlist.depth import critical_depth
from stuckat.signatures_db.storage.record import UnitRecord


def is_near_critical(record: UnitRecord, share: float) -> NDArray[np.bool_]:
    """Mark the signatures whose site is on a path at least `share` as long as the unit's longest.

    Raises:
        OptionError: `share` is not a number from 0 to 1.
    """
    if isinstance(share, bool) or not isinstance(share, numbers.Real) or not 0 <= share <= 1:
        raise OptionError(f"near_critical is a share from 0 to 1, such as 0.9, not {share!r}")
    depths, longest = record.signatures["depth"], record.info["depth"]
    if depths.null_count or longest is None:  # Only transition faults have their depths stored.
        faults, longest = record.faults, critical_depth(record.netlist)
        depths = faults["depth"].take(pc.index_in(record.signatures["id"], faults["id"]))
    # Dividing, unlike multiplying, is exact where a depth is just that share of the longest.
    shares = depths.to_numpy() / longest if longest else np.ones(len(depths))
    marks: NDArray[np.bool_] = shares >= share
    return marks


def near_critical_rows(table: pa.Table, records: Iterable[UnitRecord], share: float) -> pa.Table:
    """Keep the near-critical rows of a table of signatures, which come from `records`."""
    revisions = set(table["revision"].to_pylist())
    ids = [
        identifier
        for record in records
        if record.info["revision"] in revisions
        for identifier in record.signatures["id"]
        .filter(is_near_critical(record, share))
        .to_pylist()
    ]
    return table.filter(pc.is_in(table["id"], pa.array(ids, pa.string())))
