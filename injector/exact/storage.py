"""Simulates one matmul on a chip with a fault in a cache or a register file."""

import math

import numpy as np
import torch
from torch import Tensor

from stuckat.core.chip import Chip, Place, count_tiles
from stuckat.core.dtypes import DTYPES
from stuckat.gates.exact.storage import Storage
from stuckat.gates.exact.tiling import core_of
from stuckat.injector.exact.results import Results
from stuckat.injector.rounding import bits_of, cast_operand
from stuckat.intercept.matmuls import Matmul


def _store_and_read_back(unit: Storage, values: Tensor) -> Tensor:
    """Write values to a faulty cache or register file, and read them back.

    The values go through in order, one *load* at a time. A load is as many as the storage holds.

    If the values have another format than the storage, a rounded copy of each is stored. The change
    to that copy is then added to the value, so that the rounding does not count as the fault's
    error.
    """
    flat = torch.nn.functional.pad(values.flatten(), (0, -values.numel() % unit.capacity))
    loads = flat.view(-1, unit.capacity).clone()
    # Only the values at `reached` can change, and they depend only on those at `sources`.
    sources = torch.from_numpy(unit.sources).to(flat.device)
    reached = torch.from_numpy(unit.reached).to(flat.device)
    written = bits_of(cast_operand(loads[:, sources], unit.format.name)).numpy(force=True)
    healthy_bits = written[:, np.searchsorted(unit.sources, unit.reached)]
    faulty_bits = unit.read_back(written)
    old, new = (
        torch.from_numpy(np.ascontiguousarray(bits)).view(DTYPES[unit.format.name]).to(flat)
        for bits in (healthy_bits, faulty_bits)
    )
    unrounded = loads[:, reached]
    corrupted = torch.where(new.isfinite() & old.isfinite(), new + (unrounded - old), new)
    is_intact = torch.from_numpy(healthy_bits == faulty_bits).to(flat.device)
    loads[:, reached] = torch.where(is_intact, unrounded, corrupted)
    return loads.flatten()[: values.numel()].view(values.shape)


def simulate_storage(
    unit: Storage, matmul: Matmul, chip: Chip, place: Place, first_tile: int = 0
) -> Results | None:
    """Pass both operands through a core's faulty storage, and return that core's wrong outputs."""
    (batch, m, n, k), core = matmul.shape, (place[0] - first_tile) % chip.cores
    if core >= math.prod(count_tiles(chip, matmul.shape)):
        return None
    wide = torch.float64 if matmul.a.view.dtype == torch.float64 else torch.float32
    # The faulty and the fault-free product need operands of the same layout, or torch would sum
    # them in different orders.
    a, b = (
        view.reshape(batch, -1, k).to(wide, copy=True, memory_format=torch.contiguous_format)
        for view in (matmul.a.view, matmul.b.view)
    )
    healthy = faulty = a @ b.mT
    if len(unit.reached):
        faulty = _store_and_read_back(unit, a) @ _store_and_read_back(unit, b).mT
    is_wrong = bits_of(faulty) != bits_of(healthy)
    elements = is_wrong.nonzero().numpy(force=True).T
    on_core = core_of(chip, (batch, m, n), *elements) == core
    sums = torch.stack([faulty[is_wrong], healthy[is_wrong]]).numpy(force=True)
    return Results(
        elements=np.ascontiguousarray(elements[:, on_core]),
        sums=np.ascontiguousarray(sums[:, on_core]),
        replace=True,
    )
