"""How much of a GPU's area each unit, and each of its faults, stands for.

The GPU is H100-like, and only the parts that we model count. docs/faults.md lists the shares and
where these figures come from. Areas are in two-input NAND gates, for one streaming multiprocessor.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from stuckat.signatures_db.storage.record import STORAGE_FAMILIES, UnitRecord

GATE_AREA = 1.5  # our netlists mix inverters with AND, OR and XOR
SRAM_BIT_AREA = 1.0  # with its part of the decoders, sense amplifiers and checkers
CELL_SHARE = 0.7  # of an SRAM's area

# One datapath serves each group's formats: it is sized by the larger netlist, and split evenly.
_DATAPATHS = {
    ("fma_fp32",): 128,
    ("fma_fp16", "fma_bf16"): 256,
    ("tensor_h100_fp16", "tensor_h100_bf16"): 128,
    ("tensor_h100_e4m3", "tensor_h100_e5m2"): 128,
}
_SRAM_BITS = {
    "regfile": 256 * 2**10 * 8,
    "cache_secded": (256 * 2**10 + 50 * 2**20 / 132) * 9,  # L1 and a part of L2; 9 bits a byte
}


def gpu_shares(records: Iterable[UnitRecord]) -> dict[str, float]:
    """Give each unit's share, from the bundled netlists' sizes. Units that it lacks are absent."""
    gates = {each.info["unit"]: each.info["gates"] for each in records if each.info["current"]}
    areas = {unit: bits * SRAM_BIT_AREA for unit, bits in _SRAM_BITS.items()}
    for group, count in _DATAPATHS.items():
        area = count * max(gates[unit] for unit in group) * GATE_AREA
        areas |= dict.fromkeys(group, area / len(group))
    return {unit: area / sum(areas.values()) for unit, area in areas.items()}


def sites_of(record: UnitRecord) -> NDArray[np.float64]:
    """Give the number of fault sites that each signature stands for, sampling included."""
    weights: NDArray[np.float64] = record.signatures["weight"].to_numpy() / record.probability
    return weights


def area_of(record: UnitRecord) -> NDArray[np.float64]:
    """Give the part of its unit's area that each signature stands for.

    Our storage is built from flip-flops and is tiny, so its gates would misprice it: its cells get
    an SRAM's share instead, and all else the rest.
    """
    if record.info["family"] not in STORAGE_FAMILIES:
        return sites_of(record) / int(record.info["faults"])
    faults = record.faults
    in_cells = int(faults["weight"].filter(pc.ends_with(faults["stage"], "cells")).to_numpy().sum())
    each_site = np.where(
        pc.ends_with(record.signatures["stage"], "cells").to_numpy(),
        CELL_SHARE / in_cells,
        (1 - CELL_SHARE) / (record.info["faults"] - in_cells),
    )
    return sites_of(record) * each_site
