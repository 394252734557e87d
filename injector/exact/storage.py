"""Simulates one matmul on a chip with a fault in one core's cache or register file.

For each of its tiles, a core loads the tile's rows of A and then its columns of B. The values go to
consecutive addresses, and wrap around at the storage's capacity. Each matmul starts at a random
address. So whatever the matmul's shape, each value that is loaded has the same chance of landing in
a given cell: one in the number of values that the storage holds.

The RTL's array holds far fewer values than that. The storage is therefore taken to consist of many
copies of that array, each with its own decoders, ports and checkers, and one copy has the fault.
Only the values that land in that copy are read (`storage_loads.py`) and passed through its gates,
and only the products of those that come back changed are computed (`storage_errors.py`).

An *operation* is one access of the faulty copy. Each pass through it has the same accesses: all its
lines are filled, and then all are read. If a pass holds values of two tiles, it is simulated as two
loads, and a fault that acts in an access does so in both.
"""

import math

import numpy as np
import torch

from stuckat.core.chip import Chip, Place, count_tiles
from stuckat.core.seeds import uniform_list
from stuckat.gates.exact.acting import Acting, Once, hit, marks
from stuckat.gates.exact.storage import Storage
from stuckat.injector.exact.results import Results
from stuckat.injector.exact.storage_errors import NO_ERRORS, errors_of
from stuckat.injector.exact.storage_gather import gathered_errors
from stuckat.injector.exact.storage_loads import (
    Acts,
    Geometry,
    Loads,
    find_loads,
    is_readable,
    passes_of,
    read_operands,
)
from stuckat.intercept.matmuls import Matmul

_VALUES_AT_ONCE = 1 << 22  # Tiles are taken in runs that need about this many, to bound the memory.
_LOADS_FOR_THREADS = 128  # Fewer loads than this are not worth waking other threads for.


def capacity_of(unit: Storage, chip: Chip) -> int:
    """Count the values that fit in one core's register file or cache, whichever `unit` is."""
    size = chip.cache_bytes if unit.is_cache else chip.register_file_bytes
    assert 8 * size >= unit.capacity * unit.format.width
    return 8 * size // unit.format.width


def first_address(key: str, n: int, k: int, capacity: int) -> int:
    """Draw the address of a matmul's first value, counted from the start of the faulty array.

    The draw leaves out the batch and m, so that all the parts of a matmul agree on it.
    """
    return int(uniform_list(0, f"address in {key} {n} {k}", 1)[0] * capacity)


def _share_of(
    unit: Storage, shape: tuple[int, ...], chip: Chip, place: Place, first_tile: int, key: str
) -> tuple[Geometry, range, int]:
    """Return a matmul's sizes, the faulty core's tiles, and the address of their first value."""
    (_, m, n, k), capacity = shape, capacity_of(unit, chip)
    tile_count = math.prod(count_tiles(chip, shape)) if k else 0
    tiles = range((place[0] - first_tile) % chip.cores, tile_count, chip.cores)
    geometry = Geometry(m, n, k, chip.rows, chip.cols, capacity, unit.capacity)
    if not tiles:
        return geometry, tiles, 0
    earlier_values = (first_tile + tiles.start) // chip.cores * geometry.tile_length
    return geometry, tiles, first_address(key, n, k, capacity) + earlier_values


def storage_operations(
    unit: Storage,
    shape: tuple[int, ...],
    chip: Chip,
    place: Place,
    first_tile: int = 0,
    *,
    key: str = "",
) -> int:
    """Count the accesses of the faulty array in a matmul of the shape (batch, m, n, k).

    The other arguments are those of `simulate_storage`.
    """
    geometry, tiles, address = _share_of(unit, shape, chip, place, first_tile, key)
    return len(passes_of(geometry, len(tiles), address)) * unit.accesses if tiles else 0


