"""Divide a GPU's area among its hardware units, and a unit's area among its signatures.

A signature records what one simulated fault did. It also represents the faults that are equivalent
to that one, and some of the faults that were not sampled, so it gets the area of them all.

Defects occur in proportion to area, so `Database.sample`, studies and the reliability model weight
faults by these shares. The GPU is H100-like, and only the parts that we model count. Areas are in
two-input NAND gates, for one streaming multiprocessor. docs/results/faults.md lists the shares and
says where the figures come from.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

GATE_AREA = 1.5  # An average gate of our netlists, which mix inverters with AND, OR and XOR.
SRAM_BIT_AREA = 1.0  # One bit, with its part of the decoders, sense amplifiers and checkers.
CELL_SHARE = 0.7  # The share of an SRAM's area that its cells take up.

# How many of each datapath there are. The units in one group share a datapath, which is as large
# as the largest of their netlists. Its area is split evenly among them.
_DATAPATHS = {
    ("fma_fp32",): 128,
    ("fma_fp16", "fma_bf16"): 256,
    ("tensor_h100_fp16", "tensor_h100_bf16"): 128,
    ("tensor_h100_e4m3", "tensor_h100_e5m2"): 128,
}
_SRAM_BITS = {
    "regfile": 256 * 2**10 * 8,
    # 256 KiB of L1, and 1/132 of a 50 MiB L2, which 132 multiprocessors share. ECC makes a byte 9
    # bits.
    "cache_secded": (256 * 2**10 + 50 * 2**20 / 132) * 9,
}


def gpu_shares(records: Iterable[UnitRecord]) -> dict[str, float]:
    """Return each unit's share of the GPU's area, by name, from the bundled `records`' gate counts.

    The shares add up to 1. Units that the GPU does not have, such as systolic arrays, are left out.
    """
    gates = {
        record.info["unit"]: record.info["gates"] for record in records if record.info["current"]
    }
    areas = {unit: bits * SRAM_BIT_AREA for unit, bits in _SRAM_BITS.items()}
    for group, count in _DATAPATHS.items():
        area = count * max(gates[unit] for unit in group) * GATE_AREA
        areas |= dict.fromkeys(group, area / len(group))
    return {unit: area / sum(areas.values()) for unit, area in areas.items()}


def sites_of(record: UnitRecord) -> NDArray[np.float64]:
    """Return how many of the unit's faults each of its signatures represents.

    That is the size of its equivalence class, divided by the chance that the class was sampled.
    """
    weights: NDArray[np.float64] = record.signatures["weight"].to_numpy() / record.probability
    return weights


def area_of(record: UnitRecord) -> NDArray[np.float64]:
    """Return the share of the unit's area that each of its signatures represents.

    In arithmetic units, every fault site (a net or a gate's pin) has the same area. Our caches and
    register files are tiny and built from flip-flops, so their gate counts say little about a real
    SRAM. In those units the storage cells get `CELL_SHARE` of the area, and the other logic gets
    the rest.
    """
    if record.info["family"] not in STORAGE_FAMILIES:
        return sites_of(record) / int(record.info["faults"])
    faults = record.faults
    sites_in_cells = int(
        faults["weight"].filter(pc.ends_with(faults["stage"], "cells")).to_numpy().sum()
    )
    area_per_site = np.where(
        pc.ends_with(record.signatures["stage"], "cells").to_numpy(),
        CELL_SHARE / sites_in_cells,
        (1 - CELL_SHARE) / (record.info["faults"] - sites_in_cells),
    )
    return sites_of(record) * area_per_site
