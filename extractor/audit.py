"""Check a unit in a database by simulating its faults again, as `stuckat db check` does.

A unit's record holds its netlist, its input vectors and its seed, which determine every stored row.
So a fresh simulation must give the same rows, and any difference is reported.
"""

import pyarrow as pa

from stuckat.core.errors import CheckFailedError
from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.extract import sample_faults
from stuckat.gates.netlist.depth import critical_depth
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.masks import stored_plan
from stuckat.signatures_db.storage.record import UnitRecord
from stuckat.signatures_db.storage.schema import PROOFS


def first_difference(stored: pa.Table, fresh: pa.Table) -> str | None:
    """Describe the first difference between a stored table and a fresh one, if there is any."""
    if stored.equals(fresh):
        return None
    fresh_rows = {row["id"]: row for row in fresh.to_pylist()}
    for row in stored.to_pylist():
        fresh_row = fresh_rows.pop(row["id"], None)
        if fresh_row is None:
            return f"{row['id']} is stored, but simulation gives no such signature"
        for column, value in row.items():
            simulated = fresh_row[column]
            if value != simulated:
                return f"{row['id']} stores {column} = {value}, but simulation gives {simulated}"
    return f"{next(iter(fresh_rows))} is missing" if fresh_rows else "the rows are out of order"


def _wrong_proofs(record: UnitRecord) -> str | None:
    """Say where a unit's proofs contradict its signatures, its masked faults or its counts."""
    try:
        rebuilt = record.with_proofs(record.proofs)
    except CheckFailedError as error:
        return str(error)
    for name in PROOFS:
        if record.info[name] != rebuilt.info[name]:
            return (
                f"it stores {name} = {record.info[name]}, but has {rebuilt.info[name]} such faults"
            )
    return first_difference(record.masked, rebuilt.masked)


def audit(record: UnitRecord, *, simulate: bool, jobs: int) -> str | None:
    """Say what is wrong with a stored unit, or return None if nothing is.

    Args:
        record: The unit. If it was exported without its netlist, it cannot be simulated, so the
            only check is that its XOR masks can be read.
        simulate: Whether to simulate its faults again. If not, its files are only read and its
            faults counted.
        jobs: How many cores to use.

    Raises:
        DatabaseError: One of the unit's files does not match its checksum.
    """
    if not record.has_netlist:
        record.load_masks()
        return None
    netlist, fault_list, seed = record.netlist, record.fault_list, record.info["seed"]
    counts = {"faults": len(fault_list), "collapsed": len(fault_list.collapsed)}
    if record.model.has_memory:
        counts["depth"] = critical_depth(netlist)
    for name, count in counts.items():
        if record.info[name] != count:
            return f"it stores {name} = {record.info[name]}, but its netlist has {count}"
    stimulus = record.load_stimulus()
    if record.is_proved and (problem := _wrong_proofs(record)):
        return problem
    if not simulate:
        return None
    chosen = sample_faults(netlist, fault_list, record.info["sampled"], seed)
    window = record.info["alarm_window"] or 0
    signatures, masked = run_campaign(
        FastEngine(netlist),
        fault_list,
        chosen,
        stimulus,
        seed=seed,
        jobs=jobs,
        alarm_window=window,
        plan=stored_plan(record, stimulus),
    )
    stored, fresh = (table.drop_columns("confirmed") for table in (record.signatures, signatures))
    stored_masked, fresh_masked = (table.drop_columns("proof") for table in (record.masked, masked))
    return first_difference(stored, fresh) or first_difference(stored_masked, fresh_masked)