def _acting_loads(
    unit: Storage, geometry: Geometry, loads: Loads, tiles: range, address: int, acting: Acting
) -> tuple[Loads, Acts]:
    """Keep the tiles in which the fault acts, and mark the accesses in which it does.

    `tiles` and `address` are as they were for `find_loads`.
    """
    batch, top, left, _ = loads.tiles[:-1].T
    down, across = -(-geometry.m // geometry.rows), -(-geometry.n // geometry.cols)
    numbers = (batch * down + top // geometry.rows) * across + left // geometry.cols
    starts = address + (numbers - tiles.start) // tiles.step * geometry.tile_length
    tile_of_load = np.repeat(np.arange(loads.tile_count), np.diff(loads.tiles[:, 3]))
    passes = (starts[tile_of_load] + loads.ends - unit.capacity) // geometry.capacity
    # A tile keeps all its loads or none, since a changed value's partner may lie in any of them.
    is_kept = np.zeros(loads.tile_count + 1, bool)
    is_kept[tile_of_load[hit(acting, passes, unit.accesses)]] = is_kept[-1] = True
    kept_loads, table = np.flatnonzero(is_kept[tile_of_load]), loads.tiles[is_kept]
    table[:, 3] = np.searchsorted(kept_loads, table[:, 3])
    kept = Loads(len(table) - 1, table, loads.ends[kept_loads])
    return kept, marks(acting, passes[kept_loads], unit.accesses) if len(kept_loads) else None


def simulate_storage(
    unit: Storage,
    matmul: Matmul,
    chip: Chip,
    place: Place,
    first_tile: int = 0,
    *,
    key: str = "",
    acting: Acting = None,
) -> Results | None:
    """Pass a core's operands through its faulty storage, and return the outputs' errors.

    Args:
        unit: A cache or a register file, with its fault.
        matmul: A matmul, or a run of its whole tiles with all of n and k.
        chip: Decides which tiles each core computes, and how large a core's storage is.
        place: Its first number is the faulty core.
        first_tile: The number, within the whole matmul, of this part's first tile.
        key: Selects the address at which the whole matmul starts. See `ExactSite.storage_key`.
        acting: The accesses in which the fault acts. `Once` counts within this part, up to
            `storage_operations`. Parts that share a `Duty` give the errors of the whole matmul.

    Returns:
        None if no operand lands where the fault can change it. Otherwise the outputs that have a
        changed operand. Their faulty sums are just their errors, and their fault-free sums are 0.
    """
    geometry, tiles, address = _share_of(unit, matmul.shape, chip, place, first_tile, key)
    if not tiles:
        return None
    if acting is not None:
        unit = unit.intermittent
    if not len(unit.reached):
        return NO_ERRORS
    capacity, tile_length, in_place = geometry.capacity, geometry.tile_length, is_readable(matmul)
    if isinstance(acting, Once) and acting.operation >= 0:
        first_pass = passes_of(geometry, len(tiles), address).start
        acting = Once(acting.operation + first_pass * unit.accesses)
    values_in_a_load = 1 + len(unit.sources) * (1 if in_place else 1 + max(chip.rows, chip.cols))
    if unit.is_intermittent:
        values_in_a_load += unit.accesses // 8  # `Acts` has a byte for each access
    run = 1 + _VALUES_AT_ONCE * capacity // (values_in_a_load * (tile_length + unit.capacity))
    parts = []
    for start in range(0, len(tiles), run):
        some_tiles, their_address = tiles[start : start + run], address + start * tile_length
        loads, acts = find_loads(unit, geometry, some_tiles, their_address), None
        if loads is None:
            continue
        if unit.is_intermittent:
            loads, acts = _acting_loads(unit, geometry, loads, some_tiles, their_address, acting)
        if not loads.tile_count:
            parts.append(NO_ERRORS)
            continue
        threads = torch.get_num_threads() if len(loads.ends) >= _LOADS_FOR_THREADS else 1
        if in_place:
            operands = read_operands(unit, matmul, geometry, loads, threads)
            parts.append(errors_of(unit, geometry, loads, operands, threads, acts))
        else:
            is_only_run = run >= len(tiles)
            parts.append(gathered_errors(unit, matmul, geometry, loads, threads, acts, is_only_run))
    if len(parts) <= 1:
        return parts[0] if parts else None
    return Results(
        elements=np.hstack([part.elements for part in parts]),
        sums=np.hstack([part.sums for part in parts]),
        replace=False,
    )


def with_whole_sums(results: Results, matmul: Matmul) -> Results:
    """Add the healthy dot products to both sums of `simulate_storage`'s results.

    Matched mode needs them, because it flips the bits of a healthy sum. They cost a whole matmul,
    in FP32 or FP64. An error that is too small to change such a sum no longer counts as wrong.
    """
    if not results.elements.size:
        return results
    batch, _, _, k = matmul.shape
    wide = torch.float64 if matmul.a.view.dtype == torch.float64 else torch.float32
    a, b = (operand.view.reshape(batch, -1, k).to(wide) for operand in (matmul.a, matmul.b))
    index = torch.from_numpy(results.elements).to(a.device)
    healthy = torch.bmm(a, b.mT)[*index].numpy(force=True)
    with np.errstate(over="ignore", invalid="ignore"):
        faulty = (healthy + results.sums[0]).astype(healthy.dtype)
    return Results(elements=results.elements, sums=np.stack([faulty, healthy]), replace=False)
