"""Checking a stored unit by simulating it again."""

import pyarrow as pa

from stuckat.extractor.campaign import run_campaign
from stuckat.extractor.extract import sample_faults
from stuckat.gates.simulate.fast import FastEngine
from stuckat.signatures_db.storage.record import UnitRecord


def first_difference(stored: pa.Table, fresh: pa.Table) -> str | None:
    """Name the first signature and column in which two tables differ."""
    if stored.equals(fresh):
        return None
    rows = {row["id"]: row for row in fresh.to_pylist()}
    for row in stored.to_pylist():
        if (again := rows.pop(row["id"], None)) is None:
            return f"{row['id']} is stored, but simulation gives no such signature"
        for column, value in row.items():
            if value != again[column]:
                return (
                    f"{row['id']} stores {column} = {value}, but simulation gives {again[column]}"
                )
    return f"{next(iter(rows))} is missing" if rows else "the rows are out of order"


def audit(record: UnitRecord, *, simulate: bool, jobs: int) -> str | None:
    """Say what is wrong, or give None if the stored netlist and stimulus give the stored rows.

    Reading them checks their checksums, and raises `DatabaseError`.
    """
    if not record.has_netlist:
        record.load_masks()
        return None
    netlist, fault_list, seed = record.netlist, record.fault_list, record.info["seed"]
    counts = {"faults": len(fault_list), "collapsed": len(fault_list.collapsed)}
    for name, count in counts.items():
        if record.info[name] != count:
            return f"it stores {name} = {record.info[name]}, but its netlist has {count}"
    stimulus = record.load_stimulus()
    if not simulate:
        return None
    chosen = sample_faults(netlist, fault_list, record.info["sampled"], seed)
    signatures, masked = run_campaign(
        FastEngine(netlist), fault_list, chosen, stimulus, seed=seed, jobs=jobs
    )
    stored, fresh = (table.drop_columns("confirmed") for table in (record.signatures, signatures))
    return first_difference(stored, fresh) or first_difference(record.masked, masked)
