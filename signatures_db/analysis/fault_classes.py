"""Sort a unit's faults into the classes from which `safety.py` computes the metrics of ISO 26262.

A fault's class follows from three things: what it did under the stimulus, whether it is proved
untestable, and which outputs it has a path to. *Data* here means every output that must be right:
results, other data and valid flags. docs/reference/safety-metrics.md gives the reasons.
"""

import enum
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.gates.netlist.faults import OUTPUT_PORT, FaultList
from stuckat.gates.netlist.graph import Netlist
from stuckat.gates.netlist.ordering import topological_order
from stuckat.gates.netlist.valid import DATA_ROLES, valid_bits
from stuckat.signatures_db.storage.record import USER_FAMILY, UnitRecord


class FaultClass(enum.IntEnum):
    """What is known about a fault. The reports merge these into the groups of `GROUPS`."""

    SAFE = 0  # It has no path to data or to an alarm.
    DETECTED = 1  # It has a path to data, it raised an alarm, and it caused no silent error.
    DETECTED_IN_CHECKER = 2  # It raised an alarm, and has no path to data.
    CORRECTED = 3  # It has paths to data and to an alarm, and the unit corrected its errors.
    LATENT = 4  # It is untestable, or it is in a checker and showed without raising an alarm.
    VIOLATING = 5  # It caused a silent error.
    UNDECIDED = (
        6  # It made data wrong, but only where the stimulus cannot tell what the alarm does.
    )
    UNEXPOSED = 7  # It has paths to data and to an alarm, and changed neither.
    UNEXPOSED_UNCHECKED = 8  # It has a path to data but none to an alarm, and left the data right.
    UNEXPOSED_IN_CHECKER = 9  # It has a path to an alarm but none to data, and changed nothing.


GROUPS = {
    "safe": [FaultClass.SAFE],
    "detected": [FaultClass.DETECTED, FaultClass.DETECTED_IN_CHECKER],
    "latent": [FaultClass.CORRECTED, FaultClass.LATENT],
    "violating": [FaultClass.VIOLATING],
    "undecided": [FaultClass.UNDECIDED],
    "unexposed": [
        FaultClass.UNEXPOSED,
        FaultClass.UNEXPOSED_UNCHECKED,
        FaultClass.UNEXPOSED_IN_CHECKER,
    ],
}


def _has_path(netlist: Netlist, fault_list: FaultList, bits: Sequence[int]) -> NDArray[np.bool_]:
    """Tell for each collapsed fault whether wires lead from it to one of these output bits."""
    nets = [netlist.output_nets[bit] for bit in bits]
    cone = topological_order(nets, netlist.fanin.__getitem__, lambda _: False, allow_loops=True)
    sites = fault_list.sites(fault_list.collapsed)
    gates, on_output = fault_list.gates[sites], fault_list.pins[sites] == OUTPUT_PORT
    return np.where(on_output, np.isin(gates, bits), np.isin(gates, cone))


def _can_only_report_corrections(record: UnitRecord) -> NDArray[np.bool_]:
    """Tell for each collapsed fault whether a flag that it changes must mean a correction.

    A signature does not say which flag changed. So a fault that has a path to a user's plain status
    flag may have been no more than visible there. Every flag of a built-in unit counts.
    """
    netlist, fault_list = record.netlist, record.fault_list
    if record.info["family"] != USER_FAMILY:
        return np.ones(len(fault_list.collapsed), np.bool_)
    to_corrected, to_status = (
        _has_path(netlist, fault_list, netlist.output_bits(role)) for role in ("corrected", None)
    )
    return to_corrected & ~to_status


def classify(record: UnitRecord) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Classify each of a unit's collapsed faults, in the order of `record.faults`.

    Returns:
        Each fault's `FaultClass`, and whether it was sampled. If not, its class means nothing.
    """
    netlist, faults = record.netlist, record.faults
    data_bits = [bit for role in DATA_ROLES for bit in netlist.output_bits(role)]
    data_bits += [flag.bit for flag in valid_bits(netlist)]
    to_data = _has_path(netlist, record.fault_list, data_bits)
    to_alarm = _has_path(netlist, record.fault_list, [bit for bit, _ in netlist.alarms])

    def has(column: str, value: str) -> NDArray[np.bool_]:
        marks: NDArray[np.bool_] = pc.equal(faults[column], value).fill_null(False).to_numpy()
        return marks

    changed_a_flag = has("status", "corrected")
    rules = [  # The first that applies decides.
        (~to_data & ~to_alarm, FaultClass.SAFE),
        (has("status", "silent"), FaultClass.VIOLATING),
        (has("status", "detected") & to_data, FaultClass.DETECTED),
        (has("status", "detected"), FaultClass.DETECTED_IN_CHECKER),
        (has("status", "undecided"), FaultClass.UNDECIDED),
        (has("proof", "untestable"), FaultClass.LATENT),
        # A changed flag is evidence of a correction only where there is a checker.
        (~to_alarm, FaultClass.UNEXPOSED_UNCHECKED),
        (changed_a_flag & to_data & _can_only_report_corrections(record), FaultClass.CORRECTED),
        (changed_a_flag & ~to_data, FaultClass.LATENT),
        (~to_data, FaultClass.UNEXPOSED_IN_CHECKER),
    ]
    applies, classes = zip(*rules, strict=True)
    return np.select(applies, classes, FaultClass.UNEXPOSED), ~has("status", "unsampled")
